"""Validation of the arguments of `Surgery`."""

import numbers
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from mtl.errors import MtlError

type TensorsLike = Iterable[Tensor] | Tensor | torch.nn.Module
type LossesLike = Iterable[Tensor | float | None] | Tensor


def parse_tensors(name: str, value: TensorsLike) -> list[Tensor]:
    """Return the distinct tensors of the argument `name`, in order."""
    if isinstance(value, torch.nn.Module):
        value = value.parameters()
    tensors = list(value) if isinstance(value, Iterable) and not torch.is_tensor(value) else [value]
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise MtlError(f"{name} must contain only tensors, got a {type(tensor).__name__}")
    if not tensors:
        raise MtlError(
            f"{name} is empty, expected at least one tensor. If it is the generator from "
            ".parameters(), which can be iterated only once, call .parameters() again"
        )
    return deduplicate_tensors(tensors)


def parse_parameters(name: str, value: TensorsLike | None) -> list[Tensor]:
    """Return the distinct tensors of the argument `name`, which must be leaf tensors."""
    parameters = [] if value is None else parse_tensors(name, value)
    for parameter in parameters:
        if not parameter.is_leaf:
            raise MtlError(
                f"{name} must contain only leaf tensors, got a non-leaf tensor of shape "
                f"{tuple(parameter.shape)}. To apply surgery to the trunk's output, pass it as "
                "backward(losses, features=...)"
            )
    return parameters


def deduplicate_tensors(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return the first occurrence of each tensor, compared by identity."""
    return list({id(tensor): tensor for tensor in tensors}.values())


def parse_losses(losses: LossesLike) -> list[Tensor | None]:
    """Return one scalar tensor per task, or None for a task whose loss has no gradient."""
    is_scalar = isinstance(losses, Tensor) and losses.ndim == 0
    if is_scalar or isinstance(losses, Mapping) or not isinstance(losses, Iterable):
        raise MtlError(
            "losses must be a list with one loss per task, such as [loss_a, loss_b], "
            f"got a single {type(losses).__name__}"
        )
    task_losses: list[Tensor | None] = []
    detached_count = 0
    for task_index, loss in enumerate(losses):
        if loss is None or isinstance(loss, numbers.Real):
            task_losses.append(None)
            detached_count += loss is not None and abs(float(loss)) > 0
        elif not isinstance(loss, Tensor):
            raise MtlError(
                f"losses[{task_index}] must be a tensor or None, got a {type(loss).__name__}"
            )
        elif loss.numel() != 1:
            raise MtlError(
                f"losses[{task_index}] must have one element, got shape {tuple(loss.shape)}. "
                "Reduce it, for example with .mean()"
            )
        else:
            task_losses.append(loss if loss.requires_grad else None)
            detached_count += not loss.requires_grad and abs(loss.item()) > 0
    if not task_losses:
        raise MtlError("losses is empty, expected one loss per task")
    # A constant zero or NaN denotes a batch without labels. Any other constant was detached.
    if detached_count and all(loss is None for loss in task_losses):
        raise MtlError(
            f"none of the {len(task_losses)} losses requires a gradient, expected at least one. "
            "Compute the losses outside torch.no_grad(), without .detach() or .item(), from a "
            "model that has trainable parameters"
        )
    return task_losses
