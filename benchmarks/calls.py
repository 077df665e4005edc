"""What options and state add to a tiny call, beside onnxruntime in `to_thread`.

python -m benchmarks.calls

The network is 64-128-10 with one row. Its stateful form adds each result to a running total, which
all callers share or each has for itself, as a `tl.State` or through `carry=`. The contenders
take turns, and a figure is the median of the ratios within each round.
"""

import argparse
import asyncio
import itertools
import statistics
import time

import numpy as np
import onnxruntime
from prometheus_client import REGISTRY

import timelane as tl
from timelane.metrics import Collector

from .speed.arrays import write_network

CALLS = 3200
PLAIN, PEER = "plain", "onnxruntime in to_thread"


def contenders():
    path, feed = write_network(), {"x": np.ones((1, 64), np.float32)}
    network, total = tl.compile(path), tl.State(np.zeros((1, 10), np.float32))

    def accumulate(x):
        total.set(total.get() + network(x))
        return total.get()

    shared = tl.compile(accumulate, tl.Spec((1, 64)))
    own = itertools.cycle([shared.instance() for _ in range(64)])

    def carrying(x, total):
        total = total + network(x)
        return {"y": total * 1, "next": total}

    stream = tl.compile(carrying, tl.Spec((1, 64)), tl.Spec((1, 10)), carry={"total": "next"})
    streams = itertools.cycle([stream.instance() for _ in range(64)])
    counted = tl.compile(path, device=(device := tl.Device()))
    REGISTRY.register(Collector(device))
    session = onnxruntime.InferenceSession(path)
    np.testing.assert_allclose(shared(feed), session.run(None, feed)[0], atol=1e-6)
    return {
        PLAIN: lambda: network.invoke(feed),
        "with timeout= and priority=": lambda: network.invoke(feed, timeout=5, priority=1),
        "stateful, one module": lambda: shared.invoke(feed),
        "stateful, 64 instances": lambda: next(own).invoke(feed),
        "carried, one module": lambda: stream.invoke(feed),
        "carried, 64 instances": lambda: next(streams).invoke(feed),
        "with metrics": lambda: counted.invoke(feed),
        PEER: lambda: asyncio.to_thread(session.run, None, feed),
    }


async def seconds_per_call(call, callers):
    async def caller():
        for _ in range(CALLS // callers):
            await call()

    start = time.perf_counter()
    await asyncio.gather(*(caller() for _ in range(callers)))
    return (time.perf_counter() - start) / CALLS


async def main(rounds):
    calls = contenders()
    for callers in (1, 64):
        turns = [
            {name: await seconds_per_call(call, callers) for name, call in calls.items()}
            for _ in range(rounds + 1)
        ][1:]
        print(f"{callers} callers:")
        for name in calls:
            micros = statistics.median(turn[name] for turn in turns) * 1e6
            cost = statistics.median(turn[name] / turn[PLAIN] for turn in turns)
            lead = statistics.median(turn[PEER] / turn[name] for turn in turns)
            print(f"  {name:28} {micros:6.1f} us, {cost:5.2f}x plain, {lead:5.2f}x the peer's rate")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    asyncio.run(main(parser.parse_args().rounds))
