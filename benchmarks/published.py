"""Optimised, quantised and tabular models beside onnxruntime: speed, and memory once loaded.

    make exports && python benchmarks/published.py [NAME ...]

Both run one call at a time on one thread, in turns, and the medians are compared. Memory is what a
fresh process holds after a load from the cache and one call, above what it held with a trivial
module ready, as a multiple of the model's files.
"""

import argparse
import gc
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import timelane as tl

FORMS = ("", "_optimised", "_int8", "_qdq", "_float16", "_nbits", "_int4")
NAMES = [f"{exporter}{form}" for exporter in ("optimum", "dynamo") for form in FORMS]
NAMES += ["resnet50_qdq", "resnet50_qlinear", "smollm2_nbits", "forest", "xgboost", "lightgbm"]
TURNS = 8
Feeds = dict[str, np.ndarray]


def workloads(module: tl.Module) -> Iterator[tuple[str, Feeds]]:
    generator, names = np.random.default_rng(0), list(module.inputs)
    if caches := [name for name in names if name.startswith("past")]:
        for label, past, length in (("1 token after 64", 64, 1), ("32 tokens", 0, 32)):
            feeds = {n: generator.standard_normal((1, 3, past, 64), np.float32) for n in caches}
            feeds["input_ids"] = generator.integers(1000, 20000, (1, length))
            yield label, feeds | {"attention_mask": np.ones((1, past + length), np.int64)}
    elif "input_ids" in names:
        ids = generator.integers(1000, 20000, (1, 64))
        others = {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        yield "64 tokens", {"input_ids": ids, **others}
    elif "pixel_values" in names:
        yield "1 image", {"pixel_values": generator.standard_normal((1, 3, 224, 224), np.float32)}
    else:
        for label, rows in (("1 row", 1), ("1,000 rows", 1000)):
            yield label, {names[0]: generator.standard_normal((rows, 20), np.float32)}


def race(calls: list[Callable[[], object]], seconds: float) -> list[float]:
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(TURNS):
        for call, own in zip(calls, times, strict=True):
            call()
            end = time.perf_counter() + seconds / TURNS
            while (start := time.perf_counter()) < end:
                call()
                own.append(time.perf_counter() - start)
    return list(map(statistics.median, times))


def resident_bytes() -> int:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def loaded_bytes(path: Path) -> int:
    with tl.Device(lanes=1) as device:
        tl.compile(lambda x: x + 1, tl.Spec("n"), device=device)(np.zeros(10**5, np.float32))
        empty = resident_bytes()
        module = tl.compile(path, device=device)
        module(next(workloads(module))[1])
        return resident_bytes() - empty


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--folder", type=Path, default=Path("build/models"))
    parser.add_argument("--seconds", type=float, default=1.5, help="for each side of each row")
    parser.add_argument("--memory-of", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.memory_of:
        print(loaded_bytes(arguments.memory_of))
        return
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    print("| Model | Input | Timelane ms | onnxruntime ms | Speed | File MB | Memory / file |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in arguments.names:
        path = arguments.folder / name / "model.onnx"
        size = sum(file.stat().st_size for file in path.parent.glob("model.onnx*"))
        with tl.Device(lanes=1) as device:
            module = tl.compile(path, device=device)
            memory = int(subprocess.check_output([sys.executable, __file__, "--memory-of", path]))
            session = onnxruntime.InferenceSession(path, options)
            for label, feeds in workloads(module):
                calls = [partial(module, feeds), partial(session.run, None, feeds)]
                ours, theirs = race(calls, arguments.seconds)
                times = f"{ours * 1e3:.3g} | {theirs * 1e3:.3g} | {theirs / ours:.2f}"
                print(f"| {name} | {label} | {times} | {size / 1e6:.1f} | {memory / size:.1f} |")


if __name__ == "__main__":
    main()
