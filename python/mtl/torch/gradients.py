"""Device-independent arithmetic on per-task gradients."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mtl import _native

type TaskGradients = Sequence[Tensor | None]
"""The gradient of each task's loss with respect to one tensor, or None if it is independent."""

# Limits the float64 copy that an accelerator allocates for a Gram matrix to 128 MiB.
_MAX_BLOCK_ELEMENTS = 1 << 24
# A larger weight is too close to the float32 maximum to be multiplied in float32.
_MAX_FLOAT32_WEIGHT = 1e30


def compute_gram_matrix(gradients: Iterable[TaskGradients], task_count: int) -> NDArray[np.float64]:
    """Return the inner products of the task gradients, summed over all tensors.

    Only matrices of at most `task_count` × `task_count` are copied from an accelerator.
    """
    gram = np.zeros((task_count, task_count))
    # Partial Gram matrices, with the indices of the tasks that each one covers.
    device_grams: dict[tuple[torch.device, tuple[int, ...]], Tensor] = {}
    host_grams: list[tuple[tuple[int, ...], NDArray[np.float64]]] = []
    for task_gradients in gradients:
        task_indices = tuple(i for i, gradient in enumerate(task_gradients) if gradient is not None)
        if not task_indices:
            continue
        rows = _flatten_tensors([gradient for gradient in task_gradients if gradient is not None])
        device = rows[0].device
        # Apple GPUs do not support float64, and they share their memory with the CPU.
        if device.type in ("cpu", "mps"):
            if rows[0].element_size() < 4:
                rows = [row.float() for row in rows]
            partial_gram = _native.compute_gram_matrix([row.numpy(force=True) for row in rows])
            host_grams.append((task_indices, partial_gram))
        else:
            key = (device, task_indices)
            device_grams[key] = _compute_gram_on_device(rows) + device_grams.get(key, 0)
    for (_, task_indices), device_gram in device_grams.items():
        host_grams.append((task_indices, device_gram.numpy(force=True)))
    # The caller checks the result for overflow, so NumPy's warning is redundant.
    with np.errstate(invalid="ignore", over="ignore"):
        for task_indices, partial_gram in host_grams:
            if len(task_indices) == task_count:
                gram += partial_gram
            else:
                gram[np.ix_(task_indices, task_indices)] += partial_gram
    return gram


def _flatten_tensors(tensors: list[Tensor]) -> list[Tensor]:
    """Return contiguous real vectors in the memory order of the first tensor, to avoid copies."""
    tensors = [tensor.to_dense() if tensor.is_sparse else tensor for tensor in tensors]
    if tensors[0].is_complex():
        tensors = [torch.view_as_real(tensor.resolve_conj()) for tensor in tensors]
    if not tensors[0].is_contiguous():
        dimension_order = sorted(range(tensors[0].ndim), key=tensors[0].stride, reverse=True)
        tensors = [tensor.permute(dimension_order) for tensor in tensors]
    return [tensor.contiguous().view(-1) for tensor in tensors]


def _compute_gram_on_device(rows: list[Tensor]) -> Tensor:
    gram = rows[0].new_zeros((len(rows), len(rows)), dtype=torch.float64)
    block_width = _MAX_BLOCK_ELEMENTS // len(rows)
    for start in range(0, len(rows[0]), block_width):
        block = torch.stack([row[start : start + block_width] for row in rows]).double()
        gram.addmm_(block, block.T)
    return gram


def compute_weighted_sum(
    gradients: TaskGradients, weights: Sequence[float], like: Tensor
) -> Tensor | None:
    """Return a new tensor with the memory layout of `like`, or None if all `gradients` are None."""
    pairs = zip(gradients, weights, strict=True)
    terms = [(gradient, weight) for gradient, weight in pairs if gradient is not None]
    if not terms:
        return None
    (first_gradient, first_weight), *other_terms = terms
    needs_float64 = any(abs(weight) > _MAX_FLOAT32_WEIGHT for _, weight in terms)
    min_dtype = torch.float64 if needs_float64 else torch.float32
    dtype = torch.promote_types(first_gradient.dtype, min_dtype)
    if all(gradient.is_sparse for gradient, _ in terms):
        weighted_sum = first_gradient.to(dtype) * first_weight
    else:
        weighted_sum = torch.empty_like(like, dtype=dtype)
        torch.mul(first_gradient.to_dense().to(dtype), first_weight, out=weighted_sum)
    for gradient, weight in other_terms:
        weighted_sum.add_(gradient.to(dtype), alpha=weight)
    return weighted_sum.to(first_gradient.dtype)


def accumulate_gradient(leaf: Tensor, gradient: Tensor | None) -> None:
    """Add `gradient` to `leaf.grad` and run the post-accumulate hooks, as autograd does.

    `leaf` takes ownership of `gradient`, which must not alias any other tensor.
    """
    if gradient is None:
        return
    if leaf.grad is None:
        leaf.grad = gradient
    elif leaf.grad.is_sparse and not gradient.is_sparse:
        leaf.grad = gradient.add_(leaf.grad)
    else:
        leaf.grad.detach().add_(gradient)
    for hook in list((leaf._post_accumulate_grad_hooks or {}).values()):
        with torch.no_grad():
            hook(leaf)


def has_any_gradient(gradients: Iterable[TaskGradients]) -> bool:
    """Return whether any task has a gradient with respect to any of the tensors."""
    return any(gradient is not None for task_gradients in gradients for gradient in task_gradients)


def are_gradients_finite(leaves: Iterable[Tensor]) -> bool:
    """Return whether every `.grad` has a finite sum, which any NaN or infinity prevents."""
    sums_by_device: dict[torch.device, list[Tensor]] = {}
    for gradient in (leaf.grad for leaf in leaves if leaf.grad is not None):
        values = gradient._values() if gradient.is_sparse else gradient
        gradient_sum = values.sum(dtype=torch.promote_types(values.dtype, torch.float32))
        sums_by_device.setdefault(values.device, []).append(gradient_sum)
    return all(torch.stack(sums).isfinite().all() for sums in sums_by_device.values())
