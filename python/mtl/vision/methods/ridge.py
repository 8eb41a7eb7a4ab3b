"""Kernel ridge regression, the classifier of `auto`. Systems are solved in float64 on the CPU."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class KernelBlock(NamedTuple):
    """The kernel between a block of rows and the anchors, and the targets of those rows."""

    kernel: Tensor
    targets: Tensor


def compute_gaussian_kernel(x: Tensor, y: Tensor, gamma: Tensor) -> Tensor:
    """Return exp(-γ‖x - y‖²/2) for each pair of rows of `x` and `y`, which must have unit norm."""
    return (gamma * (x @ y.T - 1)).exp()


def predict_leave_one_out(kernel: Tensor, targets: Tensor, penalty: Tensor) -> Tensor:
    """Return the prediction for each row from a regression on all other rows.

    With A = (K + λI)⁻¹, the prediction is y_i - (Ay)_i / A_ii, so one inverse suffices.
    """
    inverse = (_to_float64(kernel) + _to_float64(penalty) * torch.eye(len(kernel))).inverse()
    residuals = inverse @ _to_float64(targets) / inverse.diagonal()[:, None]
    return targets - residuals.float().to(targets)


def solve_weights(anchor_kernel: Tensor, blocks: Iterable[KernelBlock], penalty: Tensor) -> Tensor:
    """Return the anchor weights w that minimise ‖Kw - y‖² + λ wᵀK₀w (the Nyström method).

    K₀ is `anchor_kernel`, λ is `penalty`, and `blocks` yields the rows of K and y. If every row is
    an anchor, the result is the exact kernel ridge solution.
    """
    # Duplicate images make the kernel singular, so the jitter must exceed its rounding error.
    jitter = 1e-4 * torch.eye(len(anchor_kernel))
    normal_matrix = _to_float64(penalty) * (_to_float64(anchor_kernel) + jitter)
    right_hand_side = torch.zeros(())
    for block in blocks:
        kernel = _to_float64(block.kernel)
        normal_matrix.addmm_(kernel.T, kernel)
        right_hand_side = right_hand_side + kernel.T @ _to_float64(block.targets)
    weights: Tensor = torch.linalg.solve(normal_matrix, right_hand_side)
    return weights.float().to(anchor_kernel)


def _to_float64(tensor: Tensor) -> Tensor:
    return tensor.cpu().double()
