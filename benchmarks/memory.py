"""Whether memory stays flat over a million pipeline items, and over 10,000 shapes.

    python benchmarks/memory.py

Each line compares the end of a run with the moment when a tenth of it was done.
"""

import argparse
import gc
import sys
import time
from dataclasses import dataclass

import numpy as np
import psutil

import timelane as tl


@dataclass(frozen=True)
class Usage:
    resident_bytes: int
    python_blocks: int
    python_containers: int

    @staticmethod
    def now() -> "Usage":
        gc.collect()
        resident = psutil.Process().memory_info().rss
        return Usage(resident, sys.getallocatedblocks(), len(gc.get_objects()))


def long_pipeline(count: int, device: tl.Device) -> tuple[Usage, Usage]:
    """The consumer is the slow end: it keeps pausing, so a source with no bound would run ahead."""
    module = tl.compile(lambda x: x + 1, tl.Spec(("n",), "int64"), device=device)
    # With a priority, even a small call goes through the queue. So both ways are covered.
    stages = (tl.stage(lambda n: np.full(128, n), workers=2), module, tl.stage(module, priority=1))
    with tl.pipeline(range(count), *stages) as results:
        for number, result in enumerate(results):
            assert result[0] == number + 2, f"item {number} is out of order"
            if number % 100 == 0:
                time.sleep(0.02)
            if number == count // 10:
                early = Usage.now()
        assert number == count - 1
        return early, Usage.now()


def many_shapes(count: int, device: tl.Device) -> tuple[Usage, Usage]:
    """No shape comes twice. The order is random, so that the early ones are as large as any."""
    weights = np.random.default_rng(0).standard_normal((64, 64), "float32")

    def model(x):
        hidden = np.tanh(x @ weights)
        return (hidden @ hidden.transpose(0, 2, 1)).max(-1)

    module = tl.compile(model, tl.Spec(("batch", "length", 64), "float32"), device=device)
    side = int((count - 1) ** 0.5) + 1
    for number, drawn in enumerate(np.random.default_rng(0).permutation(count)):
        batch, length = (1 + size for size in divmod(int(drawn), side))
        assert module(np.ones((batch, length, 64), "float32")).shape == (batch, length)
        if number == count // 10:
            early = Usage.now()
    return early, Usage.now()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--shapes", type=int, default=10_000)
    options = parser.parse_args()
    for run, count, unit in (
        (many_shapes, options.shapes, "shapes through one module"),
        (long_pipeline, options.items, "items through a pipeline, in order"),
    ):
        with tl.Device() as device:
            early, late = run(count, device)
        print(
            f"{count:,} {unit}: resident {early.resident_bytes / 2**20:.0f} -> "
            f"{late.resident_bytes / 2**20:.0f} MiB "
            f"({late.resident_bytes / early.resident_bytes:.2f}x), "
            f"Python blocks {late.python_blocks - early.python_blocks:+,}",
            flush=True,
        )


if __name__ == "__main__":
    main()
