"""The callback through which long-running calls report progress."""

from collections.abc import Callable

type ProgressReporter = Callable[[str, int, int], None]
"""Receives an activity name, the number of completed items and the total number of items."""


def ignore_progress(activity: str, completed_count: int, total_count: int) -> None:
    """Discard a progress report."""
