"""Detection of stops, and of short intervals with significantly low or high residuals."""

import numpy as np
from numpy.typing import NDArray

from mtl.tabular.events.residual_store import ResidualBlock
from mtl.tabular.events.window_variance import WINDOW_LENGTHS, WindowVariance
from mtl.tabular.metrics import Runs, expand_ranges
from mtl.tabular.schema import BoolArray, Float64Array, IndexArray

EVENT_KINDS = ("stopped", "low", "high", "shift", "no data")
NO_EVENT, STOPPED, LOW, HIGH, SHIFT, NO_DATA = range(1 + len(EVENT_KINDS))
"""The integer value of a row without an event, followed by those of the `EVENT_KINDS`."""

# In deviations of a mean of that length: what a stop and a spell must reach, and where a search
# for spells starts. A year has some 50,000 rows in which chance could make one.
_CLEAR_STOP, _CLEAR_SPELL, _SUSPECT = 4.5, 6.0, 2.5
# In deviations of one row: the least mean of a spell, and the most that a row adds to a window.
_LEAST, _MOST = 1.0, 4.0


def classify_rows(
    block: ResidualBlock,
    stretch: IndexArray,
    shifted: Float64Array | None,
    window_variance: WindowVariance,
) -> NDArray[np.uint8]:
    """Return the event kind of each row. No event spans two values of `stretch`.

    `shifted` is the residual that a persistent shift explains in each row. Only the remainder
    counts towards a low or high interval.
    """
    kinds = np.zeros(len(stretch), np.uint8)
    error = block.actual - block.expected
    # What a unit draws while it waits for wind or sun does not make a stop.
    short = (block.expected - np.maximum(block.actual, 0)) / block.noise_sd
    kinds[_stops(block.is_idle, stretch, short, window_variance)] = STOPPED
    if shifted is not None:
        error -= error.clip(np.minimum(shifted, 0), np.maximum(shifted, 0))

    stopped = kinds == STOPPED
    running = np.flatnonzero(block.is_valid & ~block.is_idle & ~stopped)
    apart, deviations = (stretch + stopped.cumsum())[running], (error / block.noise_sd)[running]
    for kind, suspects in zip((LOW, HIGH), _suspects(deviations, window_variance), strict=True):
        rows = running[suspects]
        runs = Runs.from_keys(suspects - np.arange(len(rows)), apart[suspects])
        firsts, lasts = _cores(
            runs, deviations[suspects] * (-1 if kind == LOW else 1), window_variance
        )
        kinds[expand_ranges(rows[firsts], rows[lasts])] = kind
    return kinds


def _stops(
    idle: BoolArray, stretch: IndexArray, short: Float64Array, window_variance: WindowVariance
) -> IndexArray:
    """Idle rows that are clearly `short`, and the calm or dark rows between them."""
    rows = np.flatnonzero(idle)
    spell = (rows - np.arange(len(rows)))[wanted := short[rows] > _LEAST]
    rows = rows[wanted]
    runs = Runs.from_keys(spell, stretch[rows])
    clear = _score(runs, short[rows], window_variance) >= _CLEAR_STOP
    ends = rows[runs.starts[clear]], rows[runs.last_indices[clear]]
    # A unit seldom stops or starts just as a row does, so the rows beside a stop hold a part of it.
    for end, outward in zip(ends, (-1, 1), strict=True):
        beside = (end + outward).clip(0, len(idle) - 1)
        np.copyto(end, beside, where=(stretch[beside] == stretch[end]) & (short[beside] > _SUSPECT))
    return expand_ranges(*ends)


def _score(runs: Runs, deviations: Float64Array, window_variance: WindowVariance) -> Float64Array:
    """How far each run stands out, as a whole or in its worst row."""
    whole = runs.sum(deviations) / runs.lengths / window_variance.get_sd(runs.lengths)
    score: Float64Array = np.maximum(whole, runs.max(deviations) / window_variance.get_sd(1))
    return score


def _suspects(
    deviations: Float64Array, window_variance: WindowVariance
) -> tuple[IndexArray, IndexArray]:
    """The rows in the middle of some window that is low, and those of one that is high."""
    count, reach = len(deviations), WINDOW_LENGTHS[-1] // 2
    sums = np.pad(deviations.clip(-_MOST, _MOST), (reach + 1, reach)).cumsum()
    low, high = np.zeros((2, count), bool)
    for width in WINDOW_LENGTHS:
        first = reach - width // 2
        window = sums[first + width :][:count] - sums[first:][:count]
        limit = width * max(_SUSPECT * float(window_variance.get_sd(width)), _LEAST * 0.75)
        low |= window < -limit
        high |= window > limit
    return np.flatnonzero(low), np.flatnonzero(high)


def _cores(
    runs: Runs, deviations: Float64Array, window_variance: WindowVariance
) -> tuple[IndexArray, IndexArray]:
    """The first and last place of each run's core, where that is clear."""
    # The core is the maximum subarray of the excesses over half the mean of the rows that are off.
    capped, off = deviations.clip(-_MOST, _MOST), deviations > _LEAST
    excess = capped - runs.broadcast(runs.sum(capped * off) / np.maximum(runs.sum(off), 1) / 2)
    after = excess.cumsum()
    # Each run is set below all earlier ones, so that a running minimum starts anew in it.
    before = after - excess - runs.broadcast(4 * _MOST * runs.starts)
    lowest = np.minimum.accumulate(before)
    lasts = runs.argmax(before + excess - lowest)
    records = np.flatnonzero(before == lowest)
    firsts = records[np.searchsorted(records, lasts, "right") - 1]

    sizes = lasts - firsts + 1
    cores, values = Runs(sizes.cumsum() - sizes, sizes), deviations[expand_ranges(firsts, lasts)]
    clear = _score(cores, values, window_variance) >= _CLEAR_SPELL
    clear &= cores.sum(values) >= _LEAST * sizes
    return firsts[clear], lasts[clear]
