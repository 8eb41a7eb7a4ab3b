"""LSSA (Sun et al., 2020): one network, with a sparse subnetwork per task found by pruning."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from mtl.vision.methods.baselines import TaskSpecificTrunk, copy_to_buffers, get_conv_weights
from mtl.vision.methods.network import LabelledInputs, NetworkSpec, PhaseRunner

_PRUNING_ROUND_COUNT = 3
_PRUNED_FRACTION_PER_ROUND = 0.2
# The phase lengths are fractions of the epoch count of the joint training that follows.
_WARM_UP_EPOCH_FRACTION = 0.05
_ROUND_EPOCH_FRACTION = 0.1


def prune_weights(weights: Sequence[Tensor], keep_masks: Sequence[Tensor], fraction: float) -> None:
    """Clear `keep_masks` in place for the smallest `fraction` of unpruned weights in all layers."""
    layers = list(zip(weights, keep_masks, strict=True))
    magnitudes = torch.cat([weight.detach()[keep_mask].abs() for weight, keep_mask in layers])
    threshold = magnitudes.cpu().kthvalue(max(round(fraction * len(magnitudes)), 1)).values.item()
    for weight, keep_mask in layers:
        keep_mask &= weight.abs() > threshold


class Lssa(TaskSpecificTrunk):
    """Sparse sharing, in which tasks share the weights where their subnetworks overlap."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        dense_masks = [
            torch.ones_like(weight, dtype=torch.bool)
            for weight in get_conv_weights(self.trunk).values()
        ]
        self.subnetworks = nn.ModuleList(copy_to_buffers(dense_masks) for _ in self.tasks)
        self._pruning_task_index: int | None = None

    def compute_task_weights(self, task_index: int) -> dict[str, Tensor]:
        weights, keep_masks = get_conv_weights(self.trunk), self.subnetworks[task_index].buffers()
        return {
            name: weight * keep_mask
            for (name, weight), keep_mask in zip(weights.items(), keep_masks, strict=True)
        }

    def compute_task_losses(self, batches: Sequence[LabelledInputs]) -> list[Tensor]:
        if (task_index := self._pruning_task_index) is None:
            return super().compute_task_losses(batches)
        inputs, labels = batches[task_index]
        return [functional.cross_entropy(self(inputs, task_index), labels)]

    def prepare_training(self, datasets: Sequence[LabelledInputs], run_phase: PhaseRunner) -> None:
        """Warm up on all tasks, then run iterative magnitude pruning with rewinding for each."""
        run_phase("warming up", _WARM_UP_EPOCH_FRACTION)
        rewind_state = {
            name: tensor.clone()
            for name, tensor in self.state_dict().items()
            if not name.startswith("subnetworks.")
        }
        for task_index, subnetwork in enumerate(self.subnetworks):
            self._pruning_task_index = task_index
            task_name = self.tasks[task_index].name
            for round_index in range(_PRUNING_ROUND_COUNT):
                run_phase(f"pruning {task_name}, round {round_index + 1}", _ROUND_EPOCH_FRACTION)
                weights = [*get_conv_weights(self.trunk).values()]
                prune_weights(weights, [*subnetwork.buffers()], _PRUNED_FRACTION_PER_ROUND)
                self.load_state_dict(rewind_state, strict=False)
        self._pruning_task_index = None
