"""Robust daily aggregates of each unit's residuals."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtl.tabular.events.residual_store import ResidualBlock, ResidualStore, to_epoch_days
from mtl.tabular.metrics import Runs
from mtl.tabular.schema import Float64Array, IndexArray

# A daily effect is a Cauchy M-estimate, so that a short anomalous interval has little influence on
# it. A row's weight halves at a residual of this many standard deviations.
_CAUCHY_SCALE = 1.5
# The number of iterations of iteratively reweighted least squares.
_ITERATION_COUNT = 3


class DayGroups(NamedTuple):
    """The groups of consecutive rows that have the same unit and day."""

    runs: Runs
    cell_indices: IndexArray
    """The index of each group in a flattened array of the shape (units, days)."""


class DailyResiduals:
    """Statistics of the running rows, by unit and by each day on which the table has rows."""

    def __init__(self, store: ResidualStore) -> None:
        self._days = store.coverage.days
        unit_count, day_count = len(store.coverage.unit_index.labels), len(self._days)
        self.effects = np.full((unit_count, day_count), np.nan)
        """The robust regression slope of the residuals on `ResidualBlock.effect_scale`."""
        self.precisions = np.zeros((unit_count, day_count))
        """The precision of each effect, assuming independent rows."""
        self.row_counts = np.zeros(unit_count)
        """The number of running rows of each unit."""
        self.squared_scale_sums = np.zeros(unit_count)
        """The sum of `(effect_scale / noise_sd) ** 2` over the running rows of each unit."""

    def group_rows(
        self, unit_indices: NDArray[np.uint32], timestamps: NDArray[np.int64]
    ) -> DayGroups:
        """Group rows by unit and day. They must be sorted by unit and timestamp."""
        days = to_epoch_days(timestamps)
        runs = Runs.from_keys(unit_indices, days)
        day_indices = np.searchsorted(self._days, days[runs.starts])
        cell_indices = unit_indices[runs.starts].astype(np.intp) * len(self._days) + day_indices
        return DayGroups(runs, cell_indices)

    def add_block(self, block: ResidualBlock) -> Float64Array:
        """Aggregate `block`, and return the standardised residuals of its running rows."""
        row_indices = block.running_indices
        noise_sd, unit_indices = block.noise_sd[row_indices], block.unit_indices[row_indices]
        runs, cell_indices = self.group_rows(unit_indices, block.timestamps[row_indices])

        # For each unit and day, regress the residuals `y` on the effect scales `x`.
        y = (block.actual - block.expected)[row_indices] / noise_sd
        x = block.effect_scale[row_indices] / noise_sd
        xy, xx, residuals = x * y, x * x, y
        with np.errstate(all="ignore"):
            for _ in range(_ITERATION_COUNT):
                weights = 1 / (_CAUCHY_SCALE**2 + residuals * residuals)
                weighted_xx = runs.sum(weights * xx)
                effects = runs.sum(weights * xy) / weighted_xx
                residuals = y - x * runs.broadcast(effects)

        self.effects.flat[cell_indices] = effects
        self.precisions.flat[cell_indices] = weighted_xx * _CAUCHY_SCALE**2
        np.add.at(self.row_counts, unit_indices[runs.starts], runs.lengths)
        np.add.at(self.squared_scale_sums, unit_indices[runs.starts], runs.sum(xx))
        return y
