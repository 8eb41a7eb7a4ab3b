"""The baseline of a hold-out assessment: ordinary least squares for each task."""

import math
from copy import replace

import numpy as np
import polars as pl

from mtl.tabular.frames import select_column
from mtl.tabular.model import Model
from mtl.tabular.model_selection.splits import Split, mask_unusable_targets
from mtl.tabular.preprocessing import TrainingSet, materialize_time_features
from mtl.tabular.schema import Float64Array

# The baseline is skipped if the Gram matrices of all tasks have more elements than this.
_MAX_GRAM_ELEMENTS = 32_000_000


def compute_linear_rmse(model: Model, split: Split) -> pl.Series:
    """Return each task's held-out RMSE of a linear regression on the training rows of `split`.

    The regression uses the encoded inputs of `model`, and skips rows with an out-of-range value.
    """
    _, train_table = materialize_time_features(model, mask_unusable_targets(split.train))
    model, test_table = materialize_time_features(model, split.test)
    schema, training_set = model.schema, replace(split.train, table=train_table)
    task_count = len(schema.units) * len(schema.targets)
    if task_count * (schema.input_count + 2) ** 2 > _MAX_GRAM_ELEMENTS:
        return pl.Series("linear_rmse", [None] * task_count, pl.Float64)

    # Centre the targets, because squares near 1e18 would lose the errors to rounding.
    targets = list(map(select_column, schema.targets))
    medians = (target.filter(target.is_finite()).median() for target in targets)
    centres = train_table.collect(train_table.frame.head(10_000).select(medians)).row(0)
    targets = [target - (centre or 0) for target, centre in zip(targets, centres, strict=True)]
    queries = (
        table.frame.select(schema.roles.clean_columns(table)) for table in (train_table, test_table)
    )
    with np.errstate(all="ignore"):
        train_grams, test_grams = (
            _accumulate_gram_matrices(model, training_set, query, targets) for query in queries
        )
        errors = list(map(_compute_test_rmse, train_grams, test_grams, strict=True))
    return pl.Series("linear_rmse", errors, pl.Float64)


def _accumulate_gram_matrices(
    model: Model, training_set: TrainingSet, rows: pl.LazyFrame, targets: list[pl.Expr]
) -> Float64Array:
    """Return each task's Gram matrix of the columns [1, inputs, target]."""
    size, feature_count = model.schema.input_count + 2, len(model.features)
    grams = np.zeros((len(model.units), len(targets), size, size))
    expressions = [*map(select_column, model.features), *targets]
    for units, batch in training_set.iter_batches(rows, expressions):
        columns = batch.get_columns()
        inputs = model.core.encode(model.adapter.build_feature_batch(columns[:feature_count]))
        # NumPy uses a radix sort for integers of up to 16 bits.
        order = np.argsort(units.astype(np.min_scalar_type(len(grams))), kind="stable")
        unit_ends = np.bincount(units).cumsum()
        for target_index, target in enumerate(columns[feature_count:]):
            values = np.vstack([np.ones(len(units)), inputs, target.to_numpy()]).take(order, axis=1)
            values[:, ~np.isfinite(values).all(axis=0)] = 0
            for unit in np.flatnonzero(np.diff(unit_ends, prepend=0)):
                block = values[:, unit_ends[unit - 1] if unit else 0 : unit_ends[unit]]
                grams[unit, target_index] += block @ block.T
    return grams.reshape(-1, size, size)


def _compute_test_rmse(train_gram: Float64Array, test_gram: Float64Array) -> float | None:
    train_count, test_count = train_gram[0, 0], test_gram[0, 0]
    if not (train_count and test_count and np.isfinite(train_gram).all()):
        return None
    mean = train_gram[0, 1:] / train_count
    covariance = train_gram[1:, 1:] / train_count - np.outer(mean, mean)
    # The inputs are of order 1, so this ridge only regularizes constant or collinear ones.
    slopes = np.linalg.solve(
        covariance[:-1, :-1] + 1e-9 * np.eye(len(mean) - 1), covariance[:-1, -1]
    )
    coefficients = np.concatenate([[mean[-1] - slopes @ mean[:-1]], slopes, [-1]])
    return math.sqrt(max(coefficients @ test_gram @ coefficients, 0) / test_count)
