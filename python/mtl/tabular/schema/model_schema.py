"""The schema of a model: its column roles, units and category levels."""

from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, product

import msgspec
import polars as pl

from mtl.errors import MtlError
from mtl.formatting import format_list
from mtl.tabular.frames import NullValue
from mtl.tabular.schema.column_roles import Bounds, ColumnRoles
from mtl.tabular.schema.parse_options import ParseOptions
from mtl.tabular.schema.time_config import Clock, TimeFeatureConfig


@dataclass(frozen=True)
class Feature:
    """A numeric feature, a circular one with a `period`, or a categorical one with `levels`."""

    name: str
    period: float | None = None
    levels: tuple[str, ...] | None = None
    effects: int = 0
    """The number of target-encoded inputs, or 0 if the levels are one-hot encoded."""

    @property
    def input_names(self) -> tuple[str, ...]:
        """The names of the network inputs that encode this feature."""
        if self.effects:
            return tuple(f"effect{index or ''}({self.name})" for index in range(self.effects))
        if self.levels is not None:
            return tuple(f"{self.name}={level}" for level in self.levels)
        return (self.name,) if self.period is None else (f"sin({self.name})", f"cos({self.name})")


class Schema(msgspec.Struct, frozen=True, dict=True):
    """The column roles of a model, with the unit labels and category levels of its training rows.

    The index of a task is `unit_index * len(targets) + target_index`. The encoded field names,
    here and in the nested types, are keys of the model file's header and must not change.
    """

    targets: tuple[str, ...]
    features: tuple[Feature, ...]
    by: str | None
    units: tuple[str, ...]
    time: tuple[str, ...]
    day_first: bool | None
    null_values: tuple[NullValue, ...]
    bounds: tuple[Bounds, ...]
    parse_options: ParseOptions = msgspec.field(default_factory=ParseOptions, name="conventions")
    clock: Clock | None = None
    time_config: TimeFeatureConfig | None = msgspec.field(default=None, name="timing")
    """The definition of the `time_features`, if there are any."""

    @property
    def table_features(self) -> tuple[Feature, ...]:
        """The features that are columns of the user's table."""
        if self.time_config is None:
            return self.features
        return self.features[: -len(self.time_config.source_features)]

    @property
    def time_features(self) -> tuple[Feature, ...]:
        """The EWMA and calendar features, which follow the `table_features`."""
        return self.features[len(self.table_features) :]

    @cached_property
    def unit_indices(self) -> dict[str, int]:
        """The index of each unit label."""
        return {unit: index for index, unit in enumerate(self.units)}

    @cached_property
    def roles(self) -> ColumnRoles:
        """The roles with which the columns of any later table are read."""
        features, time_config = self.table_features, self.time_config
        return ColumnRoles(
            self.targets,
            tuple(feature.name for feature in features),
            {feature.name: feature.period for feature in features if feature.period is not None},
            frozenset(feature.name for feature in features if feature.levels is not None),
            self.by,
            self.time,
            self.day_first,
            self.null_values,
            self.bounds,
            self.parse_options,
            memory=bool(time_config and time_config.ewma_features),
            calendar=bool(time_config and time_config.calendar),
            clock=self.clock,
        )

    @property
    def input_count(self) -> int:
        """The number of network inputs."""
        return sum(len(feature.input_names) for feature in self.features)

    @cached_property
    def input_slices(self) -> list[tuple[Feature, slice]]:
        """Each feature with the slice of the network inputs that encode it."""
        offsets = accumulate((len(feature.input_names) for feature in self.features), initial=0)
        return [
            (feature, slice(start, stop))
            for feature, (start, stop) in zip(self.features, pairwise(offsets), strict=True)
        ]

    def with_units(self, new_units: Sequence[str]) -> Schema:
        """Return a copy with `new_units` appended."""
        return replace(self, units=(*self.units, *new_units))

    def without_time_features(self) -> Schema:
        """Return a copy that has only the `table_features`."""
        return replace(self, features=self.table_features, time_config=None)

    def without_effects(self) -> Schema:
        """Return a copy in which every categorical feature is one-hot encoded."""
        features = tuple(replace(feature, effects=0) for feature in self.features)
        return replace(self, features=features)

    def to_task_frame(self) -> pl.DataFrame:
        """Return the `unit` and `target` of each task, in index order."""
        tasks = list(product(self.units, self.targets))
        return pl.DataFrame(tasks, ["unit", "target"], orient="row")


def build_unknown_label_error(description: str, known_labels: Sequence[str], hint: str) -> MtlError:
    """Return the error for the unknown unit or category level that `description` names."""
    return MtlError(
        f"unknown {description}, expected one of {format_list(known_labels, 10)}. {hint}"
    )
