"""All that leans on another project's internals. Each module's `holds` checks its assumptions."""

import asyncio
import contextlib
import contextvars
import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from types import NoneType, coroutine
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

running_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop

current_task: Callable[[Any], asyncio.Task[Any] | None] = asyncio.current_task
if sys.version_info < (3, 12):  # There that is a Python function around this.
    current_task = asyncio.tasks._current_tasks.get  # type: ignore[attr-defined]


def cached_property(compute: Callable[[Any], T]) -> "functools.cached_property[T]":
    """functools' own, but with no lock. In Python 3.11 that is one lock for all instances, so one
    slow instance would hold up the others, and for good in a child that is forked meanwhile.
    """
    cached = functools.cached_property(compute)
    vars(cached)["lock"] = contextlib.nullcontext()
    return cached


def ownership_test(lock: Any) -> Callable[[], bool]:
    """A function that says whether the calling thread holds a `threading.RLock`."""
    test: Callable[[], bool] = lock._is_owned
    return test


def start_without_waiting(thread: threading.Thread) -> None:
    """`thread.start()`, but return before the thread has run. The collector may run finalizers on
    a thread as it starts, and those may need a lock that its starter holds.
    """
    thread._started.wait = bool  # type: ignore[attr-defined]
    thread.start()


def _starts_without_waiting() -> bool:
    thread = threading.Thread(target=int)
    waits: list[None] = []
    thread._started.wait = lambda: waits.append(None)  # type: ignore[attr-defined]
    thread.start()
    return bool(waits)


ARRAY_DATA_OFFSET = object.__basicsize__
"""NumPy's C ABI puts the address of the elements first in an array."""


def _array_layout_holds() -> bool:
    array = np.arange(3)[1:]
    return ctypes.c_size_t.from_address(id(array) + ARRAY_DATA_OFFSET).value == array.ctypes.data


class StandInFuture:
    """What an asyncio task takes for a future. `resume` runs the task there and then, which spares
    the handle and the turn of the loop that a real future costs.
    """

    __slots__ = ("_loop", "_asyncio_future_blocking", "_step", "_context", "result")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._step: Any = None
        self.result: Callable[[], object] = NoneType
        """What the task calls as it resumes."""

    def resume(self) -> None:
        """Call on the loop, outside any task. Only the first call does anything."""
        step, self._step = self._step, None
        if step is not None:
            self._context.run(step, self)

    @coroutine
    def sleep(self, timeout: float | None) -> Generator[Any, None, None]:
        self._asyncio_future_blocking = True
        if timeout is None:
            yield self
            return
        timer = self._loop.call_later(timeout, self.resume)
        try:
            yield self
        finally:
            timer.cancel()

    def add_done_callback(self, step: Any, *, context: contextvars.Context) -> None:
        self._step, self._context = step, context

    def done(self) -> bool:
        return self._step is None or self.result is not NoneType

    def cancel(self, msg: object = None) -> bool:
        if self.done():
            return False

        def result() -> None:
            raise asyncio.CancelledError(*(() if msg is None else (msg,)))

        self.result = result
        self._loop.call_soon(self.resume)
        return True


async def _stand_in_future_holds() -> bool:
    loop = asyncio.get_running_loop()
    resumed, cancelled = StandInFuture(loop), StandInFuture(loop)
    loop.call_soon(resumed.resume)
    await resumed.sleep(None)
    task = current_task(running_loop())
    if task is None or task is not asyncio.current_task():
        return False
    loop.call_soon(task.cancel)
    try:
        await cancelled.sleep(10)
    except asyncio.CancelledError:
        return True
    return False


def holds() -> bool:
    """Whether Python's threads and asyncio's futures are as this module takes them to be."""
    lock = threading.RLock()
    is_owned = ownership_test(lock)
    with lock, ThreadPoolExecutor(1) as other:
        return (
            is_owned()
            and not other.submit(is_owned).result()
            and _starts_without_waiting()
            and other.submit(asyncio.run, _stand_in_future_holds()).result()
        )


# Kernels would read wild addresses, so this one is not left to the tests.
if not _array_layout_holds():
    raise ImportError(f"Timelane does not know the layout of arrays in NumPy {np.__version__}")
