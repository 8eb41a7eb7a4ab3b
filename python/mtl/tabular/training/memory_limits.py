"""Checks of the available memory, which raise an error before the OOM killer ends the process."""

import ctypes
import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from mtl.errors import MtlError
from mtl.formatting import format_count
from mtl.tabular.schema import Auto, Schema


class _CgroupLayout(NamedTuple):
    mount_point: str
    limit_file: str
    usage_file: str
    cache_key: str
    """The key in `memory.stat` of the inactive page cache, which the kernel reclaims first."""


# The keys are the controller names of cgroup v2 and v1 in /proc/self/cgroup.
_CGROUP_LAYOUTS = {
    "": _CgroupLayout("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": _CgroupLayout(
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
}

# The measured peak of `Auto`, in copies of the parameters: one network per fold, and the state of
# each optimiser.
_PEAK_PARAMETER_COPIES = 32
_BYTES_PER_PARAMETER = 4
# The core pads the number of rules to a multiple of this.
_RULE_GROUP_SIZE = 16
# The core itself rejects a network with more parameters.
_MAX_PARAMETERS = 1 << 25
# Smaller requirements are not checked, because querying the system takes longer than an update
# with one day of rows.
_MAX_UNCHECKED_BYTES = 1 << 20


def check_available_memory(schema: Schema, row_count: int, operation: str, hint: str) -> None:
    """Raise MtlError if `row_count` rows for `operation` require more than the available memory."""
    _check_required_bytes(
        _estimate_row_bytes(schema, row_count),
        f"{operation} requires its {row_count:,} rows in memory",
        hint,
    )


def check_auto_memory(schema: Schema, row_count: int, method: Auto) -> None:
    """Raise MtlError if the networks and `row_count` loaded rows exceed the available memory."""
    task_count = len(schema.units) * len(schema.targets)
    rule_count = _RULE_GROUP_SIZE * math.ceil((method.rules or 1) / _RULE_GROUP_SIZE)
    consequent_size = schema.input_count + 1 if method.linear else 1
    parameter_count = min(task_count * rule_count * consequent_size, _MAX_PARAMETERS)
    network_bytes = _BYTES_PER_PARAMETER * _PEAK_PARAMETER_COPIES * parameter_count
    _check_required_bytes(
        network_bytes + _estimate_row_bytes(schema, row_count),
        f"a fit of {format_count(task_count, 'task')} on "
        f"{format_count(schema.input_count, 'input')} requires more memory",
        "Use fewer features or rules, or fit a subset of the units and add the others with adapt",
    )


def _estimate_row_bytes(schema: Schema, row_count: int) -> int:
    # The measured peak includes the collected columns, a sorted copy and the trainer's copy.
    return row_count * (
        32 * len(schema.features) + 4 * schema.input_count + 64 * len(schema.targets) + 96
    )


def _check_required_bytes(required_bytes: int, description: str, hint: str) -> None:
    if required_bytes <= _MAX_UNCHECKED_BYTES:
        return
    if required_bytes > (available_bytes := get_available_bytes()):
        raise MtlError(
            f"{description}: about {required_bytes / 2**30:,.1f} GiB, but "
            f"{available_bytes / 2**30:,.1f} GiB is free. {hint}"
        )


def release_memory() -> None:
    """Return freed memory to the operating system. glibc retains it in per-thread arenas."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def get_available_bytes(root: Path = Path("/")) -> int:
    """Return the bytes that this process can allocate within its rlimits and cgroup limits."""
    system_bytes = int(psutil.virtual_memory().available)
    return min([system_bytes, *_iter_rlimit_available_bytes(), *_iter_cgroup_available_bytes(root)])


def _iter_rlimit_available_bytes() -> Iterator[int]:
    if sys.platform == "linux":
        process = psutil.Process()
        usage = process.memory_info()
        used_by_resource = {psutil.RLIMIT_DATA: usage.data, psutil.RLIMIT_AS: usage.vms}
        for resource, used_bytes in used_by_resource.items():
            if (soft_limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                yield max(soft_limit - used_bytes, 0)


def _iter_cgroup_available_bytes(root: Path) -> Iterator[int]:
    """Yield the available bytes of this process's memory cgroup and of each ancestor."""
    membership_path = root / "proc/self/cgroup"
    for line in membership_path.read_text().splitlines() if membership_path.exists() else ():
        _, controller, path = line.split(":", 2)
        if (layout := _CGROUP_LAYOUTS.get(controller)) is None:
            continue
        process_cgroup = Path(path.lstrip("/"))
        for cgroup in (process_cgroup, *process_cgroup.parents):
            directory = root / layout.mount_point / cgroup
            # The limit of an unlimited cgroup is "max", and a container hides its ancestors.
            with suppress(OSError, ValueError):
                statistics = (directory / "memory.stat").read_text().split()
                cache_bytes = int(statistics[statistics.index(layout.cache_key) + 1])
                used_bytes = int((directory / layout.usage_file).read_text()) - cache_bytes
                yield max(int((directory / layout.limit_file).read_text()) - used_bytes, 0)
