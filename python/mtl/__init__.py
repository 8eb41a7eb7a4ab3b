"""Multi-task learning: fuzzy networks for fleets, gradient surgery, and image tasks."""

import importlib
from typing import TYPE_CHECKING, Any

from mtl import pickle_migration
from mtl.errors import MtlError, MtlWarning
from mtl.lazy_exports import build_lazy_getattr

if TYPE_CHECKING:
    from mtl._native import set_threads as set_threads
    from mtl._native import threads as threads
    from mtl.tabular.impact import uplift as uplift
    from mtl.tabular.inspection import Summary as Summary
    from mtl.tabular.io import read as read
    from mtl.tabular.model import Model as Model
    from mtl.tabular.model import fit as fit
    from mtl.tabular.model import load as load
    from mtl.tabular.model_selection import Assessment as Assessment
    from mtl.tabular.model_selection import Comparison as Comparison
    from mtl.tabular.model_selection import assess as assess
    from mtl.tabular.model_selection import backtest as backtest
    from mtl.tabular.model_selection import compare as compare
    from mtl.tabular.schema import Auto as Auto
    from mtl.tabular.schema import Descent as Descent

# Imports are lazy, so that tabular code never imports torch, and torch code never imports Polars.
_SUBMODULES = ("grey", "presets", "ray", "report", "sklearn", "surgery", "torch", "vision")
_EXPORTS = {
    "mtl._native": ("set_threads", "threads"),
    "mtl.tabular.impact": ("uplift",),
    "mtl.tabular.inspection": ("Summary",),
    "mtl.tabular.io": ("read",),
    "mtl.tabular.model": ("Model", "fit", "load"),
    "mtl.tabular.model_selection": ("Assessment", "Comparison", "assess", "backtest", "compare"),
    "mtl.tabular.schema": ("Auto", "Descent"),
}
_import_export = build_lazy_getattr(__name__, _EXPORTS)

__all__ = ["MtlError", "MtlWarning", *(name for names in _EXPORTS.values() for name in names)]

pickle_migration.install_finder()


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"mtl.{name}")
    if name == "__version__":
        return importlib.import_module("mtl._native").__version__
    return _import_export(name)


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBMODULES])
