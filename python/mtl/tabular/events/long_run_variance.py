"""Robust estimates of the daily and the long-run variance of daily effects.

They use lagged differences, on which a shift in the mean has little influence.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mtl.tabular.schema import Float64Array

# The median absolute value of a standard normal variable.
_NORMAL_MAD = 0.6745
# A unit's own scatter counts as much as the fleet's once it has so many days.
_PRIOR_DAYS = 20
_LAG, _STRETCH, _MOST_CORRELATION = 4, 10, 0.9
_LEAST_CHANGES = 6
_MOST_UNITS = 500
# Hampel's filter pulls a day to within so many deviations of the median of so many days each side.
_OUTLIER, _REACH = 2.5, 6


def estimate_precisions(levels: Float64Array, weights: Float64Array) -> Float64Array:
    """Return the inverse variance of each of the (units, days) `levels`, from relative weights."""
    weights = np.where(np.isnan(levels), np.nan, weights)
    # More rows help less and less, since those of one day err together.
    usual = _nan_median(weights)[:, None]
    with np.errstate(all="ignore"):
        weights = weights / (1 + weights / (2 * usual))
        changes = _changes(levels, weights, 1)
        count = np.isfinite(changes).sum(axis=1)
        own, fleet = np.nan_to_num(_nan_median(changes)), _typical(changes)
        scale = (count * own + _PRIOR_DAYS * fleet) / (count + _PRIOR_DAYS) / _NORMAL_MAD
        precision: Float64Array = weights / scale[:, None] ** 2
    return np.nan_to_num(precision, nan=0, posinf=0)


def estimate_long_run_variance(levels: Float64Array, precision: Float64Array) -> float:
    """Return the variance of a long-run mean, relative to its variance for independent days."""
    stride = len(levels) // _MOST_UNITS + 1
    levels, precision = np.nan_to_num(levels[::stride]), precision[::stride]
    with np.errstate(all="ignore"):
        # Were the days an autoregression, changes would grow with their lag as a geometric series.
        growth = (_typical(_changes(levels, precision, _LAG)) / _NORMAL_MAD) ** 2
        grid = np.linspace(0, _MOST_CORRELATION, 50)
        correlation = np.interp(growth, (1 - grid**_LAG) / (1 - grid), grid)
        # Slower wander under daily noise shows only in the changes from one stretch to the next.
        weight, total = (_stretches(values) for values in (precision, precision * levels))
        slow = (_typical(_changes(total / weight, weight, _STRETCH)) / _NORMAL_MAD) ** 2
    return float(np.nanmax([1, (1 + correlation) / (1 - correlation) ** 2, slow]))


def apply_hampel_filter(levels: Float64Array, precision: Float64Array) -> Float64Array:
    """Return `levels` with outliers clipped towards the rolling median, and 0 at zero precision."""
    levels = np.where(precision > 0, levels, np.nan)
    padded = np.pad(levels, ((0, 0), (_REACH, _REACH)), constant_values=np.nan)
    around = _nan_median(sliding_window_view(padded, 2 * _REACH + 1, axis=1))
    with np.errstate(divide="ignore"):
        slack = _OUTLIER / np.sqrt(precision)
    pulled: Float64Array = levels.clip(around - slack, around + slack)
    return np.nan_to_num(pulled)


def _nan_median(values: Float64Array) -> Float64Array:
    """The median along the last axis, without NaN. NumPy's own loops over the rows."""
    if not values.shape[-1]:
        return np.full(values.shape[:-1], np.nan)
    ranked, count = np.sort(values), (~np.isnan(values)).sum(axis=-1, keepdims=True)
    low, high = (np.take_along_axis(ranked, rank, -1) for rank in ((count - 1) // 2, count // 2))
    median: Float64Array = (low + high)[..., 0] / 2
    return median


def _changes(levels: Float64Array, weights: Float64Array, lag: int) -> Float64Array:
    deviation = np.sqrt(1 / weights[:, lag:] + 1 / weights[:, :-lag])
    return np.where(
        deviation < np.inf, np.abs(levels[:, lag:] - levels[:, :-lag]) / deviation, np.nan
    )


def _typical(changes: Float64Array) -> float:
    known = changes[np.isfinite(changes)]
    return float(np.median(known)) if len(known) >= _LEAST_CHANGES else np.nan


def _stretches(values: Float64Array) -> Float64Array:
    sums: Float64Array = values.cumsum(axis=1)
    return sums[:, _STRETCH:] - sums[:, :-_STRETCH]
