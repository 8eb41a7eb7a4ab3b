"""Selection of a model's time features, and their computation for a batch of rows."""

import dataclasses
from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from mtl import _native
from mtl.tabular.frames import Table, get_numeric_sentinels, select_column, to_labels
from mtl.tabular.preprocessing.time_features.calendar import (
    MIN_LEVEL_COUNTS,
    check_country,
    iter_calendar_columns,
    select_calendar_features,
)
from mtl.tabular.preprocessing.time_features.ewma import build_ewma_features, select_half_lives
from mtl.tabular.preprocessing.time_features.timestamps import (
    Timestamps,
    get_time_columns,
    parse_timestamps,
)
from mtl.tabular.schema import (
    ColumnRoles,
    Encoding,
    EwmaResult,
    Feature,
    FittedModel,
    Float64Array,
    NativeAdapter,
    Schema,
    TimeFeatureConfig,
    TimeState,
)

_STRUCT_COLUMN = "\0time_features"


def add_time_features(
    schema: Schema, roles: ColumnRoles, sampling_interval: float, time_range: tuple[float, float]
) -> Schema:
    """Return `schema` plus the features that `roles` requests and that `time_range` supports."""
    table_features = schema.features
    day_length = schema.clock.day_length if schema.clock else 0.0
    country = roles.calendar if isinstance(roles.calendar, str) else None
    if country is not None:
        check_country(country)
    calendar_features: list[Feature] = []
    if roles.calendar:
        calendar_features += select_calendar_features(
            sampling_interval, time_range, country, len(schema.targets)
        )
    ewma_indices = tuple(
        index
        for index, feature in enumerate(table_features)
        if roles.memory and feature.levels is None and feature.period is None
    )
    half_lives: tuple[float, ...] = ()
    if ewma_indices:
        duration = time_range[1] - time_range[0]
        half_lives = select_half_lives(sampling_interval, duration, day_length, len(ewma_indices))
    components = tuple(feature.name for feature in calendar_features)
    time_config = TimeFeatureConfig(
        sampling_interval, ewma_indices, half_lives, components, country
    )

    ewma_features = build_ewma_features(table_features, time_config, day_length)
    used_names = {*roles.input_columns, *roles.targets, *roles.time, roles.weight}
    time_features = []
    for feature in (*ewma_features, *calendar_features):
        while feature.name in used_names:
            feature = replace(feature, name=f"{feature.name} (from the time)")
        used_names.add(feature.name)
        time_features.append(feature)
    if not time_features:
        return schema
    return replace(schema, features=(*table_features, *time_features), time_config=time_config)


def has_valid_time_config(schema: Schema) -> bool:
    """Return whether the `time_config` of a loaded `schema` is consistent with its features."""
    if (time_config := schema.time_config) is None:
        return True
    table_feature_count = len(schema.features) - len(time_config.source_features)
    calendar_features = schema.features[len(schema.features) - len(time_config.calendar) :]
    return (
        table_feature_count >= 0
        and bool(schema.time and schema.clock and time_config.source_features)
        and all(0 <= index < table_feature_count for index in time_config.ewma_features)
        and all(
            component in MIN_LEVEL_COUNTS
            and len(feature.levels or ()) >= MIN_LEVEL_COUNTS[component]
            for component, feature in zip(time_config.calendar, calendar_features, strict=True)
        )
    )


def compute_calendar_columns(schema: Schema, timestamps: Timestamps) -> list[pl.Series]:
    """Return a column for each calendar feature of `schema`."""
    if (time_config := schema.time_config) is None or not time_config.calendar:
        return []
    assert timestamps.local is not None
    calendar_features = schema.features[-len(time_config.calendar) :]
    return list(iter_calendar_columns(timestamps.local, time_config, calendar_features))


class TimeFeatureColumns(NamedTuple):
    """The time features of one batch."""

    columns: list[pl.Series]
    ewma_states: Float64Array
    """The `TimeState.ewma_states` after the batch."""
    short_history_count: int
    """The number of rows with too little history for their EWMAs."""


class TransformedRows(NamedTuple):
    """Prepared `rows` with their time features, and the `ewma_states` after them."""

    rows: pl.DataFrame
    ewma_states: Float64Array


@dataclass(frozen=True)
class TimeFeatureTransformer:
    """Computes the time features that `schema.time_config` defines."""

    adapter: NativeAdapter
    encoding: Encoding | None
    """Determines the invalid values that the EWMAs skip. It may be None without EWMA features."""

    @property
    def schema(self) -> Schema:
        """The schema of `adapter`."""
        return self.adapter.schema

    def transform(
        self,
        input_columns: Sequence[pl.Series],
        timestamps: Timestamps,
        ewma_states: Float64Array,
        last_target_times: Float64Array | None = None,
    ) -> TimeFeatureColumns:
        """Return the time features for the values of `ColumnRoles.input_columns`.

        The EWMAs continue from `ewma_states`. In training, `last_target_times` has the timestamp
        of each unit's last target value.
        """
        schema, ewma_columns, short_history_count = self.schema, [], 0
        assert schema.time_config is not None
        if schema.time_config.ewma_features:
            absolute = timestamps.absolute
            result = self._compute_ewma(input_columns, absolute, ewma_states, last_target_times)
            if result.unknown_unit_count and last_target_times is None:
                result = self._compute_ewma_with_new_units(input_columns, absolute, ewma_states)
            ewma_columns = [
                pl.Series(feature.name, means)
                for feature, means in zip(schema.time_features, result.means, strict=False)
            ]
            ewma_states, short_history_count = result.states, result.short_history_count
        columns = ewma_columns + compute_calendar_columns(schema, timestamps)
        return TimeFeatureColumns(columns, ewma_states, short_history_count)

    def append_features(
        self, rows: pl.DataFrame, ewma_states: Float64Array, last_target_times: Float64Array
    ) -> TransformedRows:
        """Append the time features to prepared `rows`; see `transform`."""
        roles = self.schema.roles
        time_columns = list(map(rows.get_column, get_time_columns(Table(rows.lazy()), roles)))
        timestamps = parse_timestamps(time_columns, roles)
        input_columns = list(map(rows.get_column, roles.input_columns))
        features = self.transform(input_columns, timestamps, ewma_states, last_target_times)
        return TransformedRows(rows.hstack(features.columns), features.ewma_states)

    def _compute_ewma(
        self,
        input_columns: Sequence[pl.Series],
        timestamps: Float64Array,
        ewma_states: Float64Array,
        last_target_times: Float64Array | None,
    ) -> EwmaResult:
        schema = self.schema
        if last_target_times is None:
            last_target_times = np.full(len(schema.units), np.nan)
        assert schema.time_config is not None and self.encoding is not None
        return _native.compute_ewma(
            self.adapter.without_time_features.build_feature_batch(input_columns),
            timestamps,
            schema.time_config,
            self.encoding,
            get_numeric_sentinels(schema.null_values),
            ewma_states,
            last_target_times,
        )

    def _compute_ewma_with_new_units(
        self,
        input_columns: Sequence[pl.Series],
        timestamps: Float64Array,
        ewma_states: Float64Array,
    ) -> EwmaResult:
        """Compute the EWMAs with an empty initial state for each unit that is not in the model."""
        schema, units = self.schema, input_columns[-1]
        labels = units.unique().to_frame().select(to_labels(units.name, units.dtype)).to_series()
        extended_schema = schema.with_units(
            [label for label in labels.drop_nulls().unique() if label not in schema.unit_indices]
        )
        time_state = TimeState(np.zeros((len(schema.units), 2)), ewma_states)
        time_state = time_state.with_unit_count(len(extended_schema.units), schema.time_config)
        transformer = replace(self, adapter=NativeAdapter(extended_schema))
        return transformer._compute_ewma(input_columns, timestamps, time_state.ewma_states, None)


def materialize_time_features[M: FittedModel](model: M, table: Table) -> tuple[M, Table]:
    """Return `to_rowwise_model(model)`, and `table` with a column for each time feature.

    The rows can then be sampled, split or modified without changing their time features.
    """
    schema, roles = model.schema, model.schema.roles
    if schema.time_config is None:
        return model, table
    time_state = model.time_state
    assert time_state is not None
    transformer = TimeFeatureTransformer(model.adapter, model.core.get_encoding())
    feature_dtypes = {feature.name: _get_dtype(feature) for feature in schema.time_features}

    def compute_features(columns: Sequence[pl.Series], **_: Any) -> pl.Series:
        input_count = len(roles.input_columns)
        timestamps = parse_timestamps(columns[input_count:], roles)
        features = transformer.transform(columns[:input_count], timestamps, time_state.ewma_states)
        return pl.DataFrame(features.columns).to_struct()

    names = [*roles.resolve_columns(table, roles.input_columns), *get_time_columns(table, roles)]
    feature_struct = pl.map_batches(
        list(map(select_column, names)), compute_features, pl.Struct(feature_dtypes)
    )
    query = table.frame.select(
        select_column(name) for name in table.dtypes if name not in feature_dtypes
    )
    query = query.with_columns(feature_struct.alias(_STRUCT_COLUMN)).unnest(_STRUCT_COLUMN)
    return to_rowwise_model(model), table.with_frame(query)


def to_rowwise_model[M: FittedModel](model: M) -> M:
    """Return a copy of `model` that reads its time features from ordinary columns."""
    time_state = model.time_state
    if time_state is not None:
        time_state = replace(time_state, ewma_states=time_state.ewma_states[..., :0])
    schema = replace(model.schema, time_config=None)
    return dataclasses.replace(model, schema=schema, time_state=time_state)


def _get_dtype(feature: Feature) -> pl.DataType:
    return pl.Float64() if feature.levels is None else pl.Enum(feature.levels)
