"""Detection of all event kinds in two passes over the residuals of one target."""

from collections.abc import Iterator

import numpy as np

from mtl.errors import MtlError
from mtl.tabular.events.anomalous_intervals import NO_EVENT, SHIFT, classify_rows
from mtl.tabular.events.daily_residuals import DailyResiduals
from mtl.tabular.events.gaps import GapEstimator
from mtl.tabular.events.residual_store import ResidualBlock, ResidualStore
from mtl.tabular.events.shifts import DetectedShifts, detect_shifts
from mtl.tabular.events.time_grid import TimeGrid
from mtl.tabular.events.window_variance import WindowVariance
from mtl.tabular.metrics import ColumnArrays, Runs
from mtl.tabular.schema import BoolArray, Float64Array, IndexArray

Z_SCORE_95 = 1.96
"""The half-width of a 95% confidence interval, in standard errors."""


def detect_events(
    store: ResidualStore, training_row_counts: Float64Array, rate_period: float | None
) -> Iterator[ColumnArrays]:
    """Yield batches of events, whose totals are sums or, with `rate_period`, time integrals.

    The first pass estimates the fleet's statistics, and the second tests each unit against them.
    `training_row_counts` has one entry per unit.
    """
    daily, window_variance, time_grid = DailyResiduals(store), WindowVariance(), TimeGrid(store)
    absent = ~np.isnan(store.scales.standard_deviations)
    for block in store.iter_blocks():
        window_variance.add_residuals(daily.add_block(block))
        time_grid.add_block(block)
        absent[block.unit_indices] = False
    if time_grid.end == time_grid.start:
        raise MtlError(
            f"{store.coverage.table_name} has no unit for which the model can predict "
            f'"{store.target}", expected at least one'
        )
    shifted_days = _ShiftedDays(
        daily, detect_shifts(daily, training_row_counts, store.is_nonnegative)
    )
    gaps = GapEstimator(store, time_grid, window_variance, rate_period)
    for block in store.iter_blocks():
        pieces, stretch = gaps.find_segments(block)
        if len(pieces.unit):
            yield gaps.estimate_events(pieces, block)
        weight = block.duration / rate_period if rate_period else np.ones(len(stretch))
        cells = shifted_days.place(block)
        shifted = None if cells is None else shifted_days.sizes[cells] * block.effect_scale
        kinds = classify_rows(block, stretch, shifted, window_variance)
        rows = np.flatnonzero(kinds)
        runs = Runs.from_keys(rows - np.arange(len(rows)), kinds[rows], stretch[rows])
        yield _summed(block, rows, runs, weight, block.expected[rows]) | {
            "kind": kinds[rows[runs.starts]],
            "standard_error": runs.sum(block.noise_sd[rows] * weight[rows])
            * window_variance.get_sd(runs.lengths),
        }
        if cells is not None:
            yield shifted_days.events(block, cells, block.is_valid & (kinds == NO_EVENT), weight)
    if absent.any():
        yield gaps.estimate_events(gaps.build_absent_segments(np.flatnonzero(absent)), None)


def _summed(
    block: ResidualBlock, rows: IndexArray, runs: Runs, weight: Float64Array, expected: Float64Array
) -> ColumnArrays:
    firsts, lasts = rows[runs.starts], rows[runs.last_indices]
    return {
        "unit": block.unit_indices[firsts],
        "start": block.timestamps[firsts],
        "end": block.timestamps[lasts] + block.duration[lasts],
        "rows": runs.lengths,
        "expected": runs.sum(expected * weight[rows]),
        "actual": runs.sum(block.actual[rows] * weight[rows]),
    }


class _ShiftedDays:
    """The shifts, indexed by `DayGroups.cell_indices`."""

    def __init__(self, daily: DailyResiduals, found: DetectedShifts) -> None:
        self._daily, self._reference = daily, found.reference.ravel()
        self._numbers, self.sizes = found.to_index_matrix().ravel(), found.to_size_matrix().ravel()
        self._units = [shift.unit for shift in found.shifts]
        self._usual = np.array([shift.baseline for shift in found.shifts])
        self._deviations = np.array([shift.standard_error for shift in found.shifts])

    def place(self, block: ResidualBlock) -> IndexArray | None:
        """Each row's cell, if any of these units has a shift."""
        if not np.isin(
            block.unit_indices[Runs.from_keys(block.unit_indices).starts], self._units
        ).any():
            return None
        runs, cells = self._daily.group_rows(block.unit_indices, block.timestamps)
        return runs.broadcast(cells)

    def events(
        self, block: ResidualBlock, cells: IndexArray, free: BoolArray, weight: Float64Array
    ) -> ColumnArrays:
        """Each shift's sums over the rows that are `free` of other events."""
        rows = np.flatnonzero(free & (self._numbers[cells] >= 0))
        numbers, size = self._numbers[cells[rows]], block.effect_scale[rows]
        # What the unit would have made at its usual level, on days such as the others had.
        level = self._reference[cells[rows]] + self._usual[numbers]
        runs = Runs.from_keys(numbers)
        found = _summed(block, rows, runs, weight, block.expected[rows] + level * size) | {
            "standard_error": runs.sum(size * weight[rows])
            * self._deviations[numbers[runs.starts]],
        }
        # Once its spells are taken out, there may be nothing left of a shift.
        left = np.abs(found["expected"] - found["actual"]) > Z_SCORE_95 * found["standard_error"]
        return {name: values[left] for name, values in found.items()} | {"kind": np.array(SHIFT)}
