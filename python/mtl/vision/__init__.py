"""Multi-task image classification, for tasks with different label sets."""

from typing import TYPE_CHECKING, Any

from mtl.errors import require_extra

with require_extra("vision"):
    from mtl.vision.checkpoints import Checkpoints
    from mtl.vision.comparison import Trial, compare, split
    from mtl.vision.datasets import find_images, list_tasks
    from mtl.vision.fitting import fit
    from mtl.vision.methods import METHODS
    from mtl.vision.model import Model, Prediction, Score, load

if TYPE_CHECKING:
    from mtl.vision.plots import draw_losses, draw_masks

__all__ = [
    "METHODS",
    "Checkpoints",
    "Model",
    "Prediction",
    "Score",
    "Trial",
    "compare",
    "draw_losses",
    "draw_masks",
    "find_images",
    "fit",
    "list_tasks",
    "load",
    "split",
]


def __getattr__(name: str) -> Any:
    # The plotting functions are imported lazily, because matplotlib is slow to import.
    if name in ("draw_losses", "draw_masks"):
        from mtl.vision import plots

        return getattr(plots, name)
    raise AttributeError(f"module 'mtl.vision' has no attribute {name!r}")
