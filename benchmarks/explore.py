"""How soon `explore` finds known bugs, and how many seeds it runs in a second.

python benchmarks/explore.py [bugs] [speed]
"""

import asyncio
import logging
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import anyio

from timelane.testing import explore

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.known_bugs import BUGS

MAX_RUNS = 1000
SEARCHES = 9
PLAIN_SECONDS = 0.5
"""A plain run that takes longer has hung."""


async def seeds_needed(bug, first):
    seeds = range(first, first + MAX_RUNS)
    try:
        await explore(lambda device: bug.program(False), seeds, **bug.options)
    except AssertionError as failure:
        return failure.seed - first + 1
    return None


async def plain_runs_needed(bug):
    lost = []
    asyncio.get_running_loop().set_exception_handler(lambda loop, details: lost.append(details))
    for count in range(1, MAX_RUNS + 1):
        try:
            await asyncio.wait_for(bug.program(False), PLAIN_SECONDS)
        except Exception:
            return count
        if lost:
            return count
    return None


def bugs():
    print(f"| Bug | Faults | Seeds | Median of {SEARCHES} | Plain runs |\n|---|---|--:|--:|--:|")
    for name, bug in BUGS.items():
        counts = [asyncio.run(seeds_needed(bug, MAX_RUNS * n)) for n in range(SEARCHES)]
        median = statistics.median(count or MAX_RUNS for count in counts)
        plain = asyncio.run(plain_runs_needed(bug)) or "never"
        faults = [f"`{key}={value}`" for key, value in bug.options.items() if "rate" in key]
        print(
            f"| {name.replace('_', ' ')} | {' '.join(faults)} | {counts[0]} | {median} | {plain} |"
        )


async def transfers(device=None):
    """Three tasks, a lock and no timer, so plain runs lose no time to sleeping."""
    accounts, lock = {"a": 100, "b": 0}, anyio.Lock()

    async def transfer():
        async with lock:
            balance = accounts["a"]
            await anyio.sleep(0)
            accounts["a"], accounts["b"] = balance - 10, accounts["b"] + 10

    async with anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(transfer)
    assert accounts == {"a": 70, "b": 30}


async def with_a_module(device=None):
    await BUGS["results_paired_by_arrival"].program(True)


async def rates(test, count=200, turns=5):
    async def plainly():
        for _ in range(count):
            await test()

    best = {}
    for _ in range(turns):
        for name, run in ("plain", plainly), ("explore", partial(explore, test, count)):
            start = time.perf_counter()
            await run()
            best[name] = max(best.get(name, 0), count / (time.perf_counter() - start))
    return best["explore"], best["plain"]


def speed():
    print("| Test | Loop | Seeds a second | Plain runs a second |\n|---|---|--:|--:|")
    loops = ("asyncio", "asyncio", {}), ("uvloop", "asyncio", {"use_uvloop": True})
    for test in transfers, with_a_module:
        for name, backend, options in (*loops, ("trio", "trio", {})):
            explored, plain = anyio.run(rates, test, backend=backend, backend_options=options)
            print(
                f"| {test.__name__.replace('_', ' ')} | {name} | {explored:,.0f} | {plain:,.0f} |"
            )


if __name__ == "__main__":
    logging.disable(logging.ERROR)
    for part in sys.argv[1:] or ["bugs", "speed"]:
        {"bugs": bugs, "speed": speed}[part]()
