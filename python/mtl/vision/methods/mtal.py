"""MTAL (Feng and Chen, 2021): a network per task, with similar kernels averaged across tasks."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from mtl.vision.methods.baselines import get_conv_weights
from mtl.vision.methods.network import ConvNetwork, LabelledInputs, NetworkSpec

_SIMILARITY_THRESHOLD = 0.4
"""Two kernels are mixed only if their cosine similarity exceeds this value."""
_INITIAL_MIXING_WEIGHT = 0.1


def interpolate_kernels(kernels: Tensor, other_kernels: Tensor, mixing_weight: Tensor) -> Tensor:
    """Move each kernel by `mixing_weight` towards the most similar of `other_kernels`.

    A kernel whose highest cosine similarity is at most `_SIMILARITY_THRESHOLD` is unchanged.
    """
    with torch.no_grad():
        # The kernels are stored channels-last, so flattening in that order avoids a copy.
        directions, other_directions = (
            functional.normalize(weight.movedim(1, -1).flatten(1))
            for weight in (kernels, other_kernels)
        )
        similarities, nearest_indices = (directions @ other_directions.T).max(1)
    is_similar = (similarities > _SIMILARITY_THRESHOLD).view(-1, 1, 1, 1)
    return kernels.lerp(other_kernels.index_select(0, nearest_indices), mixing_weight * is_similar)


class Mtal(ConvNetwork):
    """MTAL. All trunks have the same initial weights, as independent kernels are never similar."""

    has_shared_parameters = True

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        trunk = nn.Sequential(*spec.create_random_stages())
        self.trunks = nn.ModuleList(copy.deepcopy(trunk) for _ in self.tasks)
        shape = (len(get_conv_weights(trunk)), len(self.tasks), len(self.tasks))
        # The logits of the mixing weights, indexed by layer, task and other task.
        self.share_logits = nn.Parameter(torch.full(shape, _INITIAL_MIXING_WEIGHT).logit())

    def _compute_mixed_kernels(self, task_index: int) -> dict[str, Tensor]:
        """Return, by layer, the mean of the task's kernels interpolated with each other task's."""
        task_kernels = [get_conv_weights(trunk) for trunk in self.trunks]
        other_indices = [index for index in range(len(task_kernels)) if index != task_index]
        mixed_kernels = {}
        for (name, kernels), mixing_weights in zip(
            task_kernels[task_index].items(), self.share_logits.sigmoid(), strict=True
        ):
            first_term, *other_terms = [
                interpolate_kernels(
                    kernels,
                    task_kernels[other_index][name],
                    mixing_weights[task_index, other_index],
                )
                for other_index in other_indices
            ] or [kernels]
            mixed_kernels[name] = (
                sum(other_terms, first_term) / len(other_indices) if other_terms else first_term
            )
        return mixed_kernels

    def forward(self, inputs: Tensor, task_index: int) -> Tensor:
        weights = self._compute_mixed_kernels(task_index) if self.training else {}
        images = self.preprocess_images(inputs)
        feature_maps = functional_call(self.trunks[task_index], weights, images)
        return self.apply_head(feature_maps, task_index)

    def finalize_training(self, datasets: Sequence[LabelledInputs]) -> None:
        """Store the mixed kernels in the trunks, so that prediction runs a single trunk."""
        task_weights = [self._compute_mixed_kernels(index) for index in range(len(self.tasks))]
        for trunk, weights in zip(self.trunks, task_weights, strict=True):
            trunk.load_state_dict(weights, strict=False)
