"""Plots of the learned masks and of the training losses."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from mtl.argument_validation import check_integer
from mtl.atomic_write import PathLike, check_writable
from mtl.errors import MtlError
from mtl.figures import (
    PALETTE,
    create_figure,
    get_image_format,
    save_figure,
    truncate_label,
    use_style,
)
from mtl.vision.datasets import ImagePaths, find_images
from mtl.vision.images import read_images
from mtl.vision.model import Model

_MAX_ROW_COUNT = 200


class _MaskRow(NamedTuple):
    task_name: str
    image_path: Path


def check_plot_path(path: PathLike, input_paths: Sequence[PathLike] = ()) -> None:
    """Raise MtlError unless `path` has a plot extension, is writable and is not an input."""
    get_image_format(path)
    check_writable(path, inputs=input_paths)


def draw_masks(
    model: Model, images: Mapping[str, ImagePaths], path: PathLike, samples: int = 3
) -> None:
    """Plot each task's masks over sample images, with a row per image and a column per stage.

    Brighter regions have a higher weight on the features of the frozen backbone.

    Args:
        model: A model whose method has masks, such as `auto` or `admtl`.
        images: A mapping from task name to image files or directories.
        path: The output file. Its extension selects PNG, JPEG, SVG or PDF.
        samples: The number of images per task. The plot can have at most 200 rows.

    Raises:
        MtlError: If the model has no masks or no such task, `samples` is out of range, there is no
            readable image, or `path` cannot be written.

    Example:
        >>> from PIL import Image
        >>> import mtl
        >>> for colour in ("blue", "red"):
        ...     Image.new("RGB", (32, 32), colour).save(f"{colour}.png")
        >>> tasks = {"colour": {"blue": "blue.png", "red": "red.png"}}
        >>> model = mtl.vision.fit(tasks, backbone="resnet18", epochs=2)
        >>> mtl.vision.draw_masks(model, {"colour": "red.png"}, "masks.svg")
    """
    sample_count = check_integer("samples", samples, 1, _MAX_ROW_COUNT // max(len(images), 1))
    task_paths = {task_name: find_images(sources) for task_name, sources in images.items()}
    check_plot_path(path, [image_path for paths in task_paths.values() for image_path in paths])
    rows = [
        _MaskRow(task_name, image_path)
        for task_name, paths in task_paths.items()
        for image_path in paths[:: max(len(paths) // sample_count, 1)][:sample_count]
    ]
    if not rows:
        raise MtlError("images contains no image files, expected at least 1")
    pixels = read_images([row.image_path for row in rows], model.size)
    rgb_images = pixels.permute(0, 2, 3, 1).numpy() / 255
    row_masks = [model.masks(row.task_name, row.image_path) for row in rows]
    column_count = 1 + len(row_masks[0])
    with _open_figure(path, 1.7 * column_count, 1.7 * len(rows) + 0.3) as figure:
        grid = figure.subplots(len(rows), column_count, squeeze=False)
        for row_axes, row, image, masks in zip(grid, rows, rgb_images, row_masks, strict=True):
            row_axes[0].set_ylabel(truncate_label(row.task_name))
            row_axes[0].imshow(image)
            for axes, mask in zip(row_axes[1:], masks, strict=True):
                # The image is lightened so that the mask stays visible over dark objects.
                axes.imshow(0.4 + 0.6 * image, extent=(0, 1, 0, 1))
                opacity = 1 - (mask / max(float(abs(mask).max()), 1e-12)).clip(0, 1)
                axes.imshow(opacity[..., None] * [0, 0, 0.2, 0.9], extent=(0, 1, 0, 1))
        for axes in grid.flat:
            axes.set(xticks=[], yticks=[])
        for column_index, axes in enumerate(grid[0]):
            axes.set_title(f"stage {column_index}" if column_index else "image", fontsize="medium")


def draw_losses(models: Sequence[Model], path: PathLike) -> None:
    """Plot the training loss by epoch, with a subplot per task and a line per model.

    Args:
        models: The models to plot.
        path: The output file. Its extension selects PNG, JPEG, SVG or PDF.

    Raises:
        MtlError: If `models` is empty or `path` cannot be written.

    Example:
        >>> from PIL import Image
        >>> import mtl
        >>> for colour in ("blue", "red"):
        ...     Image.new("RGB", (32, 32), colour).save(f"{colour}.png")
        >>> tasks = {"colour": {"blue": "blue.png", "red": "red.png"}}
        >>> model = mtl.vision.fit(tasks, "probe", "resnet18", epochs=5)
        >>> mtl.vision.draw_losses([model], "losses.svg")
    """
    check_plot_path(path)
    task_names = list(dict.fromkeys(task_name for model in models for task_name in model.classes))
    if not task_names:
        raise MtlError("models is empty, expected at least 1 model")
    column_count = min(len(task_names), 3)
    row_count = math.ceil(len(task_names) / column_count)
    with _open_figure(path, 4.5 * column_count, 3.5 * row_count) as figure:
        for subplot_number, task_name in enumerate(task_names, 1):
            axes = figure.add_subplot(row_count, column_count, subplot_number)
            for model_index, model in enumerate(models):
                losses = model.losses.get(task_name, [])
                line_format = ".-" if model_index < len(PALETTE) else ".--"
                axes.plot(range(1, len(losses) + 1), losses, line_format, label=model.method)
            axes.set(title=truncate_label(task_name), xlabel="epoch", ylabel="cross-entropy")
        figure.axes[0].legend()


@contextmanager
def _open_figure(path: PathLike, width: float, height: float) -> Iterator[Figure]:
    """Yield a new figure, and save it to `path` at the end of the block."""
    with use_style():
        figure = create_figure(width, height)
        yield figure
        save_figure(figure, path)
