"""Speed by the number of lanes, beside onnxruntime and OpenVINO on as many cores.

python -m benchmarks.scaling [ROW ...] [--lanes 1,2,4] [--oversubscribed]

Each count runs in a process of its own, which is held to so many physical cores. Under load there
are four callers for each. With --oversubscribed, 32 lanes race 2 on two cores, on every model.
"""

import argparse
import asyncio
import math
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import timelane as tl
from timelane.kernels.cpu.executor import lanes as native_lanes

from .speed import decoder
from .speed.contest import OURS, Result, close_to, closed_loop, hold
from .speed.encoders import feed_of
from .speed.machine import CORES
from .speed.models import MODELS, UNSUITED
from .speed.peers import EXPORTS, onnxruntime_peers, openvino_peers
from .speed.precisions import first

SECONDS = 0.4
ROWS = {
    "minilm": replace(
        MODELS["minilm"],
        title="MiniLM, 128 tokens",
        feed=lambda random: feed_of(random.integers(1000, 30000, (1, 128))),
    ),
    "resnet50": MODELS["resnet50"],
    "mobilenetv3": MODELS["mobilenetv3"],
}


async def race(model, serves, feed, callers, rounds):
    for serve in (*serves.values(), serves[OURS]):
        started = time.perf_counter()
        await serve(feed)
    count = math.ceil(SECONDS / (time.perf_counter() - started) / callers) * callers
    contenders = {name: closed_loop(s, [feed] * count, callers) for name, s in serves.items()}
    result = Result(model.title, 0, "calls", count, {}, callers=callers)
    return await hold(
        result, contenders, lambda a, b: model.agree(first(a), first(b)), rounds, warm=True
    )


async def whole_model(model, rounds):
    path, feed = model.path(), model.feed(np.random.default_rng(0))
    serves = {OURS: tl.compile(path).invoke} | openvino_peers(path, feed) | onnxruntime_peers(path)
    for callers, unsuited in ((1, UNSUITED[1]), (4 * CORES, ())):
        suited = {name: serve for name, serve in serves.items() if not name.endswith(unsuited)}
        yield await race(model, suited, feed, callers, rounds)


async def decoding(rounds):
    module, path = decoder.load_gpt2(), EXPORTS / "distilgpt2.onnx"
    batching = decoder.Batching(decoder.past_of, decoder.pad_left, decoder.unpad, (4 * CORES,))

    async def ours(prompt):
        await (stream := module.instance()).invoke(prompt)
        return stream.invoke

    for streams in (1, 4 * CORES):
        peers = onnxruntime_peers(path, batching if streams > 1 else None) | openvino_peers(path)
        plain = next(iter(peers.values()))
        openers = {OURS: ours} | {n: decoder.with_cache_inputs(s, plain) for n, s in peers.items()}
        texts = np.random.default_rng(0).integers(0, decoder.WORDS, (streams, 32 + decoder.STEPS))
        contenders = {name: decoder.streaming(each, texts) for name, each in openers.items()}
        result = Result("distilgpt2", 0, "tokens", streams * decoder.STEPS, {}, callers=streams)
        yield await hold(result, contenders, close_to(2e-3), rounds, warm=True)


async def on_these_cores(names, rounds):
    for name in names:
        results = decoding(rounds) if name == "decoder" else whole_model(ROWS[name], rounds)
        async for each in results:
            rate = each.items / each.median(OURS)
            print(each.work, each.callers > 1, rate, each.ratio, each.best_peer, sep="\t")


async def oversubscribed(rounds):
    """The second device is told that it has 32 cores, as a container with only CPU shares is."""
    few, many, misled = tl.Device(lanes=2), tl.Device(lanes=32), tl.Device(lanes=32)
    native_lanes.usable_cpus, usual = lambda: 32, native_lanes.usable_cpus
    await tl.compile(np.tanh, tl.Spec("n"), device=misled).invoke(np.zeros(1 << 22, "f4"))
    native_lanes.usable_cpus = usual
    print("| Model | Callers | 32 lanes against 2 | If 32 cores are reported |\n|---|--:|--:|--:|")
    for model in MODELS.values():
        feed, devices = (
            model.feed(np.random.default_rng(0)),
            {OURS: few, "32": many, "misled": misled},
        )
        serves = {name: tl.compile(model.path(), device=d).invoke for name, d in devices.items()}
        for callers in (1, 8):
            result = await race(model, serves, feed, callers, rounds)
            ratios = (f"{result.median(OURS) / result.median(n):.2f}" for n in ("32", "misled"))
            print(f"| {model.title} | {callers} | {' | '.join(ratios)} |", flush=True)


def one_cpu_of_each_core():
    def core(cpu):
        return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()

    return sorted({core(cpu): cpu for cpu in sorted(os.sched_getaffinity(0))[::-1]}.values())


def sweep(options):
    cpus, alone = one_cpu_of_each_core(), {}
    usual = sorted({*(2**n for n in range(len(cpus).bit_length())), len(cpus)})
    print("| Model | Load | Lanes | A second | Of linear | To the best peer |\n|-|-|-:|-:|-:|-|")
    for count in map(int, options.lanes.split(",")) if options.lanes else usual:
        command = (
            "taskset",
            "-c",
            ",".join(map(str, cpus[:count])),
            sys.executable,
            "-m",
            __spec__.name,
        )
        arguments = *options.rows, "--here", f"--rounds={options.rounds}"
        for line in subprocess.check_output([*command, *arguments], text=True).splitlines():
            work, is_loaded, rate, ratio, peer = line.split("\t")
            linear = alone.setdefault((work, is_loaded), float(rate) / count) * count
            load = "4 callers a lane" if is_loaded == "True" else "One caller"
            figures = (
                f"{float(rate):.1f} | {float(rate) / linear:.0%} | {float(ratio):.2f}x: {peer}"
            )
            print(f"| {work} | {load} | {count} | {figures} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}, decoder")
    parser.add_argument("--lanes", help="default: powers of two, and then all the cores")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--oversubscribed", action="store_true")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.oversubscribed:
        os.sched_setaffinity(0, one_cpu_of_each_core()[:2])
        asyncio.run(oversubscribed(options.rounds))
    elif options.here:
        asyncio.run(on_these_cores(options.rows or [*ROWS, "decoder"], options.rounds))
    else:
        sweep(options)
