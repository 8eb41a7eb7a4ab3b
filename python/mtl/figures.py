"""The shared Matplotlib style, and the creation and saving of figures."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure

from mtl.atomic_write import PathLike, replace_atomically
from mtl.errors import MtlError

PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#6a4c93", "#8c6d31")
"""Six colours of the colour-blind-safe Okabe-Ito palette, and two additional colours."""
TEXT_COLOUR, MUTED_COLOUR, FAINT_COLOUR = "#1f2933", "#66727f", "#c5ccd3"

_IMAGE_FORMATS = ("png", "jpg", "jpeg", "svg", "pdf")
_STYLE: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.edgecolor": FAINT_COLOUR,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.labelcolor": MUTED_COLOUR,
    "axes.prop_cycle": f"cycler(color={PALETTE})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "date.converter": "concise",
    "font.sans-serif": ["Arial", "Liberation Sans", "Helvetica", "DejaVu Sans"],
    "font.size": 9.5,
    "grid.color": "#edf0f2",
    "legend.frameon": False,
    "lines.linewidth": 1.5,
    "savefig.dpi": 150,
    # Write text elements, so that the viewer's fonts render scripts that Matplotlib's fonts lack.
    "svg.fonttype": "none",
    "svg.hashsalt": "mtl",
    "text.color": TEXT_COLOUR,
    # Otherwise a column named "$ per kWh in $" is parsed as mathtext.
    "text.parse_math": False,
    "xtick.color": FAINT_COLOUR,
    "xtick.labelcolor": MUTED_COLOUR,
    "ytick.color": FAINT_COLOUR,
    "ytick.labelcolor": MUTED_COLOUR,
}


@contextmanager
def use_style() -> Iterator[None]:
    """Apply the package's style within the block, and restore the caller's rcParams afterwards."""
    with matplotlib.style.context(_STYLE, after_reset=True):
        yield


def create_figure(width: float, height: float) -> Figure:
    """Return a figure of `width` by `height` inches, without a GUI backend or pyplot state."""
    return Figure(figsize=(width, height), layout="constrained")


def truncate_label(text: str, max_length: int = 28) -> str:
    """Return `text` as one line of at most `max_length` characters, eliding its middle."""
    text = "".join(char if char.isprintable() else " " for char in text)
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}…{text[-((max_length - 1) // 2) :]}"


def render_svg(figure: Figure) -> str:
    """Return `figure` as a deterministic SVG document."""
    buffer = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does")
        figure.savefig(
            buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return buffer.getvalue()


def get_image_format(path: PathLike) -> str:
    """Return the image format that the extension of `path` selects."""
    image_format = Path(path).suffix.lower().removeprefix(".")
    if image_format not in _IMAGE_FORMATS:
        raise MtlError(
            f"cannot write an image to {path}: expected a name that ends in "
            f".{', .'.join(_IMAGE_FORMATS)}"
        )
    return image_format


def save_figure(figure: Figure, path: PathLike) -> None:
    """Write `figure` to `path` atomically."""
    image_format = get_image_format(path)
    with replace_atomically(path) as temporary_path:
        if image_format == "svg":
            temporary_path.write_text(render_svg(figure), encoding="utf-8")
        else:
            figure.savefig(temporary_path, format=image_format)
