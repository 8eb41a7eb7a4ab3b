"""Per-task differentiation of an autograd graph."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from mtl.errors import MtlError
from mtl.torch.gradients import TaskGradients
from mtl.torch.retain_graph import preserve_saved_tensors


class LossGraph:
    """The autograd graph of the losses of one step. A task without a loss has None."""

    def __init__(self, losses: Sequence[Tensor | None]) -> None:
        self.losses = losses
        self.leaves: list[Tensor] = []
        """The tensors whose `.grad` a standard backward pass sets, in a deterministic order."""
        # Maps each non-leaf node to the index of the last task whose loss depends on it.
        self._last_task_by_node: dict[Any, int] = {}
        # The tasks that have a node in common with a later task, and so must retain their graph.
        self._retaining_tasks: set[int] = set()
        visited_leaf_nodes = set()
        for task_index, loss in reversed([*enumerate(losses)]):
            stack: list[Any] = [] if loss is None else [get_gradient_edge(loss).node]
            while stack:
                node = stack.pop()
                if node in self._last_task_by_node:
                    if self._last_task_by_node[node] != task_index:
                        self._retaining_tasks.add(task_index)
                elif edges := node.next_functions:
                    self._last_task_by_node[node] = task_index
                    stack += [next_node for next_node, _ in edges if next_node is not None]
                elif node not in visited_leaf_nodes and hasattr(node, "variable"):
                    visited_leaf_nodes.add(node)
                    self.leaves.append(node.variable)

    @property
    def is_empty(self) -> bool:
        """Whether no task has a loss."""
        return all(loss is None for loss in self.losses)

    def compute_task_gradients(
        self,
        inputs: Sequence[Tensor | GradientEdge],
        loss_factors: Sequence[float],
        *,
        retain_graph: bool,
    ) -> list[TaskGradients]:
        """Return, for each input, the gradient of each scaled loss. Each loss takes one pass."""
        gradients_by_task: list[Sequence[Tensor | None]] = []
        for task_index, (loss, factor) in enumerate(zip(self.losses, loss_factors, strict=True)):
            outputs = [] if loss is None else [loss * factor]
            must_retain = retain_graph or task_index in self._retaining_tasks
            gradients_by_task.append(self._run_autograd(outputs, inputs, retain_graph=must_retain))
        if not retain_graph:
            for node, task_index in self._last_task_by_node.items():
                if task_index in self._retaining_tasks:
                    _release_saved_tensors(node)
        return list(zip(*gradients_by_task, strict=True))

    def compute_summed_gradients(
        self, inputs: Sequence[Tensor], loss_factors: Sequence[float], *, retain_graph: bool
    ) -> list[TaskGradients]:
        """Return, for each input, a 1-tuple with the gradient of the sum of the scaled losses."""
        outputs = self._scale_losses(loss_factors)
        gradients = self._run_autograd(outputs, inputs, retain_graph=retain_graph)
        return [(gradient,) for gradient in gradients]

    def run_backward(self, loss_factors: Sequence[float], *, retain_graph: bool) -> None:
        """Run a standard backward pass on the sum of the scaled losses."""
        if outputs := self._scale_losses(loss_factors):
            with preserve_saved_tensors(self._last_task_by_node, enabled=retain_graph):
                torch.autograd.backward(outputs, retain_graph=retain_graph)

    def check_no_reentrant_checkpoint(self) -> None:
        """Raise MtlError for a reentrant checkpoint, which `autograd.grad` does not support."""
        nodes = self._last_task_by_node
        if any(type(node).__name__ == "CheckpointFunctionBackward" for node in nodes):
            raise MtlError(
                "surgery cannot differentiate through an activation checkpoint with "
                "use_reentrant=True. Pass use_reentrant=False to checkpoint()"
            )

    def _scale_losses(self, loss_factors: Sequence[float]) -> list[Tensor]:
        pairs = zip(self.losses, loss_factors, strict=True)
        return [loss * factor for loss, factor in pairs if loss is not None]

    def _run_autograd(
        self, outputs: list[Tensor], inputs: Sequence[Any], *, retain_graph: bool
    ) -> Sequence[Tensor | None]:
        if not outputs or not inputs:
            return [None] * len(inputs)
        with preserve_saved_tensors(self._last_task_by_node, enabled=retain_graph):
            return torch.autograd.grad(
                outputs, inputs, retain_graph=retain_graph, allow_unused=True
            )


def unwrap_ddp_output(feature: Tensor) -> Tensor | GradientEdge:
    """Return `feature`, or the original's edge if it is a copy made by DistributedDataParallel.

    Heads inside the wrapped model use the original tensor, so no loss depends on the copy.
    """
    sink: Any = feature.grad_fn
    if type(sink).__name__ != "_DDPSinkBackward":
        return feature
    # The first argument of the sink is the wrapper, and the others are the outputs in order.
    edge_index = sum(sink.needs_input_grad[1 : 1 + feature.output_nr])
    edges = [GradientEdge(node, index) for node, index in sink.next_functions if node is not None]
    return edges[edge_index]


def override_gradient(target: Tensor | GradientEdge, gradient: Tensor | None) -> RemovableHandle:
    """Register a hook that replaces the gradient of `target` with `gradient` in a backward pass."""
    if isinstance(target, Tensor):
        handle: RemovableHandle = target.register_hook(lambda _: gradient)  # type: ignore[no-untyped-call]
        return handle
    index = target.output_nr
    return target.node.register_prehook(
        lambda gradients: (*gradients[:index], gradient, *gradients[index + 1 :])
    )


def _release_saved_tensors(node: Any) -> None:
    """Free the tensors that `node` saved, as a backward pass with `retain_graph=False` does."""
    for attribute in _list_saved_tensor_attributes(node.__class__):
        # Registration fails if a checkpoint or offloading hook already manages the tensor.
        with suppress(RuntimeError):
            saved = getattr(node, attribute)
            for saved_tensor in saved if isinstance(saved, tuple) else [saved]:
                if saved_tensor is not None and getattr(saved_tensor, "data", True) is not None:
                    saved_tensor.register_hooks(lambda _: None, _raise_graph_freed)


@cache
def _list_saved_tensor_attributes(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def _raise_graph_freed(_: None) -> NoReturn:
    raise RuntimeError(
        "cannot run backward through the graph a second time, because its saved tensors were "
        "freed. Pass retain_graph=True"
    )
