"""Timelane: an async tensor runtime. `await module.invoke(...)` runs a model on native kernels."""

from .errors import (
    Cancelled,
    CompileError,
    DeviceClosed,
    Error,
    ExecutionError,
    InputError,
    OutOfMemory,
    Overloaded,
)
from .frontends.control import cond, scan, while_loop
from .frontends.helpers import arange, asarray, full, host_call
from .frontends.spec import Spec
from .frontends.state import State
from .queues.buffer import Buffer
from .queues.commands import CommandBuffer
from .queues.fence import Fence, wait_any
from .queues.pending import Pending
from .queues.queue import Queue
from .queues.semaphore import Semaphore
from .runtime.devices import Device
from .runtime.loading import compile, load
from .runtime.module import Module
from .runtime.pipeline.interface import pipeline, stage
from .runtime.tracing.session import trace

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
    "compile",
    "cond",
    "full",
    "host_call",
    "load",
    "pipeline",
    "scan",
    "stage",
    "trace",
    "wait_any",
    "while_loop",
]
