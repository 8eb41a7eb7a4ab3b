"""The validated options of `fit`."""

import math
from dataclasses import dataclass
from numbers import Real

from mtl.argument_validation import check_integer
from mtl.atomic_write import PathLike
from mtl.errors import MtlError
from mtl.vision.backbone import (
    DEFAULT_CONVNET,
    DEFAULT_TRANSFORMER,
    MAX_IMAGE_SIZE,
    MIN_IMAGE_SIZE,
    check_backbone_name,
)
from mtl.vision.methods import METHODS


# The repr is part of the checkpoint digest, so a rename would invalidate existing checkpoints.
@dataclass(frozen=True)
class Settings:
    """The options that determine the fitted model. None selects the default of the method."""

    method: str
    backbone: str
    seed: int
    weights: PathLike | None
    size: int | None
    epochs: int | None
    batch_size: int | None
    learning_rate: float | None
    surgery: str | None

    def __post_init__(self) -> None:
        check_method(self.method)
        check_backbone_name(self.backbone)
        self._coerce_integer_field("seed", 0, 2**63 - 1)
        if self.size is not None:
            self._coerce_integer_field("size", MIN_IMAGE_SIZE, MAX_IMAGE_SIZE)
        if self.epochs is not None:
            self._coerce_integer_field("epochs", 1, 100_000)
        if self.batch_size is not None:
            self._coerce_integer_field("batch_size", 2, 4096)
        learning_rate = self.learning_rate
        if learning_rate is not None and not (
            isinstance(learning_rate, Real) and 0 < learning_rate < math.inf
        ):
            raise MtlError(f"learning_rate must be a positive number, got {learning_rate!r}")
        if self.surgery is not None and not METHODS[self.method].has_shared_parameters:
            supported_methods = ", ".join(
                method for method in METHODS if METHODS[method].has_shared_parameters
            )
            raise MtlError(
                f'surgery requires a method with shared parameters, got method "{self.method}". '
                f"Omit surgery, or choose one of: {supported_methods}"
            )

    def _coerce_integer_field(self, name: str, minimum: int, maximum: int) -> None:
        object.__setattr__(self, name, check_integer(name, getattr(self, name), minimum, maximum))


def get_default_backbone(method: str, weights_path: PathLike | None) -> str:
    """Return the default transformer, or ResNet-18 if `method` needs it or weights are passed."""
    check_method(method)
    if METHODS[method].requires_sequential_backbone or weights_path is not None:
        return DEFAULT_CONVNET
    return DEFAULT_TRANSFORMER


def check_method(method: object) -> None:
    """Raise MtlError unless `method` is a key of `METHODS`."""
    if not isinstance(method, str) or method not in METHODS:
        raise MtlError(f'method must be one of {", ".join(METHODS)}, got "{method}"')
