"""Putting a whole thread to sleep, without stranding what depended on that thread."""

import threading
import weakref
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import Protocol

from ...errors import LoopError
from ...support.platform.threads import wait_for_bell
from ..timeline.base import Point
from ..timeline.critical_section import after_unlock, requires_lock, run_locked
from ..timeline.explain import explain, upstream
from .current import running_waker
from .wakers import Waker


class _PerThread(threading.local):
    on_block: Callable[[bool], None] | None = None
    """Set by a lane, which is told under the lock whether its thread is blocked."""


this_thread = _PerThread()


class Helper(Protocol):
    """Lanes without threads of their own, which work on the thread or loop of whoever waits."""

    def help(self, sleeper: "ThreadSleeper | None") -> None: ...


helpers: dict[int, weakref.ref[Helper]] = {}


class ThreadSleeper:
    """One blocking wait of one thread."""

    __slots__ = ("woken", "timeout", "_bell")

    def __init__(self) -> None:
        self.woken = False
        self.timeout: float | None = None
        self._bell: SimpleQueue[None] = SimpleQueue()

    def wake(self, error: BaseException | None = None) -> None:
        after_unlock(self._ring)
        self.woken = True

    def _ring(self) -> None:
        self._bell.put(None)

    def sleep(self, timeout: float | None, recheck: Callable[[], object] = lambda: None) -> None:
        """`recheck` is called now and then if the thread is that of a loop which work needs."""
        waker, self.timeout = running_waker(), timeout
        outer = None if waker is None else waker.blocked_in
        try:
            run_locked(self._mark, waker, recheck, True)
            call_helpers(self)
            wait_for_bell(self._bell, timeout)
            run_locked(self._mark, waker, outer, False)
        except BaseException:
            run_locked(self._mark, waker, outer, False)
            raise
        if waker is not None:
            call_helpers(None)

    def _mark(
        self, waker: Waker | None, recheck: Callable[[], object] | None, asleep: bool
    ) -> None:
        if not asleep:
            self.woken = True
        if this_thread.on_block is not None:
            this_thread.on_block(asleep)
        if waker is not None:
            waker.blocked_in = recheck
            waker.stop_gathering()
            waker.check_dependents()


def call_helpers(sleeper: ThreadSleeper | None) -> None:
    if helpers:
        for ref in helpers.copy().values():
            if (helper := ref()) is not None:
                helper.help(sleeper)


@requires_lock
def deadlock_of(
    waker: Waker | None, points: Iterable[Point], is_timed: bool, instead: str
) -> LoopError | None:
    """The error for blocking the loop of `waker`, if `points` may need it.

    A value that nobody is due to signal may be one that a task on that loop would signal, so only a
    wait that ends by itself may block on it. `instead` names the awaitable form.
    """
    if waker is None:
        return None
    for point, needs in upstream(points):
        timeline = point[0]
        stranded = not is_timed and (needs is None or timeline.needs_host())
        if stranded or timeline.needs_loop() is waker:
            return LoopError(
                f"blocking here would stop the event loop that this wait depends on; "
                f"use `{instead}` instead\n{explain([point])}"
            )
    return None
