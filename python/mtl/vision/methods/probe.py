"""The linear probe, which is the standard baseline for a frozen backbone."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mtl.vision.backbone import FrozenBackbone
from mtl.vision.methods.network import (
    LabelledInputs,
    Network,
    NetworkSpec,
    PhaseRunner,
    TrainingSchedule,
)

_PRIOR_PRECISION = 1.0


class Probe(Network):
    """A logistic regression per task on the standardised channel means of every stage.

    For a transformer with a class token, the features are that token and the mean of the last
    patch tokens, as is conventional. `centres` and `spreads` hold each task's feature means and
    standard deviations.
    """

    default_schedule = TrainingSchedule(
        epoch_count=30, min_step_count=1000, batch_size=128, learning_rate=0.01, halving_epochs=None
    )
    centres: Tensor
    spreads: Tensor

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        self.auxiliary = FrozenBackbone(spec.create_pretrained_stages())
        self._stage_slice = slice(-2 if self.backbone.class_token else None, None)
        feature_count = sum(self.backbone.channel_counts[self._stage_slice])
        self.register_buffer("centres", torch.zeros(len(self.tasks), feature_count))
        self.register_buffer("spreads", torch.ones(len(self.tasks), feature_count))
        self.weights = nn.ParameterList(
            torch.zeros(feature_count, len(task.classes)) for task in self.tasks
        )
        self.biases = nn.ParameterList(torch.zeros(len(task.classes)) for task in self.tasks)

    def encode_images(self, images: Tensor) -> Tensor:
        stage_outputs = self.auxiliary(self.backbone.normalize_images(images))[self._stage_slice]
        channel_means = [output.mean((2, 3), dtype=torch.float32) for output in stage_outputs]
        return torch.cat(channel_means, dim=1)

    def prepare_training(self, datasets: Sequence[LabelledInputs], run_phase: PhaseRunner) -> None:
        for task_index, dataset in enumerate(datasets):
            std, self.centres[task_index] = torch.std_mean(dataset.inputs, dim=0)
            # The added terms bound the scaling of a channel that is constant in the training set.
            self.spreads[task_index] = std + 0.01 * std.mean() + 1e-12

    def forward(self, inputs: Tensor, task_index: int) -> Tensor:
        standardised = (inputs - self.centres[task_index]) / self.spreads[task_index]
        return torch.addmm(self.biases[task_index], standardised, self.weights[task_index])

    def compute_penalty(self) -> Tensor:
        task_penalties = [
            weights.square().sum() / sum(task.counts)
            for weights, task in zip(self.weights, self.tasks, strict=True)
        ]
        return _PRIOR_PRECISION / 2 * torch.stack(task_penalties).sum()
