"""What `timelane bench` measures."""

import asyncio
import math
import time
from array import array
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import numpy as np

from ..profiling.session import trace
from ..support.terminal import showing
from .display import counted, print_table, show_seconds

MAX_CALLERS = 10_000
MAX_TRACED_CALLS = 100
"""Few enough that a trace has room for all their workgroups."""

Invoke = Callable[[], Awaitable[object]]


async def measure(
    invoke: Invoke, callers: int, seconds: float, enough: float = math.inf
) -> tuple[Sequence[float], float]:
    """The latency of each call, and the time that all took. Each caller makes at least one."""
    latencies = array("d")

    async def caller() -> None:
        while True:
            before = time.perf_counter()
            await invoke()
            after = time.perf_counter()
            latencies.append(after - before)
            if after >= start + seconds or len(latencies) >= enough:
                return

    start = time.perf_counter()
    await asyncio.gather(*(caller() for _ in range(callers)))
    return latencies, time.perf_counter() - start


def print_latencies(invoke: Invoke, concurrency: Sequence[int], seconds: float) -> None:
    rows: list[Sequence[object]] = [("callers", "calls", "calls/s", "p50", "p90", "p99")]
    for callers in concurrency:
        with showing(f"measuring at concurrency {callers}"):
            # The first calls start the lanes and touch fresh memory.
            asyncio.run(measure(invoke, callers, seconds / 10))
            latencies, elapsed = asyncio.run(measure(invoke, callers, seconds))
        quantiles = map(show_seconds, np.percentile(latencies, (50, 90, 99)))
        rows.append((callers, len(latencies), f"{len(latencies) / elapsed:.1f}", *quantiles))
    print_table(rows, ">>>>>>")


def print_dispatches(invoke: Invoke, seconds: float, top: int) -> None:
    with showing("timing dispatches"), trace(None) as traced:
        calls = len(asyncio.run(measure(invoke, 1, seconds, MAX_TRACED_CALLS))[0])
    total = sum(each.seconds for each in traced.dispatches)
    if not total:
        return
    rows: list[Sequence[object]] = [("per call", "share", "runs", "dispatch", "source")]
    for name, location, runs, spent in traced.dispatches[:top]:
        cost = show_seconds(spent / calls), f"{spent / total:.1%}", f"{runs / calls:.3g}"
        rows.append((*cost, name, location))
    if rest := traced.dispatches[top:]:
        spent = sum(each.seconds for each in rest)
        cost = show_seconds(spent / calls), f"{spent / total:.1%}", ""
        rows.append((*cost, counted(len(rest), "other"), ""))
    print()
    print_table(rows, ">>><<")


def write_trace(invoke: Invoke, callers: int, seconds: float, path: Path) -> None:
    with showing("recording a trace"), trace(path):
        asyncio.run(measure(invoke, callers, seconds, MAX_TRACED_CALLS))
