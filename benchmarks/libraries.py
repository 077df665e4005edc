"""python benchmarks/libraries.py [LIBRARY ...] [--size N]

Each library's whole job under `timelane.onnxruntime.install`, beside the same job on onnxruntime
with the library's own settings. A figure is onnxruntime's time over Timelane's, so above 1 is
faster. The sides take turns, and the best of three counts. Eight threads share one loaded model.
"""

import argparse
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from library_jobs import JOBS

import timelane.onnxruntime as ort

TURNS, THREADS, SETTLING_SECONDS = 3, 8, 0.2


def seconds(job, size, threads):
    time.sleep(SETTLING_SECONDS)  # The other side's threads spin for a while after their work.
    with ThreadPoolExecutor(threads) as pool:
        started = time.perf_counter()
        list(pool.map(job, [size] * max(threads, 2)))
        return time.perf_counter() - started


def speedup(load, peer, size, threads, precision):
    with ort.install(precision):
        ours = load()
        ours(size)  # Some libraries load their models only now.
    turns = [[seconds(job, size, threads) for job in (peer, ours)] for _ in range(TURNS)]
    peer_seconds, our_seconds = map(min, zip(*turns, strict=True))
    return peer_seconds / our_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[2])
    parser.add_argument("libraries", nargs="*", metavar="LIBRARY", help=f"of {', '.join(JOBS)}")
    parser.add_argument("--size", type=int, default=3)
    options, rows = parser.parse_args(), []
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    print(f"{'':18}{'1 thread, highest':>20}{f'{THREADS} threads, high':>20}")
    for name in options.libraries or JOBS:
        load, size = JOBS[name], options.size
        peer = load()
        peer(size)
        row = speedup(load, peer, size, 1, "highest"), speedup(load, peer, size, THREADS, "high")
        print(f"{name:18}{row[0]:20.2f}{row[1]:20.2f}", flush=True)
        rows.append(row)
    alone, together = map(statistics.geometric_mean, zip(*rows, strict=True))
    print(f"{'geometric mean':18}{alone:20.2f}{together:20.2f}")


if __name__ == "__main__":
    main()
