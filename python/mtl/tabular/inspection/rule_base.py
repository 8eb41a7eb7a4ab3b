"""A model's parameters, converted from encoded units to the units of the table."""

from copy import replace
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mtl.tabular.frames import format_label
from mtl.tabular.prediction import Predictor
from mtl.tabular.schema import (
    UNBOUNDED,
    BoolArray,
    Encoding,
    Float32Array,
    Float64Array,
    IndexArray,
    NetworkParameters,
    Schema,
    build_array_batch,
    build_unknown_label_error,
    get_level_inputs,
)

_MAX_BATCH_VALUES = 2_000_000
# From this encoded width on, a rule's activation does not depend on the input.
_UNBOUNDED_WIDTH = 1e6
# The probability that a normal variable is within one standard deviation of its mean.
_ONE_SIGMA_COVERAGE = 0.683


class DiagonalGaussians(NamedTuple):
    """One Gaussian with diagonal covariance per rule, as (rules, inputs) arrays."""

    mean: Float64Array
    standard_deviation: Float64Array


class LinearConsequents(NamedTuple):
    """The functions `intercept + slopes · inputs`, and the bounds of their weighted mean.

    The field names appear in the `consequents` column of `Model.rules`.
    """

    intercept: Float64Array
    slopes: Float64Array
    low: Float64Array
    high: Float64Array


class FeatureRange(NamedTuple):
    """An interval of a numeric feature. Either end may be infinite."""

    low: float
    high: float


@dataclass(frozen=True)
class RuleBase:
    """The network's parameters without the scaling of inputs and targets, from `Model.rule_base`.

    A numeric feature has one input: its value or its symlog. A circular feature has its sine and
    cosine, and a categorical feature one indicator per level, or the level's `effects`. Matrices
    have the shape (rules, inputs).
    """

    predictor: Predictor

    @property
    def schema(self) -> Schema:
        """The model's features, targets and units."""
        return self.predictor.schema

    @cached_property
    def encoding(self) -> Encoding:
        """The parameters of the transform from features to inputs."""
        return self.predictor.core.get_encoding()

    @cached_property
    def effects(self) -> dict[str, Float64Array]:
        """The target encodings of the categorical features with over 32 levels.

        Returns:
            For each such feature's name, an array of shape (levels, inputs). Its rows are the
            values that `effect(name)` stands for in `Model.rules` and `Model.summary`.

        Example:
            >>> import mtl
            >>> stores = [index % 40 for index in range(800)]
            >>> frame = {"store": stores, "sales": [store % 7 for store in stores]}
            >>> model = mtl.fit(
            ...     frame, "sales", features="store", categorical="store", method=mtl.Auto(rules=1)
            ... )
            >>> model.rule_base().effects["store"].shape
            (40, 1)
        """
        level_inputs = get_level_inputs(self.schema, self.encoding)
        return {
            feature.name: level_inputs[feature.name]
            for feature in self.schema.features
            if feature.effects
        }

    @cached_property
    def coverage(self) -> Float64Array:
        """The fraction of the training rows of all tasks that each rule covers."""
        return self._network.coverage.astype(np.float64)

    @cached_property
    def owner_tasks(self) -> IndexArray:
        """The task index of each specific rule, and -1 for each shared rule."""
        rule_indices = np.arange(len(self.coverage))
        return np.searchsorted(self._network.first_rules, rule_indices, side="right") - 1

    @cached_property
    def premises(self) -> DiagonalGaussians:
        """The membership functions. An input that was constant in training has infinite widths."""
        centres, widths = self._unscale_gaussians(self._network.centres, self._network.widths)
        return DiagonalGaussians(centres, np.where(self._input_gains == 0, np.inf, widths))

    @cached_property
    def log_weights(self) -> Float64Array:
        """Each rule's log weight, plus its exponents for inputs that were constant in training."""
        z_scores = self._network.centres.astype(np.float64) / self._network.widths
        exponents = -0.5 * z_scores[:, self._input_gains == 0] ** 2
        return np.asarray(exponents.sum(axis=1) + self._network.log_weights)

    @cached_property
    def input_moments(self) -> DiagonalGaussians:
        """The moments of the training rows that activate each rule.

        Their mean may be far from the centre of the rule's premise.
        """
        return self._unscale_gaussians(self._network.means, self._network.standard_deviations)

    def get_unit_index(self, unit: object) -> int:
        """Return the index of the label `unit`, or raise MtlError if it is not in the model."""
        label = format_label(unit)
        unit_index = self.predictor.adapter.unit_index.get_index(label)
        if unit_index >= len(self.schema.units):
            raise build_unknown_label_error(
                f'unit "{label}"', self.schema.units, "Pass one of these as unit (--unit)"
            )
        return unit_index

    def compute_override_ranges(self, feature_index: int) -> list[FeatureRange]:
        """Return the ranges of a numeric feature in which an override rule dominates.

        An example is a holiday in a day-of-year feature.
        """
        _, input_slice = self.schema.input_slices[feature_index]
        input_index, log_weights = input_slice.start, self._network.log_weights
        depends_on_input = self._network.widths[:, input_index] < _UNBOUNDED_WIDTH
        rule_indices = np.flatnonzero((log_weights > 0) & depends_on_input)
        centres, widths = (matrix[rule_indices, input_index] for matrix in self.premises)
        # At this distance from the centre, the Gaussian's exponent cancels the log weight.
        half_widths = widths * np.sqrt(2 * log_weights[rule_indices])
        lows = self.encoding.invert_symlog(feature_index, centres - half_widths)
        highs = self.encoding.invert_symlog(feature_index, centres + half_widths)
        return list(map(FeatureRange, lows, highs, strict=True))

    def get_active_rules(self, target_index: int, unit_index: int | None = None) -> IndexArray:
        """Return the indices of the rules that predict a target, for one unit or for any unit."""
        owner_units, owner_targets = np.divmod(self.owner_tasks, len(self.schema.targets))
        matches_unit = True if unit_index is None else owner_units == unit_index
        matches_task = (owner_targets == target_index) & matches_unit
        return np.flatnonzero((self.owner_tasks < 0) | matches_task)

    def compute_consequents(
        self, rule_indices: IndexArray, unit_indices: IndexArray, target_index: int
    ) -> LinearConsequents:
        """Return the consequent of each pair of `rule_indices` and `unit_indices`.

        The unit index `len(schema.units)` denotes the fleet. The coefficients of a task without
        training rows are NaN.
        """
        network, task_indices = self._network, self._get_task_indices(unit_indices, target_index)
        random_effects = network.offsets
        task_count, shared_rule_count, coefficient_count = random_effects.shape
        coefficients = np.zeros((len(rule_indices), 1 + len(self._input_gains)))
        coefficients[:, :coefficient_count] = network.consequents[target_index, rule_indices]
        has_random_effect = (task_indices < task_count) & (rule_indices < shared_rule_count)
        coefficients[has_random_effect, :coefficient_count] += random_effects[
            task_indices[has_random_effect], rule_indices[has_random_effect]
        ]
        target_centres = network.target_centre[task_indices]
        target_scales = network.target_scale[task_indices]
        slopes = target_scales[:, None] * coefficients[:, 1:] * self._input_gains
        intercepts = (
            target_centres + target_scales * coefficients[:, 0] - slopes @ self._input_centres
        )
        return LinearConsequents(intercepts, slopes, *self.get_bounds(unit_indices, target_index))

    def get_bounds(
        self, unit_indices: IndexArray, target_index: int
    ) -> tuple[Float64Array, Float64Array]:
        """Return the lower and upper bound of each unit's predictions, which may be infinite."""
        task_indices = self._get_task_indices(unit_indices, target_index)
        low, high = (
            np.where(abs(bounds) < UNBOUNDED, bounds, np.copysign(np.inf, bounds))
            for bounds in (self._network.low[task_indices], self._network.high[task_indices])
        )
        return low, high

    def can_predict(self, unit_indices: IndexArray, target_index: int) -> BoolArray:
        """Return whether the model has predictions of a target for each of `unit_indices`."""
        task_indices = self._get_task_indices(unit_indices, target_index)
        return ~np.isnan(self._network.target_scale[task_indices])

    def encode_points(self, points: Float64Array) -> Float64Array:
        """Return the unscaled (points, inputs) encoding of (points, features) raw values."""
        batch = build_array_batch(points, "", self.predictor.adapter)
        scaled_inputs = self.predictor.core.encode(batch).T
        return self._input_centres + self._input_scales * scaled_inputs

    def predict_points(
        self, points: Float64Array, units: list[str], target_index: int
    ) -> Float64Array:
        """Return the model's (units, points) predictions for (points, features) raw values."""
        units_per_batch = max(_MAX_BATCH_VALUES // points.size, 1)
        unit_batches = (
            units[start : start + units_per_batch]
            for start in range(0, len(units), units_per_batch)
        )
        batch_predictions = [
            self.predictor.predict_array(
                np.tile(points, (len(batch_units), 1)), np.repeat(batch_units, len(points))
            )
            for batch_units in unit_batches
        ]
        predictions = np.concatenate(batch_predictions, dtype=np.float64)
        return predictions[:, target_index].reshape(len(units), -1)

    def estimate_noise_scale(
        self, points: Float64Array, units: list[str], target_index: int
    ) -> float:
        """Return the median predictive standard deviation at `points`, averaged over `units`."""
        interval_mode = self.predictor.mode._replace(interval=_ONE_SIGMA_COVERAGE)
        predictor = replace(self.predictor, mode=interval_mode)
        # Each target has three output columns: the prediction, and its lower and upper bound.
        bound_columns = slice(3 * target_index + 1, 3 * target_index + 3)
        unit_intervals = (predictor.predict_array(points, unit)[:, bound_columns] for unit in units)
        return float(np.mean([np.median(np.diff(intervals)) / 2 for intervals in unit_intervals]))

    @cached_property
    def _network(self) -> NetworkParameters:
        return self.predictor.core.get_parameters()

    @cached_property
    def _input_centres(self) -> Float64Array:
        return self._expand_feature_values(self.encoding.centre)

    @cached_property
    def _input_gains(self) -> Float64Array:
        return self._expand_feature_values(self.encoding.gain)

    @cached_property
    def _input_scales(self) -> Float64Array:
        """The reciprocals of the gains, and 0 for an input that was constant in training."""
        return 1 / np.where(self._input_gains == 0, np.inf, self._input_gains)

    def _expand_feature_values(self, feature_values: Float64Array) -> Float64Array:
        input_counts = [len(feature.input_names) for feature in self.schema.features]
        return np.repeat(feature_values, input_counts)

    def _get_task_indices(self, unit_indices: IndexArray, target_index: int) -> IndexArray:
        return unit_indices * len(self.schema.targets) + target_index

    def _unscale_gaussians(
        self, means: Float32Array, standard_deviations: Float32Array
    ) -> DiagonalGaussians:
        return DiagonalGaussians(
            self._input_centres + self._input_scales * means,
            self._input_scales * standard_deviations,
        )
