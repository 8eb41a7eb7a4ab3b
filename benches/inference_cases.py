"""Synthetic inputs and fitted models of any size, for the prediction benchmarks."""

from functools import cache

import numpy as np
import polars as pl
from numpy.typing import NDArray

import mtl


def generate_features(row_count: int, feature_count: int, seed: int = 1) -> NDArray[np.float32]:
    """Return a C-order matrix with the 64-byte alignment that JAX requires for zero-copy input."""
    value_count = row_count * feature_count
    buffer = np.empty(value_count + 16, np.float32)
    offset = -buffer.ctypes.data % 64 // 4
    x = buffer[offset : offset + value_count].reshape(row_count, feature_count)
    np.random.default_rng(seed).random(out=x, dtype=np.float32)
    x *= 20
    return x


def generate_unit_indices(row_count: int, unit_count: int, grouped: bool) -> NDArray[np.int64]:
    """Return each row's unit index: in contiguous blocks if `grouped`, otherwise random."""
    if grouped:
        return np.arange(row_count) * unit_count // row_count
    return np.random.default_rng(2).integers(unit_count, size=row_count)


def format_unit_labels(unit_indices: NDArray[np.int64]) -> pl.Series:
    labels = pl.Series("unit", [f"R{index:05}" for index in range(unit_indices.max() + 1)])
    return labels[unit_indices]


def build_table(x: NDArray[np.floating], unit_indices: NDArray[np.int64]) -> pl.DataFrame:
    """Return a table with Float64 feature columns and a String `unit` column."""
    columns = {f"x{index}": column.astype(np.float64) for index, column in enumerate(x.T)}
    return pl.DataFrame(columns).with_columns(format_unit_labels(unit_indices))


@cache
def fit_synthetic_model(
    feature_count: int,
    rule_count: int,
    unit_count: int,
    target_count: int = 1,
    circular_count: int = 0,
) -> mtl.Model:
    """Fit an `Auto` model to a nonlinear function whose slope in `x2` varies slightly by unit."""
    row_count = max(2000, 6 * unit_count)
    x = generate_features(row_count, feature_count, seed=0)
    unit_indices = generate_unit_indices(row_count, unit_count, grouped=True)
    rng = np.random.default_rng(0)
    targets = {
        f"y{index}": np.sin(x[:, index % feature_count] / 3) * x[:, 1]
        + (0.5 + 0.1 * np.sin(unit_indices)) * x[:, 2]
        + rng.normal(size=row_count)
        for index in range(target_count)
    }
    return mtl.fit(
        build_table(x, unit_indices).with_columns(**targets),
        list(targets),
        by="unit",
        features=[f"x{index}" for index in range(feature_count)],
        circular={f"x{index}": 20 for index in range(circular_count)},
        method=mtl.Auto(rules=rule_count),
    )
