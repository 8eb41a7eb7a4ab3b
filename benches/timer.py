"""Wall-clock timing of calls, interleaved so that background load affects them equally."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

type Call = Callable[[], Any]

_COOLDOWN_SECONDS = 0.03


def time_call(call: Call, min_seconds: float = 0.02) -> float:
    """Return the median duration of `call` in seconds, repeating it for `min_seconds`.

    The call runs at least once.
    """
    durations: list[float] = []
    deadline = time.perf_counter() + min_seconds
    while (start_time := time.perf_counter()) < deadline or not durations:
        call()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def time_interleaved(
    calls: Mapping[str, Call], round_count: int, min_seconds: float = 0.02
) -> dict[str, float]:
    """Return each call's median duration in seconds over `round_count` round-robin rounds."""
    durations: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(round_count):
        for name, call in calls.items():
            # Some thread pools busy-wait for milliseconds after a call, which would take CPU time
            # from the next call.
            time.sleep(_COOLDOWN_SECONDS)
            durations[name].append(time_call(call, min_seconds))
    return {name: statistics.median(samples) for name, samples in durations.items()}
