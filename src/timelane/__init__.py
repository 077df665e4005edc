"""Timelane: an async tensor runtime. `await module.invoke(...)` runs a model on native kernels."""

from importlib import import_module as _import_module
from pathlib import Path as _Path
from typing import TYPE_CHECKING as _TYPE_CHECKING

# In a clone, links lead from here to the source folders at its root. Where there are no links,
# git makes plain files of them.
if _Path(__file__).with_name("queues").is_file():
    __path__.append(str(_Path(__file__).parents[2]))

from .errors import (
    Cancelled,
    CompileError,
    DeviceClosed,
    Error,
    ExecutionError,
    InputError,
    LoopError,
    OutOfMemory,
    Overloaded,
)
from .frontends.capture.spec import Spec
from .queues.loops.fence import Fence, wait_any
from .queues.loops.semaphore import Semaphore
from .queues.ops.buffer import Buffer
from .queues.ops.commands import CommandBuffer
from .queues.pending import Pending
from .queues.queue import Queue
from .runtime.devices import Device
from .runtime.format.old_pickles import register_old_names as _register_old_names
from .runtime.loading import compile, load
from .runtime.module import Module

# A service that only loads models needs none of these, so each is imported when it is first used.
if _TYPE_CHECKING:
    from .frontends.numpy_api.attention import attention
    from .frontends.numpy_api.control import cond, scan, while_loop
    from .frontends.numpy_api.helpers import arange, asarray, erf, full, host_call
    from .frontends.numpy_api.random import normal, uniform
    from .frontends.numpy_api.state import State
    from .pipelines.interface import pipeline
    from .pipelines.options import batch, flat_map, stage, unbatch
    from .pipelines.options import filter as filter
    from .profiling.session import trace
    from .runtime.parameters import parameters
    from .runtime.quantization import quantize
else:
    _LATE = {
        **dict.fromkeys(("cond", "scan", "while_loop"), "frontends.numpy_api.control"),
        **dict.fromkeys(
            ("arange", "asarray", "erf", "full", "host_call"), "frontends.numpy_api.helpers"
        ),
        **dict.fromkeys(("normal", "uniform"), "frontends.numpy_api.random"),
        **dict.fromkeys(("batch", "filter", "flat_map", "stage", "unbatch"), "pipelines.options"),
        "attention": "frontends.numpy_api.attention",
        "State": "frontends.numpy_api.state",
        "parameters": "runtime.parameters",
        "quantize": "runtime.quantization",
        "pipeline": "pipelines.interface",
        "trace": "profiling.session",
    }

    def __getattr__(name: str) -> object:
        if name not in _LATE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(
            name, getattr(_import_module(f".{_LATE[name]}", __name__), name)
        )

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LATE})


__version__ = "0.2.0"

# Not `filter`: `from timelane import *` would hide Python's own.
__all__ = [
    "Buffer",
    "Cancelled",
    "CommandBuffer",
    "CompileError",
    "Device",
    "DeviceClosed",
    "Error",
    "ExecutionError",
    "Fence",
    "InputError",
    "LoopError",
    "Module",
    "OutOfMemory",
    "Overloaded",
    "Pending",
    "Queue",
    "Semaphore",
    "Spec",
    "State",
    "arange",
    "asarray",
    "attention",
    "batch",
    "compile",
    "cond",
    "erf",
    "flat_map",
    "full",
    "host_call",
    "load",
    "normal",
    "parameters",
    "pipeline",
    "quantize",
    "scan",
    "stage",
    "trace",
    "unbatch",
    "uniform",
    "wait_any",
    "while_loop",
]

_register_old_names()
