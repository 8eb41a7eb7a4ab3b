"""The variance of the mean of consecutive residuals in normal operation."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from mtl.tabular.schema import Float64Array

WINDOW_LENGTHS = (1, 4, 16, 64, 256)

# Two thirds of a normal sample lie within this many deviations, whatever the other third does.
_SHARE, _REACH = 2 / 3, 0.967
# Until there are this many windows, rows are taken to be as alike as in the shorter ones.
_PRIOR_WINDOWS = 8
# The table may correct the model's noise by this much. More than that would be a fault.
_CORRECTION = (0.7, 1.5)
_MOST_WINDOWS = 4096


class WindowVariance:
    """Estimates the standard deviation of a mean of standardised residuals by window length."""

    def __init__(self) -> None:
        self._sums, self._counts = np.zeros((2, len(WINDOW_LENGTHS)))

    def add_residuals(self, residuals: Float64Array) -> None:
        """Accumulate the standardised residuals of running rows, which must be in time order."""
        for at, width in enumerate(WINDOW_LENGTHS):
            if count := len(residuals) // width:
                windows = residuals[: count * width].reshape(count, width)
                means = np.abs(windows[:: count // _MOST_WINDOWS | 1].mean(axis=1))
                rank = int(_SHARE * len(means))
                self._sums[at] += count * np.partition(means, rank)[rank] / _REACH
                self._counts[at] += count

    @cached_property
    def _deviations(self) -> Float64Array:
        found, last = np.empty(len(WINDOW_LENGTHS)), 1.0
        for at, (total, count) in enumerate(zip(self._sums, self._counts, strict=True)):
            limits = (last / 2, last) if at else _CORRECTION
            last = np.clip((total + _PRIOR_WINDOWS * last) / (count + _PRIOR_WINDOWS), *limits)
            found[at] = last
        return found

    def get_sd(self, row_counts: ArrayLike) -> Float64Array:
        """Return the standard deviation of a mean for each of `row_counts`."""
        logs = np.interp(
            np.log(np.maximum(row_counts, 1)), np.log(WINDOW_LENGTHS), np.log(self._deviations)
        )
        deviations: Float64Array = np.exp(logs)
        return deviations
