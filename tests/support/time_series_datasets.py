"""A synthetic hourly fleet whose `load` has calendar, lagged and autocorrelated components."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
from scipy.signal import lfilter

import mtl

SERIES_START = datetime(2023, 1, 2)
SERIES_FIT_OPTIONS = {
    "by": "unit",
    "time": "time",
    "features": ["temp", "flow"],
    "method": mtl.Auto(rules=4),
}


def get_series_timestamp(day):
    """Return the timestamp `day` days after `SERIES_START`."""
    return SERIES_START + timedelta(days=day)


def simulate_ar1(rng, shape, autocorrelation):
    """Return AR(1) series along the last axis, with a stationary standard deviation of 1."""
    innovation_std = np.sqrt(1 - autocorrelation**2)
    return lfilter([innovation_std], [1, -autocorrelation], rng.normal(size=shape))


def make_hourly_fleet(
    day_count=100,
    unit_count=5,
    seed=0,
    lagged_std=0.0,
    daily_std=0.0,
    shared_std=0.0,
    persistent_std=0.0,
):
    """Return hourly rows whose target `load` has white noise with a standard deviation of 1.

    Each `*_std` argument is the standard deviation of one more component of `load`: an EWMA of
    `temp` with a half-life of 6 hours, a daily cycle, an error that all units share, and an AR(1)
    error of each unit with an autocorrelation of 0.97.
    """
    rng = np.random.default_rng(seed)
    hour_count = 24 * day_count
    end = get_series_timestamp(day_count)
    timestamps = pl.datetime_range(SERIES_START, end, "1h", closed="left", eager=True)
    shared_error = simulate_ar1(rng, hour_count, 0.5)
    daily_cycle = np.sin(np.arange(hour_count) * np.pi / 12)
    decay = 0.5 ** (1 / 6)
    unit_frames = []
    for unit_index in range(unit_count):
        temperature = simulate_ar1(rng, hour_count, 0.7)
        flow = rng.uniform(0, 1, hour_count)
        ewma = lfilter([1 - decay], [1, -decay], temperature)
        load = 100 + 5 * unit_index + 8 * temperature + 20 * flow + lagged_std * ewma / ewma.std()
        load += daily_std * np.sqrt(2) * daily_cycle + shared_std * shared_error
        load += persistent_std * simulate_ar1(rng, hour_count, 0.97) + rng.normal(size=hour_count)
        columns = {"time": timestamps, "temp": temperature, "flow": flow, "load": load}
        unit_frames.append(pl.DataFrame({"unit": f"U{unit_index}"} | columns))
    return pl.concat(unit_frames)


def select_days(frame, start_day, end_day):
    """Return the rows of `frame` in the interval [`start_day`, `end_day`)."""
    start, end = get_series_timestamp(start_day), get_series_timestamp(end_day)
    return frame.filter(pl.col("time").is_between(start, end, closed="left"))
