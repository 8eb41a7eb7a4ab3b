"""ADMTL (Feng and Chen, 2023) and its two ablations."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mtl.vision.backbone import FrozenBackbone
from mtl.vision.methods.cross_stitch import CrossStitch
from mtl.vision.methods.network import NetworkSpec


def compute_keep_probability(mask: Tensor) -> Tensor:
    """Return M̂ = (M - min M) / (max M - min M) over the last two axes (eq. 1).

    The formula is undefined for a constant mask, which gets probability 1 at every position.
    """
    minimum, maximum = mask.amin((-2, -1), keepdim=True), mask.amax((-2, -1), keepdim=True)
    return torch.where(
        maximum > minimum, (mask - minimum) / (maximum - minimum).clamp_min(1e-12), 1
    )


def sparsify_mask(mask: Tensor, uniform_draws: Tensor) -> Tensor:
    """Return M̃, which is M where the draw from U[0, 1) is below M̂ and 0 elsewhere (eq. 2)."""
    return mask * (uniform_draws < compute_keep_probability(mask))


def compute_expected_mask(mask: Tensor) -> Tensor:
    """Return M ⊙ M̂, the expectation of eq. 2, which makes prediction deterministic."""
    return mask * compute_keep_probability(mask)


class AdmtlUnmasked(CrossStitch):
    """Cross-stitch branches gated by the unmasked auxiliary features: the paper's T-ADMTL."""

    uses_pretrained_weights = True

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        self.auxiliary = FrozenBackbone(spec.create_pretrained_stages())

    def compute_gates(self, task_inputs: Sequence[Tensor]) -> Sequence[Sequence[Tensor]]:
        task_count = len(task_inputs)
        if not self.training:
            return [[feature_maps] * task_count for feature_maps in self.auxiliary(task_inputs[0])]
        stage_outputs = self.auxiliary(torch.cat(list(task_inputs)))
        return [feature_maps.chunk(task_count) for feature_maps in stage_outputs]


class Admtl(AdmtlUnmasked):
    """ADMTL, in which each task has a learned mask on the auxiliary features of every stage."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        self.soft_masks = nn.ParameterList(
            torch.rand(len(self.tasks), height, width) for _, height, width in self.backbone.shapes
        )

    def compute_gates(self, task_inputs: Sequence[Tensor]) -> Sequence[Sequence[Tensor]]:
        """Return M̃ ⊙ F_aux (eq. 3), by which eq. 4 multiplies the features of each branch."""
        gates = []
        unmasked_gates = super().compute_gates(task_inputs)
        for soft_masks, auxiliary_maps in zip(self.soft_masks, unmasked_gates, strict=True):
            if self.training:
                masks = sparsify_mask(soft_masks, torch.rand_like(soft_masks))
            else:
                masks = compute_expected_mask(soft_masks)
            pairs = zip(masks.to(auxiliary_maps[0].dtype), auxiliary_maps, strict=True)
            gates.append([feature_maps * mask for mask, feature_maps in pairs])
        return gates

    def compute_penalty(self) -> Tensor | None:
        """Return ‖M‖ (eq. 8) divided by the image count, because the losses are means, not sums."""
        entries = torch.cat([soft_masks.flatten() for soft_masks in self.soft_masks])
        return entries.square().sum().sqrt() / self.training_image_count

    def compute_masks(self, task_index: int) -> list[Tensor]:
        return [compute_expected_mask(soft_masks[task_index]) for soft_masks in self.soft_masks]


class AdmtlFrozenMask(Admtl):
    """ADMTL with masks fixed at their random initial values, which approximates F-MTL."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        self.soft_masks.requires_grad_(False)

    def compute_penalty(self) -> None:
        return None
