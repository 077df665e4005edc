"""`compile` and `load`: from a function, a model or a file to a module."""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from numbers import Integral
from typing import Literal

from ..errors import Cancelled, CompileError, Error, InputError, OutOfMemory
from ..frontends.carry import Carry, Wanted, checked_carry, with_carry
from ..kernels.backend import Backend
from ..queues.loops.current import no_loop, running_waker
from ..queues.loops.semaphore import Semaphore
from ..scheduler.ir.program import PRECISIONS, Precision, Program
from ..scheduler.options import FAVOURS, Options
from ..support.checks import check_choice
from ..support.progress import PYTHON_FALLBACKS, report, watcher
from ..support.terminal import showing
from .caches.artifacts import CachedArtifacts, Stored, scheduler_digest
from .caches.onnx_imports import on_import
from .calls.artifacts import Artifacts
from .calls.compiled import Compiled, options_for
from .calls.instance import Instance
from .devices import Device, Kind, default_device
from .module import Module
from .sources import Example, Source, TorchSettings, read_carrying, read_source, with_seed

Favour = Literal["concurrency", "memory"]

QUIET_SECONDS = 2.0
"""A load that takes longer shows its progress, if standard error is a terminal."""


def compile(
    source: Source,
    *specs: Example,
    device: Device | None = None,
    precision: Precision | None = None,
    favour: Favour = "concurrency",
    outputs: Sequence[str] | None = None,
    seed: int | None = None,
    carry: Carry = None,
    trusted: bool = False,
) -> Module:
    """Make a module that runs on `device`, or on the default device that modules share.

    `source` is one of:

    - an .onnx, .tlm or .pt2 file: its path, or "hf:owner/name[@revision]/file" on the hub;
    - the bytes of an .onnx or .tlm file, an `onnx.ModelProto`, or a `torch.export.ExportedProgram`;
    - a NumPy function or a `torch.nn.Module`, with a `Spec` or an example for each argument;
    - a dict of name -> (function, specs).

    `precision` trades accuracy for speed in matmuls, convolutions and attention. "highest" is
    float32, "high" is as exact as TF32, "medium" as bfloat16, and "low" is int8. By default it is
    "highest", or what a .tlm file was saved with.
    `outputs` keeps only those, in that order. In an ONNX model it may name any tensor.
    `carry` maps inputs to the outputs that feed them in the next call. "auto" finds a decoder's.
    `seed` makes the random numbers of successive calls the same from run to run.
    `favour` is "concurrency" or "memory": which to prefer when ordering independent kernels.
    `trusted` lets a .pt2 file hold pickles and other parts that can run code as it loads.
    """
    options = Options(favour, precision=precision)
    compiled = _prepare(source, specs, device, options, outputs, seed, carry, trusted)
    _warn_of_fallbacks(compiled)
    return Module(Instance(compiled))


async def load(
    source: Source,
    *specs: Example,
    device: Device | None = None,
    precision: Precision | None = None,
    favour: Favour = "concurrency",
    outputs: Sequence[str] | None = None,
    seed: int | None = None,
    carry: Carry = None,
    trusted: bool = False,
) -> Module:
    """`compile`, on another thread so that the event loop goes on.

    Cancelling it returns at once, and the work stops at the end of the step that it is in.
    """
    done, abandoned = Semaphore(name="tl.load"), threading.Event()
    outcome: list[Compiled | BaseException] = []
    options = Options(favour, precision=precision)

    def watch(step: str) -> None:
        if abandoned.is_set():
            raise Cancelled("the task that awaited tl.load was cancelled")

    def work() -> None:
        watcher.set(watch)
        try:
            outcome.append(_prepare(source, specs, device, options, outputs, seed, carry, trusted))
        except BaseException as error:
            outcome.append(error)
        done.signal(1)

    (running_waker() or no_loop()).start_thread("load", work)
    try:
        await done.wait(1)
    finally:
        abandoned.set()
    if isinstance(outcome[0], BaseException):
        raise outcome.pop()  # type: ignore[misc]
    _warn_of_fallbacks(outcome[0])
    return Module(Instance(outcome[0]))


def _warn_of_fallbacks(compiled: Compiled) -> None:
    if compiled.fallbacks:
        report(problem := f"{PYTHON_FALLBACKS} {', '.join(compiled.fallbacks)}")
        warnings.warn(
            f"{problem}: the onnx package's reference evaluator runs these nodes in Python, which "
            "is slow",
            RuntimeWarning,
            stacklevel=3,
        )


def _prepare(
    source: Source,
    specs: Sequence[Example],
    device: Device | None,
    options: Options,
    outputs: Sequence[str] | None,
    seed: int | None,
    carry: Carry,
    trusted: bool,
) -> Compiled:
    if device is not None and not isinstance(device, Device):
        raise InputError(f"device= takes a tl.Device, but got {device!r}")
    check_choice("favour", options.favour, FAVOURS)
    if options.precision is not None:
        check_choice("precision", options.precision, PRECISIONS)
    if seed is not None and not (isinstance(seed, Integral) and 0 <= seed < 2**63):
        raise InputError(f"seed= is an integer from 0 up to 2**63, but got {seed!r}")
    if not isinstance(trusted, bool):
        raise InputError(f"trusted= is True or False, but got {trusted!r}")
    with showing("loading the model", after=QUIET_SECONDS):
        device, wanted = device or default_device(), checked_carry(carry)
        return _compiled(source, specs, device, options, outputs, seed, wanted, trusted)


@contextlib.contextmanager
def _warming_up(
    backend: Backend, precision: Precision, is_file: bool
) -> Iterator[tuple[threading.Event, threading.Event]]:
    """Other threads get the backend ready during this block.

    One imports its compiler while a file is read, which mostly does without the GIL. If a model has
    to be imported or scheduled for the cache, the first event is set, and one builds the usual
    kernels until the second is.
    """
    is_cold, is_over = threading.Event(), threading.Event()
    helpers: list[threading.Thread] = []

    def in_background(work: Callable[[], object]) -> None:
        def attempt() -> None:
            with contextlib.suppress(Exception):  # The load itself will meet what matters of it.
                work()

        helper = threading.Thread(target=attempt, name="timelane-warm-up")
        with contextlib.suppress(RuntimeError):  # Without a thread, it is only done later.
            helper.start()
            helpers.append(helper)

    def start() -> None:
        if not is_cold.is_set():
            is_cold.set()
            in_background(partial(backend.warm_up, precision, lambda: not is_over.is_set()))

    token = on_import.set(start)
    try:
        if is_file:
            scheduler_digest()  # Its many small reads would each wait for the GIL.
            in_background(backend.builder)
        yield is_cold, is_over
    finally:
        is_over.set()
        on_import.reset(token)
        for helper in helpers:
            helper.join()


def _compiled(
    source: Source,
    specs: Sequence[Example],
    device: Device,
    options: Options,
    outputs: Sequence[str] | None,
    seed: int | None,
    wanted: Wanted,
    trusted: bool,
) -> Compiled:
    kind: Kind = "reference" if device.backend.name == "reference" else "cpu"
    read, settings = None, TorchSettings(trusted, kind, device.device_state.lanes.width)
    is_file = isinstance(source, str | os.PathLike)
    try:
        with _warming_up(device.backend, options.precision or "highest", is_file) as events:
            is_cold, is_scheduled = events
            if wanted and outputs is not None:
                read, wanted = read_carrying(source, specs, outputs, wanted, settings)
            else:
                read = read_source(source, specs, outputs, settings)
            read = read if seed is None else with_seed(read, int(seed))
            if isinstance(read, Program):
                from .caches.traced import as_stored

                read = as_stored(read)
            options, lowering = options_for(device, options), device.backend.lowering
            if isinstance(read, Program):
                artifacts = Artifacts(partial(with_carry, read, wanted), options, lowering)
            else:
                artifacts = CachedArtifacts(read, options, lowering, wanted)
                if not artifacts.has_schedule:
                    on_import.get()()
            if is_cold.is_set():
                _ = artifacts.scheduled  # That too leaves a core free.
            is_scheduled.set()
            return Compiled(artifacts, device)
    except Error:
        raise
    except MemoryError as error:
        raise OutOfMemory("there is not enough memory to compile the module") from error
    except Exception as error:
        # A file can hold a valid program that is unlike any that tracing makes.
        if isinstance(read, Stored):
            raise CompileError(f"cannot compile {read.contents.name}: {error!r}") from error
        raise
