"""Comparison of methods on a held-out set of images."""

import hashlib
import time
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from mtl.errors import MtlError
from mtl.vision.datasets import TaskFiles, TaskSources, flatten_paths, list_tasks
from mtl.vision.fitting import fit
from mtl.vision.images import read_images
from mtl.vision.methods import METHODS
from mtl.vision.model import Model, Score
from mtl.vision.progress import ProgressReporter, ignore_progress
from mtl.vision.settings import check_method

_HASH_IMAGE_SIZE = 32


@dataclass(frozen=True)
class Trial:
    """The result of one method in `compare`.

    Attributes:
        model: The model, fitted on the training images.
        scores: The score of each task on the held-out images.
        seconds: The wall-clock time of `fit`.
    """

    model: Model
    scores: dict[str, Score]
    seconds: float


def split(
    tasks: TaskSources,
    holdout: float = 0.3,
    seed: int = 0,
    *,
    progress: ProgressReporter = ignore_progress,
) -> tuple[TaskFiles, TaskFiles]:
    """Split the images of each class into a training set and a held-out set.

    The assignment depends on a hash of the pixels, so duplicate images go to the same set. Every
    class keeps at least one training image.

    Args:
        tasks: The labelled images, in the format that `fit` accepts.
        holdout: The fraction of each class to hold out, strictly between 0 and 1.
        seed: The seed of the assignment.
        progress: A callback that receives an activity name, a completed count and a total count.

    Returns:
        The training files and the held-out files, each by task and class.

    Raises:
        MtlError: If `holdout` is out of range, `tasks` is invalid, or an image cannot be read.

    Example:
        >>> from PIL import Image
        >>> import mtl
        >>> for level in range(10):
        ...     Image.new("L", (32, 32), level).save(f"{level}.png")
        >>> training, held_out = mtl.vision.split({"shade": {"dark": "."}})
        >>> len(training["shade"]["dark"]), len(held_out["shade"]["dark"])
        (7, 3)
    """
    if not isinstance(holdout, Real) or not 0 < holdout < 1:
        raise MtlError(f"holdout must be between 0 and 1, such as 0.3 for 30%, got {holdout!r}")
    task_files = list_tasks(tasks)
    paths = flatten_paths(task_files)
    hashes = {
        path: hashlib.sha256(f"{seed}".encode() + image.numpy().tobytes()).digest()
        for path, image in zip(paths, read_images(paths, _HASH_IMAGE_SIZE, progress), strict=True)
    }
    training: TaskFiles = {task_name: {} for task_name in task_files}
    held_out: TaskFiles = {task_name: {} for task_name in task_files}
    is_held_out: dict[bytes, bool] = {}
    for task_name, class_files in task_files.items():
        for class_name, class_paths in class_files.items():
            _assign_holdout({hashes[path] for path in class_paths}, holdout, is_held_out)
            held_out_paths = [path for path in class_paths if is_held_out[hashes[path]]]
            training_paths = [path for path in class_paths if not is_held_out[hashes[path]]]
            training[task_name][class_name] = training_paths or held_out_paths
            if training_paths and held_out_paths:
                held_out[task_name][class_name] = held_out_paths
    return training, held_out


def _assign_holdout(hashes: set[bytes], holdout: float, is_held_out: dict[bytes, bool]) -> None:
    """Add to `is_held_out` each of a class's `hashes` that no earlier class has assigned."""
    target_count = min(int(holdout * len(hashes) + 0.5), len(hashes) - 1)
    remaining_count = target_count - sum(is_held_out.get(digest, False) for digest in hashes)
    for rank, digest in enumerate(sorted(hashes - is_held_out.keys())):
        is_held_out[digest] = rank < remaining_count


def compare(
    tasks: TaskSources,
    methods: Iterable[str] = ("auto", "admtl", "probe"),
    *,
    holdout: float = 0.3,
    seed: int = 0,
    surgery: str | None = None,
    progress: ProgressReporter = ignore_progress,
    **options: Any,
) -> list[Trial]:
    """Fit each method on the training set of one `split`, and score it on the held-out set.

    Args:
        tasks: The labelled images, in the format that `fit` accepts.
        methods: Keys of `METHODS`.
        holdout: The fraction of each class to hold out, strictly between 0 and 1.
        seed: The seed of the split and of every fit.
        surgery: A gradient surgery method, applied to the `methods` that have shared parameters.
        progress: A callback that receives an activity name, a completed count and a total count.
        **options: Further keyword arguments of `fit`.

    Returns:
        One `Trial` per method, in the order of `methods`.

    Raises:
        MtlError: If a method is unknown, or if `split` or `fit` rejects its arguments.

    Example:
        >>> from PIL import Image
        >>> import mtl
        >>> files = {"blue": ["blue.png", "navy.png"], "red": ["red.png", "maroon.png"]}
        >>> for colour in ("blue", "navy", "red", "maroon"):
        ...     Image.new("RGB", (32, 32), colour).save(f"{colour}.png")
        >>> trials = mtl.vision.compare(
        ...     {"colour": files}, ["auto", "probe"], backbone="resnet18", epochs=2
        ... )
        >>> [(trial.model.method, trial.scores["colour"].images) for trial in trials]
        [('auto', 2), ('probe', 2)]
    """
    method_names = [methods] if isinstance(methods, str) else list(methods)
    for method in method_names:
        check_method(method)
    # If no method has shared parameters, all receive `surgery`, so that `fit` raises the error.
    methods_with_surgery = [
        method for method in method_names if METHODS[method].has_shared_parameters
    ] or method_names
    training, held_out = split(tasks, holdout, seed, progress=progress)

    def run_trial(method: str) -> Trial:
        def report_progress(activity: str, completed_count: int, total_count: int) -> None:
            progress(f"{method}: {activity}", completed_count, total_count)

        method_surgery = surgery if method in methods_with_surgery else None
        start_time = time.perf_counter()
        model = fit(
            training, method, seed=seed, surgery=method_surgery, progress=report_progress, **options
        )
        seconds = time.perf_counter() - start_time
        return Trial(model, model.evaluate(held_out, progress=report_progress), seconds)

    return [run_trial(method) for method in method_names]
