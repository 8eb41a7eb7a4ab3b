"""MLwSGSU (Lee and Son, 2020): a trunk trained on each task's loss after a lookahead step."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from mtl.vision.methods.baselines import TaskSpecificTrunk
from mtl.vision.methods.network import LabelledInputs

LOOKAHEAD_STEP_SIZE = 1e-3


class Sgsu(TaskSpecificTrunk):
    """The trunk's gradient is ∇L(θ − α∇L(θ)) to first order, and each head's gradient is ∇L(θ)."""

    def compute_task_losses(self, batches: Sequence[LabelledInputs]) -> list[Tensor]:
        return [self._compute_loss(task_index, batch) for task_index, batch in enumerate(batches)]

    def _compute_loss(self, task_index: int, batch: LabelledInputs) -> Tensor:
        images = self.preprocess_images(batch.inputs)
        parameters = dict(self.trunk.named_parameters())
        feature_maps = self.run_trunk(images, task_index)
        loss = cross_entropy(self.apply_head(feature_maps, task_index), batch.labels)
        gradients = torch.autograd.grad(loss, [*parameters.values()], materialize_grads=True)
        lookahead_state = {
            name: parameter.sub(gradient, alpha=LOOKAHEAD_STEP_SIZE)
            for (name, parameter), gradient in zip(parameters.items(), gradients, strict=True)
        }
        # The lookahead pass must not update the batch-norm statistics that prediction uses.
        lookahead_state |= {name: buffer.clone() for name, buffer in self.trunk.named_buffers()}
        head_parameters = [parameter.detach() for parameter in self.heads[task_index].parameters()]
        lookahead_features = self.run_trunk(images, task_index, lookahead_state).mean((2, 3))
        lookahead_loss = cross_entropy(linear(lookahead_features, *head_parameters), batch.labels)
        head_loss = cross_entropy(self.apply_head(feature_maps.detach(), task_index), batch.labels)
        # The second term is zero, so the value equals `loss`, but it supplies the trunk's gradient.
        return head_loss + (lookahead_loss - lookahead_loss.detach())
