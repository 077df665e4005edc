"""Timelane: an async tensor runtime. `await module.invoke(...)` runs a model on native kernels."""

from pathlib import Path as _Path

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
from .frontends.numpy_api.control import cond, scan, while_loop
from .frontends.numpy_api.helpers import arange, asarray, full, host_call
from .frontends.numpy_api.random import normal, uniform
from .frontends.numpy_api.state import State
from .queues.loops.fence import Fence, wait_any
from .queues.loops.semaphore import Semaphore
from .queues.ops.buffer import Buffer
from .queues.ops.commands import CommandBuffer
from .queues.pending import Pending
from .queues.queue import Queue
from .runtime.devices import Device
from .runtime.loading import compile, load
from .runtime.module import Module
from .runtime.pipeline.interface import pipeline
from .runtime.pipeline.options import batch, flat_map, stage
from .runtime.pipeline.options import filter as filter
from .runtime.profiling.session import trace
from .runtime.saving.old_pickles import register_old_names as _register_old_names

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
    "batch",
    "compile",
    "cond",
    "flat_map",
    "full",
    "host_call",
    "load",
    "normal",
    "pipeline",
    "scan",
    "stage",
    "trace",
    "uniform",
    "wait_any",
    "while_loop",
]

_register_old_names()
