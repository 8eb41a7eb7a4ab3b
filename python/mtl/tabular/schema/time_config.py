"""The time-related parts of a model: its clock, its time features and its state per unit."""

from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np

from mtl import _native
from mtl.errors import MtlError
from mtl.model_file import Arrays
from mtl.tabular.schema.native_types import Float64Array

DAY_MICROSECONDS = 86_400e6
"""The length of a day. Timestamps of datetime columns are Unix microseconds."""


class Clock(msgspec.Struct, frozen=True):
    """The kind of timestamps in the training table. Later tables are converted to match it."""

    is_datetime: bool = msgspec.field(name="dated")
    """Whether the timestamps are datetimes, as opposed to a counter."""
    time_zone: str | None = msgspec.field(default=None, name="zone")
    is_naive: bool = msgspec.field(default=False, name="naive")
    """Whether the timestamps have neither a time zone nor a UTC offset."""

    @property
    def day_length(self) -> float:
        """The length of a day in timestamp units, or 0 for a counter."""
        return DAY_MICROSECONDS if self.is_datetime else 0.0


class TimeFeatureConfig(msgspec.Struct, frozen=True):
    """The definition of the time features: first the EWMAs, then the calendar features."""

    sampling_interval: float = msgspec.field(name="step")
    """The median time between consecutive rows of a unit."""
    ewma_features: tuple[int, ...] = msgspec.field(default=(), name="remembered")
    """The indices of the features that have an EWMA for each of the `half_lives`."""
    half_lives: tuple[float, ...] = ()
    """In multiples of `sampling_interval`."""
    calendar: tuple[str, ...] = ()
    country: str | None = None

    @property
    def source_features(self) -> tuple[int | None, ...]:
        """For each time feature, the index of the averaged feature, or None for the calendar."""
        ewma_sources = (index for index in self.ewma_features for _ in self.half_lives)
        return (*ewma_sources, *[None] * len(self.calendar))


@dataclass(frozen=True, eq=False)
class TimeState:
    """The time range of each unit's training rows, and the state of its EWMAs."""

    time_ranges: Float64Array
    """Of shape (units, 2): the first and the last timestamp with a target value, or NaN."""
    ewma_states: Float64Array
    """Of shape (units, 2, state size): the state at the last target value, and at the last row.

    The first element of a state is its timestamp.
    """

    @classmethod
    def create_empty(cls, unit_count: int, time_config: TimeFeatureConfig | None) -> Self:
        """Return the state of `unit_count` units without any rows."""
        state_size = 0
        if time_config and time_config.ewma_features and time_config.half_lives:
            state_size = _native.get_ewma_state_size(
                len(time_config.ewma_features), len(time_config.half_lives)
            )
        ewma_states = np.zeros((unit_count, 2, state_size))
        ewma_states[..., :1] = np.finfo(np.float64).min
        return cls(np.full((unit_count, 2), np.nan), ewma_states)

    def with_unit_count(self, unit_count: int, time_config: TimeFeatureConfig | None) -> Self:
        """Return a copy that is padded with empty states to `unit_count` units."""
        padded, current_count = self.create_empty(unit_count, time_config), len(self.time_ranges)
        padded.time_ranges[:current_count] = self.time_ranges
        padded.ewma_states[:current_count] = self.ewma_states
        return padded

    def to_arrays(self) -> Arrays:
        """Return copies of the arrays under their names in the model file."""
        return {"past.spans": self.time_ranges.copy(), "past.traces": self.ewma_states.copy()}

    @classmethod
    def from_arrays(
        cls, arrays: Arrays, unit_count: int, time_config: TimeFeatureConfig | None
    ) -> Self:
        """Validate the `past.*` arrays of a model file, and return their state."""
        expected = cls.create_empty(unit_count, time_config).to_arrays()
        actual_specs, expected_specs = _describe_arrays(arrays), _describe_arrays(expected)
        if actual_specs != expected_specs:
            raise MtlError(
                f"its past.* arrays are [{actual_specs}], expected [{expected_specs}] from its "
                "header"
            )
        if not (is_finite := np.isfinite(arrays["past.traces"])).all():
            invalid_value = arrays["past.traces"][~is_finite][0]
            raise MtlError(f"array past.traces contains {invalid_value}, expected finite values")
        return cls(*(np.array(arrays[name], order="C") for name in expected))


def _describe_arrays(arrays: Arrays) -> str:
    return ", ".join(f"{name} {arrays[name].dtype}{arrays[name].shape}" for name in sorted(arrays))
