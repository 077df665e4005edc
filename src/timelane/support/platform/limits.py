"""The CPUs and the memory that this process may use."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cpus() -> int:
    """The logical CPUs that this process may run on, capped by its container's quota."""
    cpus = len(allowed_cpus())
    for folder in _groups("cpu"):
        quota = _numbers(folder / "cpu.max") or [
            *_numbers(folder / "cpu.cfs_quota_us"),
            *_numbers(folder / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and min(quota) > 0:
            cpus = min(cpus, math.ceil(quota[0] / quota[1]))
    return cpus


def default_memory_limit() -> int:
    """Half of the machine's or container's memory; weights and the application need the rest."""
    total = _installed_memory()
    for folder in _groups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            total = min([total, *(limit for limit in _numbers(folder / name) if limit > 0)])
    return total // 2


def allowed_cpus() -> set[int]:
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    if sys.platform == "win32":
        import psutil

        return set(psutil.Process().cpu_affinity())
    return set(range(os.cpu_count() or 1))


def _installed_memory() -> int:
    if sys.platform == "win32":
        import psutil

        return int(psutil.virtual_memory().total)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and its ancestors, in cgroup v1 or v2."""
    try:
        lines = MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for part in (group, *group.parents):
                yield CGROUP_ROOT / (controller if controllers else "") / part


def _numbers(path: Path) -> list[int]:
    """The numbers in a file: none if it is missing, or says "max" for no limit."""
    try:
        return [int(word) for word in path.read_text().split()]
    except (OSError, ValueError):
        return []
