"""Loops, recurrent models and many streams of audio, beside NumPy and onnxruntime.

    python -m benchmarks.streams [ROW ...] [--rounds N] [--silero FILE]

Contenders take turns in one process, and medians are compared. `make bench-streams` installs
Silero VAD first.
"""

import argparse
import asyncio
import math
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx.numpy_helper
import onnx.parser

import timelane as tl

from .speed.contest import OURS, Result, close_to, closed_loop, hold, timed
from .speed.machine import CORES
from .speed.peers import WORK, Batching, direct_peers, onnxruntime_peers

SILERO = WORK.parent / "wheels" / "silero_vad" / "data" / "silero_vad.onnx"
TURN_SECONDS = 0.1
STEPS = 1000
RECURRENT_STEPS = 200
STREAMS, FRAMES = 100, 32
"""About a second of audio for each stream. A lone stream has eight times that."""
RATE = np.array(16000)


async def enough_requests(serve, request, callers=1):
    """As many copies of `request` as take about one turn."""
    for _ in range(3):
        started = time.perf_counter()
        await serve(request)
    calls = TURN_SECONDS / (time.perf_counter() - started)
    return [request] * (math.ceil(calls / callers) * callers)


def on_the_loop(function):
    """The fastest way to make one short call, although it stalls every other task."""

    async def serve(request):
        return function(request)

    return serve


def smooth(xs):
    def step(mean, x):
        mean = 0.9 * mean + 0.1 * x
        return mean, mean

    return tl.scan(step, xs[0], xs)[1]


def smooth_in_numpy(xs):
    mean, means = xs[0], np.empty_like(xs)
    for number, x in enumerate(xs):
        means[number] = mean = 0.9 * mean + 0.1 * x
    return means


def decay(x):
    return tl.while_loop(lambda v: v.max() > 1, lambda v: v * 0.99, x)


def decay_in_numpy(x):
    while x.max() > 1:
        x = x * 0.99
    return x


async def small_loops(options):
    random = np.random.default_rng(0)
    rows = random.standard_normal((STEPS, 16), "float32")
    start = np.linspace(0, 0.99 ** (0.5 - STEPS), 16, dtype="float32")
    for title, traced, plain, spec, request in (
        ("scan, 16 elements", smooth, smooth_in_numpy, tl.Spec(("steps", 16)), rows),
        ("while_loop, 16 elements", decay, decay_in_numpy, tl.Spec(16), start),
    ):
        module = tl.compile(traced, spec)
        requests = (await enough_requests(module.invoke, request))[:40]
        serves = {OURS: module.invoke, "NumPy": on_the_loop(plain)}
        contenders = {name: closed_loop(serve, requests, 1) for name, serve in serves.items()}
        result = Result(title, 1.0, "steps", STEPS * len(requests), {})
        yield await hold(result, contenders, close_to(1e-5), options.rounds)


def recurrent_model(kind, units):
    """One layer, as PyTorch exports it."""
    gates, extra = (4, "") if kind == "LSTM" else (3, ", linear_before_reset = 1")
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 18]>
        layer (float[steps, batch, {units}] x) => (float[steps, 1, batch, {units}] y) {{
            y = {kind} <hidden_size = {units}{extra}> (x, W, R, B)
        }}""")
    random, rows = np.random.default_rng(0), gates * units
    for name, shape in (("W", (1, rows, units)), ("R", (1, rows, units)), ("B", (1, 2 * rows))):
        weight = random.uniform(-1, 1, shape) / math.sqrt(units)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype("f4"), name))
    return model


async def recurrent(kind, units, options):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(recurrent_model(kind, units), path := Path(folder) / "layer.onnx")
        module, awaited, blocking = tl.compile(path), onnxruntime_peers(path), direct_peers(path)
    x = np.random.default_rng(1).standard_normal((RECURRENT_STEPS, 1, units), "float32")
    for words, callers, peers in (
        ("1 caller", 1, awaited),
        ("1 caller, peers block the loop", 1, blocking),
        ("8 callers", 8, awaited),
    ):
        requests = await enough_requests(module.invoke, {"x": x}, callers)
        serves = {OURS: module.invoke} | peers
        contenders = {name: closed_loop(s, requests, callers) for name, s in serves.items()}
        title = f"{kind} of {units} units, {words}"
        result = Result(title, 1.0, "calls", len(requests), {})
        yield await hold(result, contenders, agree_on_first, options.rounds, warm=True)


def agree_on_first(ours, theirs):
    close_to(1e-4)(ours, theirs[0])


class PeerStream:
    """Passes the state from each frame to the next, as an instance does."""

    def __init__(self, serve):
        self._serve, self._state = serve, np.zeros((2, 1, 128), "float32")

    async def invoke(self, feed):
        speech, self._state = await self._serve(feed | {"state": self._state})
        return speech


def stacked(feeds):
    frames, states = ([feed[name] for feed in feeds] for name in ("input", "state"))
    return {"input": np.concatenate(frames), "state": np.concatenate(states, 1), "sr": RATE}


def unstacked(feeds, outputs):
    speech, state = outputs
    return [(speech[n : n + 1], state[:, n : n + 1]) for n in range(len(feeds))]


def listening(open_stream, audio):
    """Each stream sends its next frame as soon as its last one is answered."""

    async def listen(frames):
        stream = open_stream()
        return [await stream.invoke({"input": frame, "sr": RATE}) for frame in frames]

    return timed(lambda: asyncio.gather(*map(listen, audio)))


async def silero(options):
    module = tl.compile(options.silero, carry={"state": "stateN"})
    by_hand = Batching(len, stacked, unstacked, sizes=[STREAMS // CORES, STREAMS])
    alone = onnxruntime_peers(options.silero)
    blocking = direct_peers(options.silero)
    batched = onnxruntime_peers(options.silero, by_hand)
    for title, streams, target, peers in (
        ("1 stream", 1, 1.0, alone),
        ("1 stream, peers block the loop", 1, 1.0, blocking),
        (f"{STREAMS} streams", STREAMS, 3.0, alone),
        (f"{STREAMS} streams, peers block the loop", STREAMS, 1.0, blocking),
        (f"{STREAMS} streams, peers batched by hand", STREAMS, 1.0, batched),
    ):
        frames = FRAMES * (8 if streams == 1 else 1)
        audio = np.random.default_rng(0).standard_normal((streams, frames, 1, 576), "float32") / 9
        opens = {OURS: module.instance} | {n: partial(PeerStream, s) for n, s in peers.items()}
        contenders = {name: listening(each, audio) for name, each in opens.items()}
        result = Result(f"Silero VAD, {title}", target, "frames", streams * frames, {})
        yield await hold(result, contenders, close_to(1e-4), options.rounds, warm=True)


ROWS = {
    "small": small_loops,
    **{
        f"{kind.lower()}{units}": partial(recurrent, kind, units)
        for kind in ("LSTM", "GRU")
        for units in (64, 512)
    },
    "silero": silero,
}


async def run(options):
    results = [result for name in options.rows or ROWS async for result in ROWS[name](options)]
    print("| Work | Timelane, µs | Best peer, µs | Ratio | Best peer |\n|---|---|---|---|---|")
    for each in results:
        ours, theirs = (1e6 * each.median(name) / each.items for name in (OURS, each.best_peer))
        figures = f"{ours:,.2f} | {theirs:,.2f} | {each.ratio:.2f}x"
        print(f"| {each.work} | {figures} | {each.best_peer} |")


def main():
    parser = argparse.ArgumentParser(description="Time loops and streams beside their peers.")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, default=7, help="turns for each finalist")
    parser.add_argument("--silero", type=Path, default=SILERO, help="silero_vad.onnx")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(unknown)}")
    asyncio.run(run(options))


if __name__ == "__main__":
    main()
