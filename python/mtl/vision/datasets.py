"""Discovery of the classes and image files of each task."""

import os
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal

from mtl.atomic_write import PathLike
from mtl.errors import MtlError, MtlWarning

type ImagePaths = PathLike | Iterable[PathLike]
type TaskSource = PathLike | Mapping[str, ImagePaths]
"""A directory with one subdirectory per class, or a mapping from class name to image files."""
type TaskSources = Mapping[str, TaskSource]
type ClassFiles = dict[str, list[Path]]
"""The image files of one task, by class name."""
type TaskFiles = dict[str, ClassFiles]
"""The image files by task name and class name."""

# HEIC cannot be decoded. It is listed so that such files cause an error instead of being skipped.
_IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif"),
}
_SYSTEM_FILE_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}


def list_tasks(tasks: TaskSources) -> TaskFiles:
    """List the image files of each task by class.

    Hidden and system files are ignored. Other files that are not images, and classes without
    images, are skipped with an `MtlWarning`.

    Args:
        tasks: A mapping from task name to either a directory with one subdirectory per class, or a
            mapping from class name to image files.

    Returns:
        The paths by task name and class name, with the classes sorted by name.

    Raises:
        MtlError: If `tasks` is empty, a name is invalid or duplicated, or a path cannot be opened.

    Example:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> import mtl
        >>> for colour in ("red", "blue"):
        ...     Path("photos", colour).mkdir(parents=True)
        ...     Image.new("RGB", (32, 32), colour).save(f"photos/{colour}/1.png")
        >>> list(mtl.vision.list_tasks({"colour": "photos"})["colour"])
        ['blue', 'red']
    """
    if not isinstance(tasks, Mapping) or not tasks:
        received = "an empty mapping" if isinstance(tasks, Mapping) else type(tasks).__name__
        raise MtlError(
            'tasks must be a mapping with at least one task, such as {"name": "directory"}, '
            f"got {received}"
        )
    task_files: TaskFiles = {}
    for raw_name, source in tasks.items():
        task_name = _parse_name(raw_name, "task")
        if task_name in task_files:
            raise MtlError(f'tasks contains the name "{task_name}" twice, expected unique names')
        task_files[task_name] = _list_classes(task_name, source)
    return task_files


def flatten_paths(task_files: TaskFiles) -> list[Path]:
    """Return all paths, ordered by task and then by class."""
    return [
        path
        for class_files in task_files.values()
        for paths in class_files.values()
        for path in paths
    ]


def find_images(paths: ImagePaths) -> list[Path]:
    """Expand each directory in `paths` to the image files below it, recursively.

    Args:
        paths: One or more image files or directories.

    Returns:
        The image files in the order of `paths`, sorted by name within each directory.

    Raises:
        MtlError: If a path does not exist or a directory contains no images.

    Example:
        >>> from PIL import Image
        >>> import mtl
        >>> Image.new("RGB", (32, 32), "red").save("red.png")
        >>> [path.name for path in mtl.vision.find_images(".")]
        ['red.png']
    """
    image_paths = []
    for path in to_path_list(paths):
        if not os.path.exists(path):
            raise MtlError(f"cannot open {path}: no such file or directory")
        expanded_paths = _filter_images(_walk_directory(path)) if path.is_dir() else [path]
        if not expanded_paths:
            raise MtlError(f"directory {path} contains no images, expected at least 1")
        image_paths += expanded_paths
    return image_paths


def to_path_list(paths: ImagePaths) -> list[Path]:
    """Convert one path or an iterable of paths to a list."""
    try:
        return [Path(paths)] if isinstance(paths, str | os.PathLike) else [*map(Path, paths)]
    except TypeError as error:
        raise MtlError(f"images must be specified as file paths: {error}") from error


def normalize_unicode(name: str) -> str:
    """Return `name` in NFC. macOS stores file names decomposed, and Linux stores them as typed."""
    return unicodedata.normalize("NFC", name)


def _parse_name(name: object, kind: Literal["task", "class"]) -> str:
    if not isinstance(name, str) or not name:
        raise MtlError(f"a {kind} name must be a non-empty string, got {name!r}")
    return normalize_unicode(name)


def _list_classes(task_name: str, source: TaskSource) -> ClassFiles:
    if isinstance(source, Mapping):
        raw_class_files = {raw_name: find_images(paths) for raw_name, paths in source.items()}
    elif isinstance(source, str | os.PathLike):
        raw_class_files = _scan_task_directory(task_name, Path(source))
    else:
        raise MtlError(
            f'task "{task_name}" must be a directory or a mapping from class name to image files, '
            f"got {type(source).__name__}"
        )
    class_files: ClassFiles = {}
    for raw_name, paths in raw_class_files.items():
        if paths:
            class_files.setdefault(_parse_name(raw_name, "class"), []).extend(paths)
        else:
            _emit_warning(f'skipped class "{raw_name}" of task "{task_name}", which has no images')
    return dict(sorted(class_files.items()))


def _scan_task_directory(task_name: str, directory: Path) -> ClassFiles:
    entries = _list_visible_entries(directory)
    class_files = {entry.name: [*_walk_directory(entry)] for entry in entries if entry.is_dir()}
    if not class_files:
        raise MtlError(
            f'directory {directory} of task "{task_name}" has no subdirectories, expected one per '
            "class"
        )
    if unlabelled_paths := [
        entry for entry in entries if entry.name not in class_files and _has_image_suffix(entry)
    ]:
        _emit_warning(
            f"skipped {len(unlabelled_paths)} image(s) outside the class subdirectories, such as "
            f"{unlabelled_paths[0]}"
        )
    image_paths = set(_filter_images(path for paths in class_files.values() for path in paths))
    if image_paths and all(path.parent.parent != directory for path in image_paths):
        _emit_warning(
            f'the classes of task "{task_name}" ({", ".join(class_files)}) have all their images '
            "in nested subdirectories. If those are the classes, pass a directory such as "
            f"{directory / min(class_files)} as a task"
        )
    return {
        class_name: [path for path in paths if path in image_paths]
        for class_name, paths in class_files.items()
    }


def _filter_images(file_paths: Iterable[Path]) -> list[Path]:
    """Return the paths that have an image extension, and warn about the others."""
    paths = list(file_paths)
    if skipped_paths := [path for path in paths if not _has_image_suffix(path)]:
        _emit_warning(
            f"skipped {len(skipped_paths)} file(s) without an image extension, such as "
            f"{skipped_paths[0]}"
        )
    return [path for path in paths if _has_image_suffix(path)]


def _has_image_suffix(path: Path) -> bool:
    return path.suffix.lower() in _IMAGE_SUFFIXES


def _walk_directory(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the files below `directory`, following symbolic links except those to an ancestor."""
    ancestors |= {directory.resolve()}
    for entry in _list_visible_entries(directory):
        if not entry.is_dir():
            yield entry
        elif not any(ancestor.is_relative_to(entry.resolve()) for ancestor in ancestors):
            yield from _walk_directory(entry, ancestors)


def _list_visible_entries(directory: Path) -> list[Path]:
    try:
        entries = sorted(directory.iterdir())
    except OSError as error:
        raise MtlError(f"cannot open directory {directory}: {error.strerror}") from error
    return [
        entry
        for entry in entries
        if not entry.name.startswith(".") and entry.name.lower() not in _SYSTEM_FILE_NAMES
    ]


def _emit_warning(message: str) -> None:
    warnings.warn(message, MtlWarning, stacklevel=2)
