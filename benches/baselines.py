"""The metric and the LightGBM baseline that the accuracy benchmarks share.

A table has the columns `split`, `unit` and `y`, and feature columns. The rows of each unit are in
time order.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import polars as pl

import mtl

type NamedTables = Iterator[tuple[str, pl.DataFrame]]


def read_tables(directory: Path) -> NamedTables:
    return ((path.stem, pl.read_parquet(path)) for path in sorted(directory.glob("*.parquet")))


def get_feature_names(table: pl.DataFrame) -> list[str]:
    return [name for name in table.columns if name not in ("split", "unit", "y")]


def split_train_test(table: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    return table.filter(split="train"), table.filter(split="test")


def make_validation_table(table: pl.DataFrame) -> pl.DataFrame:
    """Return the training rows, with the last 20% of each unit relabelled as test rows."""
    is_validation = (pl.int_range(pl.len()) + 0.5 > 0.8 * pl.len()).over("unit")
    split_label = pl.when(is_validation).then(pl.lit("test")).otherwise(pl.lit("train"))
    return table.filter(split="train").with_columns(split=split_label)


def fit_model(train: pl.DataFrame, **fit_options: Any) -> mtl.Model:
    return mtl.fit(train, "y", by="unit", features=get_feature_names(train), **fit_options)


def compute_mean_rmse(test: pl.DataFrame, predictions: np.ndarray) -> float:
    """Return the mean of the per-unit RMSEs, which is NaN if any prediction is NaN."""
    errors = test.select("unit", squared_error=(pl.col("y") - pl.Series(predictions)) ** 2)
    return float(np.mean(errors.group_by("unit").mean()["squared_error"].sqrt().to_numpy()))


def fit_lightgbm(
    x: np.ndarray,
    y: np.ndarray,
    is_validation: np.ndarray,
    categorical_index: int,
    thread_count: int = 0,
) -> lightgbm.Booster:
    """Select the tree count by early stopping on the validation rows, then refit on all rows."""
    parameters = {"learning_rate": 0.05, "num_threads": thread_count, "verbose": -1}

    def make_dataset(selection: np.ndarray | slice) -> lightgbm.Dataset:
        return lightgbm.Dataset(x[selection], y[selection], categorical_feature=[categorical_index])

    train_set = make_dataset(~is_validation)
    booster = lightgbm.train(
        parameters,
        train_set,
        2000,
        valid_sets=[train_set.create_valid(x[is_validation], y[is_validation])],
        callbacks=[lightgbm.early_stopping(50, verbose=False)],
    )
    return lightgbm.train(parameters, make_dataset(slice(None)), max(booster.best_iteration, 1))


class PooledLightGBM:
    """One LightGBM model for all units, with the unit as a categorical feature.

    The last 15% of each unit's rows are the validation set for early stopping.
    """

    def __init__(self, train: pl.DataFrame, thread_count: int = 0) -> None:
        self.unit_dtype = pl.Enum(train["unit"].unique().sort())
        x, y = self._build_feature_matrix(train), train["y"].to_numpy()
        is_validation = train.select((pl.int_range(pl.len()) >= 0.85 * pl.len()).over("unit"))
        self.booster = fit_lightgbm(
            x,
            y,
            is_validation.to_series().to_numpy(),
            categorical_index=0,
            thread_count=thread_count,
        )

    def _build_feature_matrix(self, table: pl.DataFrame) -> np.ndarray:
        unit_index = pl.col("unit").cast(self.unit_dtype).to_physical()
        return table.select(unit_index, *get_feature_names(table)).to_numpy()

    def predict(self, table: pl.DataFrame) -> np.ndarray:
        return np.asarray(self.booster.predict(self._build_feature_matrix(table)))
