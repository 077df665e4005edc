"""How long MiniLM takes to load, how long that stalls the event loop, and what stays in memory.

    python benchmarks/loading.py [MODEL.onnx]

Each figure is the median of several fresh processes. A time runs from before the library is
imported until the model is ready, and memory is what the process has gained by the end of one call.
"""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

MINILM = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
REPEATS = 5
TICK = 0.001


def resident() -> dict[str, float]:
    """Megabytes: all that is resident, and the part that no file backs."""
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return {key: int(fields[key].split()[0]) / 1024 for key in ("VmRSS", "RssAnon")}


async def watched(loading):
    """The result of `loading`, and the longest time for which the loop ran nothing."""
    task, longest = asyncio.ensure_future(loading), 0.0
    while not task.done():
        before = time.perf_counter()
        await asyncio.sleep(TICK)
        longest = max(longest, time.perf_counter() - before - TICK)
    return task.result(), longest


def ones(shape, dtype):
    return np.ones([size if isinstance(size, int) else 8 for size in shape], dtype)


async def measure(runtime: str, path: str) -> dict[str, float]:
    before, start = resident(), time.perf_counter()
    if runtime == "timelane":
        import timelane as tl

        model, stall = await watched(tl.load(path))
        seconds = time.perf_counter() - start
        await model.invoke({name: ones(s.shape, s.dtype) for name, s in model.inputs.items()})
    else:
        import onnxruntime

        model, stall = await watched(asyncio.to_thread(onnxruntime.InferenceSession, path))
        seconds = time.perf_counter() - start
        dtypes = {i.name: i.type[7:-1].replace("float", "float32") for i in model.get_inputs()}
        model.run(None, {i.name: ones(i.shape, dtypes[i.name]) for i in model.get_inputs()})
    gained = {key: amount - before[key] for key, amount in resident().items()}
    return {"seconds": seconds, "stall": stall, **gained}


def fresh_process(runtime: str, path: object, cache: object) -> dict[str, float]:
    command = [sys.executable, __file__, "--measure", runtime, str(path)]
    environment = {**os.environ, "TIMELANE_CACHE": str(cache)}
    return json.loads(subprocess.check_output(command, env=environment))


def main() -> None:
    from huggingface_hub import hf_hub_download

    import timelane as tl

    model = sys.argv[1] if sys.argv[1:] else hf_hub_download(*MINILM)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["TIMELANE_CACHE"] = str(folder / "warm")
        tl.compile(model).save(folder / "model.tlm")
        tl.compile(folder / "model.tlm")
        cases = {
            "onnxruntime, in a thread": lambda n: ("onnxruntime", model, ""),
            "Timelane, cold": lambda n: ("timelane", model, folder / f"cold{n}"),
            "Timelane, warm": lambda n: ("timelane", model, folder / "warm"),
            "Timelane, warm .tlm": lambda n: ("timelane", folder / "model.tlm", folder / "warm"),
        }
        weights = (folder / "model.tlm").stat().st_size / 2**20
        print(f"{weights:.0f} MB of weights\n")
        print(f"{'':26}{'load':>8}{'ratio':>7}{'worst stall':>13}{'resident':>11}{'anonymous':>11}")
        peer = None
        for label, case in cases.items():
            runs = [fresh_process(*case(n)) for n in range(REPEATS)]
            middle = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
            peer = peer or middle["seconds"]
            print(
                f"{label:26}{middle['seconds']:7.2f}s{middle['seconds'] / peer:6.1f}x"
                f"{1000 * max(run['stall'] for run in runs):10.0f} ms"
                f"{middle['VmRSS']:8.0f} MB{middle['RssAnon']:8.0f} MB"
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(asyncio.run(measure(*sys.argv[2:]))))
    else:
        main()
