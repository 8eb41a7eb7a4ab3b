"""A difference-in-differences estimate for one treated unit, with an interval from placebos."""

from typing import NamedTuple

import numpy as np

from mtl.errors import MtlError
from mtl.tabular.events.daily_residuals import DailyResiduals
from mtl.tabular.events.long_run_variance import apply_hampel_filter, estimate_precisions
from mtl.tabular.events.residual_store import ResidualStore
from mtl.tabular.metrics import compute_leave_one_out_medians, compute_prefix_sums
from mtl.tabular.schema import DAY_MICROSECONDS, Float64Array, IndexArray

_MIN_DAYS_PER_PERIOD = 14
_PLACEBO_DATE_COUNT = 25
# The minimum length of each period of a placebo test, as a fraction of that of the actual test.
_MIN_PLACEBO_PERIOD_FRACTION = 0.5
# The placebo tests of one unit overlap, so they are equivalent to this many independent tests.
_DEGREES_OF_FREEDOM_PER_UNIT = 1.5
# A unit's root mean square placebo effect is clipped to this multiple of the median over the units,
# because a larger one indicates an actual change in that unit.
_MAX_PLACEBO_RATIO = 3.0


class EffectEstimate(NamedTuple):
    """A relative change, and the bounds of its 95% confidence interval."""

    change: float
    lower: float
    upper: float


class _DailyTotals(NamedTuple):
    """Aggregates of the running rows, each of the shape (units, days)."""

    relative_residuals: Float64Array
    """The time integral of the residuals divided by `expected`, or NaN where that is 0."""
    expected: Float64Array
    """The time integral of the magnitude of the expected values."""


class _PeriodMeans(NamedTuple):
    """Weighted means of the shape (units, splits), with NaN for a period that has no weight."""

    before: Float64Array
    after: Float64Array


def estimate_difference_in_differences(
    store: ResidualStore, unit_index: int, change_timestamp: float
) -> EffectEstimate:
    """Return the relative change of one unit at `change_timestamp`, net of the other units'."""
    from scipy import special

    relative_residuals, weights = _compute_daily_totals(store)
    days = store.coverage.days
    day_starts, day_ends = days * DAY_MICROSECONDS, (days + 1) * DAY_MICROSECONDS
    # The day that contains the change belongs to neither period.
    relative_residuals[:, (day_starts < change_timestamp) & (change_timestamp < day_ends)] = np.nan
    split_index = int(np.searchsorted(day_starts, change_timestamp))

    control_residuals = relative_residuals.copy()
    control_residuals[unit_index] = np.nan
    control_medians = compute_leave_one_out_medians(control_residuals)
    differences = relative_residuals - control_medians
    weights[np.isnan(differences)] = 0
    days_before = np.count_nonzero(weights[unit_index, :split_index])
    days_after = np.count_nonzero(weights[unit_index, split_index:])
    if min(days_before, days_after) < _MIN_DAYS_PER_PERIOD:
        raise MtlError(
            f"an uplift estimate requires {_MIN_DAYS_PER_PERIOD} days on each side of the change "
            f"on which the unit and at least one other unit ran, but {store.coverage.table_name} "
            f"has {days_before} before and {days_after} after. Check the time of the change, or "
            "pass more rows"
        )

    precisions = estimate_precisions(differences, weights)
    differences = apply_hampel_filter(differences, precisions)
    means = _compute_period_means(
        differences[[unit_index]],
        weights[[unit_index]],
        np.array([split_index]),
        max_days_before=split_index,
        max_days_after=len(days) - split_index,
    )
    change = (means.after - means.before).item()
    # The relative residual that the unit would have had in the second period without the change.
    counterfactual = means.before.item() + np.average(
        np.nan_to_num(control_medians[unit_index, split_index:]),
        weights=weights[unit_index, split_index:],
    )

    placebo_variances = _estimate_placebo_variances(differences, weights, unit_index, split_index)
    with np.errstate(all="ignore"):
        # Placebo effects grow with a unit's noise, so rescale them to the treated unit's noise.
        noise_variances = np.count_nonzero(precisions, axis=1) / precisions.sum(axis=1)
        placebo_variances *= np.nan_to_num(noise_variances[unit_index] / noise_variances, nan=1)
    placebo_variances = placebo_variances[np.isfinite(placebo_variances)]
    max_variance = _MAX_PLACEBO_RATIO**2 * np.median(placebo_variances)
    standard_error = np.sqrt(placebo_variances.clip(0, max_variance).mean())
    degrees_of_freedom = max(_DEGREES_OF_FREEDOM_PER_UNIT * len(placebo_variances), 2)
    margin = special.stdtrit(degrees_of_freedom, 0.975) * standard_error
    return EffectEstimate(
        change=float(change / (1 + counterfactual)),
        lower=float((change - margin) / (1 + counterfactual)),
        upper=float((change + margin) / (1 + counterfactual)),
    )


def _compute_daily_totals(store: ResidualStore) -> _DailyTotals:
    daily_residuals = DailyResiduals(store)
    residual_totals, expected_totals = np.zeros((2, *daily_residuals.effects.shape))
    for block in store.iter_blocks():
        row_indices = block.running_indices
        runs, cell_indices = daily_residuals.group_rows(
            block.unit_indices[row_indices], block.timestamps[row_indices]
        )
        duration_days = block.duration[row_indices] / DAY_MICROSECONDS
        magnitudes = block.effect_scale if store.is_nonnegative else np.abs(block.expected)
        residuals = (block.actual - block.expected)[row_indices]
        residual_totals.flat[cell_indices] = runs.sum(residuals * duration_days)
        expected_totals.flat[cell_indices] = runs.sum(magnitudes[row_indices] * duration_days)
    denominators = np.where(expected_totals > 0, expected_totals, np.nan)
    return _DailyTotals(residual_totals / denominators, expected_totals)


def _estimate_placebo_variances(
    differences: Float64Array, weights: Float64Array, treated_index: int, split_index: int
) -> Float64Array:
    """Return each unit's mean squared effect estimate at dates without a treatment."""
    day_count = differences.shape[1]
    days_before, days_after = split_index, day_count - split_index
    placebo_dates = np.linspace(
        _MIN_PLACEBO_PERIOD_FRACTION * days_before,
        day_count - _MIN_PLACEBO_PERIOD_FRACTION * days_after,
        _PLACEBO_DATE_COUNT,
    )
    means = _compute_period_means(
        differences, weights, np.rint(placebo_dates).astype(np.intp), days_before, days_after
    )
    squared_effects = (means.after - means.before) ** 2

    # A placebo test of the treated unit must not span its change, so each period is halved instead.
    squared_effects[treated_index] = np.nan
    for period_index, period in enumerate((slice(split_index), slice(split_index, day_count))):
        period_differences = differences[[treated_index], period]
        midpoint = np.array([period_differences.size // 2])
        means = _compute_period_means(
            period_differences, weights[[treated_index], period], midpoint, day_count, day_count
        )
        squared_effects[treated_index, period_index] = (means.after - means.before).item() ** 2

    test_counts = np.isfinite(squared_effects).sum(axis=1)
    denominators = np.where(test_counts, test_counts, np.nan)
    variances: Float64Array = np.nansum(squared_effects, axis=1) / denominators
    return variances


def _compute_period_means(
    values: Float64Array,
    weights: Float64Array,
    split_indices: IndexArray,
    max_days_before: int,
    max_days_after: int,
) -> _PeriodMeans:
    """Return each unit's weighted mean of `values` before and after each of `split_indices`."""
    cumulative_weights = compute_prefix_sums(weights)
    cumulative_sums = compute_prefix_sums(weights * values)

    def compute_means(starts: IndexArray, ends: IndexArray) -> Float64Array:
        sums = cumulative_sums[:, ends] - cumulative_sums[:, starts]
        return sums / (cumulative_weights[:, ends] - cumulative_weights[:, starts])

    period_starts = (split_indices - max_days_before).clip(0)
    period_ends = (split_indices + max_days_after).clip(0, values.shape[1])
    with np.errstate(invalid="ignore"):
        return _PeriodMeans(
            before=compute_means(period_starts, split_indices),
            after=compute_means(split_indices, period_ends),
        )
