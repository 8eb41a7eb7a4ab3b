"""The time state of a fitted model: each unit's training period, and the residual model."""

from copy import replace
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from mtl import _native
from mtl.tabular.preprocessing import (
    TIME_KEY_COLUMN,
    Timestamps,
    compute_time_ranges,
    get_timestamps,
)
from mtl.tabular.schema import Auto, FittedModel, Float64Array, Schema, TimeState
from mtl.tabular.training.tail_sampling import copy_string_buffers

# The half-life of the level at which a model ends, as a share of a task's rows, and its least.
_HALF_LIFE, _LEAST_HALF_LIFE = 1 / 12, 100


class RecentRowsState(NamedTuple):
    """The state that `RecentRows` of different shards exchange."""

    time_ranges: Float64Array
    frames: list[pl.DataFrame]


class RecentRows:
    """Accumulates each unit's time range, and the last `max_rows` rows from `start_time` on."""

    def __init__(self, schema: Schema, max_rows: int, start_time: float = -np.inf) -> None:
        self._schema, self._max_rows, self._start_time = schema, max_rows, start_time
        self._frames: list[pl.DataFrame] = []
        self.time_ranges = np.full((len(schema.units), 2), np.nan)

    @classmethod
    def from_rows(cls, schema: Schema, rows: pl.DataFrame, max_rows: int) -> Self:
        """Return the accumulator of prepared `rows` that are all in memory."""
        recent_rows = cls(schema, max_rows)
        recent_rows.add(rows)
        return recent_rows

    def add(self, batch: pl.DataFrame, start_index: int = 0) -> None:
        """Add a `batch` of prepared rows, unless the schema has no clock."""
        if self._schema.clock is None:
            return
        rows = batch
        if self._start_time != -np.inf:
            rows = copy_string_buffers(batch.filter(pl.col(TIME_KEY_COLUMN) >= self._start_time))
        time_ranges = np.column_stack(compute_time_ranges(batch, self._schema))
        self.merge(RecentRowsState(time_ranges, [rows]))

    def get_state(self) -> RecentRowsState:
        """Return the argument for `merge`."""
        return RecentRowsState(self.time_ranges, self._frames)

    def merge(self, state: RecentRowsState) -> None:
        """Add the `state` of another accumulator."""
        self.time_ranges = merge_time_ranges(self.time_ranges, state.time_ranges)
        self._frames = self._frames + state.frames
        if sum(map(len, self._frames)) > 1.5 * self._max_rows:
            self._frames = [self.get_rows()]

    def get_rows(self) -> pl.DataFrame:
        """Return the last `max_rows` rows, and any others with the same first timestamp."""
        rows = pl.concat(self._frames)
        if rows.height > self._max_rows:
            timestamps = rows[TIME_KEY_COLUMN].to_numpy()
            self._start_time = float(np.partition(timestamps, -self._max_rows)[-self._max_rows])
            rows = rows.filter(pl.col(TIME_KEY_COLUMN) >= self._start_time)
        return rows


def estimate_recent_start(sample: pl.DataFrame, row_count: int, max_rows: int) -> float:
    """Estimate from `sample` the timestamp at which the last `max_rows` of `row_count` start."""
    if TIME_KEY_COLUMN not in sample.columns or row_count <= max_rows:
        return -np.inf
    timestamps = sample[TIME_KEY_COLUMN].to_numpy()
    return float(np.quantile(timestamps, 1 - max_rows / row_count, method="lower"))


def merge_time_ranges(left: Float64Array, right: Float64Array) -> Float64Array:
    """Return, for each unit, the smallest time range that contains both `left` and `right`."""
    return np.column_stack([np.fmin(left[:, 0], right[:, 0]), np.fmax(left[:, 1], right[:, 1])])


def get_native_timestamps(
    rows: pl.DataFrame, schema: Schema
) -> tuple[tuple[Float64Array, Float64Array], float]:
    """Return the core's two time arguments for prepared `rows`: timestamps and day length."""
    timestamps = Timestamps(get_timestamps(rows), None).to_native(schema.clock)
    return timestamps, schema.clock.day_length if schema.clock else 0.0


def _observed(model: FittedModel, rows: pl.DataFrame) -> _native.NativeModel:
    """The model's core, once it has described its residuals on prepared rows that it has fitted."""
    settings = method if isinstance(method := model.training.method, Auto) else None
    problem = model.adapter.build_training_batch(rows)
    return _native.fit_residual_model(
        model.core, problem, *get_native_timestamps(rows, model.schema), settings
    )


def _at_latest_level(model: FittedModel, rows: pl.DataFrame) -> _native.NativeModel:
    """As `_observed`. A mean that follows the time ends at each unit's latest level and gain.

    The last three half-lives of `rows`, but at most half of them, are taken in as an update.
    """
    training, method = model.training, model.training.method
    half_life = _HALF_LIFE * float(np.median(training.rows))
    follows = model.schema.time_config is not None and training.objective == "mean"
    if not (follows and isinstance(method, Auto) and half_life >= _LEAST_HALF_LIFE):
        return _observed(model, rows)
    fitted = sum(training.rows) / len(model.schema.targets)
    share = min(3 * _HALF_LIFE * max(fitted / rows.height, 1), 0.5)
    late = pl.col(TIME_KEY_COLUMN) > np.quantile(
        rows[TIME_KEY_COLUMN].to_numpy(), 1 - share, method="lower"
    )
    core, rows = _observed(model, rows.filter(~late)), rows.filter(late)
    # The fit has had these rows already, so they move neither its lines' details nor its intervals.
    fading = {
        "min_half_life_rows": half_life,
        "half_life_days": 0,
        "update_prior_rows": 1e9,
        "coverage_tracking_rate": 0,
    }
    method = replace(method, hyperparameters={**method.hyperparameters, **fading})
    when, problem = (
        get_native_timestamps(rows, model.schema),
        model.adapter.build_training_batch(rows),
    )
    return _native.update_model(core, problem, *when, list(training.rows), method).core


def attach_time_state(
    model: FittedModel, recent_rows: RecentRows, ewma_states: Float64Array | None
) -> FittedModel:
    """Return a newly fitted `model` with its time state and residual model, if it has a clock."""
    schema = model.schema
    if schema.clock is None:
        return model
    if schema.time_config and schema.time_config.ewma_features:
        # An EWMA of valid values is valid, however little the EWMAs varied in training.
        sources = enumerate(schema.time_config.source_features, len(schema.table_features))
        index_pairs = [(index, source) for index, source in sources if source is not None]
        model = replace(model, core=model.core.with_copied_ranges(index_pairs))
    if ewma_states is None:
        ewma_states = TimeState.create_empty(len(schema.units), None).ewma_states
    core = _at_latest_level(model, recent_rows.get_rows())
    return replace(model, core=core, time_state=TimeState(recent_rows.time_ranges, ewma_states))
