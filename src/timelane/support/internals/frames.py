"""Reads the stacks of suspended coroutines and of other threads."""

import gc
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType, coroutine
from typing import Any

LONG_WAIT = 9
"""A thread whose wait ends only after this many seconds is as good as idle."""

_WRAPPERS = {"async_generator_asend", "async_generator_athrow", "coroutine_wrapper"}
_WAITS = {
    ("threading", "Condition.wait"),
    ("threading", "Thread.join"),
    ("concurrent.futures.thread", "_worker"),
    ("trio._core._thread_cache", "WorkerThread._work"),
    ("trio._threads", "_send_message_to_trio"),
}


def await_stack(awaited: Any) -> list[FrameType]:
    """The frames of a suspended coroutine and of all that it awaits, the outermost first."""
    frames: list[FrameType] = []
    while True:
        kind = type(awaited)
        if kind is CoroutineType:
            frame, awaited = awaited.cr_frame, awaited.cr_await
        elif kind is GeneratorType:
            frame, awaited = awaited.gi_frame, awaited.gi_yieldfrom
        elif kind is AsyncGeneratorType:
            frame, awaited = awaited.ag_frame, awaited.ag_await
        elif kind.__name__ in _WRAPPERS:  # Only the collector is told what these wrap.
            frame, awaited = None, gc.get_referents(awaited)[0]
        else:
            return frames
        if frame is not None:
            frames.append(frame)


def thread_frames() -> dict[int, FrameType]:
    """The innermost frame of each thread, by its `ident`."""
    return sys._current_frames()


def waits_for_work(frame: FrameType) -> bool:
    """Whether the thread with this innermost frame will do nothing until another one tells it."""
    place = frame.f_globals.get("__name__"), frame.f_code.co_qualname
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return place in _WAITS  # Without the GIL, it is not safe to read a running frame's locals.
    if place == ("threading", "Condition.wait"):
        names = frame.f_locals
        is_long = names["timeout"] is None or names["timeout"] >= LONG_WAIT
        return is_long and names.get("waiter") in names["self"]._waiters
    if place in (("threading", "Thread.join"), ("threading", "Thread._wait_for_tstate_lock")):
        names = frame.f_locals
        return names["timeout"] in (None, -1) and names["self"] in threading.enumerate()
    if place == ("concurrent.futures.thread", "_worker"):
        return "work_item" not in frame.f_locals and frame.f_locals["work_queue"].empty()
    if place == ("trio._core._thread_cache", "WorkerThread._work"):
        return frame.f_locals["self"]._job is None
    if place == ("trio._threads", "_send_message_to_trio"):
        return bool(frame.f_locals["message_to_trio"].queue.empty())
    return False


def holds() -> bool:
    @coroutine
    def pause() -> Any:
        yield

    async def values() -> AsyncIterator[None]:
        yield await pause()

    async def read() -> None:
        async for _ in values():
            pass

    def becomes_idle(ident: Callable[[], int | None]) -> Iterator[bool]:
        for _ in range(5000):
            time.sleep(0.001)
            yield waits_for_work(thread_frames()[ident() or 0])

    reader, event = read(), threading.Event()
    reader.send(None)
    names = [frame.f_code.co_name for frame in await_stack(reader)]
    reader.close()
    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(threading.current_thread).result()
        is_idle = any(becomes_idle(lambda: worker.ident))
        pool.submit(event.wait)
        is_waiting = any(becomes_idle(lambda: worker.ident))
        event.set()
    is_busy = not waits_for_work(sys._getframe())
    return names == ["read", "values", "pause"] and is_idle and is_waiting and is_busy
