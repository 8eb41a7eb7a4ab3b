"""Integration of a rate over time."""

import numpy as np
import polars as pl

from mtl.tabular.metrics.external_sort import ExternalSorter, UnitIndex
from mtl.tabular.metrics.run_lengths import Runs
from mtl.tabular.metrics.sampling_interval import compute_row_durations, estimate_row_duration


class RateIntegrator(ExternalSorter):
    """Sums one target's actual and predicted values, each multiplied by its row's duration."""

    def __init__(self, sorter_count: int) -> None:
        super().__init__({"period": np.int64, "actual": float, "predicted": float}, sorter_count)
        self._unit_index = UnitIndex([])

    def add_batch(self, keys: pl.DataFrame, actual: pl.Series, predicted: pl.Series) -> None:
        """Add rows whose `keys` are the `unit`, the `time` and optionally the `period`."""
        rows = keys.with_columns(actual=actual, predicted=predicted).drop_nulls(keys.columns)
        periods = rows.get_column("period", default=pl.zeros(rows.height, pl.Int64, eager=True))
        self.add(
            unit=self._unit_index.get_indices(rows["unit"]),
            time=rows["time"].dt.epoch("us").to_numpy(),
            period=periods.to_physical().to_numpy(),
            actual=rows["actual"].to_numpy(),
            predicted=rows["predicted"].to_numpy(),
        )

    def compute_integrals(
        self, key_schema: pl.Schema, rate_period: float, table_name: str
    ) -> pl.DataFrame:
        """Return the integrals by the keys of `key_schema`. `rate_period` is in microseconds."""
        default_duration, frames = estimate_row_duration(self.iter_blocks(), table_name), []
        for block in self.iter_blocks():
            durations = compute_row_durations(block["unit"], block["time"], default_duration)
            weights = durations.duration / rate_period
            order = np.lexsort((block["period"], block["unit"]))
            units, periods = block["unit"][order], block["period"][order]
            runs = Runs.from_keys(units, periods)
            is_scored = np.isfinite(block["actual"]) & np.isfinite(block["predicted"])
            sums = {
                name: runs.sum((np.where(is_scored, block[name], 0) * weights)[order])
                for name in ("actual", "predicted")
            }
            keys = {"unit": units[runs.starts], "period": periods[runs.starts]}
            frames.append(pl.DataFrame(keys | sums))
        integrals = pl.concat(frames)
        labels = pl.Series(self._unit_index.labels).gather(integrals["unit"])
        integrals = integrals.with_columns(unit=labels)
        return integrals.select(*key_schema, "actual", "predicted").cast(key_schema)
