"""The learned spatial masks and channel gates with which `auto` pools frozen feature maps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

GRID_SIZE = 4
"""Feature maps are reduced to their means over GRID_SIZE × GRID_SIZE cells."""


class _GatePrior(NamedTuple):
    """The log-normal prior of a stage's gate."""

    median: float
    log_std: float


# Early stages contribute little to object recognition, but can be decisive for colour or blur.
_EARLY_STAGE_PRIOR = _GatePrior(0.15, 1.0)
_LAST_STAGE_PRIORS = (_GatePrior(0.3, 0.4), _GatePrior(0.8, 0.3), _GatePrior(1.0, 0.3))
# The stages of a transformer are its early, middle and last patch tokens, and its class token.
_TOKEN_STAGE_PRIORS = (
    _GatePrior(0.05, 1.0),
    _GatePrior(0.05, 1.0),
    _GatePrior(1.0, 0.3),
    _GatePrior(0.7, 0.3),
)
_CHANNEL_GATE_LOG_STD = 0.1
# The prior mask is a Gaussian of this width, centred on an image that spans [-1, 1].
_MASK_BANDWIDTH = 0.6
_TOKEN_MASK_BANDWIDTH = 0.45
_MASK_LOG_STD = 0.3
# The kernel hyperparameters have log-normal priors with these medians and one standard deviation.
_MEDIAN_GAMMA = 1.0
_MEDIAN_RIDGE_PENALTY = 0.05
_MEDIAN_LOGIT_SCALE = 10.0
_KERNEL_LOG_STD = 0.4
_TASK_OFFSET_SCALE = 0.7


def compute_cell_weights(length: int) -> Tensor:
    """Return the (length, GRID_SIZE) weights of each row or column of a map in each cell's mean."""
    return functional.adaptive_avg_pool1d(torch.eye(length), GRID_SIZE)


def compute_cell_means(stage_outputs: Sequence[Tensor]) -> Tensor:
    """Return the mean of each feature map in each cell, as (images, cells, total channels)."""
    means = []
    for feature_maps in stage_outputs:
        # This is a matrix product because adaptive pooling on MPS requires divisible sizes.
        pooling = torch.kron(*map(compute_cell_weights, feature_maps.shape[2:])).T.to(feature_maps)
        means.append(pooling @ feature_maps.permute(0, 2, 3, 1).flatten(1, 2))
    return torch.cat(means, dim=2).float()


@dataclass(frozen=True)
class TaskTransform:
    """The masks, gates and kernel hyperparameters of one task."""

    channel_counts: Sequence[int]
    masks: Tensor
    """The spatial weights, of shape (stages, cells). Each row sums to 1."""
    gates: Tensor
    """The weight of each channel of each stage."""
    gamma: Tensor
    ridge_penalty: Tensor
    logit_scale: Tensor

    def pool_cells(self, cell_means: Tensor) -> Tensor:
        """Sum the cells of each stage, weighted by its mask, and scale each sum to unit norm."""
        stages = torch.split(cell_means, list(self.channel_counts), dim=2)
        weighted_sums = [
            (mask[:, None] * stage).sum(1) for mask, stage in zip(self.masks, stages, strict=True)
        ]
        return torch.cat([functional.normalize(total) for total in weighted_sums], dim=1)

    def compute_mean_and_std(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return each channel's mean, and the square root of the total variance of its stage."""
        mean = features.mean(0)
        stage_variances = torch.split((features - mean).square().mean(0), list(self.channel_counts))
        stage_stds = [
            (variances.sum() + 1e-8).sqrt().expand(len(variances)) for variances in stage_variances
        ]
        return mean, torch.cat(stage_stds)

    def embed_features(self, features: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        """Standardise and gate `features`, and return the unit vectors that the kernel compares."""
        return functional.normalize((features - mean) * (self.gates / std))


class FeatureSelector(nn.Module):
    """The parameters of every `TaskTransform`, as offsets from the prior.

    `common` is the offset shared by all tasks, and `own` has one task-specific offset per row.
    Both are measured in prior standard deviations, so one penalty and one learning rate suit all
    entries.
    """

    def __init__(
        self, channel_counts: Sequence[int], task_count: int, *, has_class_token: bool
    ) -> None:
        super().__init__()
        self.channel_counts = channel_counts
        self.mask_bandwidth = _TOKEN_MASK_BANDWIDTH if has_class_token else _MASK_BANDWIDTH
        self.last_stage_priors = _TOKEN_STAGE_PRIORS if has_class_token else _LAST_STAGE_PRIORS
        stage_count = len(channel_counts)
        # The sections are the masks, stage gates, channel gates and kernel hyperparameters.
        self.section_sizes = [stage_count * GRID_SIZE**2, stage_count, sum(channel_counts), 3]
        self.common = nn.Parameter(torch.zeros(sum(self.section_sizes)))
        self.own = nn.Parameter(torch.zeros(task_count, sum(self.section_sizes)))

    def compute_transform(self, task_index: int) -> TaskTransform:
        offsets = self.common + _TASK_OFFSET_SCALE * self.own[task_index]
        mask_offsets, stage_offsets, channel_offsets, kernel_offsets = torch.split(
            offsets, self.section_sizes
        )

        cell_centres = (2 * torch.arange(GRID_SIZE, device=offsets.device) + 1) / GRID_SIZE - 1
        squared_radii = (cell_centres[:, None] ** 2 + cell_centres**2).flatten()
        radial_decay = squared_radii / (2 * self.mask_bandwidth**2)
        mask_logits = _MASK_LOG_STD * mask_offsets.view(-1, GRID_SIZE**2) - radial_decay

        stage_count = len(self.channel_counts)
        priors = [*[_EARLY_STAGE_PRIOR] * stage_count, *self.last_stage_priors][-stage_count:]
        gate_medians, gate_log_stds = offsets.new_tensor(priors).unbind(1)
        stage_gates = gate_medians * (gate_log_stds * stage_offsets).exp()
        gates = torch.cat(
            [
                gate.expand(channel_count)
                for gate, channel_count in zip(stage_gates, self.channel_counts, strict=True)
            ]
        )
        gates = gates * (_CHANNEL_GATE_LOG_STD * channel_offsets).exp()

        masks = mask_logits.softmax(1)
        medians = offsets.new_tensor([_MEDIAN_GAMMA, _MEDIAN_RIDGE_PENALTY, _MEDIAN_LOGIT_SCALE])
        gamma, ridge_penalty, logit_scale = medians * (_KERNEL_LOG_STD * kernel_offsets).exp()
        return TaskTransform(self.channel_counts, masks, gates, gamma, ridge_penalty, logit_scale)

    def compute_squared_norm(self) -> Tensor:
        """Return twice the negative log prior, up to a constant."""
        return self.common.square().sum() + self.own.square().sum()
