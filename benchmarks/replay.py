"""Predicts one caller's speed on more lanes than there are cores, from a recorded call.

python -m benchmarks.replay [ROW ...] [--worst N]

A call runs on one lane with its work cut for so many, and its workgroups' times are replayed wave
by wave, with the dispatcher's own ranges and stealing. What a barrier and a waking cost is measured
on two lanes, and grows with the depth of a tree of them. So does the slowing of each workgroup
that a second lane causes, but that is taken not to grow: the replay knows no limit on memory
bandwidth, and no distance between cores.
"""

import argparse
import heapq
import itertools
import math
import statistics
import time
from collections import Counter
from typing import NamedTuple

import numpy as np

import timelane as tl
from timelane.kernels.cpu.executor.spans import SpanLog
from timelane.kernels.cpu.executor.tables import Pool

from .scaling import ROWS
from .speed.machine import CORES

COUNTS = (1, 2, 4, 8, 16, 32, 64)
RUNS = 9


class Wave(NamedTuple):
    kernel: str
    is_shared: bool
    seconds: list[float]


class Costs(NamedTuple):
    barrier: float
    waking: float
    slowing: float


def record(module, feed):
    """The workgroups of each wave of one call, and the seconds that it took."""
    log, started = SpanLog(), time.perf_counter()
    module(feed)
    seconds, log.names = time.perf_counter() - started, module.device.backend.dispatch_names()
    spans = sorted(log.close(), key=lambda span: span.start)
    return [list(wave) for _, wave in itertools.groupby(spans, lambda span: span.wave)], seconds


def waves_for(module, feed, lanes):
    """Each workgroup's median time, and the time of a call that is in no workgroup."""
    module.device.backend.submitter._pool.bytes.view("i8")[Pool.WIDTH] = lanes
    runs, outside = [], []
    for _ in range(RUNS):
        waves, seconds = record(module, feed)
        runs.append([[(span.end - span.start) / 1e9 for span in wave] for wave in waves])
        outside.append(seconds - sum(map(sum, runs[-1])))
    medians = (np.median(times, 0).tolist() for times in zip(*runs, strict=True))
    made = [
        Wave(w[0].kernel, w[0].wave > 0, times) for w, times in zip(waves, medians, strict=True)
    ]
    return made, statistics.median(outside)


def busy_time(waves):
    return sum(span.end - span.start for wave in waves for span in wave)


def measure_costs(model, feed):
    """On two lanes, which take turns with one."""
    alone, module = (tl.compile(model.path(), device=tl.Device(lanes=n)) for n in (1, 2))
    gaps, wakings, slowings = [], [], []
    for _ in range(2 * RUNS):
        alone(feed)
        unshared = busy_time(record(alone, feed)[0])
        shared = [span for wave in record(module, feed)[0] for span in wave if span.wave]
        helped = (span.start for span in shared if span.lane != shared[0].lane)
        wakings.append(next(helped, shared[-1].end) - shared[0].start)
        waves = record(module, feed)[0]
        for before, after in itertools.pairwise(waves):
            starts = {span.lane: span.start for span in reversed(after)}
            if len(starts) == 2:
                gaps.append(max(starts.values()) - max(span.end for span in before))
        slowings.append(busy_time(waves) / unshared)
    barrier, waking = (statistics.median(each) / 1e9 for each in (gaps, wakings))
    return Costs(barrier, waking, statistics.median(slowings))


def replay(waves, lanes, costs):
    """The seconds of each wave."""
    if lanes == 1:
        return [sum(wave.seconds) for wave in waves]
    # Each lane wakes two more.
    awake, now, spent = [int(math.log2(n + 1)) * costs.waking for n in range(lanes)], 0, []
    for wave in waves:
        shares = min(lanes, len(wave.seconds)) if wave.is_shared else 1
        edges = [len(wave.seconds) * n // shares for n in range(shares + 1)]
        ranges = [wave.seconds[low:high] for low, high in itertools.pairwise(edges)]
        free, end = [(max(now, awake[n]), n) for n in range(shares)], now
        heapq.heapify(free)
        while any(ranges):
            start, lane = heapq.heappop(free)
            own = next(each for each in ranges[lane:] + ranges[:lane] if each)
            heapq.heappush(free, (finish := start + own.pop(0) * costs.slowing, lane))
            end = max(end, finish)
        end += costs.barrier * math.log2(shares)
        spent.append(end - now)
        now = end
    return spent


def real_seconds(module, feed):
    times = []
    for _ in range(2 * RUNS):
        started = time.perf_counter()
        module(feed)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def predict(model, worst):
    feed = model.feed(np.random.default_rng(0))
    (module := tl.compile(model.path(), device=tl.Device(lanes=1)))(feed)
    recorded = {lanes: waves_for(module, feed, lanes) for lanes in COUNTS}
    costs = measure_costs(model, feed)
    spent = {lanes: replay(waves, lanes, costs) for lanes, (waves, _) in recorded.items()}
    seconds = {lanes: sum(spent[lanes]) + recorded[1][1] for lanes in COUNTS}
    checks = []
    for lanes in (count for count in COUNTS if count <= CORES):
        real = real_seconds(tl.compile(model.path(), device=tl.Device(lanes=lanes)), feed)
        checks.append(f"{seconds[lanes] / real - 1:+.0%} on {lanes}")
    gains = " | ".join(f"{seconds[1] / seconds[lanes]:.1f}x" for lanes in COUNTS[1:])
    print(f"| {model.title} | {gains} | {', '.join(checks)} |")
    if worst:
        print(f"  {costs}. What 16 lanes lose most to:")
        losses = Counter()
        for wave, took in zip(recorded[16][0], spent[16], strict=True):
            losses[wave.kernel, len(wave.seconds)] += took - sum(wave.seconds) / 16
        for (kernel, count), loss in losses.most_common(worst):
            print(f"  {loss / seconds[16]:4.0%}, {count:3} workgroups: {kernel}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}")
    parser.add_argument(
        "--worst", type=int, default=0, help="list so many kernels that scale badly"
    )
    options = parser.parse_args()
    heads = " | ".join(f"{lanes} lanes" for lanes in COUNTS[1:])
    print(f"| Predicted gain | {heads} | Predicted time against real |\n|---{'|--:' * 6}|---|")
    for name in options.rows or ROWS:
        predict(ROWS[name], options.worst)
