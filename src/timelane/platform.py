"""What the system gives this process: CPUs, memory and threads."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from .errors import Overloaded
from .internals import start_without_waiting

CGROUP_ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Start a thread that does not hold up exit, or raise `Overloaded`."""
    thread = threading.Thread(target=target, name=f"timelane-{name}", daemon=True)
    try:
        start_without_waiting(thread)
    except (RuntimeError, MemoryError) as error:
        raise Overloaded(f"the system refused to start a thread: {error}") from None
    return thread


def default_lanes() -> int:
    """The CPUs that this process may run on, capped by its container's quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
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
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for folder in _groups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            total = min([total, *(limit for limit in _numbers(folder / name) if limit > 0)])
    return total // 2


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
