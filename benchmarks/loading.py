"""python -m benchmarks.loading [MODEL ...] [--against COMMIT]

How long a new process takes to give its first answer, for the models of the speed table.

A time runs from the start of the process. Warm, it loads a copy of the file from another path, and
the better of two turns counts. That is timed with `tl.load` on asyncio, and with the peer's own
program on `timelane.onnxruntime`. `--against` also times another commit from an empty cache.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from .speed.models import MODELS

ROOT = Path(__file__).parents[1]
PEER = """
import onnxruntime
onnxruntime.InferenceSession(path).run(None, feed)
stall = load = 0
"""
DROP_IN = PEER.replace("import onnxruntime", "from timelane import onnxruntime")
OURS = """
import asyncio
import timelane as tl

async def main():
    started = time.perf_counter()
    loading, stall = asyncio.ensure_future(tl.load(path, **options)), 0
    while not loading.done():
        before = time.perf_counter()
        await asyncio.wait([loading], timeout=0.01)
        stall = max(stall, time.perf_counter() - before - 0.01)
    load = time.perf_counter() - started
    await loading.result().invoke(feed)
    return stall, load

stall, load = asyncio.run(main())
"""
PROCESS = """
import json, resource, sys, time
import numpy as np
path, feed = sys.argv[1], dict(np.load(sys.argv[2]))
options = dict(precision=sys.argv[3]) if sys.argv[3:] else dict()
{}
processes = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
peaks = (resource.getrusage(each).ru_maxrss for each in processes)
print(json.dumps(dict(answered=time.time(), stall=stall, load=load, peak=max(peaks) * 1024)))
"""


def first_answer(work, path, feed, *level, **environment):
    command = [sys.executable, "-P", "-c", PROCESS.format(work), path, feed, *level]
    settings = os.environ | {name: str(value) for name, value in environment.items()}
    settings.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    started = time.time()
    report = json.loads(subprocess.check_output(command, env=settings).splitlines()[-1])
    return report | {"seconds": report["answered"] - started}


def measure(model, folder, other, levels):
    path, feed, cache = Path(model.path()), folder / "feed.npz", folder / "cache"
    np.savez(feed, **model.feed(np.random.default_rng(0)))
    cold = first_answer(OURS, path, feed, TIMELANE_CACHE=cache)
    copy = shutil.copyfile(path, folder / "copy.onnx")
    turns = [
        [first_answer(work, copy, feed, TIMELANE_CACHE=cache) for work in (PEER, DROP_IN, OURS)]
        for _ in range(2)
    ]
    peer, drop_in, warm = (min(x["seconds"] for x in side) for side in zip(*turns, strict=True))
    row = {"cold s": cold["seconds"], "of which load s": cold["load"], "warm s": warm}
    row |= {"warm / onnxruntime": warm / peer, "warm drop-in / onnxruntime": drop_in / peer}
    row["stall ms"] = 1e3 * max(cold["stall"], *(ours["stall"] for *_, ours in turns))
    row["peak / (2 x file + 300 MB)"] = cold["peak"] / (2 * path.stat().st_size + 300e6)
    for level in levels:
        for start, seconds in (("cold", cold["seconds"]), ("warm", warm)):
            lower = first_answer(OURS, path, feed, level, TIMELANE_CACHE=folder / level)
            row[f"{start}, {level} / highest"] = lower["seconds"] / seconds
    if other is not None:
        before = first_answer(OURS, path, feed, TIMELANE_CACHE=folder / "other", PYTHONPATH=other)
        row["cold / other commit"] = cold["seconds"] / before["seconds"]
    return row


def checkout(commit):
    folder = ROOT / "build" / "commits" / commit
    if not folder.exists():
        folder.mkdir(parents=True)
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
    return folder / "src"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[2])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--against", metavar="COMMIT", type=checkout)
    parser.add_argument("--precision", action="append", default=[], help="also time this level")
    options, rows = parser.parse_args(), []
    for name in options.models or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(MODELS[name], Path(folder), options.against, options.precision))
        print(f"{name}:", ", ".join(f"{key} {n:.2f}" for key, n in rows[-1].items()), flush=True)
    for key in rows[0]:
        figures = [row[key] for row in rows]
        mean, median = statistics.geometric_mean(figures), statistics.median(figures)
        print(f"{key}: geometric mean {mean:.2f}, median {median:.2f}, most {max(figures):.2f}")


if __name__ == "__main__":
    main()
