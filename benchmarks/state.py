"""What a fork costs, and whether saving a large state holds up other calls.

python -m benchmarks.state

The decoder is SmolLM2-135M-Instruct, which `make exports` writes. Memory is the growth of the
process's resident set.
"""

import argparse
import statistics
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

import timelane as tl

from .speed.peers import EXPORTS

CONTEXT, FORKS, ADDED = 2000, 64, 16


def resident_mib():
    return psutil.Process().memory_info().rss / 2**20


def extend(stream, start, count):
    positions = np.arange(start, start + count)[None]
    mask = np.ones((1, start + count), np.int64)
    stream({"input_ids": positions % 1000, "attention_mask": mask, "position_ids": positions})


def forks(path):
    device = tl.Device()
    stream = tl.compile(path, carry="auto", device=device)
    extend(stream.instance(), 0, ADDED)
    for start in range(0, CONTEXT, 250):
        extend(stream, start, 250)
    device.trim()
    one_copy, before, seconds, branches = device.stats().live_bytes / 2**20, resident_mib(), [], []
    for _ in range(FORKS):
        started = time.perf_counter()
        branches.append(stream.fork())
        seconds.append(time.perf_counter() - started)
    for branch in branches:
        extend(branch, CONTEXT, ADDED)
    device.trim()
    median, worst = statistics.median(seconds) * 1e3, max(seconds) * 1e3
    print(f"A fork at {CONTEXT} tokens takes {median:.3f} ms, and {worst:.3f} ms at worst.")
    charged, resident = device.stats().live_bytes / 2**20, one_copy + resident_mib() - before
    print(
        f"With {FORKS} forks that add {ADDED} tokens each, {charged / one_copy:.2f} copies of the "
        f"{one_copy:.0f} MiB cache are charged, and {resident / one_copy:.2f} are resident."
    )


def longest_call(module, is_over):
    x, longest = np.ones(8, np.float32), 0
    while not is_over():
        started = time.perf_counter()
        module(x)
        longest = max(longest, time.perf_counter() - started)
        time.sleep(0.0005)
    return longest * 1e3


def saving():
    table = tl.State(np.zeros((1024, 2**18), np.float32))

    def add(row):
        rows = table.get()
        rows[row] += 1
        table.set(rows)
        return row

    large, tiny = tl.compile(add, tl.Spec((), "int64")), tl.compile(np.tanh, tl.Spec(8))
    large(0)
    with tempfile.TemporaryDirectory() as folder:
        saver = threading.Thread(target=large.save, args=(Path(folder, "large.tlm"), True))
        started = time.perf_counter()
        saver.start()
        during = longest_call(tiny, lambda: not saver.is_alive())
        end = 2 * time.perf_counter() - started
    idle = longest_call(tiny, lambda: time.perf_counter() > end)
    print(f"While 1 GiB is saved, the longest other call takes {during:.1f} ms; idle, {idle:.1f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--decoder", type=Path, default=EXPORTS / "smollm2_optimum" / "model.onnx")
    forks(parser.parse_args().decoder)
    saving()
