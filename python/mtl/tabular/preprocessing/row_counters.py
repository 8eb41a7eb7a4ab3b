"""A test of whether a counter column, such as a machine's cycle number, predicts a target."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from mtl.tabular.frames import is_text, select_column, to_float
from mtl.tabular.schema import Float64Array

_ID_NAME_PATTERN = re.compile(
    r"(?i:(^|[\W_])(id|idx|index|key|no|nr|rank|row|unnamed)($|[\W_0-9]))|[a-z]I[dD]$|^\W*$"
)
_MAX_COVARIATES = 64
_MIN_ROWS = 30
# The fraction by which a trend must reduce the squared validation error.
_MIN_ERROR_REDUCTION = 0.05
# A trend is fitted on the first fraction of each unit's rows, and validated on the next.
_TRAIN_FRACTIONS = (0.4, 0.6, 0.8)
_VALIDATION_FRACTION = 0.2


def is_predictive_counter(
    sample: pl.DataFrame,
    name: str,
    unit: pl.Expr,
    targets: Iterable[str],
    covariates: Sequence[str],
) -> bool:
    """Return whether a trend in counter `name` improves a linear model of `covariates`.

    The test uses forward validation, because a slow drift fits any counter in sample.
    """
    covariates = covariates[:_MAX_COVARIATES]
    for target in targets:
        covariate_columns = {
            f"x{index}": _to_finite_float(sample, covariate)
            for index, covariate in enumerate(covariates)
        }
        rows = sample.select(
            unit=unit,
            counter=_to_finite_float(sample, name),
            y=_to_finite_float(sample, target),
            **covariate_columns,
        )
        rows = rows.drop_nulls(["counter", "y"]).sort("counter")
        is_restarting = rows["counter"].n_unique() < 0.75 * rows.height
        # Wear is also monotonic in the cycle number, so a restarting counter is an identifier only
        # if both criteria hold.
        id_criteria = bool(_ID_NAME_PATTERN.search(name)), _is_target_rank(rows)
        is_identifier = all(id_criteria) if is_restarting else any(id_criteria)
        if is_identifier or rows.height < _MIN_ROWS:
            continue
        positions, unit_indices = rows.select(
            position=pl.int_range(pl.len()).over("unit") / pl.len().over("unit"),
            unit=pl.col("unit").rank("dense").fill_null(0),
        )
        values = rows.drop("unit").fill_null(strategy="mean").fill_null(0).to_numpy()
        # A counter over the entire table is a proxy for time, and seasonality can resemble a trend
        # in one split. It must therefore pass in every split.
        train_fractions = _TRAIN_FRACTIONS[-1:] if is_restarting else _TRAIN_FRACTIONS
        degrees = (1, 2) if is_restarting else (1,)
        error_reductions = [
            [
                _compute_error_reduction(
                    values, unit_indices.to_numpy(), positions.to_numpy(), train_fraction, degree
                )
                for train_fraction in train_fractions
            ]
            for degree in degrees
        ]
        if max(map(min, error_reductions)) > _MIN_ERROR_REDUCTION:
            return True
    return False


def _to_finite_float(sample: pl.DataFrame, name: str) -> pl.Expr:
    """Return column `name` as Float64, with null for non-numbers and magnitudes from 1e100."""
    if is_text(dtype := sample.schema[name]):
        values = to_float(select_column(name).cast(pl.String))
    elif dtype.is_numeric() or dtype == pl.Boolean:
        values = select_column(name).cast(pl.Float64)
    else:
        values = pl.lit(None, pl.Float64)
    return pl.when(values.abs() < 1e100).then(values)


def _is_target_rank(rows: pl.DataFrame) -> bool:
    """Return whether `rows` were numbered after sorting by the target, which is target leakage."""
    differences = pl.col("y").diff().drop_nulls()
    is_sorted = (differences >= 0).all() | (differences <= 0).all()
    # A target with constant differences is itself a counter, such as the remaining cycles.
    is_counter = differences.std() <= 1e-6 * differences.abs().mean()
    unit_results = rows.group_by("unit").agg(is_sorted=is_sorted, is_counter=is_counter)
    return unit_results["is_sorted"].all() and not unit_results["is_counter"].all()


def _compute_error_reduction(
    values: Float64Array,
    unit_indices: Float64Array,
    positions: Float64Array,
    train_fraction: float,
    degree: int,
) -> float:
    """Return the fraction by which a polynomial trend reduces the squared validation error.

    The columns of `values` are the counter, the target and the covariates. `positions` has the
    relative position of each row within its unit, from 0 to 1.
    """
    is_train = positions < train_fraction
    is_validation = ~is_train & (positions < train_fraction + _VALIDATION_FRACTION)
    groups = unit_indices.astype(np.intp)
    values = (values - values.mean(axis=0)) / np.maximum(values.std(axis=0), 1e-150)
    trend_terms = (values[:, 0] ** power for power in range(1, degree + 1))
    matrix = np.column_stack([values[:, 1:], *trend_terms])
    # Subtracting each unit's training mean is equivalent to an intercept per unit.
    train_counts = np.bincount(groups, is_train).clip(1)
    for column in matrix.T:
        column -= (np.bincount(groups, column * is_train) / train_counts)[groups]
    y = matrix[:, 0]

    def compute_validation_error(x: Float64Array) -> float:
        ridge_matrix = x[is_train].T @ x[is_train] + np.eye(x.shape[1])
        coefficients = np.linalg.solve(ridge_matrix, x[is_train].T @ y[is_train])
        return float(np.sum((y[is_validation] - x[is_validation] @ coefficients) ** 2))

    baseline_error = compute_validation_error(matrix[:, 1:-degree])
    trend_error = compute_validation_error(matrix[:, 1:])
    return 1 - trend_error / baseline_error if baseline_error > 0 else 0.0
