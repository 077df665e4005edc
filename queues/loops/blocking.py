"""Putting a whole thread to sleep, without stranding what depended on that thread."""

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Protocol

from ...errors import LoopError
from ..timeline.base import Point
from ..timeline.callbacks import LOCK, catch_up
from ..timeline.explain import explain, upstream
from .wakers import running_waker


class _PerThread(threading.local):
    on_block: Callable[[int], None] | None = None
    """Set by a lane, which is told 1 as its thread blocks and -1 as it goes on."""


thread_state = _PerThread()


class Helper(Protocol):
    """Lanes without threads of their own, which work on the thread or loop of whoever waits."""

    def help(self, sleeper: "ThreadSleeper | None") -> None: ...


helpers: dict[int, weakref.ref[Helper]] = {}


class ThreadSleeper:
    """One blocking wait of one thread."""

    __slots__ = ("_bell", "woken")

    def __init__(self) -> None:
        self._bell = threading.Lock()
        self._bell.acquire()
        self.woken = False

    def wake(self, error: BaseException | None = None) -> None:
        with LOCK:
            if not self.woken:
                self.woken = True
                self._bell.release()

    def sleep(self, timeout: float | None) -> None:
        waker, on_block = running_waker(), thread_state.on_block
        was_blocked = waker is not None and waker.blocked
        try:
            if on_block is not None:
                on_block(1)
            if waker is not None:
                with LOCK:
                    waker.blocked = True
                waker.run_portable()
            catch_up()
            call_helpers(self)
            self._bell.acquire(timeout=-1 if timeout is None else timeout)
        finally:
            self.wake()
            if waker is not None:
                waker.blocked = was_blocked
                call_helpers(None)
            if on_block is not None:
                on_block(-1)


def call_helpers(sleeper: ThreadSleeper | None) -> None:
    if helpers:
        for ref in helpers.copy().values():
            if (helper := ref()) is not None:
                helper.help(sleeper)


def refuse_deadlock(points: Iterable[Point], timeout: float | None, instead: str) -> None:
    """Raise if this thread runs an event loop that `points` may need in order to settle.

    A value that nobody is due to signal may be one that a task on this loop would signal, so only a
    wait with a timeout may block on it.
    """
    waker = running_waker()
    if waker is None:
        return
    with LOCK:
        for point, needs in upstream(points):
            timeline = point[0]
            stranded = timeout is None and (needs is None or timeline._needs_host())
            if stranded or timeline._needs_loop() is waker:
                raise LoopError(
                    f"blocking here would stop the event loop that this wait depends on; "
                    f"use `{instead}` instead\n{explain([point])}"
                )
