"""Detection of data gaps, and estimation of their expected values from the other units.

A gap has no features, so the unit's expected value is a linear function of the other units' mean
expected value. `neighbours=True` is not applicable, because it requires the row's own features.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtl.tabular.events.anomalous_intervals import NO_DATA
from mtl.tabular.events.residual_store import ResidualBlock, ResidualStore
from mtl.tabular.events.time_grid import TimeGrid
from mtl.tabular.events.window_variance import WindowVariance
from mtl.tabular.metrics import ColumnArrays, Runs
from mtl.tabular.schema import Float64Array, IndexArray

# So much of a step makes a missing row. At a table's ends it takes more, as units log in turn.
_LATE, _LATER = 0.7, 0.95
# A unit with fewer rows beside the others' is judged by its stand-ins.
_LEAST_ROWS, _ENOUGH_ROWS = 100, 3000
_UNITS_AT_ONCE = 1000
# A piece is the span before a unit's first row, a row without a value, or the span after a row.
_BEFORE, _BLANK, _AFTER = range(3)
_GOLDEN_RATIO = 0.6180339887498949


class GapSegments(NamedTuple):
    """Rows with a missing value and time spans without rows, in order. A gap may have several."""

    gap_id: IndexArray
    unit: NDArray[Any]
    start: Float64Array
    end: Float64Array
    row_count: Float64Array
    duration: Float64Array
    """The duration of each of the segment's rows."""
    actual: Float64Array
    expected: Float64Array
    noise: Float64Array


@dataclass(frozen=True)
class GapEstimator:
    """Finds one target's gaps. Their totals are sums or, with `rate_period`, time integrals."""

    store: ResidualStore
    time_grid: TimeGrid
    window_variance: WindowVariance
    rate_period: float | None

    def find_segments(self, block: ResidualBlock) -> tuple[GapSegments, IndexArray]:
        """Return the segments of `block`, and a row key that changes at each segment and unit."""
        table, units, ends = (
            self.time_grid,
            Runs.from_keys(block.unit_indices),
            block.timestamps + block.duration,
        )
        nexts = np.append(block.timestamps[1:], 0).astype(float)
        nexts[units.last_indices] = table.end
        after = np.flatnonzero(nexts - ends > _LATE * block.duration)
        blank, before = np.flatnonzero(~block.is_valid), units.starts
        rows = np.concatenate([before, blank, after])
        sides = np.repeat([_BEFORE, _BLANK, _AFTER], [len(before), len(blank), len(after)])
        start = np.concatenate(
            [np.full(len(before), table.start), block.timestamps[blank], ends[after]]
        )
        end = np.concatenate([block.timestamps[before], ends[blank], nexts[after]]).astype(float)
        duration = np.where(sides == _BLANK, block.duration[rows], block.sampling_interval[rows])
        due = (
            table.integrate_spans(start, end)[0] / duration * (end - start > block.max_pause[rows])
        )
        outer = (start == table.start) | (end == table.end)
        counts = np.where(sides == _BLANK, 1, np.floor(due + 1 - np.where(outer, _LATER, _LATE)))
        kept = np.flatnonzero(counts)
        kept = kept[np.argsort(3 * rows[kept] + sides[kept], kind="stable")]
        rows, sides = rows[kept], sides[kept]

        edges = np.zeros(len(ends) + 1, np.intp)
        edges[units.starts] = edges[rows + (sides != _BEFORE)] = edges[blank] = 1
        # Pieces with no sound row between them are one spell.
        spell = block.is_valid.cumsum()[rows] - (block.is_valid[rows] & (sides == _BEFORE))
        own = (
            np.where(sides == _BLANK, each[rows], np.nan)
            for each in (block.actual, block.expected, block.noise_sd)
        )
        spans = start[kept], end[kept], counts[kept], duration[kept]
        return GapSegments(spell, block.unit_indices[rows], *spans, *own), edges[:-1].cumsum()

    def build_absent_segments(self, units: IndexArray) -> GapSegments:
        """Return one segment for each of `units`, which have no rows in the table."""
        table, step = self.time_grid, self.store.row_duration
        start, end, unknown = (
            np.full(len(units), each, float) for each in (table.start, table.end, np.nan)
        )
        rows = np.rint(table.integrate_spans(start, end)[0] / step).clip(1)
        return GapSegments(
            units, units, start, end, rows, np.full(len(units), step), *[unknown] * 3
        )

    def estimate_events(self, pieces: GapSegments, block: ResidualBlock | None) -> ColumnArrays:
        """Return one event per gap, with the count of its rows that have no estimate."""
        units, which = np.unique(pieces.unit, return_inverse=True)
        intercept, slope, error, mean = self._lines(units.astype(np.intp), block)[:, which]
        centre, spread = (each[pieces.unit] for each in self.store.scales)
        due, known, integral = self.time_grid.integrate_spans(pieces.start, pieces.end)
        with np.errstate(all="ignore"):
            rate = centre + spread * (intercept + slope * integral / known)
            rate = np.maximum(rate, 0) if self.store.is_nonnegative else rate
            noise, usual = spread * error, np.abs(centre + spread * mean)
            if self.store.is_nonnegative:
                noise = noise * np.sqrt(0.25 + 0.75 * rate / usual)
            share = np.where((known > 1e-6 * due) & np.isfinite(rate), known / due, 0).clip(0, 1)
        own = ~np.isnan(pieces.expected)
        share[own], rate[own], noise[own] = 1, pieces.expected[own], pieces.noise[own]

        runs = Runs.from_keys(pieces.gap_id, pieces.unit)
        weight = pieces.duration / self.rate_period if self.rate_period else 1
        sized, unsized = pieces.row_count * share, pieces.row_count * (1 - share)

        def total(values: Float64Array, rows: Float64Array = sized) -> Float64Array:
            return runs.sum(np.nan_to_num(values, posinf=0, neginf=0) * rows * weight)

        rows, nan_if_unsized = runs.sum(pieces.row_count), np.where(runs.sum(sized) > 0, 0, np.nan)
        start, end = self.time_grid.trim_spans(
            pieces.start[runs.starts], pieces.end[runs.last_indices]
        )
        alike = self.window_variance.get_sd(rows) / self.window_variance.get_sd(1)
        return {
            "unit": pieces.unit[runs.starts],
            "kind": np.full(len(rows), NO_DATA),
            "start": start,
            "end": end,
            "rows": rows,
            "expected": total(rate) + nan_if_unsized,
            "actual": total(pieces.actual) + nan_if_unsized,
            "standard_error": total(noise) * alike + total(usual, unsized) + nan_if_unsized,
            "unestimated_rows": runs.sum(unsized),
        }

    def _lines(self, units: IndexArray, block: ResidualBlock | None) -> Float64Array:
        """`_fitted` for each unit: on its own rows or, if those are few, on its stand-ins."""
        found = np.full((4, len(units)), np.nan) if block is None else self._on_rows(units, block)
        if len(self.store.coverage.unit_index.labels) > 1:
            lacking = np.flatnonzero(np.isnan(found[0]))
            for first in range(0, len(lacking), _UNITS_AT_ONCE):
                some = lacking[first : first + _UNITS_AT_ONCE]
                found[:, some] = self._on_stand_ins(units[some])
        return found

    def _on_rows(self, units: IndexArray, block: ResidualBlock) -> Float64Array:
        table, runs = self.time_grid, Runs.from_keys(block.unit_indices)
        chosen = np.searchsorted(block.unit_indices[runs.starts], units)
        group = np.arange(len(units)).repeat(runs.lengths[chosen].clip(0, _ENOUGH_ROWS))
        # Steps of the golden ratio spread evenly, and never fall in with a daily cycle.
        places = (np.arange(len(group)) * _GOLDEN_RATIO % 1) * runs.lengths[chosen][group]
        rows = runs.starts[chosen][group] + places.astype(np.intp)
        own = table.standardise_values(block.unit_indices[rows], block.expected[rows])
        noise = (
            block.noise_sd[rows] / self.store.scales.standard_deviations[block.unit_indices[rows]]
        )
        return _fitted(
            group, table.compute_fleet_means(block.timestamps[rows], own), own, noise, _LEAST_ROWS
        )

    def _on_stand_ins(self, units: IndexArray) -> Float64Array:
        times, expected, noise = self.store.predict_reference_sample(units)
        table, group = self.time_grid, np.arange(len(units)).repeat(len(times))
        own = table.standardise_values(units[group], expected)
        noise = noise / self.store.scales.standard_deviations[units[group]]
        return _fitted(group, np.tile(table.compute_fleet_means(times), len(units)), own, noise, 1)


def _fitted(
    group: IndexArray, x: Float64Array, y: Float64Array, noise: Float64Array, least: int
) -> Float64Array:
    """Each group's intercept, slope, error of a row, and mean, if it has the `least` pairs."""
    groups, known = group[-1] + 1, ~np.isnan(x + y)
    group, x, y, noise = group[known], x[known], y[known], noise[known]
    count = np.bincount(group, minlength=groups)

    def mean(values: Float64Array) -> Float64Array:
        sums = np.bincount(group, values, groups)
        means: Float64Array = sums / np.where(count >= least, count, np.nan)
        return means

    across, up = x - mean(x)[group], y - mean(y)[group]
    # Where the others hardly vary, the unit is taken to move with them.
    slope = (mean(across * up) + 1e-3) / (mean(across**2) + 1e-3)
    error = np.sqrt(mean((up - slope[group] * across) ** 2 + noise**2))
    return np.array([mean(y) - slope * mean(x), slope, error, mean(y)])
