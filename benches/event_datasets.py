"""Real and synthetic tables with `unit`, `time` and `y` columns, for events.py and uplift.py."""

from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy.signal import lfilter

COLUMN_ROLES: dict[str, Any] = {"by": "unit", "time": "time"}
CIRCULAR_FEATURES = {"la-haute-borne": ["wind_direction"], "sdwpf": ["era5_wind_dir"]}


class EventDataset(NamedTuple):
    table: pl.DataFrame
    fit_options: dict[str, Any]
    """Keyword arguments for `mtl.fit`."""


def load_real_dataset(data_directory: Path, name: str) -> EventDataset:
    """Load `la-haute-borne`, `sdwpf` or `pv_outages`."""
    if name == "la-haute-borne":
        table = pl.read_parquet(data_directory / "raw/la-haute-borne-2014.parquet")
        table = table.rename({"turbine": "unit", "power": "y"})
    elif name == "sdwpf":
        table = pl.read_parquet(data_directory / "timed/sdwpf.parquet").drop("split")
    else:
        # The table has only the hour of day, so a decrease in `hour` marks the start of a new day.
        hour = pl.col("hour")
        day_index = (hour.diff() < 0).fill_null(False).cum_sum().over("unit")
        elapsed = pl.duration(days=day_index, minutes=(hour * 60).round().cast(pl.Int64))
        table = pl.read_parquet(data_directory / "suite/pv_outages.parquet").drop("split")
        table = table.with_columns(time=datetime(2020, 5, 15) + elapsed)
    return EventDataset(table, {**COLUMN_ROLES, "circular": CIRCULAR_FEATURES.get(name)})


def generate_wind_fleet(
    unit_count: int, noise_fraction: float, correlation_hours: float, seed: int
) -> pl.DataFrame:
    """Generate a year of hourly wind power with multiplicative, autocorrelated noise.

    The noise has a standard deviation of `noise_fraction` times the power, and its autocorrelation
    decays with the time constant `correlation_hours`.
    """
    rng, step_count = np.random.default_rng(seed), 24 * 365

    def generate_ar1(series_count: int, time_constant: float) -> np.ndarray:
        coefficient = np.exp(-1 / time_constant)
        innovations = rng.normal(size=(series_count, step_count))
        return lfilter([np.sqrt(1 - coefficient**2)], [1, -coefficient], innovations)

    speed = 7.5 + 2.5 * generate_ar1(1, 20) + 0.3 * generate_ar1(unit_count, 5)
    power = np.linspace(1800, 2200, unit_count)[:, None] / (1 + np.exp(0.8 * (8.5 - speed)))
    # Half of the variance is autocorrelated per unit, a quarter is autocorrelated and common to all
    # units, and a quarter is white noise.
    noise = (
        2**0.5 * generate_ar1(unit_count, correlation_hours)
        + generate_ar1(1, correlation_hours)
        + generate_ar1(unit_count, 0.01)
    )
    start = datetime(2023, 1, 1)
    timestamps = pl.datetime_range(start, start + timedelta(365), "1h", closed="left", eager=True)
    return pl.DataFrame(
        {
            "unit": np.repeat([f"T{index}" for index in range(unit_count)], step_count),
            "time": pl.concat([timestamps] * unit_count),
            "speed": speed.ravel(),
            "y": (power * (1 + noise_fraction * noise / 2)).ravel(),
        }
    )


def scale_target(table: pl.DataFrame, predicate: pl.Expr, factor: float) -> pl.DataFrame:
    """Multiply `y` by `factor` in the rows that satisfy `predicate`."""
    return table.with_columns(pl.col("y") * pl.when(predicate).then(factor).otherwise(1))
