"""A regular time grid with the fleet's scheduled rows and mean expected values."""

from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mtl.tabular.events.residual_store import ResidualBlock, ResidualStore
from mtl.tabular.frames import is_dst_transition
from mtl.tabular.metrics import Runs, compute_prefix_sums, expand_ranges
from mtl.tabular.preprocessing import to_local_time
from mtl.tabular.schema import DAY_MICROSECONDS, BoolArray, Float64Array, IndexArray

_MOST_SLOTS = 4_000_000
# A pause is routine if the whole fleet is silent for this share of it on most like days.
_ROUTINE, _LIKE_DAYS = 0.7, (-3, -2, -1, 1, 2, 3)


class TimeGrid:
    """Time slots of the typical row duration, with the mean standardised expected value of each."""

    def __init__(self, store: ResidualStore) -> None:
        self.start, span = (
            store.coverage.min_timestamp,
            store.coverage.max_timestamp - store.coverage.min_timestamp,
        )
        self.end, self._step = float(self.start), max(store.row_duration, span / _MOST_SLOTS)
        self._clock, (self._centres, self._spreads) = store.coverage.clock, store.scales
        self._seen = np.zeros(round(span / self._step) + 1, bool)
        self._count, self._total = np.zeros((2, len(self._seen)))

    def add_block(self, block: ResidualBlock) -> None:
        """Accumulate the rows of `block` in their time slots."""
        # A unit whose rows are few and uneven says nothing of when the table ends.
        lasts = np.where(block.max_pause > 0, block.duration.clip(0, self._step), block.duration)
        self.end = max(self.end, (block.timestamps + lasts).max())
        slots, scaled = (
            self._slots(block.timestamps),
            self.standardise_values(block.unit_indices, block.expected),
        )
        if block.duration.max() > 1.5 * self._step:
            widths = np.rint(block.duration / self._step).astype(np.intp)
            widths = widths.clip(1, len(self._seen) - slots)
            slots, scaled = expand_ranges(slots, slots + widths - 1), scaled.repeat(widths)
        self._seen[slots] = True
        if not (known := ~np.isnan(scaled)).all():
            slots, scaled = slots[known], scaled[known]
        np.add.at(self._count, slots, 1.0)
        np.add.at(self._total, slots, scaled)

    def standardise_values(self, unit: NDArray[Any], expected: Float64Array) -> Float64Array:
        """Return `expected`, standardised by the centre and standard deviation of each unit."""
        scaled: Float64Array = (expected - self._centres[unit]) / self._spreads[unit]
        return scaled

    def compute_fleet_means(
        self, time: NDArray[np.int64], own: Float64Array | None = None
    ) -> Float64Array:
        """Return the mean standardised expected value at each time, excluding `own`, or NaN."""
        slots = self._slots(time)
        total, count = self._total[slots], self._count[slots]
        if own is not None:
            total, count = total - own, count - 1
        return np.where(count > 0, total / np.maximum(count, 1), np.nan)

    def integrate_spans(self, starts: Float64Array, ends: Float64Array) -> Float64Array:
        """Return each span's scheduled time, time with a fleet mean, and integral of that mean."""
        places = np.arange(len(self._seen) + 2)
        first, last = ((each - self.start) / self._step for each in (starts, ends))
        found = [
            np.interp(last, places, sums) - np.interp(first, places, sums) for sums in self._sums
        ]
        return np.multiply(found, self._step, dtype=np.float64)

    def trim_spans(
        self, starts: Float64Array, ends: Float64Array
    ) -> tuple[Float64Array, Float64Array]:
        """Return the spans without any recurring pause at either end."""
        due = self._sums[0]
        first, last = (self._slots(each).clip(0, len(due) - 1) for each in (starts, ends))
        later, earlier = (
            np.searchsorted(due, due[first], "right") - 1,
            np.searchsorted(due, due[last]),
        )
        moved = (later > first) & (later < last), (earlier < last) & (earlier > first)
        return (
            np.where(moved[0], self.start + later * self._step, starts),
            np.where(moved[1], self.start + earlier * self._step, ends),
        )

    def _slots(self, time: NDArray[Any]) -> IndexArray:
        slots: IndexArray = np.rint((time - self.start) / self._step).astype(np.intp)
        return slots

    @cached_property
    def _sums(self) -> Float64Array:
        """Running sums for `integrate_spans`. One more slot holds the end of the last rows."""
        each = np.array([self._due(), self._count > 0, self._total / np.maximum(self._count, 1)])
        return compute_prefix_sums(np.pad(each, ((0, 0), (0, 1)), "edge"))

    def _due(self) -> NDArray[np.bool_]:
        """All slots but the pauses that recur, as a solar plant's nights do, and clock changes."""
        runs, slots = Runs.from_keys(self._seen), len(self._seen)
        routine, silent = np.zeros(len(runs.starts), bool), np.append(0, (~self._seen).cumsum())
        for period in (DAY_MICROSECONDS / self._step, 7 * DAY_MICROSECONDS / self._step):
            starts = runs.starts + np.rint(np.outer(_LIKE_DAYS, [period])).astype(np.intp)
            starts, ends = starts.clip(0, slots), (starts + runs.lengths).clip(0, slots)
            known = 2 * (ends - starts) > runs.lengths
            alike = known & (silent[ends] - silent[starts] >= _ROUTINE * (ends - starts))
            routine |= (runs.lengths < period) & (2 * alike.sum(axis=0) > known.sum(axis=0))
        due: NDArray[np.bool_] = self._seen | ~runs.broadcast(routine | self._clock_changes(runs))
        return due

    def _clock_changes(self, runs: Runs) -> BoolArray:
        """Which silent runs are the hour that local times skip, or seem to as they repeat one."""
        found: BoolArray = ~self._seen[runs.starts] & np.isclose(
            runs.lengths * self._step, DAY_MICROSECONDS / 24, 0.05
        )
        if found.any():
            middles = self.start + (runs.starts + runs.last_indices)[found] / 2 * self._step
            walls = (
                pl.Series(to_local_time(middles, self._clock))
                .cast(pl.Int64)
                .cast(pl.Datetime("us"))
            )
            found[found] = is_dst_transition(walls, self._clock.time_zone).to_numpy()
        return found
