"""The `fit` function, which reads the images, builds the network and trains it."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from mtl.atomic_write import PathLike
from mtl.errors import MtlError
from mtl.vision.backbone import load_backbone
from mtl.vision.checkpoints import Checkpoint, Checkpoints
from mtl.vision.datasets import TaskFiles, TaskSources, flatten_paths, list_tasks
from mtl.vision.devices import move_to_device, resolve_device
from mtl.vision.images import read_image_sets
from mtl.vision.methods import METHODS
from mtl.vision.methods.network import LabelledInputs, Network, NetworkSpec, Task
from mtl.vision.model import Model
from mtl.vision.progress import ProgressReporter, ignore_progress
from mtl.vision.settings import Settings, get_default_backbone
from mtl.vision.storage import ModelContents
from mtl.vision.training import seed_stream, train_network


class _TrainingSetup(NamedTuple):
    """The untrained network, and each task's images at the input size of its backbone."""

    network: Network
    datasets: list[LabelledInputs]


def fit(
    tasks: TaskSources,
    method: str = "auto",
    backbone: str | None = None,
    seed: int = 0,
    *,
    weights: PathLike | None = None,
    size: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    surgery: str | None = None,
    device: str = "auto",
    checkpoints: Checkpoints | PathLike | None = None,
    progress: ProgressReporter = ignore_progress,
) -> Model:
    """Train one model on all images of all `tasks`.

    Args:
        tasks: A mapping from task name to either a directory with one subdirectory per class, or a
            mapping from class name to image files.
        method: A key of `METHODS`.
        backbone: The timm name of the pretrained network. The default is DINOv2-base for `auto` and
            `probe`, and ResNet-18 for the other methods or if `weights` is set.
        seed: The seed of every random draw.
        weights: A local file with the backbone's weights, which replaces the download.
        size: The side in pixels of the square to which images are resized. The default depends on
            the backbone.
        epochs: The number of passes over the largest task. The default depends on the method.
        batch_size: The number of images per task and step. The default depends on the method.
        learning_rate: The initial learning rate of Adam. The default depends on the method.
        surgery: A method of `mtl.torch.Surgery`, applied to the parameters that tasks share.
        device: `cpu`, `cuda`, `cuda:N`, `mps`, or `auto` for the fastest available device.
        checkpoints: A directory for checkpoints, from which an identical call resumes.
        progress: A callback that receives an activity name, a completed count and a total count.

    Returns:
        The trained model.

    Raises:
        MtlError: If an argument is invalid, a task has fewer than two classes, an image or the
            backbone cannot be loaded, training diverges, or the device runs out of memory.

    Example:
        >>> from PIL import Image
        >>> import mtl
        >>> for colour in ("blue", "red"):
        ...     Image.new("RGB", (32, 32), colour).save(f"{colour}.png")
        >>> tasks = {"colour": {"blue": "blue.png", "red": "red.png"}}
        >>> mtl.vision.fit(tasks, backbone="resnet18", epochs=2)
        <mtl.vision.Model auto on resnet18, tasks ['colour']>
    """
    backbone = get_default_backbone(method, weights) if backbone is None else backbone
    settings = Settings(
        method, backbone, seed, weights, size, epochs, batch_size, learning_rate, surgery
    )
    torch_device = resolve_device(device)
    task_files = list_tasks(tasks)
    _check_class_counts(task_files)
    cuda_indices = range(torch.cuda.device_count()) if torch_device.type == "cuda" else []
    with torch.random.fork_rng(cuda_indices):
        seed_stream(settings.seed, 0)
        network, datasets = _set_up_training(settings, task_files, progress)
        checkpoint = _open_checkpoint(checkpoints, settings, network, datasets)
        move_to_device(network, torch_device)
        try:
            loss_history = train_network(network, datasets, settings, checkpoint, progress)
        except torch.OutOfMemoryError as error:
            raise MtlError(
                f"device {torch_device} ran out of memory. Lower batch_size or size"
            ) from error
    network.zero_grad()
    return Model(ModelContents(method, network, loss_history))


def _check_class_counts(task_files: TaskFiles) -> None:
    for task_name, class_files in task_files.items():
        if len(class_files) < 2:
            raise MtlError(
                f'task "{task_name}" must have images of at least 2 classes, got '
                f"{len(class_files)}. Put the images of each class in a separate subdirectory"
            )


def _set_up_training(
    settings: Settings, task_files: TaskFiles, progress: ProgressReporter
) -> _TrainingSetup:
    network_class = METHODS[settings.method]
    backbone, stages = load_backbone(
        settings.backbone,
        settings.size,
        settings.weights,
        pretrained=network_class.uses_pretrained_weights,
        require_sequential=network_class.requires_sequential_backbone,
    )
    task_paths = [flatten_paths({task_name: task_files[task_name]}) for task_name in task_files]
    image_sets = read_image_sets(task_paths, backbone.size, progress)
    tasks, datasets = [], []
    for (task_name, class_files), image_set in zip(task_files.items(), image_sets, strict=True):
        image_counts = [*map(len, class_files.values())]
        tasks.append(Task(task_name, [*class_files], image_counts, image_set.bit_depth))
        labels = torch.repeat_interleave(torch.tensor(image_counts))
        datasets.append(LabelledInputs(image_set.pixels, labels))
    spec = NetworkSpec(
        backbone,
        tasks,
        create_random_stages=backbone.create_random_stages,
        create_pretrained_stages=lambda: copy.deepcopy(stages),
    )
    return _TrainingSetup(network_class(spec), datasets)


def _open_checkpoint(
    checkpoints: Checkpoints | PathLike | None,
    settings: Settings,
    network: Network,
    datasets: Sequence[LabelledInputs],
) -> Checkpoint | None:
    if checkpoints is None:
        return None
    if not isinstance(checkpoints, Checkpoints):
        checkpoints = Checkpoints(checkpoints)
    # The digest covers the values of the weights, not their path, so the file may be moved.
    description = repr((replace(settings, weights=None), network.tasks))
    pixels = (dataset.inputs.permute(0, 2, 3, 1) for dataset in datasets)
    return checkpoints.open_checkpoint(description, [*network.state_dict().values(), *pixels])
