"""The interface that every method implements for the training loop and for `Model`.

The attribute names of submodules, parameters and buffers are the array names in model files and
checkpoints, so they must not change. Equation numbers refer to Feng and Chen (2023).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from mtl.vision.backbone import Backbone
from mtl.vision.devices import get_memory_format, use_mixed_precision

type PhaseRunner = Callable[[str, float], None]
"""Runs a preliminary training phase with a new optimiser.

The arguments are the activity name for progress reports, and the length of the phase as a fraction
of the epoch count.
"""


# The field names are header keys of model files, and the repr is part of the checkpoint digest.
@dataclass(frozen=True)
class Task:
    """The name, classes and training set size of one classification task."""

    name: str
    classes: Sequence[str]
    counts: Sequence[int]
    """The number of training images in each class."""
    depth: int = 16
    """The significant bits in the task's 16-bit images. Format version 1 implies all 16."""


class LabelledInputs(NamedTuple):
    """Images of one task, as pixels or as `Network.encode_images` output, and class indices."""

    inputs: Tensor
    labels: Tensor


@dataclass(frozen=True)
class NetworkSpec:
    """The arguments from which a `Network` is constructed."""

    backbone: Backbone
    tasks: Sequence[Task]
    create_random_stages: Callable[[], nn.ModuleList]
    create_pretrained_stages: Callable[[], nn.ModuleList]


@dataclass(frozen=True)
class TrainingSchedule:
    """The length, batch size and learning rate of training. The defaults are the ADMTL paper's."""

    epoch_count: int = 60
    min_step_count: int = 0
    """For small tasks, `epoch_count` is raised until training has at least this many steps."""
    batch_size: int = 16
    learning_rate: float = 1e-3
    halving_epochs: int | None = 30
    """The number of epochs between halvings of the learning rate, or None for linear decay to 0."""


class Network(nn.Module):
    """The classifiers of all tasks. `forward` returns one task's logits for encoded images."""

    default_schedule: ClassVar[TrainingSchedule] = TrainingSchedule()
    has_shared_parameters: ClassVar[bool] = False
    """Whether any trainable parameter affects several tasks."""
    uses_pretrained_weights: ClassVar[bool] = True
    requires_sequential_backbone: ClassVar[bool] = False
    """Whether the backbone must be a sequence of convolutional stages."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.backbone = spec.backbone
        self.tasks = spec.tasks
        self.training_image_count = sum(sum(task.counts) for task in self.tasks)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def encode_images(self, images: Tensor) -> Tensor:
        """Apply the part of the network that is not trained, which runs once per image."""
        return images

    def forward(self, inputs: Tensor, task_index: int) -> Tensor:
        raise NotImplementedError

    def prepare_training(self, datasets: Sequence[LabelledInputs], run_phase: PhaseRunner) -> None:
        """Initialise any state that depends on the full `datasets`, before the first step."""

    def compute_step_losses(self, batches: Sequence[LabelledInputs]) -> list[Tensor]:
        """Return the losses that a training step minimises, computed at the method's precision."""
        return self.compute_task_losses(batches)

    def compute_task_losses(self, batches: Sequence[LabelledInputs]) -> list[Tensor]:
        """Return the mean cross-entropy of each task on its batch (eq. 7)."""
        task_logits = self.compute_training_logits([batch.inputs for batch in batches])
        return [
            functional.cross_entropy(logits, batch.labels)
            for logits, batch in zip(task_logits, batches, strict=True)
        ]

    def compute_training_logits(self, task_inputs: Sequence[Tensor]) -> list[Tensor]:
        return [self(inputs, task_index) for task_index, inputs in enumerate(task_inputs)]

    def compute_penalty(self) -> Tensor | None:
        """Return the regularisation term that is added to the sum of the task losses, if any."""
        return None

    def finalize_training(self, datasets: Sequence[LabelledInputs]) -> None:
        """Compute any state that depends on the full `datasets`, after the last step."""

    def get_shared_parameters(self) -> list[nn.Parameter]:
        """Return the trainable parameters that receive gradients from several task losses."""
        return []

    def count_parameters(self, *, trainable_only: bool) -> int:
        return sum(
            parameter.numel()
            for parameter in self.parameters()
            if parameter.requires_grad or not trainable_only
        )

    def compute_masks(self, task_index: int) -> list[Tensor]:
        """Return, for each stage, the spatial weights on the auxiliary network's feature maps."""
        return []

    def compute_image_masks(self, image: Tensor, task_index: int) -> list[Tensor]:
        """Return the masks multiplied by any weights that depend on `image`, a batch of size 1."""
        return self.compute_masks(task_index)


class ConvNetwork(Network):
    """A method that trains convolutional stages, followed by one linear head per task."""

    uses_pretrained_weights = False
    requires_sequential_backbone = True

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        channel_count = self.backbone.channel_counts[-1]
        self.heads = nn.ModuleList(
            nn.Linear(channel_count, len(task.classes)) for task in self.tasks
        )

    def compute_step_losses(self, batches: Sequence[LabelledInputs]) -> list[Tensor]:
        with use_mixed_precision(self.device):
            return self.compute_task_losses(batches)

    def preprocess_images(self, images: Tensor) -> Tensor:
        """Normalise `images` and, in training mode, crop each one at random."""
        normalized = self.backbone.normalize_images(images)
        return _apply_random_crops(normalized) if self.training else normalized

    def apply_head(self, feature_maps: Tensor, task_index: int) -> Tensor:
        """Return the task's logits for the global average of `feature_maps`."""
        logits: Tensor = self.heads[task_index](feature_maps.mean((2, 3)))
        return logits

    def get_shared_parameters(self) -> list[nn.Parameter]:
        if not self.has_shared_parameters:
            return []
        return [
            parameter
            for name, parameter in self.named_parameters()
            if parameter.requires_grad and not name.startswith("heads.")
        ]


def _apply_random_crops(images: Tensor, min_scale: float = 0.75) -> Tensor:
    """Crop each side to a random fraction of at least `min_scale`, and resize to the input size.

    There are no flips or colour changes, because orientation or colour may determine the class.
    """
    scales = torch.empty(len(images), 2, device=images.device).uniform_(min_scale, 1)
    centres = (1 - scales) * (2 * torch.rand_like(scales) - 1)
    transform = torch.cat([scales.diag_embed(), centres[..., None]], dim=2)
    # Half precision is too coarse for pixel coordinates.
    with torch.autocast(images.device.type, enabled=False):
        grid = functional.affine_grid(transform, list(images.shape), align_corners=True)
    cropped = functional.grid_sample(images, grid, align_corners=True)
    return cropped.contiguous(memory_format=get_memory_format(images.device))
