"""What several event loops in threads gain over one. Run it with and without the GIL:

    make bench-threads PYTHON=python3.14t

Each loop has 16 callers, and all share one module. A request is some Python, as parsing and
tokenising are, and then a call. One loop and several take turns, and a figure is the median of the
ratios within each round.
"""

import argparse
import asyncio
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

import timelane as tl
from timelane.support.platform import usable_cpus

CALLERS, TURN_SECONDS = 16, 0.25


class Request(NamedTuple):
    words: int
    """How many it handles in Python."""
    rows: int


REQUESTS = {
    "a tiny call alone": Request(0, 1),
    "Python, then a tiny call": Request(2000, 1),
    "Python, then a call on the lanes": Request(2000, 128),
}


def network():
    random = np.random.default_rng(0)
    first, second = (random.standard_normal(shape, "float32") for shape in ((64, 512), (512, 16)))
    return tl.compile(lambda x: np.maximum(x @ first, 0) @ second, tl.Spec(("rows", 64)))


def count_words(text):
    counts = {}
    for word in text.split():
        counts[word] = counts.get(word, 0) + 1
    return counts


async def serve(module, request, deadline):
    """How many requests one loop gets through."""
    x = np.ones((request.rows, 64), "float32")
    text = " ".join(f"word{number % 100}" for number in range(request.words))

    async def caller():
        served = 0
        while time.perf_counter() < deadline:
            count_words(text)
            await module.invoke(x)
            served += 1
        return served

    return sum(await asyncio.gather(*(caller() for _ in range(CALLERS))))


def rate(module, request, loops):
    start = time.perf_counter()
    with ThreadPoolExecutor(loops) as threads:
        work = [serve(module, request, start + TURN_SECONDS) for _ in range(loops)]
        served = sum(threads.map(asyncio.run, work))
    return served / (time.perf_counter() - start)


def main(loops, rounds):
    module = network()
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    print(f"Python {sys.version.split()[0]}, {'with' if has_gil else 'without'} the GIL")
    for name, request in REQUESTS.items():
        turns = [[rate(module, request, n) for n in (1, loops)] for _ in range(rounds + 1)][1:]
        alone = statistics.median(one for one, _ in turns)
        gain = statistics.median(several / one for one, several in turns)
        print(f"  {name:34} {alone:7.0f} a second on one loop, {gain:.2f}x that on {loops}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loops", type=int, default=max(usable_cpus(), 2))
    parser.add_argument("--rounds", type=int, default=7)
    main(**vars(parser.parse_args()))
