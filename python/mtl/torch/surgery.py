"""A backward pass that combines the task gradients by a surgery method."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from mtl.errors import MtlError, MtlWarning
from mtl.surgery import Combiner
from mtl.torch.arguments import (
    LossesLike,
    TensorsLike,
    deduplicate_tensors,
    parse_losses,
    parse_parameters,
    parse_tensors,
)
from mtl.torch.distributed import ReplicaGroup, check_not_sharded, find_replica_group
from mtl.torch.gradient_ema import GradientAverages, load_averages, update_averages
from mtl.torch.gradients import (
    accumulate_gradient,
    are_gradients_finite,
    compute_gram_matrix,
    compute_weighted_sum,
    has_any_gradient,
)
from mtl.torch.graph import LossGraph, override_gradient, unwrap_ddp_output

# Added to a loss to avoid division by zero, as in the reference code of DB-MTL.
_LOSS_EPSILON = 1e-8


@dataclass(frozen=True)
class Step:
    """The result of one call of `Surgery.backward`.

    Attributes:
        gram: The inner products of the task gradients. A negative entry is a conflict. All entries
            are NaN for `famo` and `uncertainty`, which do not compute per-task gradients.
        weights: The weight of each task's gradient in the update of the shared parameters.
        losses: The loss of each task, or NaN for a task without a loss.
        overflowed: Whether a gradient was not finite. If so, a `.grad` is not finite either, and
            the state of the method is unchanged.

    Example:
        >>> import torch
        >>> from mtl.torch import Surgery
        >>> trunk = torch.zeros(2, requires_grad=True)
        >>> step = Surgery("sum", shared=[trunk]).backward([trunk[0], trunk[1] - trunk[0]])
        >>> step.gram.tolist(), step.weights
        ([[1.0, -1.0], [-1.0, 2.0]], [1.0, 1.0])
    """

    gram: NDArray[np.float64]
    weights: list[float]
    losses: list[float]
    overflowed: bool


@dataclass(frozen=True)
class _BackwardContext:
    """The validated inputs of one call of `Surgery.backward`."""

    graph: LossGraph
    """The graph of the losses, each multiplied by `loss_scale`."""
    losses: list[float]
    """The unscaled loss values, averaged over the replicas."""
    loss_scale: float
    retain_graph: bool
    replicas: ReplicaGroup | None
    parameters: list[Tensor]
    """The trainable parameters, with the shared ones first. They are the same in every process."""
    inputs: list[Tensor]
    """The other leaves, such as collocation points, which are local to each process."""


class _LossTransform(NamedTuple):
    """The transformation that a method applies to the losses before it compares gradients."""

    factors: list[float]
    """The constant by which each loss is multiplied before differentiation."""
    losses: list[float]
    """The resulting loss values, which are passed to the combiner."""


class Surgery:
    """A replacement for `loss.backward()` in a training loop with several losses.

    Args:
        method: One of `mtl.surgery.METHODS`.
        shared: The parameters that receive the combined gradient. Every other parameter receives
            the sum of the gradients of the losses. Optional if every call passes `features`, and
            for `famo` and `uncertainty`, which weight the losses themselves.
        task_weights: The weight of each task in the update of the shared parameters.
        seed: The seed of the random order in which `pcgrad` and `gradvac` visit the tasks.
        distributed: The process group over which to average gradients when `torch.distributed` is
            initialised. True selects all processes. Pass False if each process trains a separate
            model.
        specific: The parameters that are not in `shared`. Required only in data-parallel training,
            and only if one of them is not an `nn.Parameter` or can be used by some processes but
            not by others in the same step.

    Raises:
        MtlError: If `method`, `seed` or `task_weights` is invalid, or `shared` or `specific` is
            empty or contains anything other than unsharded leaf tensors.

    Example:
        >>> import torch
        >>> from mtl.torch import Surgery
        >>> trunk = torch.nn.Parameter(torch.zeros(2))
        >>> surgery = Surgery("pcgrad", shared=[trunk])
        >>> step = surgery.backward([trunk[0], trunk[1] - trunk[0]])
        >>> trunk.grad
        tensor([0.5000, 1.5000])
    """

    def __init__(
        self,
        method: str = "jgda",
        shared: TensorsLike | None = None,
        *,
        task_weights: ArrayLike | None = None,
        seed: int = 0,
        distributed: "torch.distributed.ProcessGroup | bool" = True,
        specific: TensorsLike | None = None,
    ) -> None:
        if isinstance(task_weights, Tensor):
            task_weights = task_weights.tolist()
        # Pickles store these attributes by name.
        self._combiner = Combiner(method, seed, task_weights=task_weights)
        self.shared = tuple(parse_parameters("shared", shared))
        self._specific = parse_parameters("specific", specific)
        check_not_sharded([*self.shared, *self._specific])
        self._distributed = distributed
        self._averages: GradientAverages = {}
        self._observers: list[Callable[[Step], None]] = []

    @property
    def compares_gradients(self) -> bool:
        """Whether the method needs per-task gradients. If not, a step is one backward pass."""
        return self._combiner.compares_gradients

    def backward(
        self,
        losses: LossesLike,
        *,
        features: TensorsLike | None = None,
        scaler: torch.amp.GradScaler | None = None,
        retain_graph: bool = False,
    ) -> Step:
        """Combine the task gradients, and add the result to each parameter's `.grad`.

        Args:
            losses: One scalar per task, in the same order on every step. For a task without labels
                in this batch, pass None, a constant, or a loss whose gradient is zero.
            features: The output of the trunk. If given, the gradients are compared at these tensors
                instead of at the shared parameters. This approximation takes only one backward pass
                through the trunk.
            scaler: The gradient scaler of mixed-precision training. Pass it instead of calling
                `scaler.scale(loss).backward()`.
            retain_graph: Whether to retain the graph for another backward pass.

        Returns:
            The Gram matrix, the weights and the losses of this step, and whether it overflowed.

        Raises:
            MtlError: If `losses` is not one scalar per task, all losses are detached, the method
                needs `shared` or `features` and has neither, no loss depends on `features`, the
                graph has a sharded parameter or an unsupported reentrant checkpoint, or the
                processes differ in their losses or parameters.

        Warns:
            MtlWarning: If no loss depends on the shared parameters.

        Example:
            >>> import torch
            >>> from mtl.torch import Surgery
            >>> trunk = torch.zeros(2, requires_grad=True)
            >>> features = 2 * trunk
            >>> losses = [features[0], features[1] - features[0]]
            >>> step = Surgery("pcgrad").backward(losses, features=features)
            >>> trunk.grad
            tensor([1., 3.])
        """
        feature_tensors = [] if features is None else parse_tensors("features", features)
        if self.compares_gradients and not feature_tensors and not self.shared:
            raise MtlError(
                f"method {self._combiner.method!r} requires shared or features, got neither. Pass "
                "Surgery(..., shared=trunk.parameters()) or backward(..., features=trunk_output)"
            )
        context = self._create_context(
            parse_losses(losses), feature_tensors, scaler, retain_graph=retain_graph
        )
        previous_state = self.state_dict()
        if not self.compares_gradients:
            step = self._weight_losses(context)
        elif feature_tensors:
            step = self._combine_at_features(context, feature_tensors)
        else:
            step = self._combine_at_parameters(context)
        # The Gram matrix does not reveal an overflow in a head, or in the trunk with `features`.
        if step.overflowed or not are_gradients_finite(context.parameters):
            self.load_state_dict(previous_state)
            return replace(step, overflowed=True)
        for observer in self._observers:
            observer(step)
        return step

    def after_step(self, losses: LossesLike) -> None:
        """Update `famo` from the losses on the same batch after `optimizer.step()`.

        This follows the authors' algorithm. Without this call, `famo` uses the losses of the next
        batch, which saves a forward pass but is noisier. Other methods ignore the call.

        Args:
            losses: One scalar per task, or None for a task without labels.

        Raises:
            MtlError: If the number of losses differs from the number of tasks in the method's
                state, or `famo` receives a negative loss.

        Example:
            >>> import torch
            >>> from mtl.torch import Surgery
            >>> trunk = torch.tensor([1.0, 2.0], requires_grad=True)
            >>> optimizer, surgery = torch.optim.SGD([trunk], lr=0.1), Surgery("famo")
            >>> step = surgery.backward(trunk.square())
            >>> optimizer.step()
            >>> with torch.no_grad():
            ...     surgery.after_step(trunk.square())
        """
        task_losses = list(losses)
        loss_tensors = [loss for loss in task_losses if isinstance(loss, Tensor)]
        values = [
            math.nan if loss is None else torch.as_tensor(loss).item() for loss in task_losses
        ]
        tensors = [*self.shared, *self._specific, *loss_tensors]
        replicas = find_replica_group(self._distributed, tensors)
        self._combiner.after_step(replicas.average_losses(values) if replicas else values)

    def register_step_hook(self, hook: Callable[[Step], None]) -> None:
        """Call `hook` with the result of every later `backward` that does not overflow."""
        self._observers.append(hook)

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the method, to save with that of the optimiser.

        Returns:
            A dict for `load_state_dict`. For `db-mtl`, it includes the gradients' moving averages.

        Example:
            >>> from mtl.torch import Surgery
            >>> Surgery("pcgrad", seed=7).state_dict()
            {'method': 'pcgrad', 'seed': 7, 'steps': 0, 'memory': []}
        """
        state = self._combiner.state_dict()
        if self._averages:
            state["averages"] = self._averages
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a saved state.

        Args:
            state: The result of `state_dict` on a `Surgery` with the same method.

        Raises:
            MtlError: If `state` is malformed, or was saved by another method or for other shared
                parameters.

        Example:
            >>> from mtl.torch import Surgery
            >>> surgery = Surgery("pcgrad")
            >>> surgery.load_state_dict(Surgery("pcgrad", seed=7).state_dict())
            >>> surgery.state_dict()["seed"]
            7
        """
        self._combiner.load_state_dict(state)
        self._averages = load_averages(state.get("averages", {}), self.shared)

    def _create_context(
        self,
        losses: list[Tensor | None],
        features: list[Tensor],
        scaler: torch.amp.GradScaler | None,
        *,
        retain_graph: bool,
    ) -> _BackwardContext:
        loss_values = [math.nan if loss is None else loss.item() for loss in losses]
        loss_scale = 1.0
        if scaler is not None:
            losses = [None if loss is None else scaler.scale(loss) for loss in losses]
            loss_scale = scaler.get_scale()

        graph = LossGraph(losses)
        declared_parameters = [*self.shared, *self._specific]
        leaves = [*declared_parameters, *graph.leaves]
        check_not_sharded(leaves)
        replicas = find_replica_group(self._distributed, [*features, *leaves])
        if replicas or (self.compares_gradients and not features):
            graph.check_no_reentrant_checkpoint()

        graph_parameters = [
            leaf for leaf in graph.leaves if not replicas or isinstance(leaf, torch.nn.Parameter)
        ]
        all_parameters = deduplicate_tensors([*declared_parameters, *graph_parameters])
        parameters = [parameter for parameter in all_parameters if parameter.requires_grad]
        other_leaves = deduplicate_tensors([*parameters, *graph.leaves])[len(parameters) :]
        if replicas:
            replicas.check_consistency(parameters, len(losses))
            loss_values = replicas.average_losses(loss_values)
        return _BackwardContext(
            graph=graph,
            losses=loss_values,
            loss_scale=loss_scale,
            retain_graph=retain_graph,
            replicas=replicas,
            parameters=parameters,
            inputs=[leaf for leaf in other_leaves if leaf.requires_grad],
        )

    def _weight_losses(self, context: _BackwardContext) -> Step:
        """Run one backward pass on the losses, weighted by `famo` or `uncertainty`."""
        # Per-task gradients are not available, so a loss of zero or NaN denotes a task without
        # labels. A zero on the diagonal excludes that task.
        placeholder_gram = np.diag(np.abs(context.losses) > 0).astype(float)
        step = self._compute_step(context, placeholder_gram, context.losses)
        _run_backward(context, step.weights)
        return replace(step, gram=np.full_like(step.gram, math.nan))

    def _combine_at_parameters(self, context: _BackwardContext) -> Step:
        """Run exact surgery, with one backward pass per task."""
        trainable_shared = {
            i: tensor for i, tensor in enumerate(self.shared) if tensor.requires_grad
        }
        shared_parameter_count, task_count = len(trainable_shared), len(context.losses)
        leaves = [*context.parameters, *context.inputs]
        transform = self._compute_loss_transform(context.losses)
        gradients = context.graph.compute_task_gradients(
            leaves, transform.factors, retain_graph=context.retain_graph
        )
        if context.replicas:
            context.replicas.average_gradients(gradients, context.parameters)
        expects_gradient = shared_parameter_count > 0 and not context.graph.is_empty
        if expects_gradient and not has_any_gradient(gradients[:shared_parameter_count]):
            message = (
                f"no loss depends on any of the {shared_parameter_count} trainable parameters in "
                "shared. Check that they belong to the model that computed the losses"
            )
            warnings.warn(message, MtlWarning, stacklevel=3)

        gram = (
            compute_gram_matrix(gradients[:shared_parameter_count], task_count)
            / context.loss_scale**2
        )
        if self._combiner.method == "db-mtl" and np.isfinite(gram).all():
            is_task_active = (gram.diagonal() > 0).tolist()
            averages = update_averages(
                self._averages, gradients, trainable_shared, is_task_active, context.loss_scale
            )
            smoothed_gram = compute_gram_matrix(gradients[:shared_parameter_count], task_count)
            step = replace(self._compute_step(context, smoothed_gram, transform.losses), gram=gram)
            self._averages = averages
            # The averages are unscaled, and `.grad` must be scaled.
            shared_weights = [weight * context.loss_scale for weight in step.weights]
        else:
            step = self._compute_step(context, gram, transform.losses)
            shared_weights = step.weights

        unit_weights = [1.0] * task_count
        # Popping frees the task gradients of each leaf as soon as they are summed.
        while gradients:
            leaf, task_gradients = leaves.pop(), gradients.pop()
            weights = shared_weights if len(leaves) < shared_parameter_count else unit_weights
            accumulate_gradient(leaf, compute_weighted_sum(task_gradients, weights, leaf))
        return step

    def _combine_at_features(self, context: _BackwardContext, features: list[Tensor]) -> Step:
        """Run surgery on the gradients of `features`, with one backward pass through the trunk."""
        features = [feature for feature in features if feature.requires_grad]
        targets = [unwrap_ddp_output(feature) for feature in features]
        transform = self._compute_loss_transform(context.losses)
        # With `retain_grad()`, every pass accumulates into `.grad`, but only the final pass should.
        saved_gradients = [(feature, feature.grad) for feature in features if feature.retains_grad]
        gradients = context.graph.compute_task_gradients(
            targets, transform.factors, retain_graph=True
        )
        for feature, saved_gradient in saved_gradients:
            feature.grad = saved_gradient
        is_trunk_trainable = features or any(parameter.requires_grad for parameter in self.shared)
        if is_trunk_trainable and not context.graph.is_empty and not has_any_gradient(gradients):
            raise MtlError(
                "no loss depends on features. Pass the same tensor that is the input of the heads, "
                "not a detached copy, slice or reshaped view of it, and compile the trunk "
                "separately from the heads"
            )

        gram = compute_gram_matrix(gradients, len(context.losses)) / context.loss_scale**2
        if context.replicas:
            # Each process has different rows of the combined batch, so the Gram matrices are summed
            # instead of the gradients.
            gram = context.replicas.average_array(gram) / context.replicas.world_size
        step = self._compute_step(context, gram, transform.losses)
        # A standard backward pass with the gradient replaced at the features counts every path that
        # bypasses them, such as a weight penalty or a tied weight, exactly once.
        with ExitStack() as hooks:
            for feature in reversed(features):
                combined_gradient = compute_weighted_sum(gradients.pop(), step.weights, feature)
                hooks.enter_context(override_gradient(targets.pop(), combined_gradient))
            _run_backward(context, transform.factors)
        return step

    def _compute_loss_transform(self, losses: list[float]) -> _LossTransform:
        if self._combiner.method != "db-mtl":
            return _LossTransform(factors=[1.0] * len(losses), losses=losses)
        # DB-MTL trains all parameters, including the heads, on the logarithms of the losses.
        return _LossTransform(
            factors=[1 / (loss + _LOSS_EPSILON) if 0 < loss < math.inf else 1.0 for loss in losses],
            losses=[1.0 if loss > 0 else loss for loss in losses],
        )

    def _compute_step(
        self, context: _BackwardContext, gram: NDArray[np.float64], losses: list[float]
    ) -> Step:
        if not np.isfinite(gram).all() or any(map(math.isinf, context.losses)):
            # An unweighted sum propagates the overflow to `.grad`, where a GradScaler detects it.
            return Step(gram, [1.0] * len(losses), context.losses, overflowed=True)
        weights = self._combiner.weights(gram, losses).tolist()
        return Step(gram, weights, context.losses, overflowed=False)


def _run_backward(context: _BackwardContext, loss_factors: Sequence[float]) -> None:
    """Run a standard backward pass on the scaled losses, and average it over any replicas."""
    if context.replicas is None:
        context.graph.run_backward(loss_factors, retain_graph=context.retain_graph)
        return
    leaves = [*context.parameters, *context.inputs]
    gradients = context.graph.compute_summed_gradients(
        leaves, loss_factors, retain_graph=context.retain_graph
    )
    context.replicas.average_gradients(gradients, context.parameters)
    while gradients:
        leaf = leaves.pop()
        accumulate_gradient(leaf, compute_weighted_sum(gradients.pop(), [1.0], leaf))
