"""The half-lives and names of the exponentially weighted moving average (EWMA) features."""

from collections.abc import Iterator, Sequence

import numpy as np

from mtl.formatting import format_count
from mtl.tabular.schema import DAY_MICROSECONDS, Feature, TimeFeatureConfig

# In sampling intervals. With a sampling interval under one hour, the maximum is two days instead.
_MAX_HALF_LIFE = 48
# The rows must span this many half-lives, or the second number for one above `_MAX_HALF_LIFE`.
_MIN_SPAN_HALF_LIVES, _MIN_SPAN_LONG_HALF_LIVES = 6, 30
# The number of half-lives is reduced so that all features together have at most this many EWMAs.
_MAX_EWMA_COUNT = 160
_ROUND_MULTIPLES = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 30, 48, 72])
_TIME_UNIT_MICROSECONDS = {
    "day": DAY_MICROSECONDS,
    "hour": DAY_MICROSECONDS / 24,
    "minute": DAY_MICROSECONDS / 1440,
    "second": 1e6,
    "millisecond": 1e3,
}


def select_half_lives(
    sampling_interval: float, duration: float, day_length: float, feature_count: int
) -> tuple[float, ...]:
    """Return log-spaced half-lives, in sampling intervals, for rows that span `duration`."""
    interval_count = duration / sampling_interval
    max_half_life = max(
        min(_MAX_HALF_LIFE, interval_count / _MIN_SPAN_HALF_LIVES),
        1,
        min(2 * day_length / sampling_interval, interval_count / _MIN_SPAN_LONG_HALF_LIVES),
    )
    count = min(3 if max_half_life < 150 else 4, max(_MAX_EWMA_COUNT // feature_count, 1))
    half_lives = np.geomspace(1, max_half_life, count) if count > 1 else [np.sqrt(max_half_life)]
    return tuple(
        dict.fromkeys(
            _round_half_life(half_life, sampling_interval, day_length) for half_life in half_lives
        )
    )


def _round_half_life(half_life: float, sampling_interval: float, day_length: float) -> float:
    """Round `half_life` to a round multiple of a time unit, so that its name is readable."""
    duration = half_life * sampling_interval
    time_unit = next(
        (length for length in _TIME_UNIT_MICROSECONDS.values() if 1.5 * length <= duration),
        sampling_interval,
    )
    time_unit = max(time_unit, sampling_interval) if day_length else sampling_interval
    log_distances = np.abs(np.log(_ROUND_MULTIPLES / (duration / time_unit)))
    return float(_ROUND_MULTIPLES[log_distances.argmin()] * time_unit / sampling_interval)


def build_ewma_features(
    table_features: Sequence[Feature], time_config: TimeFeatureConfig, day_length: float
) -> Iterator[Feature]:
    """Yield the EWMA features of `time_config`. Model files store their names."""
    for feature_index in time_config.ewma_features:
        source_name = table_features[feature_index].name
        for half_life in time_config.half_lives:
            if day_length:
                duration = _format_duration(half_life * time_config.sampling_interval)
            else:
                duration = format_count(round(half_life), "step")
            yield Feature(f"mean {source_name} of the last {duration.removeprefix('1 ')}")


def _format_duration(microseconds: float) -> str:
    """Format a duration in the largest time unit of which it is nearly an integer multiple."""
    for name, length in _TIME_UNIT_MICROSECONDS.items():
        if (count := microseconds / length) > 0.95 and abs(count - round(count)) < 0.05 * count:
            return format_count(round(count), name)
    return f"{microseconds / 1e6:.3g} seconds"
