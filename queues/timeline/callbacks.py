"""The lock that guards all queue state, and the running of callbacks outside it.

There is one lock because Python runs one thread at a time anyway, and because it makes changes
that span several semaphores atomic. It is never held while a callback or user code runs.
"""

import _thread
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable

Callback = Callable[[BaseException | None], object]
"""Told how a timepoint settled: with None if it was reached, else with the root error."""

Notice = tuple[Iterable[Callback], BaseException | None]

LOCK = threading.RLock()
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


class _Backlog:
    __slots__ = ("notices", "afterwards", "draining", "gathered")

    def __init__(self) -> None:
        self.notices: deque[Notice] = deque()
        self.afterwards: deque[Callable[[], object]] = deque()
        self.draining = False
        self.gathered: dict[Callable[[], object], None] | None = None


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.backlog = _Backlog()


_thread_state = _PerThread()


def deliver(notices: Iterable[Notice], afterwards: Callable[[], object] | None = None) -> None:
    """Run callbacks in order, then `afterwards` once all that they set off has run too.

    Called from inside a callback, this only adds to the thread's backlog. So a chain of dependent
    operations takes no stack, however long it is.
    """
    backlog = _thread_state.backlog
    waiting, later = backlog.notices, backlog.afterwards
    waiting.extend(notices)
    if afterwards is not None:
        later.append(afterwards)
    if backlog.draining:
        return
    raised: BaseException | None = None
    try:
        backlog.draining = True
        while waiting or later:
            if not waiting:
                later.popleft()()
                continue
            callbacks, error = waiting.popleft()
            for callback in callbacks:
                try:
                    callback(error)
                except BaseException as interruption:  # Ctrl-C must not strand the other waiters.
                    raised = raised or interruption
    finally:
        backlog.draining = False
    if raised is not None:
        raise raised


def catch_up() -> None:
    """Run this thread's backlog now. A thread must do so before it blocks."""
    backlog = _thread_state.backlog
    outer, backlog.draining = backlog.draining, False
    try:
        deliver(())
    finally:
        backlog.draining = outer
    stop_gathering()


def start_gathering() -> bool:
    """Hold back what this thread passes to `gather`. Returns False if it already does."""
    backlog = _thread_state.backlog
    if backlog.gathered is not None:
        return False
    backlog.gathered = {}
    return True


def gather(hand_over: Callable[[], object]) -> None:
    """Call `hand_over`: now, or once for many submissions if this thread is gathering them."""
    gathered = _thread_state.backlog.gathered
    if gathered is None:
        hand_over()
    else:
        gathered[hand_over] = None


def stop_gathering() -> None:
    backlog = _thread_state.backlog
    gathered, backlog.gathered = backlog.gathered, None
    for hand_over in gathered or ():
        hand_over()


def from_finalizer(
    action: Callable[[], object], finalizing: Callable[[], bool] = sys.is_finalizing
) -> None:
    """Run `action` for a `__del__`, which the collector may call in the middle of locked code.

    At exit it does nothing: a daemon thread may have been stopped for good with the lock.
    """
    if finalizing():
        return
    if LOCK._is_owned():  # type: ignore[attr-defined]
        _thread.start_new_thread(action, ())
    else:
        action()
