"""The duration of each row, by which a rate is integrated. A step is the time to the next row."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mtl.errors import MtlError
from mtl.tabular.metrics.external_sort import ColumnArrays
from mtl.tabular.schema import Float64Array

# Consecutive steps that differ by at most this fraction belong to one run.
_STEP_TOLERANCE = 0.2
# A run of this many steps is regular, and sets the sampling interval until the next regular run.
_MIN_REGULAR_STEPS = 12
# Without a regular run, the modal step is the sampling interval if it has this frequency.
_MIN_MODE_FRACTION = 0.15
# A step of more than this many sampling intervals is a gap, for regular and irregular sampling.
_REGULAR_GAP_FACTOR = 1.5
_IRREGULAR_GAP_FACTOR = 10.0
# With irregular sampling, a pause may also last this multiple of the 99th percentile of the steps.
_PAUSE_QUANTILE_FACTOR = 3.0


class RowDurations(NamedTuple):
    """Durations in microseconds, with one entry per row."""

    duration: Float64Array
    """The step to the next row or, before a gap, the `sampling_interval`."""
    sampling_interval: Float64Array
    """The typical step of the row's unit at that time."""
    max_pause: Float64Array
    """The longest step that implies no missing row. It is 0 for regular sampling."""


def parse_rate_period(per: str | timedelta) -> float:
    """Return `per`, the time unit of a rate, in microseconds."""
    if isinstance(per, timedelta) and per > timedelta(0):
        return per / timedelta(microseconds=1)
    if isinstance(per, str) and re.fullmatch(r"([0-9]{1,6}(us|ms|s|m|h|d|w))+", per):
        with suppress(pl.exceptions.PolarsError, pl.exceptions.PanicException):
            if length := pl.Series([datetime(1970, 1, 1)]).dt.offset_by(per).dt.epoch("us").item():
                return float(length)
    raise MtlError(
        "per must be a fixed duration, such as 1h to convert kW to kWh, or 1s, 10m or 1d; "
        f"got {per!r}"
    )


def estimate_row_duration(blocks: Iterable[ColumnArrays], table_name: str) -> float:
    """Return the median row duration of the first block in which a unit has two timestamps."""
    for block in blocks:
        durations = compute_row_durations(block["unit"], block["time"], np.nan).duration
        if len(known_durations := durations[~np.isnan(durations)]):
            return float(np.median(known_durations))
    raise MtlError(
        f"every unit of {table_name} has a single timestamp, expected at least two to infer the "
        "duration of a row. Include the earlier rows"
    )


def compute_row_durations(
    units: NDArray[np.uint32], timestamps: NDArray[np.int64], default_duration: float
) -> RowDurations:
    """Return the durations of rows that are sorted by unit and time.

    A unit with a single timestamp gets `default_duration`.
    """
    steps, is_last = np.empty(len(timestamps)), np.ones(len(timestamps), bool)
    np.subtract(timestamps[1:], timestamps[:-1], out=steps[:-1])
    np.not_equal(units[1:], units[:-1], out=is_last[:-1])
    steps[is_last] = np.nan
    if not (is_distinct := steps != 0).all():
        duplicate_counts = np.diff(np.flatnonzero(is_distinct), prepend=-1)
        durations = compute_row_durations(
            units[is_distinct], timestamps[is_distinct], default_duration
        )
        return RowDurations(*(values.repeat(duplicate_counts) for values in durations))

    change_indices = np.flatnonzero(steps[1:] != steps[:-1])
    previous_steps, next_steps = steps[change_indices], steps[change_indices + 1]
    tolerances = _STEP_TOLERANCE * np.fmin(previous_steps, next_steps)
    is_similar = np.abs(next_steps - previous_steps) <= tolerances
    run_starts = np.append(0, change_indices[~is_similar] + 1)
    run_lengths = np.diff(run_starts, append=len(steps))
    mean_steps = np.add.reduceat(steps, run_starts) / run_lengths
    intervals, max_pauses = _estimate_run_intervals(
        units[run_starts], run_lengths, mean_steps, default_duration
    )
    gap_factors = np.where(max_pauses > 0, _IRREGULAR_GAP_FACTOR, _REGULAR_GAP_FACTOR)
    is_gap = ~(mean_steps <= gap_factors * intervals)
    steps[is_gap.repeat(run_lengths)] = intervals[is_gap].repeat(run_lengths[is_gap])
    return RowDurations(steps, intervals.repeat(run_lengths), max_pauses.repeat(run_lengths))


def _estimate_run_intervals(
    units: NDArray[np.uint32],
    run_lengths: NDArray[np.intp],
    mean_steps: Float64Array,
    default_duration: float,
) -> tuple[Float64Array, Float64Array]:
    """Return the sampling interval and the maximum pause for each run of similar steps."""
    is_regular, indices = run_lengths >= _MIN_REGULAR_STEPS, np.arange(len(units))
    previous_regular = np.maximum.accumulate(np.where(is_regular, indices, 0))
    next_regular = np.minimum.accumulate(np.where(is_regular, indices, indices[-1])[::-1])[::-1]
    intervals, max_pauses = np.full(len(units), np.nan), np.zeros(len(units))
    for source in (next_regular, previous_regular):
        is_valid = is_regular[source] & (units[source] == units)
        np.copyto(intervals, mean_steps[source], where=is_valid)
    if (is_unset := np.isnan(intervals)).any():
        runs = {
            "unit": units[is_unset],
            "size": run_lengths[is_unset],
            "step": mean_steps[is_unset],
        }
        step, count = pl.col("step"), pl.col("count")
        size = pl.col("size") * step.is_not_null()
        has_mode = (count.max() >= (_MIN_MODE_FRACTION * size.sum()).clip(2)).over("unit")
        mode = step.filter(count == count.max()).min().over("unit")
        median, long_step = step.median().over("unit"), step.quantile(0.99, "lower").over("unit")
        max_pause = pl.max_horizontal(
            _IRREGULAR_GAP_FACTOR * median, _PAUSE_QUANTILE_FACTOR * long_step
        )
        estimates = (
            pl.DataFrame(runs, nan_to_null=True)
            .with_columns(count=size.sum().over("unit", "step"))
            .select(
                interval=pl.when(has_mode).then(mode).otherwise(median),
                max_pause=pl.when(~has_mode).then(max_pause),
            )
        )
        intervals[is_unset] = estimates["interval"].fill_null(default_duration)
        max_pauses[is_unset] = estimates["max_pause"].fill_null(0)
    return intervals, max_pauses
