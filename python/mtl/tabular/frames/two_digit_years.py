"""A minimum description length test of whether dates such as 23/03/01 start or end with the year.

If the day and the year are swapped, a few months of daily rows span thirty years, and monthly rows
form clusters. Both make the intervals irregular, so the more likely field order is the one with
the shorter description length.
"""

import math

import numpy as np
import polars as pl

from mtl.tabular.frames.table import Table

MIN_LOG_ODDS = math.log(20)
"""The difference in description length that is significant: odds of 20 to 1."""

# Consecutive months, quarters and years differ in length by up to three days.
_MIN_MONTH_DAYS, _MONTH_TOLERANCE_DAYS = 28, 3


def compute_description_length(table: Table, timestamp: pl.Expr) -> float:
    """Return the description length, in nats, of the intervals between the distinct dates.

    An interval that equals the previous one adds nothing. The result is 0 only for a single date.
    """
    dates = table.collect(table.frame.select(timestamp.dt.date()).drop_nulls().unique())
    interval_days = np.diff(dates.to_series().to_physical().sort().to_numpy())
    tolerance_days = _MONTH_TOLERANCE_DAYS * (interval_days >= _MIN_MONTH_DAYS)
    is_changed = np.abs(np.diff(interval_days, prepend=0)) > tolerance_days
    return float(np.log1p(interval_days[is_changed]).sum())
