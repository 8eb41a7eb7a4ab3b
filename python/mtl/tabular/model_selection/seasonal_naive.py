"""The baseline of a backtest: the seasonal naive forecast."""

import numpy as np
import polars as pl

from mtl.tabular.preprocessing import TIME_KEY_COLUMN, to_local_time
from mtl.tabular.schema import DAY_MICROSECONDS, Float64Array, Schema


def forecast_seasonal_naive(
    rows: pl.DataFrame, origins: Float64Array, schema: Schema, sampling_interval: float
) -> list[pl.Series]:
    """Return, for each target and row, the last value before its origin in the same phase.

    The seasonal period is the shortest of a day, a week and a year that spans several rows. If the
    time is a counter, it is one sampling interval.
    """
    assert schema.clock is not None
    periods = (days * DAY_MICROSECONDS for days in (1, 7, 365.25) if schema.clock.is_datetime)
    period = next((length for length in periods if length > 1.5 * sampling_interval), None)
    period = period or sampling_interval
    phase_count = round(period / sampling_interval)
    timestamps = rows[TIME_KEY_COLUMN].to_numpy()
    local_times = to_local_time(timestamps, schema.clock)
    phases = np.floor((local_times - local_times[0]) * phase_count / period + 0.5) % phase_count
    units = schema.roles.get_unit_labels(rows)
    keys = pl.DataFrame({"unit": units, "phase": phases, "time": timestamps, "origin": origins})
    forecasts = []
    for target in schema.targets:
        observations = keys.with_columns(value=rows.get_column(target)).drop("origin")
        joined = keys.drop("time").join_asof(
            observations.filter(pl.col("value").is_finite()),
            left_on="origin",
            right_on="time",
            by=["unit", "phase"],
            allow_exact_matches=False,
            check_sortedness=False,
        )
        forecasts.append(joined["value"].alias(f"{target}_naive"))
    return forecasts
