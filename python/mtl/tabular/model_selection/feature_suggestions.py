"""A test of whether the options `memory` or `calendar` would improve a model that lacks them."""

from copy import replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mtl.tabular.model import Model
from mtl.tabular.preprocessing import (
    TimeFeatureTransformer,
    Timestamps,
    TrainingSet,
    add_time_features,
    get_timestamps,
    to_local_time,
)
from mtl.tabular.schema import Float64Array, NativeAdapter, TimeState

_MAX_SCANNED_ROWS = 100_000
_MAX_FITTED_ROWS = 20_000
_MAX_FEATURES = 60
_FOLD_COUNT = 4
_TIME_BLOCK_COUNT = 12
_MIN_RMSE_REDUCTION = 0.05


def suggest_time_features(model: Model, training_set: TrainingSet) -> dict[str, float]:
    """Return a lower bound on the relative RMSE reduction of each option that is worth using.

    The bound is cross-validated over time blocks, for a linear regression of the residuals on the
    option's features.
    """
    schema, sampling_interval = model.schema, model.core.get_sampling_interval()
    if schema.clock is None or sampling_interval is None or len(schema.features) > _MAX_FEATURES:
        return {}
    roles = schema.roles
    candidate_roles = replace(
        roles, memory=not roles.memory, calendar=schema.clock.is_datetime and not roles.calendar
    )
    rows = training_set.table.collect(training_set.table.frame.head(_MAX_SCANNED_ROWS))
    timestamps = get_timestamps(rows)
    time_range = (timestamps.min(), timestamps.max())
    candidate_schema = add_time_features(
        schema.without_time_features(), candidate_roles, sampling_interval, time_range
    )
    if (time_config := candidate_schema.time_config) is None:
        return {}
    transformer = TimeFeatureTransformer(NativeAdapter(candidate_schema), model.core.get_encoding())
    time_columns = transformer.transform(
        list(map(rows.get_column, roles.input_columns)),
        Timestamps(timestamps, to_local_time(timestamps, schema.clock)),
        TimeState.create_empty(len(schema.units), time_config).ewma_states,
    ).columns
    sample_indices = np.random.default_rng(0).permutation(rows.height)[:_MAX_FITTED_ROWS]
    sample_indices = sample_indices[timestamps[sample_indices].argsort()]
    residuals = _compute_standardised_residuals(model, rows)[sample_indices]

    regressors: dict[str, list[NDArray[Any]]] = {"memory": [], "calendar": []}
    for feature, source_index, column in zip(
        candidate_schema.time_features, time_config.source_features, time_columns, strict=True
    ):
        values = column.to_physical().to_numpy()[sample_indices]
        if source_index is not None:
            source_values = rows.get_column(roles.features[source_index]).to_numpy()[sample_indices]
            regressors["memory"].append(values - source_values)
        elif feature.period is not None:
            angles = (2 * np.pi * harmonic / feature.period * values for harmonic in (1, 2, 3))
            regressors["calendar"] += [
                basis(angle) for angle in angles for basis in (np.sin, np.cos)
            ]
        else:
            regressors["calendar"] += [values == code for code in range(len(feature.levels or ()))]
    reductions = {
        option: _estimate_rmse_reduction(columns, residuals)
        for option, columns in regressors.items()
        if columns
    }
    return {option: value for option, value in reductions.items() if value >= _MIN_RMSE_REDUCTION}


def _compute_standardised_residuals(model: Model, rows: pl.DataFrame) -> Float64Array:
    """Return residuals of shape (rows, targets), standardised within each unit."""
    predicted = model.get_predictor(unknown="null").with_log().predict_frame(rows).to_numpy()
    actual = np.column_stack([rows.get_column(name).to_numpy() for name in model.targets])
    residuals = pl.DataFrame(actual - predicted, orient="row", nan_to_null=True)
    values, units = pl.all(), model.schema.roles.get_unit_labels(rows)
    z_scores = (values - values.mean().over(units)) / values.std().over(units)
    return residuals.select(z_scores).to_numpy()


def _estimate_rmse_reduction(regressors: list[NDArray[Any]], residuals: Float64Array) -> float:
    """Return the cross-validated RMSE reduction of a ridge regression, for the best target."""
    values = np.nan_to_num(np.column_stack([*regressors, residuals]), posinf=0, neginf=0)
    values = np.clip((values - values.mean(axis=0)) / (values.std(axis=0) + 1e-300), -6, 6)
    folds = np.arange(len(values)) * _TIME_BLOCK_COUNT // len(values) % _FOLD_COUNT
    fold_values = (values[folds == fold] for fold in range(_FOLD_COUNT))
    test_grams = np.array([block.T @ block for block in fold_values])
    train_grams, size = test_grams.sum(axis=0) - test_grams, len(regressors)
    penalty = (1e-3 * len(values) + 10) * np.eye(size)
    slopes = np.linalg.solve(train_grams[:, :size, :size] + penalty, train_grams[:, :size, size:])
    explained = slopes * (2 * test_grams[:, :size, size:] - test_grams[:, :size, :size] @ slopes)
    r_squared = explained.sum(axis=(0, 1)) / (test_grams.sum(axis=0).diagonal()[size:] + 1e-9)
    return float(1 - np.sqrt(1 - r_squared.max()))
