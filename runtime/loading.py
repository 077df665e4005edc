"""From what users hand over to a module."""

import contextvars
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..cache import open_regular
from ..errors import Cancelled, CompileError, Error, InputError, OutOfMemory
from ..frontends.capture.functions import capture
from ..frontends.capture.spec import Spec
from ..frontends.onnx_import.fallback import warn_of_fallbacks
from ..progress import watcher
from ..queues.loops.semaphore import Semaphore
from ..scheduler.compile import Options
from ..scheduler.ir.program import Program
from ..scheduler.passes.stream.waves import FAVOURS
from .calls.compiled import Compiled, options_for
from .devices import Device, default_device
from .module import Module
from .saving.onnx_cache import import_file
from .saving.schedules import read_and_schedule
from .tlm.container import Container, Contents, is_container


def compile(
    source: Any, *specs: Any, device: Device | None = None, favour: str = "concurrency"
) -> Module:
    """Make a module that runs on `device`, or on the default device that modules share.

    `source` is the path of an .onnx file or a saved module, an `onnx.ModelProto`, a NumPy function
    with a `Spec` or an example array for each argument, or a dict of name -> (function, specs).
    `favour` is "concurrency" or "memory": which to prefer when ordering independent kernels.
    """
    compiled = _prepare(source, specs, device, favour)
    warn_of_fallbacks(compiled.source)
    return Module(compiled)


async def load(
    source: Any, *specs: Any, device: Device | None = None, favour: str = "concurrency"
) -> Module:
    """`compile`, on another thread so that the event loop goes on.

    Cancelling it returns at once, and the work stops at the end of the step that it is in.
    """
    done, abandoned = Semaphore(name="tl.load"), threading.Event()
    outcome: list[Compiled | BaseException] = []

    def watch(step: str) -> None:
        if abandoned.is_set():
            raise Cancelled("the task that awaited tl.load was cancelled")

    def work() -> None:
        watcher.set(watch)
        try:
            outcome.append(_prepare(source, specs, device, favour))
        except BaseException as error:
            outcome.append(error)
        done.signal(1)

    threading.Thread(None, contextvars.copy_context().run, "timelane-load", [work]).start()
    try:
        await done.wait(1)
    finally:
        abandoned.set()
    if isinstance(outcome[0], BaseException):
        raise outcome.pop()  # type: ignore[misc]
    warn_of_fallbacks(outcome[0].source)
    return Module(outcome[0])


def _prepare(source: Any, specs: Sequence[Any], device: Device | None, favour: str) -> Compiled:
    if device is not None and not isinstance(device, Device):
        raise InputError(f"device= takes a tl.Device, but got {device!r}")
    if not isinstance(favour, str) or favour not in FAVOURS:
        raise InputError(f"favour= is one of {list(FAVOURS)}, but got {favour!r}")
    read = None
    try:
        read = read_source(source, specs)
        device = device or default_device()
        options = options_for(device, Options(favour))
        if isinstance(read, Program):
            return Compiled(read, device, options)
        program, scheduled = read_and_schedule(read, options, device.backend.lowering)
        return Compiled(program, device, options, scheduled)
    except Error:
        raise
    except MemoryError as error:
        raise OutOfMemory("there is not enough memory to compile the module") from error
    except Exception as error:
        # A file can hold a valid program that is unlike any that tracing makes.
        if isinstance(read, Contents):
            raise CompileError(f"cannot compile {read.name}: {error!r}") from error
        raise


def read_source(source: Any, specs: Sequence[Any]) -> Program | Contents:
    if callable(source):
        return capture({"main": (source, specs)})
    if specs:
        raise InputError("only a function takes specs: a model or a dict brings its own")
    if isinstance(source, Mapping):
        if not source:
            raise InputError("a module needs at least one function")
        return capture({name: _function(name, item) for name, item in source.items()})
    if isinstance(source, str | os.PathLike):
        if "\0" in os.fsdecode(source):
            raise InputError(f"a path cannot hold a null character, but got {source!r}")
        return _read_file(Path(os.fsdecode(source)))
    if type(source).__name__ == "ModelProto":
        from ..frontends.onnx_import.importer import import_model

        return import_model(source)
    raise InputError(
        "expected a path, an onnx.ModelProto, a function or a dict of functions, "
        f"but got {type(source).__name__}"
    )


def _function(name: object, item: Any) -> tuple[Callable[..., Any], Sequence[Any]]:
    if not isinstance(name, str) or not isinstance(item, tuple | list) or len(item) != 2:
        raise InputError(f"expected name -> (function, specs), but got {name!r} -> {item!r}")
    function, specs = item
    return function, [specs] if isinstance(specs, Spec | np.ndarray | np.generic) else list(specs)


def _read_file(path: Path) -> Contents:
    try:
        with open_regular(path) as file:
            if path.suffix == ".tlm" or is_container(file.read(16)):
                return Container(file, str(path)).read()
        return import_file(path)
    except OSError as error:
        raise CompileError(f"cannot read {path}: {error.strerror or error}") from error
