"""Conversion of Polars columns for the Rust core, which uses indices in place of names."""

import unicodedata
from collections.abc import Sequence
from copy import replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import polars as pl

from mtl import _native
from mtl.argument_validation import to_list
from mtl.tabular.frames import (
    get_numeric_sentinels,
    is_text,
    normalize_stored_label,
    select_column,
    to_categories,
    to_labels,
    to_numbers,
)
from mtl.tabular.schema.column_roles import WEIGHT_COLUMN
from mtl.tabular.schema.model_schema import Schema
from mtl.tabular.schema.native_types import Encoding, Float64Array

_INTEGER_DTYPES = (pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64)
_ZERO_COPY_DTYPES = {*_INTEGER_DTYPES, pl.Float32, pl.Float64, pl.Decimal, pl.Boolean}


class NativeAdapter:
    """Builds native batches for one schema, without copying columns of the common dtypes."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.unit_index = _build_label_index(schema.units)
        self._level_indices = [
            None if feature.levels is None else _build_label_index(feature.levels)
            for feature in schema.features
        ]
        table_null_values = list(map(schema.roles.get_null_values, schema.roles.features))
        self._null_values = table_null_values + [[]] * len(schema.time_features)
        global_sentinels = get_numeric_sentinels(schema.null_values)
        self.column_sentinels = {
            index: sentinels
            for index, sentinels in enumerate(map(get_numeric_sentinels, table_null_values))
            if sentinels != global_sentinels and self._level_indices[index] is None
        }
        """The sentinels of each feature that has more than the global ones in the core."""

    def __reduce__(self) -> tuple[Any, ...]:
        return NativeAdapter, (self.schema,)

    @cached_property
    def without_time_features(self) -> NativeAdapter:
        """The adapter for the table features alone."""
        return NativeAdapter(self.schema.without_time_features())

    @cached_property
    def without_ewma(self) -> NativeAdapter:
        """The adapter for the table features followed by the calendar features."""
        schema, time_config = self.schema, self.schema.time_config
        if time_config is None or not time_config.calendar:
            return self.without_time_features
        features = (*schema.table_features, *schema.features[-len(time_config.calendar) :])
        return NativeAdapter(
            replace(schema, features=features, time_config=replace(time_config, ewma_features=()))
        )

    @cached_property
    def real_values(self) -> list[tuple[int, float]]:
        """The declared real values, as (feature index, value) pairs."""
        return [
            (index, value)
            for index, feature in enumerate(self.schema.table_features)
            if feature.levels is None
            for value in sorted(self.schema.parse_options.get_real_values(feature.name))
        ]

    def build_feature_batch(self, columns: Sequence[pl.Series]) -> _native.FeatureBatch:
        """Return a batch that borrows `columns`: one per feature, and then any unit column."""
        level_indices = self._level_indices.copy()
        features = list(columns[: len(level_indices)])
        for index, (values, level_index) in enumerate(zip(features, level_indices, strict=True)):
            if level_index is None:
                features[index] = self._clean_numeric_column(values, index)
            else:
                features[index], level_indices[index] = prepare_label_column(
                    self._clean_categorical_column(values, index), level_index
                )
        if len(columns) == len(features):
            return _native.FeatureBatch(features, 0, None, level_indices)
        units, unit_index = prepare_label_column(columns[-1], self.unit_index)
        return _native.FeatureBatch(features, units, unit_index, level_indices)

    def build_training_batch(self, frame: pl.DataFrame) -> _native.TrainingBatch:
        """Return a batch that borrows the features, targets and weights of cleaned rows."""
        schema = self.schema
        names = [*(feature.name for feature in schema.features), *to_list(schema.by)]
        features = self.build_feature_batch(list(map(frame.get_column, names)))
        targets = list(map(frame.get_column, schema.targets))
        weights = frame.get_column(WEIGHT_COLUMN, default=None)
        # The Arrow C interface truncates a name at its first NUL byte.
        weights = None if weights is None else weights.alias("weight")
        sentinels = get_numeric_sentinels(schema.null_values)
        return _native.TrainingBatch(
            features, targets, schema, sentinels, self.real_values, weights
        )

    def _clean_numeric_column(self, values: pl.Series, feature_index: int) -> pl.Series:
        dtype = values.dtype
        if type(dtype) in _ZERO_COPY_DTYPES and feature_index not in self.column_sentinels:
            return values
        expression = to_numbers(values.name, dtype, self._null_values[feature_index])
        return values.to_frame().select(expression).to_series()

    def _clean_categorical_column(self, values: pl.Series, feature_index: int) -> pl.Series:
        if not (null_values := self._null_values[feature_index]):
            return values
        categories = to_categories(values.name, values.dtype, null_values)
        # Converting every string is much slower than predicting, so test the distinct values first.
        if values.unique().drop_nulls().to_frame().select(categories).to_series().has_nulls():
            return values.to_frame().select(categories).to_series()
        return values


def mask_out_of_range(schema: Schema, encoding: Encoding) -> dict[str, pl.Expr]:
    """Return an expression for each numeric feature that is null outside its valid range."""
    return {
        feature.name: pl.when(values.is_between(low, high)).then(values)
        for feature, low, high in zip(schema.features, encoding.low, encoding.high, strict=True)
        if feature.levels is None
        for values in [select_column(feature.name)]
    }


def get_level_inputs(schema: Schema, encoding: Encoding) -> dict[str, Float64Array]:
    """Return the unscaled (levels, inputs) matrix of each categorical feature.

    It contains the target encodings, or is the identity for a one-hot encoded feature.
    """
    remaining_effects, level_inputs = encoding.effects.astype(np.float64), {}
    for feature in schema.features:
        if size := feature.effects * len(feature.levels or ()):
            feature_effects, remaining_effects = np.split(remaining_effects, [size])
            level_inputs[feature.name] = feature_effects.reshape(-1, feature.effects)
        elif feature.levels is not None:
            level_inputs[feature.name] = np.eye(len(feature.levels))
    return level_inputs


def index_label_variants(labels: Sequence[str]) -> dict[str, int]:
    """Map each of `labels`, and each of its equivalent forms, to its index."""
    exact = {label: index for index, label in enumerate(labels)}
    normalized = {normalize_stored_label(label): index for label, index in exact.items()} | exact
    # macOS file names use Unicode normalization form NFD.
    decomposed = {unicodedata.normalize("NFD", label): index for label, index in normalized.items()}
    return decomposed | normalized


def _build_label_index(labels: Sequence[str]) -> _native.LabelIndex:
    return _native.LabelIndex(index_label_variants(labels))


def prepare_label_column(
    values: pl.Series, label_index: _native.LabelIndex
) -> tuple[pl.Series, _native.LabelIndex]:
    """Return `values` in a dtype that the core supports, and the index for that representation."""
    if isinstance(dtype := values.dtype, pl.Categorical):
        # An Arrow export would re-encode the whole column. Passing the physical codes is cheaper,
        # unless the global list of categories is long relative to the column.
        codes = values.to_physical()
        if isinstance(max_code := codes.max(), int) and max_code < len(values) // 32:
            return codes, label_index.for_codes(list(islice(dtype.categories, max_code + 1)))
    if is_text(dtype) or isinstance(dtype, _INTEGER_DTYPES):
        return values, label_index
    return values.to_frame().select(to_labels(values.name, dtype)).to_series(), label_index
