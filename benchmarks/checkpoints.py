"""What a checkpoint with `key=` costs, in a first run and in one that has nothing left to do.

    python benchmarks/checkpoints.py [--items 10000000]

The source is a JSON Lines file of short records with random ids, and the pipeline has no stages.
Each turn has a process of its own. Its time is CPU time, of all threads.
"""

import argparse
import json
import multiprocessing
import operator
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

import timelane as tl

SAMPLE_EVERY = 10_000


class Source:
    """Notes the process's memory now and then, and when the first item has been dealt with."""

    def __init__(self, path):
        self.path, self.memory, self.started = path, 0, None

    def __iter__(self):
        with self.path.open() as file:
            for number, line in enumerate(file):
                yield json.loads(line)
                if number % SAMPLE_EVERY == 0:
                    self.started = self.started or time.process_time()
                    self.memory = max(self.memory, psutil.Process().memory_info().rss)


def commit_nothing():
    """The consumer stores nothing, so the time is all the checkpoint's."""


def turn(path, options):
    """Seconds in all and to start, bytes of memory gained, and results. No options, no pipeline."""
    source = Source(path)
    flow = None if options is None else tl.pipeline(source, **options)
    memory, start = psutil.Process().memory_info().rss, time.process_time()
    if flow is None:
        count = sum(1 for _ in source)
    else:
        with flow as results:
            count = sum(1 for _ in results)
    return time.process_time() - start, source.started - start, source.memory - memory, count


def write_records(path, ids):
    with path.open("w") as file:
        for each in ids:
            file.write(f'{{"id": "{each:032x}", "stars": 4, "text": "Good bread. Fine café"}}\n')


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--items", type=int, default=10_000_000)
    items = parser.parse_args().items
    chance = random.Random(0)
    ids = [chance.getrandbits(128) for _ in range(items)]
    tenth = items // 10

    def report(name, path, count, options, expected):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, start, memory, results = pool.submit(turn, path, options).result()
        assert results == expected
        each = seconds / count * 1e6
        print(f"| {name} | {each:.1f} | {start:.2f} | {memory / 1e6:.0f} |", flush=True)
        return each

    with tempfile.TemporaryDirectory() as name:
        rows, shuffled, more, progress = (Path(name, each) for each in ("a", "b", "c", "progress"))
        write_records(rows, ids)
        write_records(shuffled, chance.sample(ids, tenth))
        write_records(more, (chance.getrandbits(128) for _ in range(tenth)))
        keyed = {"checkpoint": progress, "key": operator.itemgetter("id"), "commit": commit_nothing}

        print("| Run | µs an item | Seconds to start | Memory, MB |\n|---|--:|--:|--:|")
        reading = report("A plain loop over the source", rows, items, None, items)
        plain = report("A pipeline with no checkpoint", more, tenth, {}, tenth)
        first = report("With keys", rows, items, keyed, items)
        size = progress.stat().st_size / items
        resumed = report("Resuming", rows, items, keyed, 0)
        report("Resuming a tenth, in random order", shuffled, tenth, keyed, 0)
        eager = report(
            "A tenth more, with `commit=None`", more, tenth, keyed | {"commit": None}, tenth
        )
        print(
            f"\nKeys cost {first - plain:.1f} µs an item, or {eager - plain:.1f} with commit=None, "
            f"and {size:.0f} bytes. Resuming takes {resumed / reading:.2f}x the plain loop, and "
            f"{resumed / plain:.2f}x the pipeline."
        )


if __name__ == "__main__":
    main()
