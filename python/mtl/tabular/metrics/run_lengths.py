"""Run-length encoding, and vectorized reductions over runs."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mtl.tabular.schema import Float64Array, IndexArray


class Runs(NamedTuple):
    """A partition of an array into runs of consecutive elements."""

    starts: IndexArray
    lengths: IndexArray

    @classmethod
    def from_keys(cls, *keys: NDArray[Any]) -> Self:
        """Return the maximal runs in which every one of `keys` is constant."""
        is_start = np.zeros(len(keys[0]), bool)
        is_start[:1] = True
        for key in keys:
            is_start[1:] |= key[1:] != key[:-1]
        starts = np.flatnonzero(is_start)
        return cls(starts, np.diff(starts, append=len(is_start)))

    @property
    def last_indices(self) -> IndexArray:
        """The index of each run's last element."""
        return self.starts + self.lengths - 1

    def sum(self, values: NDArray[Any]) -> Float64Array:
        """Return the sum of `values` over each run."""
        return np.add.reduceat(values, self.starts, dtype=np.float64)

    def max(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return the maximum of `values` over each run."""
        return np.maximum.reduceat(values, self.starts)

    def broadcast(self, values: NDArray[Any]) -> NDArray[Any]:
        """Repeat each run's entry of `values` for all of its elements."""
        return values.repeat(self.lengths)

    def argmax(self, values: NDArray[Any]) -> IndexArray:
        """Return the index of the first maximum of `values` in each run."""
        max_indices = np.flatnonzero(values == self.broadcast(self.max(values)))
        return max_indices[np.searchsorted(max_indices, self.starts)]


def expand_ranges(first_indices: IndexArray, last_indices: IndexArray) -> IndexArray:
    """Concatenate the inclusive ranges from each of `first_indices` to its last index."""
    lengths = last_indices - first_indices + 1
    offsets = (first_indices - lengths.cumsum() + lengths).repeat(lengths)
    indices: IndexArray = np.arange(lengths.sum()) + offsets
    return indices


def compute_prefix_sums(values: Float64Array) -> Float64Array:
    """Return the cumulative sums along each row of `values`, with a leading column of zeros."""
    return np.pad(values, ((0, 0), (1, 0))).cumsum(axis=1)
