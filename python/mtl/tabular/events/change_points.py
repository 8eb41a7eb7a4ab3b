"""Detection of change points in the mean by optimal partitioning (Jackson et al. 2005).

All functions are vectorised over series: `values` and `weights` have the shape (series, length).
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mtl.tabular.metrics import compute_prefix_sums
from mtl.tabular.schema import Float64Array, IndexArray

# The search time is quadratic in the number of candidate change points, so the candidates of a
# longer series are subsampled.
_MAX_CANDIDATE_COUNT = 750
# The scan's window lengths are spaced geometrically, from this minimum to the series length.
_MIN_WINDOW_LENGTH = 4
_WINDOW_LENGTH_COUNT = 14


class ScanGains(NamedTuple):
    """Reductions of the weighted squared error, with one entry per series."""

    window: Float64Array
    """From fitting a separate mean to the best window of the scan."""
    mean: Float64Array
    """From fitting the overall mean in place of zero."""


def compute_scan_gains(values: Float64Array, weights: Float64Array) -> ScanGains:
    """Return the gains of a coarse scan, which selects the series that need the full search."""
    cumulative_weights = compute_prefix_sums(weights)
    total_weights = cumulative_weights[:, -1:]
    max_gains = np.zeros(len(values))
    with np.errstate(all="ignore"):
        means = (values * weights).sum(axis=1, keepdims=True) / total_weights
        cumulative_sums = compute_prefix_sums(weights * (values - means))
        window_lengths = np.geomspace(_MIN_WINDOW_LENGTH, values.shape[1], _WINDOW_LENGTH_COUNT)
        for length in np.unique(window_lengths.astype(int)):
            window_weights = cumulative_weights[:, length:] - cumulative_weights[:, :-length]
            variances = window_weights * (1 - window_weights / total_weights)
            gains = (cumulative_sums[:, length:] - cumulative_sums[:, :-length]) ** 2 / variances
            # The gain is undefined for a window that has none or all of the weight.
            is_defined = variances > 1e-9 * window_weights
            max_gains = np.maximum(max_gains, np.max(gains, axis=1, initial=0, where=is_defined))
    return ScanGains(window=max_gains, mean=(means**2 * total_weights)[:, 0])


def find_change_points(
    values: Float64Array, weights: Float64Array, penalty: float
) -> Iterator[IndexArray]:
    """Yield the segment boundaries of each series, including 0 and the series length.

    The boundaries minimise the weighted squared error plus `penalty` per segment.
    """
    series_count, length = values.shape
    if not series_count:
        return
    candidates = np.append(np.arange(0, length, length // _MAX_CANDIDATE_COUNT + 1), length)
    cumulative_weights = compute_prefix_sums(weights).T[candidates]
    cumulative_sums = compute_prefix_sums(weights * values).T[candidates]

    # For each candidate, the gain of the best partition that ends there, and the index of the
    # candidate at which the last segment of that partition starts.
    best_gains = np.zeros((len(candidates), series_count))
    best_starts = np.zeros((len(candidates), series_count), np.intp)
    for end in range(1, len(candidates)):
        gains = best_gains[:end] + (cumulative_sums[end] - cumulative_sums[:end]) ** 2 / (
            cumulative_weights[end] - cumulative_weights[:end] + 1e-12
        )
        best_starts[end] = gains.argmax(axis=0)
        best_gains[end] = gains.max(axis=0) - penalty

    for back_pointers in best_starts.T:
        boundary_indices = [len(candidates) - 1]
        while boundary_indices[-1]:
            boundary_indices.append(int(back_pointers[boundary_indices[-1]]))
        yield candidates[boundary_indices[::-1]]
