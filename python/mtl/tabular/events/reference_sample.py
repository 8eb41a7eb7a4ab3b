"""A sample of a table's features, used to predict a unit that has too few rows in the table."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mtl.tabular.prediction import Predictor

_ROWS = 256
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)


class ReferenceSample:
    """A hash-based sample of a table's rows, which is independent of their order."""

    def __init__(self) -> None:
        self._rows = pl.DataFrame()
        self._names: list[str] = []

    def add_batch(
        self, inputs: list[pl.Series], unit: NDArray[np.uint32], time: NDArray[np.int64]
    ) -> None:
        """Update the sample with a batch of the input columns of a `Predictor`."""
        lots = time.view(np.uint64) * _MIXERS[0] + unit
        lots = (lots ^ (lots >> 32)) * _MIXERS[1]
        if self._rows.height == _ROWS:
            drawn = np.flatnonzero(lots < self._rows["lot"][-1])
        else:
            drawn = np.argpartition(lots, min(_ROWS, len(lots) - 1))[:_ROWS]
        columns = {str(at): values.gather(drawn) for at, values in enumerate(inputs)}
        rows = pl.DataFrame({"lot": lots[drawn], "time": time[drawn], **columns})
        self._names = [values.name for values in inputs]
        self._rows = (self._rows.vstack(rows) if self._rows.width else rows).sort("lot").head(_ROWS)

    def predict_units(
        self, predictor: Predictor, labels: Sequence[str]
    ) -> tuple[NDArray[np.int64], list[pl.Series]]:
        """Return the sample's timestamps, and its predictions for each unit of `labels` in turn."""
        count, by = self._rows.height, predictor.schema.by
        rows = self._rows.drop("lot", "time")[np.tile(np.arange(count), len(labels))]
        columns = list(map(pl.Series.alias, rows, self._names, strict=True))
        if by is not None and by in predictor.input_columns:
            at = predictor.input_columns.index(by)
            columns[at] = pl.Series(self._names[at], labels).gather(np.arange(rows.height) // count)
        return self._rows["time"].to_numpy(), predictor.with_log().predict_columns(columns)
