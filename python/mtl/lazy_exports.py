"""Package exports that are imported on first use (PEP 562)."""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any


def build_lazy_getattr(
    package_name: str, exports: Mapping[str, Sequence[str]]
) -> Callable[[str], Any]:
    """Return a `__getattr__` for a package, given the names that it `exports` from each module."""
    module_by_name = {name: module for module, names in exports.items() for name in names}

    def import_export(name: str) -> Any:
        if name not in module_by_name:
            raise AttributeError(f"module {package_name!r} has no attribute {name!r}")
        value = getattr(import_module(module_by_name[name]), name)
        setattr(sys.modules[package_name], name, value)
        return value

    return import_export
