"""Argument and result types of the Rust core. The bindings access their fields by name."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtl import _native

type Float64Array = NDArray[np.float64]
type Float32Array = NDArray[np.float32]
type BoolArray = NDArray[np.bool_]
type IndexArray = NDArray[np.intp]
type FloatMatrix = NDArray[np.floating[Any]]


class PredictionMode(NamedTuple):
    """The validated options of `Model.predict`."""

    use_fleet: bool = False
    unknown_as_fleet: bool = False
    impute: tuple[bool, ...] = ()
    """For each feature, whether its missing values are imputed. Empty if none is."""
    interval: float | None = None
    quantiles: tuple[float, ...] = ()
    correction: Literal["neighbours", "past"] | None = None
    """The source of the residuals that correct the predictions."""


class Diagnostics(NamedTuple):
    """Counts of null, imputed and extrapolated rows.

    A column index refers to the features, followed by the unit column.
    """

    null_count: int
    """The number of rows with a null prediction for at least one target."""
    null_causes: dict[str, list[int]]
    """For each cause, the row count of each column. A row may count under several causes."""
    unknown_row: int | None
    """With `unknown_column`, the index of the first label that is not in the model."""
    unknown_column: int | None
    imputed_count: int
    """The number of rows with at least one imputed feature."""
    imputed_by_column: list[int]
    extrapolated_by_column: list[int]
    """For each column, the number of valid values outside `Encoding.typical_ranges`."""


# Slots reduce the overhead of a one-row call.
@dataclass(slots=True)
class PredictionResult:
    """The predictions for one batch."""

    values: FloatMatrix
    """Of shape (outputs, rows), with NaN for a null prediction."""
    diagnostics: Diagnostics | None
    uncorrected_count: int = 0
    """The number of rows without a residual for the requested `PredictionMode.correction`."""
    short_history_count: int = 0
    """The number of rows with too little history for their EWMAs, if the call computed them."""


class EwmaResult(NamedTuple):
    """Exponentially weighted moving averages (EWMAs) of the features of one batch."""

    means: Float64Array
    """Of shape (features × half-lives, rows)."""
    states: Float64Array
    """The `TimeState.ewma_states` after the batch."""
    short_history_count: int
    """The number of rows with too little history."""
    unknown_unit_count: int
    """The number of rows whose unit is not in the model."""


class RuleExplanation(NamedTuple):
    """The columns of `Model.explain`.

    `rule`, `strength` and `contribution` have the shape (rows × targets, leading rules).
    """

    prediction: Float64Array
    novelty: Float64Array
    rule: Float64Array
    strength: Float64Array
    contribution: Float64Array
    others: Float64Array
    clipping: Float64Array
    diagnostics: Diagnostics | None


class Encoding(NamedTuple):
    """The encoder's parameters for each feature. An input is `(value - centre) * gain`."""

    low: Float64Array
    """With `high`, the valid range."""
    high: Float64Array
    typical_ranges: list[list[float]]
    """The minimum and maximum typical value. A conventional sentinel outside them is missing."""
    effects: Float32Array
    """The target encodings, flattened from (feature, level, input), of features with `effects`."""
    centre: Float64Array
    gain: Float64Array
    knee: Float64Array
    """If not 0, the value is first replaced by `sign(value) * ln(1 + |value| / knee)`."""

    def invert_symlog(self, feature_index: int, values: Float64Array) -> Float64Array:
        """Return `values` in the feature's original units, undoing any symlog transform."""
        knee = self.knee[feature_index]
        return np.copysign(knee * np.expm1(abs(values)), values) if knee else values


class IsolatedValue(NamedTuple):
    """A repeated value that is far from all other values of its column."""

    value: float
    row_count: int
    gap: float
    """The distance to the other values, in multiples of their range."""


class NetworkParameters(NamedTuple):
    """The network's parameters and rule statistics in encoded units, as in the model file."""

    centres: Float32Array
    widths: Float32Array
    log_weights: Float32Array
    consequents: Float32Array
    offsets: Float32Array
    first_rules: list[int]
    """The index of each task's first specific rule. The rules before the first are shared."""
    coverage: Float32Array
    means: Float32Array
    standard_deviations: Float32Array
    quantiles: Float32Array
    imputer_slopes: Float32Array
    """The coefficients of the regression of each input on the other inputs."""
    imputer_residual_sds: Float32Array
    """The residual standard deviation of each of those regressions."""
    target_centre: Float64Array
    """Like the next three fields, one entry per task, and then one per target for the fleet."""
    target_scale: Float64Array
    """NaN for a task that cannot be predicted."""
    low: Float64Array
    high: Float64Array


@dataclass(frozen=True)
class ModelSelection:
    """The values that `Auto` selected from the training rows. The fields are header keys."""

    rules: int
    strength: float
    """The multiplier of the priors and the weight noise, which is 1 by default."""
    discount: float
    """The design effect: the number of consecutive rows per effectively independent row."""
    outliers: int
    """The number of excluded target values: invalid ones and, under "normal", faults."""


@dataclass(frozen=True)
class EpochRecord:
    """One epoch of `Descent`. Each list has one entry per task. The fields are header keys."""

    rmse: list[float]
    global_rate: float
    task_rates: list[float]
    conflicts: float
    """The fraction of steps in which the gradients of at least two tasks conflicted."""


class FitResult[Report](NamedTuple):
    """A fitted native model, with its row counts and the trainer's `report`."""

    core: _native.NativeModel
    row_counts: list[int]
    """For each task."""
    out_of_range_counts: list[int]
    """For each feature."""
    report: Report


class ExclusionCounts(NamedTuple):
    """The values that were excluded from the sufficient statistics."""

    out_of_range_counts: list[int]
    """For each feature."""
    outlier_count: int
    """Of all targets."""


class PartialStatistics(NamedTuple):
    """The sufficient statistics of the `tasks` that have rows in one shard."""

    tasks: list[int]
    values: Float64Array
