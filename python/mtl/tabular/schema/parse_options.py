"""The user's options for parsing tables."""

from dataclasses import dataclass, field

from mtl.tabular.frames import get_float_representations
from mtl.tabular.io import FileLayout


@dataclass(frozen=True)
class ParseOptions:
    """The options that a model stores and applies to later tables. The fields are header keys."""

    real_values: tuple[tuple[str, float], ...] = ()
    """(column, value) pairs that are valid readings, and are never treated as sentinels."""
    time_format: str | None = None
    time_zone: str | None = None
    layout: FileLayout = field(default_factory=FileLayout)

    def get_real_values(self, column_name: str) -> set[float]:
        """Return the `real_values` of one column, as both float64 and float32 store them."""
        return {
            representation
            for name, value in self.real_values
            if name == column_name
            for representation in get_float_representations(value)
        }
