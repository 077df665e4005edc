"""What a host call, a waiting call, a signal and a cancellation cost.

python benchmarks/queues.py
"""

import argparse
import asyncio
import gc
import statistics
import time
import tracemalloc
from functools import partial

import anyio
import numpy as np
import trio

import timelane as tl

CALLERS = 64
LOOPS = {
    "asyncio": {"backend": "asyncio"},
    "uvloop": {"backend": "asyncio", "backend_options": {"use_uvloop": True}},
    "trio": {"backend": "trio"},
}


def nothing():
    pass


async def seconds_per_call(call, calls):
    async def caller():
        for _ in range(calls):
            await call(nothing)

    start = time.perf_counter()
    async with anyio.create_task_group() as tasks:
        for _ in range(CALLERS):
            tasks.start_soon(caller)
    return (time.perf_counter() - start) / (CALLERS * calls)


async def throughput(loop, rounds):
    name, peer = ("asyncio.to_thread", asyncio.to_thread)
    if loop == "trio":
        name, peer = ("trio.to_thread.run_sync", trio.to_thread.run_sync)
    async with tl.Device() as device:
        turns = [
            [await seconds_per_call(call, 200) for call in (device.queue().call, peer)]
            for _ in range(rounds + 1)
        ]
    ours, theirs = (statistics.median(times) for times in zip(*turns[1:], strict=True))
    print(f"  {loop:8} {ours * 1e6:5.1f} us; {name} {theirs * 1e6:5.1f} us: {theirs / ours:.1f}x")


async def bytes_per_waiting_call(count):
    device, x = tl.Device(max_pending=count), np.zeros(4, np.float32)
    module, queue = tl.compile(lambda x: x + 1, x, device=device), device.queue()

    async def host_call(wait):
        await queue.call(nothing, wait=wait)

    for name, call in (("queue.call", host_call), ("invoke", partial(module.invoke, x))):
        never = tl.Semaphore().at(1)
        gc.collect()
        tracemalloc.start()
        tasks = [asyncio.create_task(call(wait=never)) for _ in range(count)]
        await asyncio.sleep(0)
        used = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert device.stats().pending == count
        print(f"  {name:10} {used / count:5.0f} bytes, with its task")
        never.fail(KeyError())
        await asyncio.gather(*tasks, return_exceptions=True)


async def seconds_per_waiter(count, action):
    """Each waiter waits for a value of its own. The time includes resuming it."""
    semaphore, queue = tl.Semaphore(), tl.Device(max_pending=count).queue()
    values = range(1, count + 1)
    if action == "cancel work":
        waiters = [queue.call(nothing, wait=semaphore.at(value)) for value in values]
    else:
        waiters = [asyncio.create_task(semaphore.wait(value)) for value in values]
    await asyncio.sleep(0)
    gc.collect()
    start = time.perf_counter()
    for value, waiter in zip(values, waiters, strict=True):
        semaphore.signal(value) if action == "signal" else waiter.cancel()
        if value % 100 == 0:
            await asyncio.sleep(0)
    await asyncio.sleep(0)
    return (time.perf_counter() - start) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--waiters", type=int, default=100_000)
    options = parser.parse_args()
    many, few = options.waiters, options.waiters // 10

    print(f"An empty queue.call from {CALLERS} callers, median of {options.rounds} turns each")
    for loop, backend in LOOPS.items():
        anyio.run(throughput, loop, options.rounds, **backend)

    print(f"Memory for each of {many:,} waiting calls")
    asyncio.run(bytes_per_waiting_call(many))

    print(f"Time for each of {few:,} and of {many:,} waiters, best of 3")
    for action in ("signal", "cancel wait", "cancel work"):
        small, large = (
            min(asyncio.run(seconds_per_waiter(count, action)) for _ in range(3))
            for count in (few, many)
        )
        print(f"  {action:12} {small * 1e6:5.1f} us, {large * 1e6:5.1f} us: {large / small:.2f}x")


if __name__ == "__main__":
    main()
