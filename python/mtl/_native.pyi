"""Type stubs of the Rust extension module, which is built from `rust/mtl-py`."""

from collections.abc import Sequence
from typing import Any, Self, final

import numpy as np
from numpy.typing import NDArray

from mtl.tabular.frames import ProgressCallback
from mtl.tabular.schema import (
    Auto,
    Descent,
    Encoding,
    EpochRecord,
    EwmaResult,
    ExclusionCounts,
    FitResult,
    Float32Array,
    Float64Array,
    IsolatedValue,
    ModelSelection,
    NetworkParameters,
    Objective,
    PartialStatistics,
    PredictionMode,
    PredictionResult,
    RuleExplanation,
    Schema,
    TimeFeatureConfig,
)

__all__ = [
    "CONVENTIONAL_SENTINELS",
    "AdaptiveRates",
    "Combiner",
    "FeatureBatch",
    "GreyAnalysis",
    "LabelIndex",
    "NativeModel",
    "SufficientStatistics",
    "TrainingBatch",
    "__version__",
    "compute_ewma",
    "compute_gram_matrix",
    "compute_grey_weights",
    "estimate_sampling_interval",
    "find_isolated_values",
    "fit_residual_model",
    "get_ewma_state_size",
    "get_instruction_set",
    "list_surgery_methods",
    "predict_with_correction",
    "predict_with_ewma",
    "set_threads",
    "threads",
    "update_model",
]

def set_threads(count: int | None) -> None:
    """Set the number of threads, from 1 to 1024, that mtl uses. `None` restores the default."""

def threads() -> int:
    """Return the number of threads that mtl uses for fitting and prediction."""

# Grey relational analysis

@final
class GreyAnalysis:
    """The grey relational grades of many tasks, from three passes over batches of rows.

    Call `add_batch` for every batch and then `finish_pass`, until that returns the grades.
    """

    def __new__(cls, task_count: int, feature_count: int) -> Self: ...
    def add_batch(
        self, task_indices: NDArray[np.uint32], features: Float64Array, target: Float64Array
    ) -> None:
        """Add `features` of shape (rows, features). Rows with NaN or infinity are excluded."""

    def finish_pass(self) -> Float64Array | None:
        """After the last pass, return the (tasks, features) grades, with NaN for an empty task."""

def compute_grey_weights(mean_grades: Sequence[float]) -> list[float]:
    """Return task weights that sum to 1. A grade of NaN gets the weight 0."""

# Gradient surgery

def list_surgery_methods() -> list[str]:
    """Return the names of the surgery methods."""

def compute_gram_matrix(gradients: Sequence[NDArray[np.floating[Any]]]) -> Float64Array:
    """Return the inner products of the tasks' flattened `gradients`."""

@final
class Combiner:
    """The state of one surgery method; see `mtl.surgery.Combiner`."""

    def __new__(cls, method: str, seed: int) -> Self: ...
    def compute_weights(
        self,
        gram: Float64Array,
        task_weights: Sequence[float] | None,
        losses: Sequence[float] | None,
    ) -> list[float]:
        """Advance one step, and return the coefficient of each task's gradient."""

    def combine_gradients(
        self,
        gradients: NDArray[np.floating[Any]],
        output: NDArray[np.floating[Any]],
        task_weights: Sequence[float] | None,
        losses: Sequence[float] | None,
    ) -> None:
        """Advance one step, and write the weighted sum of the rows of `gradients` to `output`."""

    def record_losses_after_step(self, losses: Sequence[float]) -> None:
        """Record the losses of the last batch after the optimizer's step."""

    def compares_gradients(self) -> bool:
        """Return whether the method's weights depend on the Gram matrix."""

    def get_state(self) -> dict[str, Any]: ...
    def load_state(
        self, seed: int, step_count: int, task_states: Sequence[Sequence[float]]
    ) -> None: ...

@final
class AdaptiveRates:
    """The shared and per-task learning rates of JGDA, which adapt after each epoch."""

    def __new__(
        cls, task_count: int, change: float, smoothing: float, bounds: tuple[float, float]
    ) -> Self: ...
    def record_step(self, gram: Float64Array) -> None:
        """Accumulate the gradient statistics of one step."""

    def update_rates(self, errors: Sequence[float]) -> None:
        """Adapt the rates at the end of an epoch, given each task's error."""

    def get_factors(self) -> list[float]:
        """Return the multiplier of the shared learning rate, followed by that of each task."""

    def get_state(self) -> dict[str, Any]: ...
    def load_state(self, state: dict[str, Any]) -> None: ...

__version__: str

def get_instruction_set() -> str:
    """Return the name of the instruction set that the SIMD kernels use on this processor."""

# Tabular models

type _NamedArrays = dict[str, NDArray[Any]]
type _RealValues = list[tuple[int, float]]
"""Pairs of a feature index and a value that is declared valid for that feature."""

CONVENTIONAL_SENTINELS: list[float]
"""The magnitudes of the values that commonly encode a missing measurement."""

def find_isolated_values(values: Float64Array) -> list[IsolatedValue]:
    """Return the repeated values that are far from all other `values`."""

@final
class LabelIndex:
    """A mapping from unit labels or category levels to their indices."""

    def __new__(cls, indices: dict[str, int]) -> Self: ...
    def for_codes(self, labels: Sequence[str | None]) -> LabelIndex:
        """Return the index for a dictionary-encoded column, in which code `n` means `labels[n]`."""

    def get_index(self, label: str) -> int:
        """Return the index of `label`, or a reserved index if it is empty or unknown."""

@final
class FeatureBatch:
    """Rows of features and the unit of each row, borrowed without a copy.

    `features` is a float matrix or a list of Polars series. A series is categorical if its entry
    of `level_indices` is not `None`.

    Without `label_index`, `units` is the unit index of all rows. With it, `units` has one label
    per row, as a series, an integer array or a uint32 matrix of code points.
    """

    def __new__(
        cls,
        features: Any,
        units: Any,
        label_index: LabelIndex | None = None,
        level_indices: list[LabelIndex | None] = ...,
    ) -> Self: ...

@final
class NativeModel:
    """A fitted encoder and network. Columns and units are identified by index."""

    def __new__(cls, arrays: _NamedArrays) -> Self: ...
    def __getnewargs__(self) -> tuple[_NamedArrays]: ...
    def to_arrays(self) -> _NamedArrays:
        """Return the model's arrays, keyed by their names in a model file."""

    def matches_schema(self, schema: Schema, has_fleet: bool) -> bool:
        """Return whether the model's structure is consistent with `schema` and `has_fleet`."""

    def with_sentinels(self, sentinels: list[float], real_values: _RealValues) -> NativeModel:
        """Return a copy that uses `sentinels`, and whose valid ranges include `real_values`."""

    def with_copied_ranges(self, index_pairs: list[tuple[int, int]]) -> NativeModel:
        """Return a copy in which each pair's first feature has the ranges of its second."""

    def get_sampling_interval(self) -> float | None:
        """Return the residual model's sampling interval, or `None` if there is no such model."""

    def get_encoding(self) -> Encoding:
        """Return the encoder's parameters."""

    def encode(self, batch: FeatureBatch) -> Float32Array:
        """Return an (inputs, rows) array, with NaN for missing, out-of-range or unknown values."""

    def get_parameters(self) -> NetworkParameters:
        """Return a copy of the network's parameters and rule statistics."""

    def predict(
        self, batch: FeatureBatch, mode: PredictionMode, max_threads: int | None = None
    ) -> PredictionResult:
        """Return the predictions, which are float32 if the features are a float32 array."""

    def explain(
        self, batch: FeatureBatch, mode: PredictionMode, top_rule_count: int
    ) -> RuleExplanation:
        """Return the contributions of the `top_rule_count` most active rules to each prediction."""

    def compute_shapley_values(
        self,
        batch: FeatureBatch,
        mode: PredictionMode,
        background: Float32Array,
        permutations: NDArray[np.uint32],
    ) -> PredictionResult:
        """Return the prediction, the base value and each feature's Shapley value.

        The result has the shape (rows × targets, 2 + features). `background` holds encoded rows,
        with the shape (rows, inputs). Each row of `permutations` is a permutation of the feature
        indices. If it has no rows, the values are exact.
        """

@final
class TrainingBatch:
    """Features, targets and optional weights, with each unit's rows in time order."""

    def __new__(
        cls,
        features: FeatureBatch,
        targets: list[Any],
        schema: Schema,
        sentinels: list[float],
        real_values: _RealValues,
        weights: Any = None,
    ) -> Self: ...
    def fit_auto(
        self,
        settings: Auto,
        objective: Objective,
        population_size: int | None,
        seed: int,
        progress: ProgressCallback | None,
    ) -> FitResult[ModelSelection]:
        """Fit a model. If the batch is a sample, `population_size` is the full row count."""

    def fit_descent(
        self,
        settings: Descent,
        specific_rule_counts: list[int],
        seed: int,
        progress: ProgressCallback | None,
    ) -> FitResult[list[EpochRecord]]:
        """Fit a model by gradient descent, and report each epoch."""

    def adapt(self, model: NativeModel, settings: Auto) -> FitResult[int]:
        """Refit the tasks of `model` that have rows in the batch, and report the outlier count."""

    def fit_encoding(self) -> Encoding:
        """Fit only the feature encoder, and return its parameters."""

@final
class SufficientStatistics:
    """The statistics for refitting a model's consequents. They are additive across shards."""

    def __new__(cls, model: NativeModel, settings: Auto) -> Self: ...
    def add(self, batch: TrainingBatch) -> ExclusionCounts:
        """Accumulate the rows of `batch`, and return the counts of its excluded values."""

    def get_state(self) -> PartialStatistics:
        """Return the accumulated statistics in a picklable form."""

    def merge(self, state: PartialStatistics) -> None:
        """Add the statistics of another shard."""

    def get_row_counts(self) -> list[int]:
        """Return the number of accumulated rows of each task."""

    def is_solvable(self) -> bool:
        """Return whether the statistics fit in memory. If not, `solve` refits nothing."""

    def solve(self, fitted_fraction: float, progress: ProgressCallback | None) -> NativeModel:
        """Return the model with its consequents refitted to the accumulated rows.

        `fitted_fraction` is the fraction of those rows that the model was already fitted to.
        """

# Time series

type _TimestampArrays = tuple[Float64Array, Float64Array]
"""The absolute timestamp and the local time of each row."""

def estimate_sampling_interval(
    unit_indices: NDArray[np.uint32], timestamps: Float64Array, unit_count: int
) -> float | None:
    """Return the median positive time between consecutive rows of a unit, if there is any."""

def get_ewma_state_size(feature_count: int, half_life_count: int) -> int:
    """Return the number of values in one EWMA state of one unit."""

def compute_ewma(
    batch: FeatureBatch,
    timestamps: Float64Array,
    time_config: TimeFeatureConfig,
    encoding: Encoding,
    sentinels: list[float],
    initial_states: Float64Array,
    checkpoint_timestamps: Float64Array,
) -> EwmaResult:
    """Return the EWMA features of `batch`, continuing from `initial_states`.

    The result has two states per unit: one at its entry of `checkpoint_timestamps`, and one at its
    last row.
    """

def predict_with_ewma(
    model: NativeModel,
    batch: FeatureBatch,
    mode: PredictionMode,
    timestamps: Float64Array,
    time_config: TimeFeatureConfig,
    base_feature_count: int,
    initial_states: Float64Array,
) -> PredictionResult | None:
    """Compute the EWMA features and the predictions in one pass.

    `batch` omits the EWMA columns, which follow the model's first `base_feature_count` features.
    The result is `None` unless all units are known and their rows are in time order.
    """

def predict_with_correction(
    model: NativeModel,
    batch: FeatureBatch,
    mode: PredictionMode,
    timestamps: _TimestampArrays,
    targets: list[Any] | None,
) -> PredictionResult:
    """Return predictions corrected by neighbours' `targets`, or else by the stored residuals."""

def fit_residual_model(
    model: NativeModel,
    batch: TrainingBatch,
    timestamps: _TimestampArrays,
    day_length: float,
    settings: Auto | None,
) -> NativeModel:
    """Return a copy of `model` with a residual model, fitted to its training rows in `batch`.

    `day_length` is in the units of `timestamps`, or 0 if they are not calendar times.
    """

def update_model(
    model: NativeModel,
    batch: TrainingBatch,
    timestamps: _TimestampArrays,
    day_length: float,
    past_row_counts: list[int],
    settings: Auto,
) -> FitResult[int]:
    """Update `model` with the later rows in `batch`, and report the outlier count.

    `past_row_counts` has each task's row count before `batch`, and is returned unchanged.
    """
