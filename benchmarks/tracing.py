"""What a trace and a metrics collector add to the time of a MiniLM call.

python benchmarks/tracing.py
"""

import argparse
import asyncio
import contextlib
import statistics
import time
import timeit

import numpy as np
from huggingface_hub import hf_hub_download

import timelane as tl
from timelane.metrics import Collector

SHAPES = {(1, 16): 40, (1, 128): 10, (8, 128): 3}
"""Tokens, and how many calls make one turn."""
HOOKS_PER_CALL = 12
"""More than the places at which a queued call looks whether anyone is watching."""


@contextlib.contextmanager
def metrics():
    collector = Collector()
    yield
    del collector


# "off again" shows how far two runs of the same thing differ.
MODES = {
    "off": contextlib.nullcontext,
    "off again": contextlib.nullcontext,
    "trace": lambda: tl.trace(None),
    "metrics": metrics,
}


async def main(rounds):
    module = await tl.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    device_state = module.loaded.device.device_state
    hook = (
        min(
            timeit.repeat(
                "for _ in device_state.observers: pass", globals={"device_state": device_state}
            )
        )
        / 1e6
    )
    for shape, calls in SHAPES.items():
        inputs = {name: np.ones(shape, np.int64) for name in module.inputs}
        times = {name: [] for name in MODES}
        for _ in range(rounds):
            for name, mode in MODES.items():
                with mode():
                    await module.invoke(inputs)
                    for _ in range(calls):
                        start = time.perf_counter()
                        await module.invoke(inputs)
                        times[name].append(time.perf_counter() - start)
                assert not device_state.observers
        off, *others = map(statistics.median, times.values())
        ratios = (f"{n} {t / off:.3f}x" for n, t in zip([*MODES][1:], others, strict=True))
        print(
            f"{shape[0]}x{shape[1]}: off {off * 1e3:.2f} ms, of which idle hooks are "
            f"{HOOKS_PER_CALL * hook / off:.3%}; {', '.join(ratios)}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    asyncio.run(main(parser.parse_args().rounds))
