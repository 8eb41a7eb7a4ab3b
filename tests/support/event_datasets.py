"""Synthetic plants with autocorrelated weather and noise, and helpers that inject faults."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl

import mtl
from support.time_series_datasets import simulate_ar1

PLANT_START = datetime(2024, 1, 1)
PLANT_FIT_OPTIONS = {"by": "unit", "time": "time", "features": ["x"], "method": mtl.Auto(rules=8)}


def get_plant_timestamp(day):
    """Return the timestamp `day` days after `PLANT_START`."""
    return PLANT_START + timedelta(days=day)


def make_plant(kind="wind", units="ABCD", day_count=200, seed=0):
    """Return hourly rows of a "wind", "solar" or "temperature" plant.

    `truth` is the target `y` without its noise. The unit at index `i` has the size `1 + 0.2 * i`.
    """
    rng = np.random.default_rng(seed)
    hours = np.arange(24 * day_count)
    shape = (len(units), len(hours))
    weather = simulate_ar1(rng, (1, len(hours)), 0.95) + 0.1 * simulate_ar1(rng, shape, 0.8)
    noise = simulate_ar1(rng, shape, 0.8)
    unit_size = 1 + 0.2 * np.arange(len(units))[:, None]
    if kind == "wind":
        x = 8 + 2 * weather
        truth = unit_size * 1000 / (1 + np.exp(0.8 * (8 - x)))
    elif kind == "solar":
        x = np.sin((hours % 24 - 6) * np.pi / 12).clip(0).round(6) / (1 + np.exp(-1 - weather))
        truth = unit_size * 500 * x
    else:
        x = 8 * weather
        truth = x + unit_size
    y = truth + 0.5 * noise if kind == "temperature" else truth * (1 + 0.04 * noise)
    end = get_plant_timestamp(day_count)
    timestamps = pl.datetime_range(PLANT_START, end, "1h", closed="left", eager=True)
    return pl.DataFrame(
        {
            "unit": np.repeat(list(units), len(hours)),
            "time": pl.concat([timestamps] * len(units)),
            "x": x.ravel(),
            "y": y.ravel(),
            "truth": truth.ravel(),
        }
    )


def is_in_period(unit, start_day, end_day):
    """Return a predicate for the rows of `unit` in the interval [`start_day`, `end_day`)."""
    start, end = get_plant_timestamp(start_day), get_plant_timestamp(end_day)
    return (pl.col("unit") == unit) & pl.col("time").is_between(start, end, closed="left")


def scale_target(frame, predicate, factor):
    """Return `frame` with `y` multiplied by `factor` in the rows that match `predicate`."""
    return frame.with_columns(pl.col("y") * pl.when(predicate).then(factor).otherwise(1))
