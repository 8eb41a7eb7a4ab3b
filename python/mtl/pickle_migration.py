"""Aliases for the classes and functions that pickles of earlier releases refer to.

A pickle stores the module and name of each class and function, and imports them when it is
loaded. To rename or move such an object, add its old name to `RENAMED_OBJECTS`. If the old module
is deleted, the import finder provides it. If it remains, it must call `add_aliases(__name__)`.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_TRAINER_CONFIGS = {"Auto": "mtl.Auto", "Descent": "mtl.Descent"}

RENAMED_OBJECTS: dict[str, dict[str, str]] = {
    "mtl.tabular.methods": _TRAINER_CONFIGS,
    "mtl.tabular.spec.methods": _TRAINER_CONFIGS,
    "mtl.vision.backbone": {"Frozen": "mtl.vision.backbone.FrozenBackbone"},
    "mtl.vision.methods.auto": {
        "Auto": "mtl.vision.methods.auto.AutoNetwork",
        "_Classifier": "mtl.vision.methods.auto._KernelClassifier",
    },
    "mtl.vision.methods.selection": {
        "Selection": "mtl.vision.methods.feature_masks.FeatureSelector",
    },
    "mtl.vision.methods.sharing": {"Namesakes": "mtl.vision.methods.class_matching.ClassMatcher"},
    "mtl.vision.methods.stitched": {
        "CrossStitch": "mtl.vision.methods.cross_stitch.CrossStitch",
        "Nddr": "mtl.vision.methods.cross_stitch.Nddr",
        "NddrUnit": "mtl.vision.methods.cross_stitch.NddrUnit",
        "StitchUnit": "mtl.vision.methods.cross_stitch.CrossStitchUnit",
    },
    "mtl.vision.methods.trunks": {
        "Finetune": "mtl.vision.methods.baselines.Finetune",
        "Shared": "mtl.vision.methods.baselines.SharedTrunk",
        "Single": "mtl.vision.methods.baselines.SingleTask",
    },
    "mtl.vision.transformer": {"_Pointwise": "mtl.vision.transformer._PointwiseLinear"},
}
"""Maps an old module name to `{old object name: current dotted path}`."""


def add_aliases(module_name: str) -> None:
    """Define a `__getattr__` in module `module_name` that imports its renamed objects lazily."""

    def resolve_alias(name: str) -> object:
        current_path = RENAMED_OBJECTS.get(module_name, {}).get(name)
        if current_path is None:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        current_module_name, _, current_name = current_path.rpartition(".")
        return getattr(import_module(current_module_name), current_name)

    vars(sys.modules[module_name])["__getattr__"] = resolve_alias


class _AliasImporter:
    """Finder and loader for the deleted modules in `RENAMED_OBJECTS` and their parent packages."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name.startswith("mtl.") and any(
            f"{old_name}.".startswith(f"{name}.") for old_name in RENAMED_OBJECTS
        ):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Return None, which selects the default module creation."""

    def exec_module(self, module: ModuleType) -> None:
        add_aliases(module.__name__)


def install_finder() -> None:
    """Register the import finder last, so that it handles only modules that have no file."""
    sys.meta_path.append(_AliasImporter())
