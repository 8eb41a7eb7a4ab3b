"""The forecast origins of a backtest, and the horizon of each row."""

from contextlib import suppress
from datetime import timedelta
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from mtl.errors import MtlError
from mtl.tabular.frames import translate_polars_errors
from mtl.tabular.preprocessing import parse_timestamp, to_time_series
from mtl.tabular.schema import Clock, Float64Array

_MAX_ORIGINS = 100_000


def compute_origins(timestamps: Float64Array, clock: Clock, start: Any, every: Any) -> Float64Array:
    """Return the origins from `start` to the last of `timestamps`, `every` apart in local time."""
    first_timestamp, last_timestamp = np.nanmin(timestamps), np.nanmax(timestamps)
    if clock.is_datetime:
        first_origin = parse_timestamp("start", start, clock)
    else:
        first_origin = _parse_counter_argument("start", start)
    if not first_timestamp < first_origin <= last_timestamp:
        time_range = to_time_series(np.array([first_timestamp, last_timestamp]), clock)
        raise MtlError(
            f"start must be after the table's first time, {time_range[0]}, and not after its last, "
            f"{time_range[1]}; got {start}"
        )
    duration = last_timestamp - first_origin
    if not clock.is_datetime:
        period_length = _parse_counter_argument("every", every)
        _check_origin_count(duration, period_length, every)
        return np.asarray(first_origin + period_length * np.arange(duration // period_length + 1))
    message = f"every must be a duration such as 6h, 1d or 1w, got {every!r}"
    if not isinstance(every, str | timedelta):
        raise MtlError(message)
    endpoints = to_time_series(np.array([first_origin, last_timestamp]), clock)
    with translate_polars_errors(message):
        shifted = endpoints.dt.offset_by(every) if isinstance(every, str) else endpoints + every
        _check_origin_count(duration, shifted.to_physical()[0] - first_origin, every)
        literal = pl.lit(endpoints)
        origins = pl.select(pl.datetime_range(literal.first(), literal.last(), every))
    return origins.to_series().to_physical().cast(pl.Float64).to_numpy()


def compute_horizons(
    units: pl.Series, timestamps: Float64Array, origins: Float64Array, sampling_interval: float
) -> pl.Series:
    """Return each row's horizon in sampling intervals, which is 1 for a row at its origin."""
    elapsed_steps = (timestamps - origins) / sampling_interval
    rows = pl.DataFrame({"unit": units, "origin": origins, "steps": elapsed_steps})
    steps = pl.col("steps")
    first_step = steps.min().over("unit", "origin")
    # Round the later steps, because months and days with a DST transition vary in length.
    step_count = (first_step + 1e-6).floor() + (steps - first_step).round()
    return rows.select(horizon=step_count.cast(pl.Int64) + 1).to_series()


def _check_origin_count(duration: float, period_length: float, every: Any) -> None:
    if not period_length > 0 or duration / period_length > _MAX_ORIGINS:
        raise MtlError(
            f"every must be positive and give at most {_MAX_ORIGINS:,} updates, got {every}"
        )


def _parse_counter_argument(name: str, value: Any) -> float:
    if isinstance(value, Real | str):
        with suppress(ValueError):
            return float(value)
    raise MtlError(f"{name} must be a number, because the time is a counter; got {value!r}")
