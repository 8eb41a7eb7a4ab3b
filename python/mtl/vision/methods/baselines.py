"""Baselines in which each image passes through a single trunk."""

import threading
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.func import functional_call

from mtl.vision.methods.network import ConvNetwork, NetworkSpec, TrainingSchedule

_FUNCTIONAL_CALL_LOCK = threading.Lock()


class SingleTask(ConvNetwork):
    """An independent, randomly initialised network for each task."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        create_stages = (
            spec.create_pretrained_stages
            if self.uses_pretrained_weights
            else spec.create_random_stages
        )
        self.trunks = nn.ModuleList(nn.Sequential(*create_stages()) for _ in self.tasks)

    def forward(self, inputs: Tensor, task_index: int) -> Tensor:
        return self.apply_head(self.trunks[task_index](self.preprocess_images(inputs)), task_index)


class Finetune(SingleTask):
    """An independent network for each task, initialised with the pretrained weights."""

    default_schedule = TrainingSchedule(
        epoch_count=15, min_step_count=300, learning_rate=1e-3, halving_epochs=None
    )
    uses_pretrained_weights = True


class SharedTrunk(ConvNetwork):
    """One randomly initialised trunk for all tasks: O-MTL in the ADMTL paper."""

    has_shared_parameters = True

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        self.trunk = nn.Sequential(*spec.create_random_stages())

    def forward(self, inputs: Tensor, task_index: int) -> Tensor:
        return self.apply_head(self.trunk(self.preprocess_images(inputs)), task_index)

    def compute_training_logits(self, task_inputs: Sequence[Tensor]) -> list[Tensor]:
        # With one joint batch, the batch statistics match the running statistics of prediction.
        joint_maps = self.trunk(self.preprocess_images(torch.cat(list(task_inputs))))
        task_maps = joint_maps.split([len(inputs) for inputs in task_inputs])
        return [
            self.apply_head(feature_maps, task_index)
            for task_index, feature_maps in enumerate(task_maps)
        ]


class TaskSpecificTrunk(ConvNetwork):
    """One randomly initialised trunk, which each task runs with modified weights.

    The modifications shift the input distribution of every layer, so `statistics` holds separate
    batch-norm statistics for each task.
    """

    has_shared_parameters = True

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        self.trunk = nn.Sequential(*spec.create_random_stages())
        self.statistics = nn.ModuleList(copy_to_buffers(self.trunk.buffers()) for _ in self.tasks)

    def compute_task_weights(self, task_index: int) -> dict[str, Tensor]:
        """Return the tensors that replace the trunk's tensors of the same names for this task."""
        return {}

    def run_trunk(
        self, images: Tensor, task_index: int, overrides: Mapping[str, Tensor] | None = None
    ) -> Tensor:
        """Return the task's feature maps. `overrides` defaults to `compute_task_weights`."""
        # functional_call temporarily replaces the trunk's tensors, so it is not thread-safe.
        with _FUNCTIONAL_CALL_LOCK:
            buffer_names = (name for name, _ in self.trunk.named_buffers())
            buffers = dict(zip(buffer_names, self.statistics[task_index].buffers(), strict=True))
            state = {**buffers, **(overrides or self.compute_task_weights(task_index))}
            feature_maps: Tensor = functional_call(self.trunk, state, images)
        return feature_maps

    def forward(self, inputs: Tensor, task_index: int) -> Tensor:
        feature_maps = self.run_trunk(self.preprocess_images(inputs), task_index)
        return self.apply_head(feature_maps, task_index)


def copy_to_buffers(tensors: Iterable[Tensor]) -> nn.Module:
    """Return a module whose buffers are copies of `tensors`, named by index."""
    module = nn.Module()
    for index, tensor in enumerate(tensors):
        module.register_buffer(str(index), tensor.clone())
    return module


def get_conv_weights(trunk: nn.Module) -> dict[str, Tensor]:
    """Return the weight of each convolution in `trunk`, by parameter name."""
    return {
        f"{name}.weight": layer.weight
        for name, layer in trunk.named_modules()
        if isinstance(layer, nn.Conv2d)
    }
