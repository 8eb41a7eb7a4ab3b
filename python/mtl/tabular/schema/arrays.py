"""Conversion of NumPy features and unit labels to a batch for the Rust core.

Float32 and float64 arrays are not copied. Polars is called only if the labels are a Polars Series,
because it can deadlock in a forked process.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from mtl import _native
from mtl.errors import MtlError
from mtl.tabular.frames import format_label
from mtl.tabular.schema.model_schema import Schema
from mtl.tabular.schema.native_adapter import NativeAdapter, prepare_label_column
from mtl.tabular.schema.native_types import FloatMatrix

_ZERO_COPY_DTYPES = {np.dtype(np.float32), np.dtype(np.float64)}


def as_matrix(x: Any, schema: Schema) -> FloatMatrix:
    """Return `x` as a float32 or float64 array of shape (rows, features), with any strides."""
    if type(x) is not np.ndarray:
        if isinstance(x, np.ma.MaskedArray):
            x = np.ma.filled(x.astype(np.result_type(x.dtype, np.float32)), np.nan)
        elif hasattr(x, "columns"):
            raise MtlError(f"x must be an array, got {type(x).__name__}. For a table, call predict")
    try:
        values: FloatMatrix = np.asarray(x)
        if values.dtype not in _ZERO_COPY_DTYPES or not values.flags.aligned:
            casting: Any = "unsafe" if values.dtype == object else "same_kind"
            dtype = np.float32 if values.dtype.char in "ef" else np.float64
            values = values.astype(dtype, casting=casting)
    except (TypeError, ValueError, OverflowError) as error:
        raise MtlError(f"x must contain real numbers: {error}") from error
    if values.ndim != 2 or values.shape[1] != len(schema.features):
        names = ", ".join(schema.roles.features)
        raise MtlError(
            f"x must have shape (rows, {len(schema.features)}) for {names}, got {values.shape}"
        )
    return values


def mask_sentinels(x: FloatMatrix, adapter: NativeAdapter) -> FloatMatrix:
    """Return a copy of `x` with NaN for the sentinels that are declared for a single feature."""
    x = x.copy()
    for feature_index, sentinels in adapter.column_sentinels.items():
        x[np.isin(x[:, feature_index], sentinels), feature_index] = np.nan
    return x


def build_array_batch(x: FloatMatrix, unit: Any, adapter: NativeAdapter) -> _native.FeatureBatch:
    """Return a batch that borrows `x`. `unit` is one label, or one label per row."""
    unit_index = adapter.unit_index
    if unit is None:
        if len(adapter.schema.units) > 1:
            raise MtlError(
                f'unit is None, expected a label of "{adapter.schema.by}" or one label per row. '
                "Pass unit="
            )
        return _native.FeatureBatch(x, 0)
    if (
        isinstance(unit, (str, bytes))
        or getattr(unit, "ndim", 1) == 0
        or not hasattr(unit, "__len__")
    ):
        return _native.FeatureBatch(x, unit_index.get_index(format_label(unit)))
    if hasattr(unit, "factorize"):
        # pandas has several kinds of missing value, and `factorize` maps all of them to -1.
        codes, distinct_values = unit.factorize()
        labels = ["", *map(format_label, np.asarray(distinct_values))]
        return _native.FeatureBatch(x, codes + 1, unit_index.for_codes(labels))
    if isinstance(unit, pl.Series):
        return _native.FeatureBatch(x, *prepare_label_column(unit, unit_index))
    if isinstance(unit, np.ma.MaskedArray):
        unit = [None if value is np.ma.masked else value for value in unit]
    if isinstance(unit, (list, tuple)):
        return _build_batch_from_list(x, unit, unit_index)
    units = np.asarray(unit)
    if units.ndim != 1:
        raise MtlError(f"unit must be one label or one label per row, got shape {units.shape}")
    if units.dtype.kind in "iu" and units.dtype.isnative:
        return _native.FeatureBatch(x, np.require(units, requirements="A"), unit_index)
    if units.dtype.kind == "U" and units.dtype.isnative:
        code_points = np.require(units, requirements=["C", "A"])[:, None].view(np.uint32)
        return _native.FeatureBatch(x, code_points, unit_index)
    if units.dtype.kind in "fM":
        distinct_values, codes = np.unique(units, return_inverse=True)
        labels = list(map(format_label, distinct_values))
        return _native.FeatureBatch(x, codes, unit_index.for_codes(labels))
    return _build_batch_from_list(x, units.tolist(), unit_index)


def _build_batch_from_list(
    x: FloatMatrix, units: Sequence[Any], unit_index: _native.LabelIndex
) -> _native.FeatureBatch:
    try:
        code_by_unit = {unit: code for code, unit in enumerate(set(units))}
    except TypeError as error:
        raise MtlError(f"unit must be one label or one label per row: {error}") from error
    codes = np.fromiter(map(code_by_unit.__getitem__, units), np.uint32, len(units))
    labels = list(map(format_label, code_by_unit))
    return _native.FeatureBatch(x, codes, unit_index.for_codes(labels))
