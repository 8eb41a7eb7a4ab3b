"""Detection of persistent shifts in a unit's daily effects, relative to the other units."""

from collections.abc import Iterator
from copy import replace
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from mtl.tabular.events.change_points import compute_scan_gains, find_change_points
from mtl.tabular.events.daily_residuals import DailyResiduals
from mtl.tabular.events.long_run_variance import (
    apply_hampel_filter,
    estimate_long_run_variance,
    estimate_precisions,
)
from mtl.tabular.metrics import Runs, compute_leave_one_out_medians
from mtl.tabular.schema import Float64Array, IndexArray

_LEAST_DAYS = 7
# In long-run variances, the cost of a cut; in their deviations, how far a shift must be off.
_PENALTY, _CLEAR = 9.0, 4.5
# A shift is worth a visit from this share on, or this much of a row's noise.
_LEAST_SHARE, _LEAST_NOISE = 0.015, 0.5
# With fewer units, the median of the others moves with any one of them.
_ROBUST_FLEET = 4
# A coarse scan finds at least this share of what a shift gains.
_SUSPECT = 0.7
# The median hardly moves while under this share of the units is off.
_FEW_OFF = 0.02
_UNITS_AT_ONCE = 256


class Shift(NamedTuple):
    """A half-open range of day indices in which a unit's effect is `size` above `baseline`."""

    unit: int
    start: int
    end: int
    size: float
    baseline: float
    standard_error: float
    daily_sizes: Float64Array
    """The size on each day of the shift. It is not constant for a gradual drift."""


@dataclass(frozen=True)
class DetectedShifts:
    """The shifts, and their `reference`: the other units' median effect by unit and day."""

    shifts: list[Shift]
    reference: Float64Array

    def to_index_matrix(self) -> IndexArray:
        """Return the index in `shifts` for each unit and day, or -1 without a shift."""
        table = np.full(self.reference.shape, -1)
        for number, shift in enumerate(self.shifts):
            table[shift.unit, shift.start : shift.end] = number
        return table

    def to_size_matrix(self) -> Float64Array:
        """Return the shift size for each unit and day, or 0 without a shift."""
        table = np.zeros(self.reference.shape)
        for shift in self.shifts:
            table[shift.unit, shift.start : shift.end] = shift.daily_sizes
        return table


def detect_shifts(
    daily: DailyResiduals, training_row_counts: Float64Array, is_nonnegative: bool
) -> DetectedShifts:
    """Return the shifts. `training_row_counts` determines the precision of each unit's baseline."""
    with np.errstate(all="ignore"):
        noise = 1 / np.sqrt(daily.squared_scale_sums / daily.row_counts)
        least = np.fmin(_LEAST_NOISE * noise, _LEAST_SHARE if is_nonnegative else np.inf)
        # The variance of the model's level of a unit, over that of the mean of these rows.
        variance_ratio = daily.row_counts / np.maximum(training_row_counts, 1)
    found = _search(daily, daily.effects, least, variance_ratio)
    # A unit that is off drags the others' reference along, by up to half as much. So the search is
    # repeated with the largest shifts undone, and then with the smaller ones that are still there.
    undone = 0
    units, off = (
        np.count_nonzero(daily.row_counts),
        np.count_nonzero(found.to_size_matrix(), axis=0).max(),
    )
    for share in (0.7, 0.3) if units > 1 and off > _FEW_OFF * units else ():
        limit = share * max((abs(shift.size) for shift in found.shifts), default=0)
        if len(large := [shift for shift in found.shifts if abs(shift.size) >= limit]) > undone:
            peers, undone = (
                daily.effects - replace(found, shifts=large).to_size_matrix(),
                len(large),
            )
            for unit, usual in {shift.unit: shift.baseline for shift in large}.items():
                peers[unit] -= usual
            found = _search(daily, peers, least, variance_ratio)
    return found


def _search(
    daily: DailyResiduals, peers: Float64Array, least: Float64Array, variance_ratio: Float64Array
) -> DetectedShifts:
    reference = np.nan_to_num(compute_leave_one_out_medians(peers))
    levels, found = daily.effects - reference, list[Shift]()
    if levels.shape[1] < _LEAST_DAYS:
        return DetectedShifts(found, reference)
    precision = estimate_precisions(levels, daily.precisions)
    weights = precision / estimate_long_run_variance(levels, precision)
    for first in range(0, len(levels), _UNITS_AT_ONCE):
        some = slice(first, first + _UNITS_AT_ONCE)
        filtered = apply_hampel_filter(levels[some], precision[some])
        changing, offset = (
            each > _SUSPECT * _CLEAR**2 for each in compute_scan_gains(filtered, weights[some])
        )
        found_cuts = find_change_points(filtered[changing], weights[some][changing], _PENALTY)
        edges = dict(zip(np.flatnonzero(changing), found_cuts, strict=True))
        for at in np.flatnonzero(changing | offset):
            series = _Series(int(unit := first + at), filtered[at], weights[unit], least[unit])
            found += series.shifts(
                edges.get(at, np.array([0, levels.shape[1]])), variance_ratio[unit]
            )
    if 1 < np.count_nonzero(daily.row_counts) < _ROBUST_FLEET:
        found = [
            shift for shift in found if _is_own(shift, reference[shift.unit], weights[shift.unit])
        ]
    return DetectedShifts(found, reference)


def _is_own(shift: Shift, reference: Float64Array, weights: Float64Array) -> bool:
    """Whether the unit moved further from what the model expects than the others did."""
    inside = np.zeros(len(weights), bool)
    inside[shift.start : shift.end] = True
    during, otherwise = (
        reference[side] @ weights[side] / (weights[side].sum() or 1) for side in (inside, ~inside)
    )
    return bool((during - otherwise) / shift.size > -0.5)


@dataclass(frozen=True)
class _Series:
    """One unit's daily levels, whose weights are such that a mean's variance is one over theirs."""

    unit: int
    levels: Float64Array
    weights: Float64Array
    least: float

    def shifts(self, edges: IndexArray, variance_ratio: float) -> Iterator[Shift]:
        """The pieces between `edges` that are clearly off the unit's usual level."""
        mass = np.add.reduceat(self.weights, edges[:-1]) + 1e-300
        means = np.add.reduceat(self.weights * self.levels, edges[:-1]) / mass
        usual, variance = self._usual(means, mass, variance_ratio)
        off = self._differ(means - usual, 1 / mass + variance) * np.sign(means - usual)
        runs = Runs.from_keys(off)
        sides = (
            edges[first : last + 2]
            for first, last in zip(runs.starts, runs.last_indices, strict=True)
            if off[first]
        )
        for start, end in chain.from_iterable(map(self._joined, sides)):
            if np.count_nonzero(weights := self.weights[start:end]) >= _LEAST_DAYS:
                size = np.average(self.levels[start:end], weights=weights) - usual
                deviation = np.sqrt(1 / weights.sum() + variance)
                course = (means - usual).repeat(np.diff(edges))[start:end]
                yield Shift(self.unit, start, end, size, usual, deviation, course)

    def _differ(
        self, gap: Float64Array | np.float64, variance: Float64Array | np.float64
    ) -> Float64Array:
        is_significant = (np.abs(gap) > self.least) & (gap**2 > _CLEAR**2 * variance)
        return np.asarray(is_significant, dtype=np.float64)

    def _usual(
        self, means: Float64Array, mass: Float64Array, variance_ratio: float
    ) -> tuple[float, float]:
        """The level at which the unit runs when nothing is wrong, and its variance.

        It is near the model's, which is 0. But a model that was fitted on these rows has split the
        difference between their levels, and then the earliest is the likeliest to be the sound one.
        """
        distance = np.abs(means) + 2 / np.sqrt(mass)
        distance[0] /= 2
        nearest = distance.argmin()
        alike = self._differ(means - means[nearest], 1 / mass + 1 / mass[nearest]) == 0
        level, variance = np.average(means[alike], weights=mass[alike]), 1 / mass[alike].sum()
        of_model = 2 * variance_ratio / mass.sum()
        if (means * level > 0).all() and self._differ(level, variance + of_model):
            return 0.0, of_model
        return level, variance

    def _joined(self, edges: IndexArray) -> Iterator[tuple[int, int]]:
        """The spans of neighbouring pieces, with as many in one as make a drift."""
        while len(edges) > 1:
            counts = range(len(edges) - 1, 1, -1)
            count = next((count for count in counts if self._drifts(edges[: count + 1])), 1)
            yield int(edges[0]), int(edges[count])
            edges = edges[count:]

    def _drifts(self, edges: IndexArray) -> bool:
        """Whether a line explains some pieces as well as their steps, which must earn each cut."""
        days = np.arange(edges[0], edges[-1])
        weights, pieces = self.weights[days], Runs(edges[:-1] - edges[0], np.diff(edges))
        levels, days = (
            each - np.average(each, weights=weights) for each in (self.levels[days], days)
        )
        line = (weights @ (days * levels)) ** 2 / (weights @ days**2)
        steps = (pieces.sum(weights * levels) ** 2 / pieces.sum(weights)).sum()
        return bool(line > steps - _PENALTY * (len(edges) - 2))
