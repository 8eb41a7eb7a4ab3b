"""Paired tests of the difference between the errors of two methods."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_RESAMPLE_COUNT = 2000
_CONFIDENCE = 0.95


class PairedTestResult(NamedTuple):
    """The columns of `Comparison.tests`. A statistic is NaN if there are too few rows for it."""

    gain: float
    t: float
    df: int
    p: float
    low: float
    high: float
    block: int


def run_paired_test(gains: NDArray[np.float64]) -> PairedTestResult:
    """Test whether the mean of `gains`, of shape (seeds, rows in time order), differs from 0."""
    from scipy import stats

    gains = gains[:, np.isfinite(gains).all(axis=0)]
    row_means, row_count = gains.mean(axis=0), gains.shape[1]
    gain = float(row_means.mean()) if row_count else math.nan
    if row_count < 2:
        return PairedTestResult(gain, math.nan, 0, math.nan, math.nan, math.nan, row_count)
    t, p = stats.ttest_1samp(row_means, 0)[:2] if np.ptp(row_means) else (math.nan, math.nan)
    block_length = math.isqrt(row_count)
    block_count = math.ceil(row_count / block_length)
    # A resample has few blocks, so widen its percentiles by the ratio of Student's t to the normal.
    t_quantile = stats.t.ppf((1 + _CONFIDENCE) / 2, block_count - 1)
    tail_probability = stats.norm.sf(t_quantile * math.sqrt(block_count / (block_count - 1)))
    means = _bootstrap_means(gains, block_length, block_count)
    low, high = np.quantile(means, [tail_probability, 1 - tail_probability])
    return PairedTestResult(
        gain, float(t), row_count - 1, float(p), float(low), float(high), block_length
    )


def _bootstrap_means(
    gains: NDArray[np.float64], block_length: int, block_count: int
) -> NDArray[np.float64]:
    """Return the means of a circular block bootstrap (Politis and Romano) that resamples seeds."""
    (seed_count, row_count), rng = gains.shape, np.random.default_rng(0)
    prefix_sums = np.cumsum(np.pad(gains, ((0, 0), (0, block_length)), mode="wrap"), axis=1)
    block_means = (prefix_sums[:, block_length:] - prefix_sums[:, :row_count]) / block_length
    block_starts = rng.integers(row_count, size=(_RESAMPLE_COUNT, block_count))
    seed_means = np.array([means[block_starts].mean(axis=1) for means in block_means])
    seed_indices = rng.integers(seed_count, size=(seed_count, _RESAMPLE_COUNT))
    means: NDArray[np.float64] = np.take_along_axis(seed_means, seed_indices, axis=0).mean(axis=0)
    return means
