"""For each type of feature, its bins with rounded edges and its basis functions.

A rule's premise is a range of bins per feature, and its consequent is a linear combination of basis
functions.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple, Self, override

import numpy as np

from mtl.formatting import format_list
from mtl.tabular.inspection.rounding import (
    floor_to_nice_number,
    format_exact,
    format_number,
    round_to_precision,
)
from mtl.tabular.inspection.rule_base import FeatureRange
from mtl.tabular.preprocessing import DAY_OF_YEAR, HOUR_OF_DAY
from mtl.tabular.schema import Float64Array, IndexArray

type BasisParameter = float | FeatureRange
"""Identifies one basis function of a feature: an origin, a phase, a level index or a range."""

_UNIFORM_BIN_COUNT = 24
_QUANTILE_BIN_COUNT = 12
_SECTOR_COUNT = 24
# The limit on the bins of a categorical feature, its indicators, and the levels in a condition.
_MAX_LEVELS = 32


class BinRange(NamedTuple):
    """The bins from `start` up to but excluding `end`. If circular, `end` may be below `start`."""

    start: int
    end: int


class BasisFunction(NamedTuple):
    """A function of one feature, which `FeatureBins.evaluate_basis` computes from `parameter`."""

    feature_index: int
    parameter: BasisParameter


@dataclass(frozen=True, eq=False)
class FeatureBins(ABC):
    """The bins and basis functions of one feature. Values are as in `Model.predict_array`."""

    name: str
    edges: Float64Array

    @property
    def bin_count(self) -> int:
        """The number of bins."""
        return len(self.edges) + 1

    def assign_bins(self, values: Float64Array) -> IndexArray:
        """Return each value's bin index. A value on an edge belongs to the upper bin."""
        return self.edges.searchsorted(values, side="right")

    def compute_width(self, bin_range: BinRange) -> float:
        """Return the width of `bin_range`, or 0 if the feature allows only crisp edges."""
        return 0.0

    def compute_membership(
        self, values: Float64Array, bin_range: BinRange, half_width: float
    ) -> Float64Array:
        """Return the membership in `bin_range`, which is linear within `half_width` of an edge."""
        bin_indices = self.assign_bins(values)
        return ((bin_indices >= bin_range.start) & (bin_indices < bin_range.end)).astype(np.float64)

    def list_basis_parameters(
        self, values: Float64Array, *, fine_grid: bool
    ) -> list[BasisParameter]:
        """Return the parameters of the candidate basis functions for `values`.

        The partition search uses a coarse grid, and the final fit a `fine_grid`.
        """
        return [0.0]

    @abstractmethod
    def evaluate_basis(self, values: Float64Array, parameter: Any) -> Float64Array:
        """Return the basis function with `parameter` at `values`."""

    @abstractmethod
    def format_basis(self, parameter: Any) -> str:
        """Return the formula of the basis function with `parameter`."""

    @abstractmethod
    def format_condition(self, bin_range: BinRange) -> str:
        """Return the condition that the feature is in `bin_range`."""

    def format_value(self, value: float) -> str:
        """Format a value of the feature, or a difference of two values."""
        return format_exact(value)

    def format_legend(self) -> str | None:
        """Return a sentence that defines the notation of `format_basis`, if it needs one."""
        return None


@dataclass(frozen=True, eq=False)
class NumericBins(FeatureBins):
    """A numeric feature.

    Its basis functions are the difference from a rounded origin, and one indicator for each of the
    `override_ranges`.
    """

    value_range: FeatureRange | None
    """The minimum and maximum value. None for a discrete feature, whose edges are all crisp."""
    override_ranges: tuple[FeatureRange, ...] = ()
    knee: float = 0.0
    """If not 0, the model uses the symlog of the feature, and so does the basis function."""

    @classmethod
    def from_values(
        cls, name: str, values: Float64Array, override_ranges: list[FeatureRange], knee: float
    ) -> Self:
        """Return uniform bins over `values`, with extra edges at quantiles in dense regions."""
        distinct_values = np.unique(values)
        if len(distinct_values) <= _UNIFORM_BIN_COUNT + _QUANTILE_BIN_COUNT:
            return cls(name, _compute_midpoints(distinct_values), None, knee=knee)
        minimum, maximum = distinct_values[0], distinct_values[-1]
        step = floor_to_nice_number((maximum - minimum) / _UNIFORM_BIN_COUNT)
        grid = step * np.arange(math.floor(minimum / step), math.ceil(maximum / step))
        uniform_edges = (round_to_precision(edge, step) for edge in grid)
        quantiles = np.quantile(values, np.linspace(0, 1, _QUANTILE_BIN_COUNT + 1))
        quantile_edges = (
            round_to_precision(quantile, spacing)
            for quantile, spacing in zip(quantiles, np.gradient(quantiles), strict=True)
            if 0 < spacing < step
        )
        edges = np.unique([*uniform_edges, *quantile_edges])
        edges = edges[(edges > minimum) & (edges < maximum)]
        rounded_ranges = []
        for low, high in override_ranges:
            precision = (min(high, maximum) - max(low, minimum)) / 10
            rounded_low = round_to_precision(low, precision) if low > minimum else -math.inf
            rounded_high = round_to_precision(high, precision) if high < maximum else math.inf
            rounded_ranges.append(FeatureRange(rounded_low, rounded_high))
        return cls(name, edges, FeatureRange(minimum, maximum), tuple(rounded_ranges), knee)

    @override
    def compute_width(self, bin_range: BinRange) -> float:
        if self.value_range is None:
            return 0.0
        edges = [self.value_range.low, *self.edges, self.value_range.high]
        return float(edges[bin_range.end] - edges[bin_range.start])

    @override
    def compute_membership(
        self, values: Float64Array, bin_range: BinRange, half_width: float
    ) -> Float64Array:
        low, high = self._to_feature_range(bin_range)
        return _compute_ramp(values - low, half_width) - _compute_ramp(values - high, half_width)

    @override
    def list_basis_parameters(
        self, values: Float64Array, *, fine_grid: bool
    ) -> list[BasisParameter]:
        mean, standard_deviation = float(values.mean()), float(values.std())
        needs_centring = abs(mean) > standard_deviation and not self.knee
        origin = round_to_precision(mean, 2 * standard_deviation) if needs_centring else 0.0
        return [origin, *self.override_ranges]

    @override
    def evaluate_basis(self, values: Float64Array, parameter: Any) -> Float64Array:
        if isinstance(parameter, FeatureRange):
            return np.asarray((values >= parameter.low) & (values < parameter.high), np.float64)
        if self.knee:
            return np.asarray(np.copysign(np.log1p(abs(values) / self.knee), values))
        return np.asarray(values - parameter)

    @override
    def format_basis(self, parameter: Any) -> str:
        if isinstance(parameter, FeatureRange):
            return f"[{self._format_range(parameter)}]"
        if self.knee:
            return f"symlog({self.name}/{format_exact(self.knee)})"
        if not parameter:
            return self.name
        return f"({self.name} {'−' if parameter > 0 else '+'} {format_exact(abs(parameter))})"

    @override
    def format_condition(self, bin_range: BinRange) -> str:
        return self._format_range(self._to_feature_range(bin_range))

    @override
    def format_legend(self) -> str | None:
        return "symlog(x) is ln(1 + |x|), with the sign of x." if self.knee else None

    def _format_range(self, feature_range: FeatureRange) -> str:
        low, high = feature_range
        if low == -math.inf:
            return f"{self.name} is below {format_exact(high)}"
        if high == math.inf:
            return f"{self.name} is above {format_exact(low)}"
        return f"{self.name} is {format_exact(low)} to {format_exact(high)}"

    def _to_feature_range(self, bin_range: BinRange) -> FeatureRange:
        low = self.edges[bin_range.start - 1] if bin_range.start else -math.inf
        high = self.edges[bin_range.end - 1] if bin_range.end < self.bin_count else math.inf
        return FeatureRange(low, high)


@dataclass(frozen=True, eq=False)
class CircularBins(FeatureBins):
    """A circular feature, whose bin `i` starts at edge `i`. Its basis functions are sinusoids."""

    period: float

    @classmethod
    def from_values(cls, name: str, values: Float64Array, period: float) -> Self:
        """Return uniform sectors, or one bin per value for a discrete feature such as an hour."""
        distinct_values = np.unique(values % period)
        if len(distinct_values) <= 2 * _SECTOR_COUNT:
            closed_cycle = np.append(distinct_values, distinct_values[0] + period)
            edges = _compute_midpoints(closed_cycle) % period
            return cls(name, np.unique(edges.round(12)), period)
        step = 15 if period == 360 else floor_to_nice_number(period / _SECTOR_COUNT)
        return cls(name, _build_circular_grid(period, step), period)

    @property
    @override
    def bin_count(self) -> int:
        return len(self.edges)

    @override
    def assign_bins(self, values: Float64Array) -> IndexArray:
        return (super().assign_bins(values % self.period) - 1) % self.bin_count

    @override
    def compute_width(self, bin_range: BinRange) -> float:
        return float(self.edges[bin_range.end] - self.edges[bin_range.start]) % self.period

    @override
    def compute_membership(
        self, values: Float64Array, bin_range: BinRange, half_width: float
    ) -> Float64Array:
        from_start = (values - self.edges[bin_range.start] + half_width) % self.period - half_width
        from_end = from_start - self.compute_width(bin_range)
        return _compute_ramp(from_start, half_width) - _compute_ramp(from_end, half_width)

    @override
    def list_basis_parameters(
        self, values: Float64Array, *, fine_grid: bool
    ) -> list[BasisParameter]:
        step = floor_to_nice_number(self.period / 36) if fine_grid else self.period / 8
        # A phase in the second half of the period only negates the sinusoid.
        phases = _build_circular_grid(self.period, step)
        return [phase for phase in phases if phase < self.period / 2]

    @override
    def evaluate_basis(self, values: Float64Array, parameter: Any) -> Float64Array:
        return np.asarray(np.cos((values - parameter) * (math.tau / self.period)))

    @override
    def format_basis(self, parameter: Any) -> str:
        angle = f"{self.name} − {self.format_value(parameter)}" if parameter else self.name
        if self.period in (360, math.tau):
            return f"cos({angle})"
        return f"cos(2π·{f'({angle})' if parameter else angle}/{format_exact(self.period)})"

    @override
    def format_condition(self, bin_range: BinRange) -> str:
        start, end = (self._format_edge(self.edges[edge_index]) for edge_index in bin_range)
        if self.period == 360:
            return f"{self.name} is in the sector {start} to {end}"
        preposition = "to" if bin_range.start < bin_range.end else "round to"
        return f"{self.name} is {start} {preposition} {end}"

    @override
    def format_value(self, value: float) -> str:
        return format_exact(value) + "°" * (self.period == 360)

    def _format_edge(self, edge: float) -> str:
        if self.name == HOUR_OF_DAY:
            return f"{datetime.min + timedelta(hours=edge):%H:%M}"
        if self.name == DAY_OF_YEAR:
            date = datetime.min + timedelta((math.ceil(edge) - 1) % 365)
            return f"{date.day} {date:%b}"
        return self.format_value(edge)


@dataclass(frozen=True, eq=False)
class CategoricalBins(FeatureBins):
    """A categorical feature, binned by the rank of each level's effect on the target.

    Its basis functions are the indicators of its most frequent levels.
    """

    levels: tuple[str, ...]
    effects: Float64Array
    ranks: Float64Array

    @classmethod
    def from_values(
        cls, name: str, values: Float64Array, levels: tuple[str, ...], effects: Float64Array
    ) -> Self:
        """Return one bin per level or, with over `_MAX_LEVELS` levels, equal-frequency bins."""
        ranks = effects.argsort(kind="stable").argsort().astype(np.float64)
        bin_starts = ranks[values.astype(int)]
        if len(levels) > _MAX_LEVELS:
            probabilities = np.linspace(0, 1, _MAX_LEVELS + 1)
            bin_starts = np.quantile(bin_starts, probabilities, method="nearest")
        return cls(name, np.unique(bin_starts)[1:], levels, effects, ranks)

    @override
    def assign_bins(self, values: Float64Array) -> IndexArray:
        return super().assign_bins(self.ranks[values.astype(int)])

    @override
    def list_basis_parameters(
        self, values: Float64Array, *, fine_grid: bool
    ) -> list[BasisParameter]:
        level_indices, counts = np.unique(values, return_counts=True)
        return list(level_indices[np.argsort(-counts, kind="stable")[:_MAX_LEVELS]])

    @override
    def evaluate_basis(self, values: Float64Array, parameter: Any) -> Float64Array:
        return np.asarray(values == parameter, np.float64)

    @override
    def format_basis(self, parameter: Any) -> str:
        return f"[{self.name} is {self.levels[int(parameter)]}]"

    @override
    def format_condition(self, bin_range: BinRange) -> str:
        listed_levels, verb = self._get_levels(bin_range), "is"
        # The complement is listed if it has fewer than half as many levels.
        if 0 < 2 * (len(self.levels) - len(listed_levels)) < len(listed_levels):
            included_levels = set(listed_levels)
            listed_levels = [level for level in self.levels if level not in included_levels]
            verb = "is not"
        if len(listed_levels) > _MAX_LEVELS:
            return f"{self.name} {verb} one of {format_list(listed_levels, 8)}"
        *leading_levels, last_level = listed_levels
        prefix = f"{', '.join(leading_levels)} or " if leading_levels else ""
        return f"{self.name} {verb} {prefix}{last_level}"

    def _get_levels(self, bin_range: BinRange) -> list[str]:
        level_indices = np.arange(len(self.levels), dtype=np.float64)
        memberships = self.compute_membership(level_indices, bin_range, 0)
        return [self.levels[index] for index in np.flatnonzero(memberships)]


@dataclass(frozen=True, eq=False)
class TargetEncodedBins(CategoricalBins):
    """A high-cardinality categorical feature. Its only basis function is the level's effect."""

    @override
    def list_basis_parameters(
        self, values: Float64Array, *, fine_grid: bool
    ) -> list[BasisParameter]:
        return [0.0]

    @override
    def evaluate_basis(self, values: Float64Array, parameter: Any) -> Float64Array:
        return np.asarray(self.effects[values.astype(int)])

    @override
    def format_basis(self, parameter: Any) -> str:
        return f"effect({self.name})"

    @override
    def format_legend(self) -> str:
        precision = np.ptp(self.effects) / 50
        minimum, maximum = (
            f"{format_number(self.effects[index], precision)} for {self.levels[index]}"
            for index in (self.effects.argmin(), self.effects.argmax())
        )
        return f"effect({self.name}) runs from {minimum} to {maximum}."


def _compute_midpoints(sorted_values: Float64Array) -> Float64Array:
    """Return the rounded midpoint of each pair of adjacent values."""
    midpoints = (sorted_values[1:] + sorted_values[:-1]) / 2
    precisions = np.diff(sorted_values) / 2
    return np.array(list(map(round_to_precision, midpoints, precisions, strict=True)))


def _build_circular_grid(period: float, step: float) -> Float64Array:
    angles = np.arange(0, period - step / 2, step)
    return np.array([round_to_precision(angle, step / 10) for angle in angles])


def _compute_ramp(distances: Float64Array, half_width: float) -> Float64Array:
    """Return 0 for signed `distances` up to `-half_width`, rising linearly to 1 at `half_width`."""
    ramp = (0.5 + distances / (2 * half_width)).clip(0, 1) if half_width else distances >= 0
    return np.asarray(ramp, float)
