"""What `timelane bench` measures."""

import asyncio
import time
from array import array
from collections.abc import Awaitable, Callable, Sequence

import numpy as np

from .display import print_table, show_seconds, working

MAX_CALLERS = 10_000

Invoke = Callable[[], Awaitable[object]]


async def _measure(invoke: Invoke, callers: int, seconds: float) -> tuple[Sequence[float], float]:
    """The latency of each call, and the time that all took. Each caller makes at least one."""
    latencies = array("d")

    async def caller() -> None:
        while True:
            before = time.perf_counter()
            await invoke()
            after = time.perf_counter()
            latencies.append(after - before)
            if after >= start + seconds:
                return

    start = time.perf_counter()
    await asyncio.gather(*(caller() for _ in range(callers)))
    return latencies, time.perf_counter() - start


def print_latencies(invoke: Invoke, concurrency: Sequence[int], seconds: float) -> None:
    rows: list[Sequence[object]] = [("callers", "calls", "calls/s", "p50", "p90", "p99")]
    for callers in concurrency:
        with working(f"measuring at concurrency {callers}"):
            # The first calls start the lanes and touch fresh memory.
            asyncio.run(_measure(invoke, callers, seconds / 10))
            latencies, elapsed = asyncio.run(_measure(invoke, callers, seconds))
        quantiles = map(show_seconds, np.percentile(latencies, (50, 90, 99)))
        rows.append((callers, len(latencies), f"{len(latencies) / elapsed:.1f}", *quantiles))
    print_table(rows, ">>>>>>")
