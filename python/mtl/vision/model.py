"""A trained model of several image classification tasks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from mtl import model_file
from mtl.argument_validation import check_integer
from mtl.atomic_write import PathLike
from mtl.errors import MtlError
from mtl.vision.datasets import (
    ImagePaths,
    TaskSources,
    flatten_paths,
    list_tasks,
    normalize_unicode,
    to_path_list,
)
from mtl.vision.devices import list_devices, move_to_device, resolve_device, use_full_precision
from mtl.vision.images import read_images
from mtl.vision.progress import ProgressReporter, ignore_progress
from mtl.vision.storage import (
    FORMAT_VERSION,
    ModelContents,
    deserialize_network,
    serialize_network,
)

_MIN_DECODING_CHUNK_SIZE = 256


class Prediction(NamedTuple):
    """The most probable class of an image, and its probability."""

    label: str
    probability: float


class Score(NamedTuple):
    """The result of `Model.evaluate` for one task.

    Attributes:
        images: The number of images.
        accuracy: The fraction classified correctly, or None if there were no images.
    """

    images: int
    accuracy: float | None


class Model:
    """A trained image classifier for one or more tasks, returned by `fit` and `load`.

    It contains all of its weights, including those of the backbone, and it can be pickled.
    """

    def __init__(self, contents: ModelContents) -> None:
        self._contents = contents
        self._network = contents.network.eval()

    def __repr__(self) -> str:
        return f"<mtl.vision.Model {self.method} on {self.backbone}, tasks {[*self.classes]}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the header and arrays of the model file, which contain no internal class names."""
        header, arrays = serialize_network(self._contents)
        return _unpickle_model, (FORMAT_VERSION, header, arrays, str(self._network.device))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load a pickle of release 0.1 or 0.2, which holds the network as a tree of modules.

        Those modules have outdated attributes, so the network is rebuilt from their tensors.
        """
        network = state["_network"]
        header, arrays = serialize_network(
            ModelContents(state["_method"], network, state["_losses"])
        )
        vars(self).update(vars(_build_model(header, arrays, network.device, "the pickle")))

    @property
    def method(self) -> str:
        """The name of the training method."""
        return self._contents.method

    @property
    def backbone(self) -> str:
        """The timm name of the backbone architecture."""
        return self._network.backbone.name

    @property
    def size(self) -> int:
        """The side in pixels of the square to which each image is resized."""
        return self._network.backbone.size

    @property
    def classes(self) -> dict[str, list[str]]:
        """The class names of each task."""
        return {task.name: list(task.classes) for task in self._network.tasks}

    @property
    def losses(self) -> dict[str, list[float]]:
        """The mean training loss of each task in each epoch."""
        return {
            task.name: [epoch_losses[task_index] for epoch_losses in self._contents.loss_history]
            for task_index, task in enumerate(self._network.tasks)
        }

    def predict(
        self,
        paths: ImagePaths,
        task: str | None = None,
        *,
        batch_size: int = 16,
        progress: ProgressReporter = ignore_progress,
    ) -> list[Prediction]:
        """Predict the most probable class of each image.

        Args:
            paths: One or more image files.
            task: The name of the task. It may be omitted if the model has only one.
            batch_size: The number of images per forward pass, from 1 to 4,096.
            progress: A callback that receives an activity name, a completed count and a total.

        Returns:
            One `(label, probability)` pair per image, in the order of `paths`.

        Raises:
            MtlError: If `task` or `batch_size` is invalid, or an image cannot be read.

        Example:
            >>> from PIL import Image
            >>> import mtl
            >>> for colour in ("blue", "red"):
            ...     Image.new("RGB", (32, 32), colour).save(f"{colour}.png")
            >>> tasks = {"colour": {"blue": "blue.png", "red": "red.png"}}
            >>> model = mtl.vision.fit(tasks, backbone="resnet18", epochs=2)
            >>> [prediction.label for prediction in model.predict(["red.png", "blue.png"])]
            ['red', 'blue']
        """
        classes = self._network.tasks[self._get_task_index(task)].classes
        probabilities = self.probabilities(paths, task, batch_size=batch_size, progress=progress)
        return [Prediction(classes[row.argmax()], float(row.max())) for row in probabilities]

    @torch.no_grad()
    def probabilities(
        self,
        paths: ImagePaths,
        task: str | None = None,
        *,
        batch_size: int = 16,
        progress: ProgressReporter = ignore_progress,
    ) -> NDArray[np.float32]:
        """Predict the probability of every class for each image.

        Args:
            paths: One or more image files.
            task: The name of the task. It may be omitted if the model has only one.
            batch_size: The number of images per forward pass, from 1 to 4,096.
            progress: A callback that receives an activity name, a completed count and a total.

        Returns:
            An array with a row per image and a column per class, in the order of `classes[task]`.

        Raises:
            MtlError: If `task` or `batch_size` is invalid, or an image cannot be read.

        Example:
            >>> from PIL import Image
            >>> import mtl
            >>> for colour in ("blue", "red"):
            ...     Image.new("RGB", (32, 32), colour).save(f"{colour}.png")
            >>> tasks = {"colour": {"blue": "blue.png", "red": "red.png"}}
            >>> model = mtl.vision.fit(tasks, backbone="resnet18", epochs=2)
            >>> model.probabilities("red.png").shape
            (1, 2)
        """
        network, task_index = self._network, self._get_task_index(task)
        image_paths = to_path_list(paths)
        batch_size = check_integer("batch_size", batch_size, 1, 4096)
        class_count = len(network.tasks[task_index].classes)
        probabilities = np.empty((len(image_paths), class_count), np.float32)
        chunk_size = max(batch_size, _MIN_DECODING_CHUNK_SIZE)
        start = 0
        while start < len(image_paths):
            images = read_images(
                image_paths[start : start + chunk_size],
                self.size,
                min_bit_depth=network.tasks[task_index].depth,
            )
            for batch in torch.split(images, batch_size):
                with use_full_precision(network.device):
                    logits = network(network.encode_images(batch.to(network.device)), task_index)
                probabilities[start : start + len(batch)] = logits.softmax(1).cpu().numpy()
                start += len(batch)
                progress("labelling", start, len(image_paths))
        if not np.isfinite(probabilities).all():
            raise MtlError(
                "the predicted probabilities are not finite, because the model's weights cause an "
                "overflow. Refit the model"
            )
        return probabilities

    def evaluate(
        self, tasks: TaskSources, *, progress: ProgressReporter = ignore_progress
    ) -> dict[str, Score]:
        """Compute the accuracy of each task on labelled images.

        Args:
            tasks: The labelled images, in the format that `fit` accepts.
            progress: A callback that receives an activity name, a completed count and a total.

        Returns:
            The image count and accuracy by task name.

        Raises:
            MtlError: If a task or class is not in the model, or an image cannot be read.

        Example:
            >>> from PIL import Image
            >>> import mtl
            >>> for colour in ("blue", "red"):
            ...     Image.new("RGB", (32, 32), colour).save(f"{colour}.png")
            >>> tasks = {"colour": {"blue": "blue.png", "red": "red.png"}}
            >>> model = mtl.vision.fit(tasks, backbone="resnet18", epochs=2)
            >>> model.evaluate(tasks)
            {'colour': Score(images=2, accuracy=1.0)}
        """
        scores = {}
        for task_name, class_files in list_tasks(tasks).items():
            known_classes = self._network.tasks[self._get_task_index(task_name)].classes
            if unknown_classes := [name for name in class_files if name not in known_classes]:
                raise MtlError(
                    f'task "{task_name}" was not trained on class "{unknown_classes[0]}", '
                    f"expected one of {', '.join(known_classes)}"
                )
            paths = flatten_paths({task_name: class_files})
            true_labels = (label for label, class_paths in class_files.items() for _ in class_paths)
            predictions = self.predict(paths, task_name, progress=progress)
            correct_count = sum(
                prediction.label == true_label
                for prediction, true_label in zip(predictions, true_labels, strict=True)
            )
            scores[task_name] = Score(len(paths), correct_count / len(paths) if paths else None)
        return scores

    @torch.no_grad()
    def masks(
        self, task: str | None = None, image: PathLike | None = None
    ) -> list[NDArray[np.float32]]:
        """Return the task's weight for each position of the frozen feature maps.

        Args:
            task: The name of the task. It may be omitted if the model has only one.
            image: An image file. With a transformer backbone, the last mask is then multiplied by
                the attention weights for this image.

        Returns:
            One two-dimensional array per stage.

        Raises:
            MtlError: If the method has no masks, `task` is invalid, or `image` cannot be read.

        Example:
            >>> from PIL import Image
            >>> import mtl
            >>> for colour in ("blue", "red"):
            ...     Image.new("RGB", (32, 32), colour).save(f"{colour}.png")
            >>> tasks = {"colour": {"blue": "blue.png", "red": "red.png"}}
            >>> model = mtl.vision.fit(tasks, backbone="resnet18", epochs=2)
            >>> model.masks("colour")[-1].shape
            (4, 4)
        """
        network, task_index = self._network, self._get_task_index(task)
        if not (masks := network.compute_masks(task_index)):
            raise MtlError(f'method "{self.method}" has no masks. Fit a model with auto or admtl')
        if image is not None:
            pixels = read_images([image], self.size, min_bit_depth=network.tasks[task_index].depth)
            masks = network.compute_image_masks(pixels.to(network.device), task_index)
        return [mask.cpu().numpy() for mask in masks]

    def count_parameters(self, *, trained: bool = False) -> int:
        """Count the parameters of the model.

        Args:
            trained: Whether to exclude the frozen parameters.

        Returns:
            The number of scalar parameters.

        Example:
            >>> from PIL import Image
            >>> import mtl
            >>> for colour in ("blue", "red"):
            ...     Image.new("RGB", (32, 32), colour).save(f"{colour}.png")
            >>> tasks = {"colour": {"blue": "blue.png", "red": "red.png"}}
            >>> model = mtl.vision.fit(tasks, backbone="resnet18", epochs=2)
            >>> model.count_parameters() - model.count_parameters(trained=True)
            11176512
        """
        return self._network.count_parameters(trainable_only=trained)

    @torch.no_grad()
    def count_flops(self) -> int:
        """Count the floating-point operations that classify one image for the first task.

        Returns:
            The number of multiplications and additions.

        Example:
            >>> from PIL import Image
            >>> import mtl
            >>> for colour in ("blue", "red"):
            ...     Image.new("RGB", (32, 32), colour).save(f"{colour}.png")
            >>> tasks = {"colour": {"blue": "blue.png", "red": "red.png"}}
            >>> model = mtl.vision.fit(tasks, backbone="resnet18", epochs=2)
            >>> print(f"{model.count_flops() / 1e9:.1f} GFLOPs")
            1.7 GFLOPs
        """
        black_image = torch.zeros(1, 3, self.size, self.size, device=self._network.device)
        # FlopCounterMode does not count the fused attention kernel on a CPU.
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            self._network(self._network.encode_images(black_image), 0)
        return int(counter.get_total_flops())

    def save(self, path: PathLike) -> None:
        """Write the model atomically to one safetensors file.

        Args:
            path: The output file.

        Raises:
            MtlError: If `path` cannot be written.

        Example:
            >>> from PIL import Image
            >>> import mtl
            >>> for colour in ("blue", "red"):
            ...     Image.new("RGB", (32, 32), colour).save(f"{colour}.png")
            >>> tasks = {"colour": {"blue": "blue.png", "red": "red.png"}}
            >>> model = mtl.vision.fit(tasks, backbone="resnet18", epochs=2)
            >>> model.save("colour.mtl")
        """
        header, arrays = serialize_network(self._contents)
        model_file.write_model_file(path, "vision", FORMAT_VERSION, header, arrays)

    def _get_task_index(self, task_name: str | None) -> int:
        task_names = [task.name for task in self._network.tasks]
        if task_name is None and len(task_names) == 1:
            return 0
        if isinstance(task_name, str) and normalize_unicode(task_name) in task_names:
            return task_names.index(normalize_unicode(task_name))
        received = "none" if task_name is None else f'"{task_name}"'
        raise MtlError(f"task (--task) must be one of {', '.join(task_names)}, got {received}")


def load(path: PathLike, *, device: str = "auto") -> Model:
    """Load a saved model, without downloading anything or executing code from the file.

    Args:
        path: A file that `Model.save` wrote.
        device: `cpu`, `cuda`, `cuda:N`, `mps`, or `auto` for the fastest available device.

    Returns:
        The model, on `device`.

    Raises:
        MtlError: If `device` is unavailable, or the file is missing, corrupt, not a vision model or
            in a newer format.

    Example:
        >>> from PIL import Image
        >>> import mtl
        >>> for colour in ("blue", "red"):
        ...     Image.new("RGB", (32, 32), colour).save(f"{colour}.png")
        >>> tasks = {"colour": {"blue": "blue.png", "red": "red.png"}}
        >>> model = mtl.vision.fit(tasks, backbone="resnet18", epochs=2)
        >>> model.save("colour.mtl")
        >>> mtl.vision.load("colour.mtl").classes
        {'colour': ['blue', 'red']}
    """
    torch_device = resolve_device(device)
    header, arrays = model_file.read_model_file(path, "vision", FORMAT_VERSION)
    return _build_model(header, arrays, torch_device, path)


def _build_model(
    header: Mapping[str, Any],
    arrays: model_file.Arrays,
    device: torch.device,
    source_name: PathLike,
) -> Model:
    contents = deserialize_network(header, arrays, source_name)
    move_to_device(contents.network, device)
    return Model(contents)


# Pickles store the module, name and arguments of this function, so they must not change.
def _unpickle_model(
    format_version: int, header: Mapping[str, Any], arrays: model_file.Arrays, device_name: str
) -> Model:
    """Rebuild a pickled model on `device_name`, or on the CPU if that device is unavailable."""
    if format_version > FORMAT_VERSION:
        raise MtlError(
            f"the pickle has format version {format_version}, expected at most {FORMAT_VERSION}. "
            "Upgrade fuzzy-mtl"
        )
    # Out-of-band pickle buffers can be read-only, for which `torch.from_numpy` emits a warning.
    arrays = {name: np.require(array, requirements="W") for name, array in arrays.items()}
    # Torch adds an index to the name of the MPS device, and `list_devices` does not.
    is_available = device_name.replace("mps:0", "mps") in list_devices()
    device = torch.device(device_name if is_available else "cpu")
    return _build_model(header, arrays, device, "the pickle")
