"""Methods with one branch per task, whose feature maps are mixed after every stage."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mtl.vision.methods.network import ConvNetwork, NetworkSpec

_INITIAL_DIAGONAL_WEIGHT = 0.9


def create_mixing_matrix(task_count: int) -> Tensor:
    """Return a near-identity matrix with equal off-diagonal entries and rows that sum to 1."""
    if task_count == 1:
        return torch.ones(1, 1)
    off_diagonal_weight = (1 - _INITIAL_DIAGONAL_WEIGHT) / (task_count - 1)
    matrix = torch.full((task_count, task_count), off_diagonal_weight)
    return matrix.fill_diagonal_(_INITIAL_DIAGONAL_WEIGHT)


class CrossStitchUnit(nn.Module):
    """The unit of Misra et al. (2016), whose output for task j is Σ_k λ_jk F_k (ADMTL eq. 5)."""

    def __init__(self, task_count: int) -> None:
        super().__init__()
        self.weights = nn.Parameter(create_mixing_matrix(task_count))

    def forward(self, task_maps: Sequence[Tensor]) -> list[Tensor]:
        mixed_maps = []
        for row_weights in self.weights:
            weighted_sum = row_weights[0] * task_maps[0]
            for weight, feature_maps in zip(row_weights[1:], task_maps[1:], strict=True):
                weighted_sum = weighted_sum.addcmul(weight, feature_maps)
            mixed_maps.append(weighted_sum)
        return mixed_maps


class NddrUnit(nn.Module):
    """The layer of Gao et al. (2019): a 1 × 1 convolution per task on the channels of all tasks."""

    def __init__(self, task_count: int, channel_count: int) -> None:
        super().__init__()
        self.task_count = task_count
        total_channel_count = task_count * channel_count
        self.reduce = nn.Conv2d(total_channel_count, total_channel_count, 1, bias=False)
        self.norm = nn.BatchNorm2d(total_channel_count)
        initial_weight = torch.kron(create_mixing_matrix(task_count), torch.eye(channel_count))
        self.reduce.weight = nn.Parameter(initial_weight[..., None, None])

    def forward(self, task_maps: Sequence[Tensor]) -> list[Tensor]:
        mixed_maps = self.norm(self.reduce(torch.cat(list(task_maps), dim=1)))
        return list(mixed_maps.relu().chunk(self.task_count, dim=1))


class CrossStitch(ConvNetwork):
    """Randomly initialised branches, connected by cross-stitch units."""

    has_shared_parameters = True

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        branches = [spec.create_random_stages() for _ in self.tasks]
        self.stages = nn.ModuleList(map(nn.ModuleList, zip(*branches, strict=True)))
        self.mixers = nn.ModuleList(map(self.create_mixer, self.backbone.channel_counts))

    def create_mixer(self, channel_count: int) -> nn.Module:
        return CrossStitchUnit(len(self.tasks))

    def compute_gates(self, task_inputs: Sequence[Tensor]) -> Sequence[Sequence[Tensor]] | None:
        """Return, by stage and task, any factors that multiply the feature maps before mixing."""
        return None

    def forward(self, inputs: Tensor, task_index: int) -> Tensor:
        # Every branch receives the same image, so that no other image affects its prediction.
        task_maps = self._run_branches([self.preprocess_images(inputs)] * len(self.tasks))
        return self.apply_head(task_maps[task_index], task_index)

    def compute_training_logits(self, task_inputs: Sequence[Tensor]) -> list[Tensor]:
        # Mixing requires equal batch sizes, so a smaller batch is repeated cyclically.
        row_indices = torch.arange(max(map(len, task_inputs)), device=self.device)
        task_maps = self._run_branches(
            [self.preprocess_images(inputs[row_indices % len(inputs)]) for inputs in task_inputs]
        )
        return [
            self.apply_head(task_maps[task_index][: len(inputs)], task_index)
            for task_index, inputs in enumerate(task_inputs)
        ]

    def _run_branches(self, task_maps: list[Tensor]) -> list[Tensor]:
        gates = self.compute_gates(task_maps)
        for stage_index, (stage, mixer) in enumerate(zip(self.stages, self.mixers, strict=True)):
            task_maps = [branch(x) for branch, x in zip(stage.children(), task_maps, strict=True)]
            if gates is not None:
                stage_gates = gates[stage_index]
                task_maps = [gate * x for gate, x in zip(stage_gates, task_maps, strict=True)]
            task_maps = mixer(task_maps)
        return task_maps


class Nddr(CrossStitch):
    """Randomly initialised branches, connected by NDDR layers."""

    def create_mixer(self, channel_count: int) -> nn.Module:
        return NddrUnit(len(self.tasks), channel_count)
