"""Actual and predicted values, collected in one pass over a table and sorted by unit and time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mtl.errors import MtlError, emit_warning
from mtl.formatting import format_count
from mtl.tabular.events.reference_sample import ReferenceSample
from mtl.tabular.frames import Table
from mtl.tabular.metrics import (
    ExternalSorter,
    ScoredBatch,
    ScoredBatches,
    UnitIndex,
    compute_row_durations,
    estimate_row_duration,
    get_datetime_expression,
    is_nonnegative_target,
)
from mtl.tabular.prediction import Predictor
from mtl.tabular.schema import (
    DAY_MICROSECONDS,
    BoolArray,
    Clock,
    Float64Array,
    IndexArray,
    format_exclusions,
)

NOISE_INTERVAL = 0.9
"""The coverage of the prediction interval from which a row's noise is estimated."""
# The half-width of that interval for a standard normal variable.
_NOISE_INTERVAL_Z_SCORE = 1.645
# A prediction with an interval has three outputs: the value, the lower bound and the upper bound.
_OUTPUTS_PER_TARGET = 3

# A row is idle if its actual value is at most this fraction of its expected value, or at most this
# fraction of the target's standard deviation.
_IDLE_FRACTION_OF_EXPECTED = 0.03
_IDLE_FRACTION_OF_SD = 0.01
# The lower bound of a row's noise, as a fraction of the target's standard deviation.
_MIN_NOISE_FRACTION = 1e-3


@dataclass(frozen=True)
class ResidualBlock:
    """All rows of one or more units, sorted by unit and timestamp. A missing value is NaN."""

    unit_indices: NDArray[np.uint32]
    timestamps: NDArray[np.int64]
    actual: Float64Array
    expected: Float64Array
    noise_sd: Float64Array
    """The standard deviation of the row's residual in normal operation."""
    duration: Float64Array
    """Like the next two fields, as in `RowDurations`."""
    sampling_interval: Float64Array
    max_pause: Float64Array
    is_valid: BoolArray
    """Whether the row has both an actual and an expected value."""
    is_idle: BoolArray
    """Whether the row is valid, its target is non-negative, and its actual value is near zero."""
    effect_scale: Float64Array
    """The denominator of a relative effect: the expected value of a non-negative target, else 1."""

    @property
    def running_indices(self) -> IndexArray:
        """The indices of the rows that are valid and not idle."""
        return np.flatnonzero(self.is_valid & ~self.is_idle)


class UnitScales(NamedTuple):
    """The location and scale of one target for each unit."""

    centres: Float64Array
    standard_deviations: Float64Array
    """NaN for a unit that the model cannot predict."""


class ReferencePredictions(NamedTuple):
    """Predictions for the rows of a `ReferenceSample`, repeated for each of several units."""

    timestamps: NDArray[np.int64]
    """One entry per row of the sample."""
    expected: Float64Array
    """Like `noise_sd`, flattened from the shape (units, sample rows)."""
    noise_sd: Float64Array


class TableCoverage:
    """The units, days and time range of a table, which all its targets share."""

    def __init__(self, predictor: Predictor, table_name: str, clock: Clock) -> None:
        self.table_name = table_name
        self.clock = clock
        self.unit_index = UnitIndex(predictor.schema.units)
        self.reference_sample = ReferenceSample()
        self.days: NDArray[np.int64] = np.empty(0, np.int64)
        """The days since the epoch that have at least one row, in ascending order."""
        self.min_timestamp = 2**63 - 1
        self.max_timestamp = -(2**63)

    def add_timestamps(self, timestamps: NDArray[np.int64]) -> None:
        """Extend the days and the time range to include `timestamps`."""
        self.min_timestamp = min(self.min_timestamp, int(timestamps.min()))
        self.max_timestamp = max(self.max_timestamp, int(timestamps.max()))
        self.days = np.union1d(self.days, pl.Series(to_epoch_days(timestamps)).unique())


class ResidualStore:
    """The actual value, expected value and noise of each row of one target."""

    def __init__(
        self, predictor: Predictor, target: str, coverage: TableCoverage, sorter: ExternalSorter
    ) -> None:
        self.target = target
        self.coverage = coverage
        self._sorter = sorter
        self._predictor = predictor
        self._target_index = predictor.schema.targets.index(target)
        self._min_expected = np.inf

    def add_batch(
        self,
        unit_indices: NDArray[np.uint32],
        timestamps: NDArray[np.int64],
        actual: Float64Array,
        outputs: list[Float64Array],
    ) -> None:
        """Store a batch. `outputs` holds the predictions and their `NOISE_INTERVAL` bounds."""
        expected, noise_sd = outputs[0], _estimate_noise_sd(*outputs)
        self._min_expected = float(np.fmin.reduce(expected, initial=self._min_expected))
        self._sorter.add(
            unit=unit_indices, time=timestamps, actual=actual, expected=expected, noise_sd=noise_sd
        )

    @cached_property
    def is_nonnegative(self) -> bool:
        """Whether the target is non-negative, so that stops and relative effects are defined."""
        # The training mean is used because a short table may have only values near zero.
        mean = float(np.nanmean(self.scales.centres))
        # Testing the minimum alone often avoids a pass over the rows.
        if is_nonnegative_target([np.array([self._min_expected])], mean):
            return True
        return is_nonnegative_target(
            (columns["expected"] for columns in self._sorter.iter_blocks()), mean
        )

    @cached_property
    def scales(self) -> UnitScales:
        """The model's target scale for each unit of the table."""
        schema, mode = self._predictor.schema, self._predictor.mode
        parameters = self._predictor.core.get_parameters()
        # The fleet's scale follows those of the known units.
        fleet_index = len(schema.units)
        unit_indices = np.arange(len(self.coverage.unit_index.labels))
        uses_fleet = mode.use_fleet | (unit_indices >= fleet_index)
        unit_indices = np.where(uses_fleet, fleet_index, unit_indices)
        task_indices = unit_indices * len(schema.targets) + self._target_index
        centres = parameters.target_centre[task_indices]
        standard_deviations = parameters.target_scale[task_indices]
        # The magnitude of a constant target replaces its standard deviation of zero.
        is_constant = standard_deviations == 0
        standard_deviations[is_constant] = np.abs(centres[is_constant]).clip(1e-9)
        if not (mode.use_fleet or mode.unknown_as_fleet):
            standard_deviations[fleet_index:] = np.nan
        return UnitScales(centres, standard_deviations)

    @cached_property
    def row_duration(self) -> float:
        """The typical duration of a row, in microseconds."""
        return estimate_row_duration(self._sorter.iter_blocks(), self.coverage.table_name)

    def iter_blocks(self) -> Iterator[ResidualBlock]:
        """Yield the rows of all units that the model can predict."""
        row_duration, unit_sds = self.row_duration, self.scales.standard_deviations
        for columns in self._sorter.iter_blocks():
            target_sd = unit_sds[columns["unit"]]
            if not (is_predictable := ~np.isnan(target_sd)).all():
                columns = {name: values[is_predictable] for name, values in columns.items()}
                target_sd = target_sd[is_predictable]
            if not (row_count := len(target_sd)):
                continue
            unit_indices, timestamps = columns["unit"], columns["time"]
            actual, expected = columns["actual"], columns["expected"]
            actual[np.isinf(actual)] = np.nan
            is_valid = ~np.isnan(actual - expected)
            if self.is_nonnegative:
                effect_scale = np.fmax(expected, 0)
                is_idle = is_valid & (
                    actual
                    <= np.maximum(
                        _IDLE_FRACTION_OF_EXPECTED * effect_scale, _IDLE_FRACTION_OF_SD * target_sd
                    )
                )
            else:
                effect_scale, is_idle = np.ones(row_count), np.zeros(row_count, bool)
            durations = compute_row_durations(unit_indices, timestamps, row_duration)
            yield ResidualBlock(
                unit_indices=unit_indices,
                timestamps=timestamps,
                actual=actual,
                expected=expected,
                noise_sd=np.fmax(columns["noise_sd"], _MIN_NOISE_FRACTION * target_sd),
                duration=durations.duration,
                sampling_interval=durations.sampling_interval,
                max_pause=durations.max_pause,
                is_valid=is_valid,
                is_idle=is_idle,
                effect_scale=effect_scale,
            )

    def predict_reference_sample(self, unit_indices: IndexArray) -> ReferencePredictions:
        """Return the predictions of each unit for the features of the table's reference sample."""
        labels = [self.coverage.unit_index.labels[index] for index in unit_indices]
        timestamps, outputs = self.coverage.reference_sample.predict_units(self._predictor, labels)
        start = _OUTPUTS_PER_TARGET * self._target_index
        expected, lower, upper = (
            output.to_numpy() for output in outputs[start : start + _OUTPUTS_PER_TARGET]
        )
        return ReferencePredictions(
            timestamps, expected, _estimate_noise_sd(expected, lower, upper)
        )


@contextmanager
def collect_residuals(
    predictor: Predictor, table: Table, purpose: str
) -> Iterator[list[ResidualStore]]:
    """Yield one store for each target in `table`. The stores are valid inside the context only.

    `predictor` must predict the `NOISE_INTERVAL`. `purpose` names the result in error messages.
    """
    roles = predictor.schema.roles
    roles.resolve_columns(table, [] if roles.by is None else [roles.by])
    time_expression = get_datetime_expression(table, roles, purpose)
    (time_dtype,) = table.frame.select(time_expression).collect_schema().dtypes()
    time_zone = getattr(time_dtype, "time_zone", None)
    coverage = TableCoverage(predictor, table.name, Clock(True, time_zone, time_zone is None))
    batches = ScoredBatches(predictor, table, time=time_expression.dt.epoch("us"))
    column_dtypes = dict.fromkeys(("actual", "expected", "noise_sd"), float)

    with ExitStack() as stack:
        stores = []
        for target in batches.targets:
            sorter = stack.enter_context(ExternalSorter(column_dtypes, len(batches.targets)))
            stores.append(ResidualStore(predictor, target, coverage, sorter))

        for batch in map(ScoredBatch.drop_null_keys, batches):
            if not batch.keys.height:
                continue
            unit_indices = coverage.unit_index.get_indices(batch.keys["unit"])
            timestamps = batch.keys["time"].to_numpy()
            coverage.add_timestamps(timestamps)
            coverage.reference_sample.add_batch(batch.inputs, unit_indices, timestamps)
            for store in stores:
                actual = batch.actual[store.target].to_numpy()
                outputs = [output.to_numpy() for output in batch.outputs[store.target]]
                store.add_batch(unit_indices, timestamps, actual, outputs)

        if not len(coverage.days):
            raise MtlError(
                f"{table.name} has no row with a unit and a timestamp, expected at least one"
                f"{format_exclusions(batches.unscored)}"
            )
        if exclusions := batches.unscored:
            emit_warning(
                f"of {format_count(batches.log.row_count, 'row')}, some have missing data:"
                f"{format_exclusions(exclusions)}"
            )
        for message in batches.log.format_accuracy_warnings():
            emit_warning(message)
        yield stores


def to_epoch_days(timestamps: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the number of complete days between the epoch and each timestamp."""
    return timestamps // int(DAY_MICROSECONDS)


def _estimate_noise_sd(
    expected: Float64Array, lower: Float64Array, upper: Float64Array
) -> Float64Array:
    """Return the standard deviation of the noise from the bounds of the `NOISE_INTERVAL`."""
    # Downtime in the training rows inflates the lower half-width, so a fifth of it is used, and
    # only where an upper limit of the target truncates the upper half-width.
    return np.maximum(upper - expected, (expected - lower) / 5) / _NOISE_INTERVAL_Z_SCORE
