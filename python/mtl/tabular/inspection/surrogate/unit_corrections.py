"""Each unit's correction of the surrogate: a gain, an offset, and offsets for up to two rules."""

from typing import NamedTuple

import numpy as np

from mtl.tabular.inspection.rounding import round_to_precision
from mtl.tabular.inspection.surrogate.regression import MAX_TERMS, run_forward_selection
from mtl.tabular.inspection.surrogate.rule_set import PiecewiseLinearModel, UnitCorrections
from mtl.tabular.schema import Float64Array

RELATIVE_PRECISION = 0.004
"""The rounding precision of printed parameters, relative to the target's standard deviation."""
# The fraction of a unit's squared error against the model that a term must remove to be included.
_MIN_ERROR_REDUCTION = 0.04


class _UnitRegressions(NamedTuple):
    slopes: Float64Array
    """Of shape (units, regressors), and 0 for a regressor that was not selected."""
    mean_squared_errors: Float64Array


def fit_unit_corrections(
    shared_model: PiecewiseLinearModel,
    points: Float64Array,
    unit_predictions: Float64Array,
    low: Float64Array,
    high: Float64Array,
) -> UnitCorrections:
    """Fit the corrections from `shared_model` to the model's (units, points) `unit_predictions`.

    The row of a unit without predictions is NaN. `low` and `high` are each unit's bounds.
    """
    unit_count, unit_means = len(unit_predictions), unit_predictions.mean(axis=1)
    memberships = shared_model.compute_memberships(points)
    outputs = (memberships * shared_model.evaluate_consequents(points)).sum(axis=0)
    is_varying = np.ptp(unit_predictions, axis=1) > 0
    unit_scales = np.where(is_varying, unit_predictions.std(axis=1), 1e-4 * abs(unit_means))
    precisions = RELATIVE_PRECISION * unit_scales
    gains, rule_offsets = np.ones(unit_count), np.zeros((unit_count, len(memberships)))
    # A gain or offset that changes the predictions by less than its unit's threshold is omitted.
    thresholds = precisions / 2
    if unit_count > 1 and np.ptp(outputs):
        output_sd = outputs.std()
        regressors = np.vstack([(outputs - outputs.mean()) / output_sd, memberships])
        responses = np.nan_to_num(unit_predictions - unit_means[:, None])
        slopes, errors = _fit_sparse_regressions(regressors, responses, precisions)
        thresholds = np.maximum(thresholds, np.sqrt(_MIN_ERROR_REDUCTION * errors) / 2)
        gains = _round_elementwise(slopes[:, 0] / output_sd, precisions / output_sd)
        gains[abs(gains - 1) * output_sd < thresholds] = 1
        rule_offsets = _round_elementwise(slopes[:, 1:], precisions[:, None])
    offsets = unit_means - gains * outputs.mean() - rule_offsets @ memberships.mean(axis=1)
    # All bounds use one precision, so that equal bounds remain equal after rounding.
    bound_precision = np.nanmin(precisions)
    return UnitCorrections(
        gain=np.where(np.isnan(unit_means), np.nan, gains),
        offset=_round_elementwise(np.where(abs(offsets) < thresholds, 0, offsets), precisions),
        extras=rule_offsets,
        low=_round_elementwise(low, bound_precision),
        high=_round_elementwise(high, bound_precision),
    )


def _fit_sparse_regressions(
    regressors: Float64Array, responses: Float64Array, precisions: Float64Array
) -> _UnitRegressions:
    """Regress each unit's centred `responses` on the first regressor and a few selected others."""
    unit_count, (regressor_count, row_count) = len(responses), regressors.shape
    regressors = regressors - regressors.mean(axis=1, keepdims=True)
    grams = np.zeros((unit_count, regressor_count + 2, regressor_count + 2))
    grams[:, 0, 0], grams[:, 1:-1, 1:-1] = 1, regressors @ regressors.T / row_count
    grams[:, -1, 1:-1] = grams[:, 1:-1, -1] = responses @ regressors.T / row_count
    grams[:, -1, -1] = (responses**2).mean(axis=1)
    errors, column_indices = run_forward_selection(grams, forced_columns=(1,))
    term_penalties = np.maximum(_MIN_ERROR_REDUCTION * errors[:, 1], precisions**2)
    penalized_errors = errors[:, 1:] + np.nan_to_num(term_penalties)[:, None] * np.arange(MAX_TERMS)
    term_counts = 1 + penalized_errors.argmin(axis=1)
    slopes = np.zeros((unit_count, regressor_count))
    # The normal equations of all units with the same number of terms are solved as one batch.
    for term_count in np.unique(term_counts):
        unit_indices = np.flatnonzero(term_counts == term_count)[:, None]
        columns = column_indices[unit_indices[:, 0], :term_count]
        matrices = grams[unit_indices[..., None], columns[..., None], columns[:, None]]
        right_hand_sides = grams[unit_indices, columns, -1][..., None]
        slopes[unit_indices, columns - 1] = np.linalg.solve(matrices, right_hand_sides)[..., 0]
    return _UnitRegressions(slopes, errors[np.arange(unit_count), term_counts].clip(0))


def _round_elementwise(values: Float64Array, precisions: Float64Array | float) -> Float64Array:
    pairs = np.broadcast(values, precisions)
    rounded_values = [value and round_to_precision(value, precision) for value, precision in pairs]
    return np.reshape(rounded_values, pairs.shape)
