"""What a busy service feels: loop lag under a burst, and an urgent call among bulk work.

python -m benchmarks.service
"""

import asyncio
import statistics
import threading
import time

import numpy as np

import timelane as tl

from .speed.contest import p99, tick
from .speed.encoders import download, feed_of, queries


async def burst(module):
    lags = []
    calls = asyncio.gather(*map(module.invoke, queries(1000)))
    await asyncio.sleep(0)  # Every call has started by the time that this task goes on.
    ticker, threads = asyncio.ensure_future(tick(lags)), threading.active_count()
    await calls
    ticker.cancel()
    print(
        f"1,000 calls at once, on {threads} threads: a 1 ms ticker lags "
        f"{1000 * p99(lags):.1f} ms at p99"
    )


async def urgent(module):
    short, bulk = (feed_of(np.full(shape, 2000)) for shape in ((1, 16), (32, 128)))

    async def latencies():
        found = []
        for _ in range(300):
            await asyncio.sleep(0.02)
            started = time.perf_counter()
            await module.invoke(short, priority=1)
            found.append(time.perf_counter() - started)
        return found

    async def keep_busy():
        while True:
            await module.invoke(bulk)

    idle = await latencies()
    callers = [asyncio.ensure_future(keep_busy()) for _ in range(8)]
    await asyncio.sleep(1)
    busy = await latencies()
    for caller in callers:
        caller.cancel()
    usual = statistics.median(idle)
    print(
        f"An urgent 1x16 call among 8 callers of 32x128: p99 {1000 * p99(busy):.1f} ms, which is "
        f"{p99(busy) / usual:.1f}x its idle median of {1000 * usual:.1f} ms "
        f"and {p99(busy) / p99(idle):.1f}x its idle p99"
    )


async def main():
    module = await tl.load(download("onnx/model.onnx"))
    await burst(module)
    await urgent(module)


if __name__ == "__main__":
    asyncio.run(main())
