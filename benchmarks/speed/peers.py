"""The ways to await a model without Timelane. Each takes a dict of inputs and gives outputs."""

import asyncio
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnxruntime

from .contest import Serve
from .machine import CORES

WORK = Path(__file__).parents[2] / "build" / "peers"
EXPORTS = WORK.parent / "models"
PLAIN = "onnxruntime in to_thread"
"""What people run today: a session with its default settings."""


@dataclass(frozen=True)
class Batching:
    """How requests for one model are merged and their answers taken apart."""

    length: Callable[[Any], int]
    merge: Callable[[Sequence[Any]], Any]
    split: Callable[[Sequence[Any], Any], Sequence[Any]]
    sizes: Sequence[int]


def session(path: str | Path, threads: int, spin: bool = True) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spin)))
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def onnxruntime_peers(
    path: str | Path, batching: Batching | None = None, label: str = "onnxruntime"
) -> dict[str, Serve]:
    wide, calm, narrow = session(path, CORES), session(path, CORES, False), session(path, 1)
    # run_async borrows a thread of the session's pool, in which the caller's own is not counted.
    pooled = session(path, CORES + 1)
    workers, worker = ThreadPoolExecutor(CORES), ThreadPoolExecutor(1)

    def in_pool(pool, chosen):
        return lambda feed: asyncio.get_running_loop().run_in_executor(pool, chosen.run, None, feed)

    peers = {
        " in to_thread": lambda feed: asyncio.to_thread(wide.run, None, feed),
        " in to_thread, no spinning": lambda feed: asyncio.to_thread(calm.run, None, feed),
        ", a worker a core": in_pool(workers, narrow),
        " run_async": lambda feed: _run_async(pooled, feed),
    }
    for size in batching.sizes if batching else ():
        peers[f", batches of {size}"] = Batcher(in_pool(worker, wide), 1, size, batching)
        peers[f", batches of {size} a core"] = Batcher(
            in_pool(workers, narrow), CORES, size, batching
        )
    return {label + name: serve for name, serve in peers.items()}


def direct_peers(path: str | Path) -> dict[str, Serve]:
    """onnxruntime called on the event loop's own thread, which it blocks."""

    def on_the_loop(chosen: onnxruntime.InferenceSession) -> Serve:
        async def serve(feed: Any) -> Any:
            return chosen.run(None, feed)

        return serve

    sessions = {count: session(path, count) for count in {1, CORES}}
    return {f"onnxruntime on the loop, {n} threads": on_the_loop(s) for n, s in sessions.items()}


def openvino_peers(
    path: str | Path, example: dict[str, Any] | None = None, is_float32: bool = True
) -> dict[str, Serve]:
    """OpenVINO with each of its hints, or nothing if it cannot compile the model.

    Given an `example`, it compiles for those shapes alone if it can, which is its fastest way.
    Unless `is_float32`, it has its default precision: bfloat16 on a CPU that has that.
    """
    sys.modules.setdefault("openvino_telemetry", None)  # Without this package it reports nothing.
    import openvino

    core, peers = openvino.Core(), {}
    for hint in ("latency", "throughput"):
        settings = {"PERFORMANCE_HINT": hint.upper()}
        settings |= {"INFERENCE_PRECISION_HINT": "f32"} if is_float32 else {}
        for shapes in (example, None) if example else (None,):
            try:
                model = core.read_model(str(path))
                if shapes:
                    model.reshape({name: list(array.shape) for name, array in shapes.items()})
                compiled = core.compile_model(model, "CPU", settings)
            except RuntimeError:
                continue
            peers[f"OpenVINO{'' if is_float32 else ' by default'}, {hint} hint"] = _Requests(
                compiled
            )
            break
    if not peers:
        print(f"  OpenVINO cannot compile {path}", file=sys.stderr)
    return peers


class _Requests:
    """As many asynchronous requests as OpenVINO asks for, and one more to hide the hand-over."""

    def __init__(self, compiled: Any) -> None:
        self._idle: asyncio.LifoQueue[Any] = asyncio.LifoQueue()
        self._futures: dict[int, asyncio.Future] = {}
        for number in range(compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS") + 1):
            request = compiled.create_infer_request()
            request.set_callback(self._done, number)
            self._idle.put_nowait((number, request))

    def _done(self, number: int) -> None:
        future = self._futures[number]
        future.get_loop().call_soon_threadsafe(future.set_result, None)

    async def __call__(self, feed: Any) -> Any:
        number, request = await self._idle.get()
        self._futures[number] = asyncio.get_running_loop().create_future()
        request.start_async(feed, number, share_inputs=True)
        await self._futures[number]
        outputs = [tensor.data.copy() for tensor in request.output_tensors]
        self._idle.put_nowait((number, request))
        return outputs


def fused_for_transformers(path: str, kind: str, heads: int, width: int) -> Path:
    """The model after onnxruntime's offline optimiser, which fuses attention and layer norms."""
    from onnxruntime.transformers import optimizer

    WORK.mkdir(parents=True, exist_ok=True)
    fused = WORK / f"{kind}-{Path(path).stem}-fused.onnx"
    if not fused.exists():
        optimizer.optimize_model(path, kind, heads, width, opt_level=0).save_model_to_file(
            str(fused)
        )
    return fused


async def _run_async(chosen: onnxruntime.InferenceSession, feed: Any) -> Any:
    loop = asyncio.get_running_loop()
    future = loop.create_future()

    def done(outputs, _, error):
        outcome = (
            (future.set_exception, RuntimeError(error)) if error else (future.set_result, outputs)
        )
        loop.call_soon_threadsafe(*outcome)

    chosen.run_async(None, feed, done, None)
    return await future


class Batcher:
    """Takes all that wait, sorts them by length, and runs them padded, `size` at a time."""

    def __init__(self, run: Serve, workers: int, size: int, batching: Batching) -> None:
        self._run, self._idle, self._size, self._batching = run, workers, size, batching
        self._waiting, self._batches, self._tasks = [], deque(), set()

    def __call__(self, request: Any) -> asyncio.Future:
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((request, future))
        if self._idle:
            self._idle -= 1
            self._tasks.add(task := asyncio.ensure_future(self._work()))
            task.add_done_callback(self._tasks.discard)
        return future

    async def _work(self) -> None:
        batching, size = self._batching, self._size
        while self._batches or self._waiting:
            if not self._batches:
                waiting = sorted(self._waiting, key=lambda each: batching.length(each[0]))
                self._batches += (waiting[n : n + size] for n in range(0, len(waiting), size))
                self._waiting = []
            requests, futures = zip(*self._batches.popleft(), strict=True)
            outputs = await self._run(batching.merge(requests))
            for future, answer in zip(futures, batching.split(requests, outputs), strict=True):
                future.set_result(answer)
            await asyncio.sleep(0)  # So that the callers just answered join the next batch.
        self._idle += 1


def iree_peer(path: str | Path, name: str) -> dict[str, Serve]:
    """IREE for this CPU on its local-task driver, or nothing if it cannot compile the model."""
    if not find_spec("iree"):
        print("  IREE is not installed", file=sys.stderr)
        return {}
    import iree.runtime

    WORK.mkdir(parents=True, exist_ok=True)
    tools, source, binary = (
        Path(sys.executable).parent,
        WORK / f"{name}.mlir",
        WORK / f"{name}.vmfb",
    )
    flags = (
        *("--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"),
        *("--iree-llvmcpu-target-cpu=host", "--iree-opt-level=O3", "--iree-opt-data-tiling"),
        "--iree-llvmcpu-stack-allocation-limit=131072",
    )
    commands = (
        [tools / "iree-import-onnx", path, "--opset-version", "17", "-o", source],
        [tools / "iree-compile", source, *flags, "-o", binary],
    )
    failure = binary.with_suffix(".failed")
    if not binary.exists() and not failure.exists():
        try:
            for command in commands:
                subprocess.run(command, check=True, capture_output=True, timeout=600)
        except subprocess.SubprocessError as error:
            failure.write_bytes(error.stderr or b"timed out")
        source.unlink(missing_ok=True)
    if failure.exists():
        print(f"  IREE cannot compile {name}: see {failure}", file=sys.stderr)
        return {}

    module = iree.runtime.load_vm_flatbuffer_file(str(binary), driver="local-task")
    entry = next(n for n in module.vm_module.function_names if "$" not in n and n != "__init")
    function, worker = module[entry], ThreadPoolExecutor(1)

    def run(feed):
        outputs = function(*feed.values())
        return [each.to_host() for each in (outputs if type(outputs) is tuple else [outputs])]

    return {"IREE": lambda feed: asyncio.get_running_loop().run_in_executor(worker, run, feed)}
