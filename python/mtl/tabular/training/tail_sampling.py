"""Selection of the rows in the tails of each feature, most of which a random sample would omit.

Without them the rules extrapolate into the tails, where a few rows cause much of the squared
error. Selecting rows by their features does not bias the conditional mean of the target.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from mtl.tabular.schema import BoolArray, Float64Array

HASH_COLUMN = "\0hash"
"""The column that breaks ties, so that the selection does not depend on the order of the rows."""


class TailSampler:
    """Retains the rows with the `tail_size` smallest and largest values of each of `names`."""

    def __init__(self, names: Sequence[str], tail_size: int) -> None:
        self._names = names if tail_size else ()
        self._tail_size = tail_size
        self._frames: list[pl.DataFrame] = []
        self._thresholds = [-np.inf] * (2 * len(self._names))

    def find_candidates(self, rows: pl.DataFrame) -> BoolArray:
        """Return a mask of the `rows` that reach the current threshold of any tail."""
        is_candidate = np.zeros(rows.height, bool)
        for scores, threshold in zip(self._iter_tail_scores(rows), self._thresholds, strict=True):
            is_candidate |= scores >= threshold
        return is_candidate

    def add(self, rows: pl.DataFrame) -> None:
        """Add `rows`, which have a `HASH_COLUMN`."""
        self._frames.append(rows)
        if sum(map(len, self._frames)) > 2 * self._tail_size * len(self._thresholds):
            self.select_tail_rows()

    def select_tail_rows(self) -> pl.DataFrame:
        """Discard the rows that are in no tail, raise the thresholds, and return the rest."""
        rows, tail_size = pl.concat(self._frames), self._tail_size
        hashes = rows[HASH_COLUMN].to_numpy()
        is_selected = np.full(rows.height, rows.height <= tail_size)
        if rows.height > tail_size:
            for tail_index, scores in enumerate(self._iter_tail_scores(rows)):
                threshold = np.partition(scores, -tail_size)[-tail_size]
                self._thresholds[tail_index] = threshold
                is_above, tie_indices = scores > threshold, np.flatnonzero(scores == threshold)
                remaining_count = tail_size - np.count_nonzero(is_above)
                tie_order = np.argpartition(hashes[tie_indices], remaining_count - 1)
                is_selected |= is_above
                is_selected[tie_indices[tie_order[:remaining_count]]] = True
        self._frames = [copy_string_buffers(rows.filter(pl.Series(is_selected)))]
        return self._frames[0]

    def _iter_tail_scores(self, rows: pl.DataFrame) -> Iterator[Float64Array]:
        """Yield each column and its negation, with -inf in place of non-finite values."""
        for name in self._names:
            values = rows.get_column(name).to_numpy()
            is_finite = np.isfinite(values)
            for scores in (values, -values):
                yield scores if is_finite.all() else np.where(is_finite, scores, -np.inf)


def copy_string_buffers(frame: pl.DataFrame) -> pl.DataFrame:
    """Copy the String columns of `frame`, since filtered strings retain their batch's buffers."""
    return frame.with_columns(pl.col(pl.String) + "")
