"""A training set that computes its time features while its rows are read."""

import math
from collections.abc import Callable
from contextlib import suppress
from copy import replace
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple, Self, override

import numpy as np
import polars as pl

from mtl.errors import MtlError, emit_warning
from mtl.tabular.frames import Accumulator, ProgressCallback
from mtl.tabular.preprocessing import (
    TIME_KEY_COLUMN,
    TimeFeatureTransformer,
    TrainingSet,
    TransformedRows,
    add_time_features,
    compute_time_ranges,
    estimate_sampling_interval,
)
from mtl.tabular.schema import DAY_MICROSECONDS, Float64Array, NativeAdapter, Schema, TimeState
from mtl.tabular.training.residual_state import estimate_recent_start
from mtl.tabular.training.sampling import draw_sample, get_max_sample_rows

# A table that is not in time order is partitioned by unit, with about this many values each.
_PARTITION_VALUES = 1 << 24


@dataclass(frozen=True, eq=False, kw_only=True)
class TimeFeatureDataset(TrainingSet):
    """A training set with time features.

    Its `table` is the `history_table`, because unusable rows also contribute to the EWMAs.
    `collect_sorted` and `accumulate` produce only the usable rows.
    """

    transformer: TimeFeatureTransformer
    initial_ewma_states: Float64Array = field(repr=False)
    final_ewma_states: list[Float64Array] = field(default_factory=list, repr=False)
    """One entry for each completed pass over the rows."""

    @classmethod
    def from_training_set(
        cls,
        training_set: TrainingSet,
        transformer: TimeFeatureTransformer,
        initial_ewma_states: Float64Array,
    ) -> Self:
        """Return `training_set` with the time features of `transformer`."""
        base_fields = {
            base_field.name: getattr(training_set, base_field.name)
            for base_field in fields(TrainingSet)
        }
        base_fields["table"] = training_set.history_table
        return cls(**base_fields, transformer=transformer, initial_ewma_states=initial_ewma_states)

    @cached_property
    @override
    def schema(self) -> Schema:
        return replace(self.transformer.schema, null_values=self.roles.null_values)

    @override
    def collect_sorted(self, query: pl.LazyFrame | None = None) -> pl.DataFrame:
        rows, ewma_states = _transform_usable_rows(
            self.transformer,
            self.usable_filter,
            super().collect_sorted(query),
            self.initial_ewma_states,
        )
        self.final_ewma_states.append(ewma_states)
        return rows

    @override
    def accumulate[A: Accumulator](
        self, create_accumulator: Callable[[], A], batch_size: int, progress: ProgressCallback
    ) -> A:
        table, row_count = self.table, self.total_row_count
        create_wrapper = partial(
            _TimeFeatureAccumulator,
            self.transformer,
            self.usable_filter,
            create_accumulator,
            batch_size,
        )
        wrapper = None
        if table.is_sequential or not self.roles.memory:
            with suppress(_OutOfOrderError):
                wrapper = table.accumulate(create_wrapper, batch_size, row_count, progress)
        if wrapper is None:
            partition_count = math.ceil(row_count * len(table.dtypes) / _PARTITION_VALUES)
            wrapper = table.accumulate_groups(
                create_wrapper, self.roles.by, partition_count, row_count, progress
            )
        self.final_ewma_states.append(wrapper.ewma_states)
        return wrapper.inner


def attach_time_features(training_set: TrainingSet, seed: int) -> TrainingSet:
    """Return `training_set` with any time features that `memory` and `calendar` request."""
    roles, schema = training_set.roles, training_set.schema
    if not (roles.memory or roles.calendar):
        return training_set
    max_row_count, history = get_max_sample_rows(schema), training_set.history_table
    if training_set.usable_row_count <= max_row_count:
        sample = training_set.collect_sorted()
    else:
        sample = draw_sample(training_set, seed, lambda _: None)
    # A sample has gaps, so the sampling interval is estimated from all recent rows.
    recent_start = estimate_recent_start(sample, training_set.total_row_count, max_row_count)
    recent_query = history.frame.filter(pl.col(TIME_KEY_COLUMN) >= recent_start)
    recent_rows = history.collect_shards(
        recent_query.select(*roles.input_columns[-1:], TIME_KEY_COLUMN)
    )
    if (sampling_interval := estimate_sampling_interval(recent_rows, roles)) is None:
        raise MtlError(
            "memory and calendar require a unit with at least 2 distinct timestamps, got 1 for "
            "every unit. Disable both options"
        )
    # Quantiles prevent a single outlying date from extending the time range.
    start, end = np.quantile(sample[TIME_KEY_COLUMN].to_numpy(), [0.002, 0.998], method="nearest")
    extended_schema = add_time_features(schema, roles, sampling_interval, (start, end))
    time_config = extended_schema.time_config
    if not extended_schema.features:
        raise MtlError(
            "there is no input to train on: features is empty, and the timestamps span "
            f"{(end - start) / DAY_MICROSECONDS:.3g} days, expected 2 for the calendar of hourly "
            "rows, 14 for daily rows or 350 for slower ones. Add rows, or name a feature"
        )
    if roles.memory and not (time_config and time_config.ewma_features):
        emit_warning("memory adds no features, because it requires a numeric, non-circular feature")
    if roles.calendar and not (time_config and time_config.calendar):
        emit_warning(
            "calendar adds no features, because the timestamps cover too few daily, weekly or "
            "yearly cycles"
        )
    if time_config is None:
        return training_set
    encoding = None
    if time_config.ewma_features:
        encoding = NativeAdapter(schema).build_training_batch(sample).fit_encoding()
    transformer = TimeFeatureTransformer(NativeAdapter(extended_schema), encoding)
    empty_state = TimeState.create_empty(len(schema.units), time_config)
    return TimeFeatureDataset.from_training_set(training_set, transformer, empty_state.ewma_states)


def get_final_ewma_states(training_set: TrainingSet) -> Float64Array | None:
    """Return the EWMA states after the latest pass, or None without time features."""
    if isinstance(training_set, TimeFeatureDataset):
        return training_set.final_ewma_states[-1]
    return None


def _transform_usable_rows(
    transformer: TimeFeatureTransformer,
    usable_filter: pl.Expr | None,
    rows: pl.DataFrame,
    ewma_states: Float64Array,
) -> TransformedRows:
    """Compute the time features over all `rows`, and then apply any `usable_filter`."""

    def filter_usable(frame: pl.DataFrame) -> pl.DataFrame:
        return frame if usable_filter is None else frame.filter(usable_filter)

    last_target_times = compute_time_ranges(filter_usable(rows), transformer.schema).last
    rows, ewma_states = transformer.append_features(rows, ewma_states, last_target_times)
    return TransformedRows(filter_usable(rows), ewma_states)


class _OutOfOrderError(Exception):
    """A row is not later than all rows of its unit in the previous batches."""


class _TimeFeatureState(NamedTuple):
    inner_state: Any
    last_timestamps: Float64Array
    """For each unit, or NaN if the shard has none of its rows."""
    ewma_states: Float64Array
    """Only for the units that have a last timestamp."""


class _TimeFeatureAccumulator[A: Accumulator]:
    """Passes the usable rows with their time features to `inner`, about `batch_size` at a time."""

    def __init__(
        self,
        transformer: TimeFeatureTransformer,
        usable_filter: pl.Expr | None,
        create_inner: Callable[[], A],
        batch_size: int,
    ) -> None:
        self._transformer = transformer
        self._usable_filter = usable_filter
        self._batch_size = batch_size
        self.inner = create_inner()
        schema = transformer.schema
        empty_state = TimeState.create_empty(len(schema.units), schema.time_config)
        self.ewma_states = empty_state.ewma_states
        self._last_timestamps = empty_state.time_ranges[:, 1]

    def add(self, batch: pl.DataFrame, start_index: int) -> None:
        if self.ewma_states.size:
            time_ranges = compute_time_ranges(batch, self._transformer.schema)
            if (time_ranges.first <= self._last_timestamps).any():
                raise _OutOfOrderError
            self._last_timestamps = np.fmax(self._last_timestamps, time_ranges.last)
        offsets = [0]
        if batch.height > self._batch_size:
            # Split only between distinct timestamps.
            batch = batch.sort(TIME_KEY_COLUMN)
            timestamps = batch[TIME_KEY_COLUMN].to_numpy()
            offsets = np.unique(timestamps.searchsorted(timestamps[:: self._batch_size])).tolist()
        for start, end in pairwise([*offsets, batch.height]):
            rows, self.ewma_states = _transform_usable_rows(
                self._transformer, self._usable_filter, batch[start:end], self.ewma_states
            )
            if rows.height:
                self.inner.add(rows, start_index + start)

    def get_state(self) -> _TimeFeatureState:
        has_rows = ~np.isnan(self._last_timestamps)
        return _TimeFeatureState(
            self.inner.get_state(), self._last_timestamps, self.ewma_states[has_rows]
        )

    def merge(self, state: _TimeFeatureState) -> None:
        self.inner.merge(state.inner_state)
        self.ewma_states[~np.isnan(state.last_timestamps)] = state.ewma_states
        self._last_timestamps = np.fmax(self._last_timestamps, state.last_timestamps)
