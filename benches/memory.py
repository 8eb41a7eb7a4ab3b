"""Resident memory of this process on Linux. Unlike getrusage, it excludes the parent's peak."""

import re
from pathlib import Path


def _read_status_mib(field: str) -> float:
    sizes_kib = dict(re.findall(r"(\w+):\s*(\d+) kB", Path("/proc/self/status").read_text()))
    return int(sizes_kib[field]) / 1024


def read_peak_mib() -> float:
    """Return the peak resident memory in MiB since process start or `reset_peak_memory`."""
    return _read_status_mib("VmHWM")


def reset_peak_memory() -> float:
    """Reset the peak to the current resident memory, and return that value in MiB."""
    Path("/proc/self/clear_refs").write_text("5")
    return _read_status_mib("VmRSS")
