"""Putting a whole thread to sleep, without stranding what depended on that thread."""

import threading
from collections.abc import Callable, Iterable

from ..errors import LoopError
from .callbacks import LOCK, catch_up
from .explain import explain, upstream
from .timeline import Point
from .wakers import running_waker


class _PerThread(threading.local):
    on_block: Callable[[int], None] | None = None
    """Set by a lane, which is told 1 as its thread blocks and -1 as it goes on."""


thread_state = _PerThread()

helpers: list[Callable[["ThreadSleeper"], None]] = []
"""Devices without threads of their own, which do their work on a thread that is about to block."""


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
            for helper in tuple(helpers):
                helper(self)
            self._bell.acquire(timeout=-1 if timeout is None else timeout)
        finally:
            if waker is not None:
                waker.blocked = was_blocked
            if on_block is not None:
                on_block(-1)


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
            if point[0]._needs_loop() is waker or (needs is None and timeout is None):
                raise LoopError(
                    f"blocking here would stop the event loop that this wait depends on; "
                    f"use `{instead}` instead\n{explain([point])}"
                )
