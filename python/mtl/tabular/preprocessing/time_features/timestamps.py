"""Conversion between time columns and Float64 arrays of Unix microseconds or counter values."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, time
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from mtl import _native
from mtl.errors import MtlError
from mtl.tabular.frames import Table, translate_polars_errors, translate_read_errors
from mtl.tabular.preprocessing.time_index import (
    LOCAL_TIME_COLUMN,
    TIME_KEY_COLUMN,
    build_time_index,
)
from mtl.tabular.schema import Clock, ColumnRoles, FittedModel, Float64Array, Schema


class Timestamps(NamedTuple):
    """The timestamp of each row, or NaN if it is missing."""

    absolute: Float64Array
    local: Float64Array | None
    """The local times, if the model has calendar features."""

    def to_native(self, clock: Clock | None) -> tuple[Float64Array, Float64Array]:
        """Return the absolute and the local times. The core matches hours of day by the latter."""
        return self.absolute, to_local_time(self.absolute, clock)


class UnitTimeRanges(NamedTuple):
    """The `first` and the `last` timestamp of each unit, or NaN for a unit without rows."""

    first: Float64Array
    last: Float64Array


def get_time_columns(table: Table, roles: ColumnRoles) -> list[str]:
    """Return the columns for `parse_timestamps`: `roles.time`, or those of prepared rows."""
    if TIME_KEY_COLUMN in table.dtypes:
        return [LOCAL_TIME_COLUMN, TIME_KEY_COLUMN] if roles.calendar else [TIME_KEY_COLUMN]
    return roles.resolve_columns(table, roles.time)


def parse_timestamps(columns: Sequence[pl.Series], roles: ColumnRoles) -> Timestamps:
    """Return the timestamps in `columns`, which `get_time_columns` names."""
    if columns[-1].name != TIME_KEY_COLUMN:
        if len(columns) == 1 and (timestamps := _try_convert_datetimes(columns[0], roles)):
            return timestamps
        rows = pl.DataFrame(list(map(pl.Series.alias, columns, roles.time, strict=True)))
        table = Table(rows.lazy())
        with translate_read_errors(table.name):
            columns = rows.select(build_time_index(table, roles).columns).get_columns()
    *local_arrays, absolute = (np.ascontiguousarray(column.to_numpy()) for column in columns)
    return Timestamps(absolute, local_arrays[0] if local_arrays else None)


def _try_convert_datetimes(column: pl.Series, roles: ColumnRoles) -> Timestamps | None:
    """Convert a Datetime `column` that matches the model's clock, or else return None.

    This fast path avoids a Polars query, which takes longer than the prediction itself.
    """
    clock, dtype = roles.clock, column.dtype
    if not (clock and clock.is_datetime and isinstance(dtype, pl.Datetime)):
        return None
    zones = {dtype.time_zone, clock.time_zone, roles.parse_options.time_zone or clock.time_zone}
    if len(zones) > 1 or not (clock.time_zone or clock.is_naive):
        return None
    absolute = _to_float_array(
        column if dtype.time_unit == "us" else column.dt.cast_time_unit("us")
    )
    return Timestamps(absolute, to_local_time(absolute, clock) if roles.calendar else None)


def _to_float_array(datetimes: pl.Series) -> Float64Array:
    return np.ascontiguousarray(datetimes.to_physical().cast(pl.Float64).to_numpy())


def to_time_series(timestamps: Float64Array, clock: Clock) -> pl.Series:
    """Convert `timestamps` to datetimes in the time zone of `clock`, or to counter values."""
    values = pl.Series(timestamps, nan_to_null=True)
    if not clock.is_datetime:
        return values
    time_zone = None if clock.is_naive else clock.time_zone or "UTC"
    return values.cast(pl.Int64).cast(pl.Datetime("us", time_zone))


def get_training_period(model: FittedModel) -> tuple[Any, Any] | None:
    """Return the first and the last timestamp of the training rows, for `Model.period`."""
    time_state, clock = model.time_state, model.schema.clock
    if time_state is None or clock is None or np.isnan(time_state.time_ranges).all():
        return None
    period = np.array([np.nanmin(time_state.time_ranges), np.nanmax(time_state.time_ranges)])
    first, last = to_time_series(period, clock)
    return first, last


def parse_timestamp(name: str, value: Any, clock: Clock) -> float:
    """Parse the date or time `value` of argument `name`. Without a UTC offset, it is local time."""
    parsed = value.astype("datetime64[us]").item() if isinstance(value, np.datetime64) else value
    if isinstance(parsed, str):
        with suppress(ValueError):
            parsed = datetime.fromisoformat(parsed.strip())
    if not isinstance(parsed, date):
        raise MtlError(f"{name} must be a date or time, such as 2024-01-31 14:00, got {value!r}")
    parsed = parsed if isinstance(parsed, datetime) else datetime.combine(parsed, time())
    if parsed.tzinfo is not None and not clock.is_naive:
        return round(parsed.timestamp() * 1e6)
    local_time = pl.Series([parsed.replace(tzinfo=None)], dtype=pl.Datetime("us"))
    with translate_polars_errors(f"{name} is {value}, which does not exist in {clock.time_zone}"):
        zoned_time = local_time.dt.replace_time_zone(clock.time_zone, ambiguous="earliest")
        return float(zoned_time.to_physical()[0])


def to_local_time(timestamps: Float64Array, clock: Clock | None) -> Float64Array:
    """Convert `timestamps` to the local time of `clock`, if it has a time zone."""
    if clock is None or clock.time_zone in (None, "UTC"):
        return timestamps
    return _to_float_array(to_time_series(timestamps, clock).dt.replace_time_zone(None))


def compute_time_ranges(rows: pl.DataFrame, schema: Schema) -> UnitTimeRanges:
    """Return the time range of the prepared `rows` of each unit in `schema`."""
    time_key = pl.col(TIME_KEY_COLUMN)
    unit_ranges = rows.group_by(unit=schema.roles.unit_expression).agg(
        first=time_key.min(), last=time_key.max()
    )
    # Unknown units are written to an extra last column, which is discarded.
    ranges = np.full((2, len(schema.units) + 1), np.nan)
    unit_indices = [schema.unit_indices.get(unit, -1) for unit in unit_ranges["unit"]]
    ranges[:, unit_indices] = unit_ranges["first"].to_numpy(), unit_ranges["last"].to_numpy()
    return UnitTimeRanges(ranges[0, :-1], ranges[1, :-1])


def estimate_sampling_interval(rows: pl.DataFrame, roles: ColumnRoles) -> float | None:
    """Return the median interval between a unit's prepared `rows`, or None if no unit has two."""
    unit_ranks = roles.get_unit_labels(rows).rank("dense").cast(pl.UInt32)
    return _native.estimate_sampling_interval(
        np.ascontiguousarray(unit_ranks.to_numpy()), get_timestamps(rows), unit_ranks.n_unique() + 1
    )


def get_timestamps(rows: pl.DataFrame) -> Float64Array:
    """Return the timestamps of prepared `rows` as the contiguous array that the core requires."""
    return np.ascontiguousarray(rows[TIME_KEY_COLUMN].to_numpy())
