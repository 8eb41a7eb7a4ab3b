"""The pairs of image tasks that the vision benchmarks use.

The data directory must contain amazon.zip, webcam.zip and dslr.zip (Office-31), caltech10.zip and
caltech101_20.zip. Each archive holds a directory of the same name with a subdirectory per class.
"""

import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from mtl.vision.datasets import TaskFiles, list_tasks


class TaskPair(NamedTuple):
    class_slices: dict[str, slice]
    """The classes to use from each data set, as a slice of the sorted class names."""
    max_images_per_class: int | None = None
    """The maximum number of training images in each class."""


class FileSplit(NamedTuple):
    training: TaskFiles
    test: TaskFiles


_OVERLAP = {"amazon": slice(0, 20), "webcam": slice(10, 31)}
_DISJOINT = {"caltech101_20": slice(None), "caltech10": slice(None)}
_MIXED = {"dslr": slice(None), "caltech10": slice(None)}
PAIRS = {
    "few": TaskPair(_OVERLAP, max_images_per_class=5),
    "overlap": TaskPair(_OVERLAP),
    "disjoint": TaskPair(_DISJOINT),
    "mixed": TaskPair(_MIXED),
    "mixed-few": TaskPair(_MIXED, max_images_per_class=3),
}


@contextmanager
def extract_archives(data_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory with the contents of the zip files in `data_directory`."""
    with tempfile.TemporaryDirectory() as directory:
        for path in data_directory.glob("*.zip"):
            with zipfile.ZipFile(path) as archive:
                archive.extractall(directory)
        yield Path(directory)


def split_pair(root: Path, pair_name: str, *, validation: bool = False) -> FileSplit:
    """Return the training and test files. With `validation`, both come from the training files."""
    class_slices, max_images_per_class = PAIRS[pair_name]
    training: TaskFiles = {task_name: {} for task_name in class_slices}
    test: TaskFiles = {task_name: {} for task_name in class_slices}
    task_files = list_tasks({task_name: root / task_name for task_name in class_slices})
    for task_name, class_files in task_files.items():
        for class_name, paths in list(class_files.items())[class_slices[task_name]]:
            training_paths, test_paths = _split_paths(paths)
            if validation:
                training_paths, test_paths = _split_paths(training_paths)
            training[task_name][class_name] = training_paths[:max_images_per_class]
            test[task_name][class_name] = test_paths
    return FileSplit(training, test)


def _split_paths(paths: list[Path]) -> tuple[list[Path], list[Path]]:
    """Return 70% of `paths` for training and 30% for testing."""
    test_paths = [path for index, path in enumerate(paths) if index % 10 in (2, 5, 8)]
    return [path for path in paths if path not in test_paths], test_paths
