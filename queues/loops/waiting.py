"""How a task or a thread waits for points."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextvars import ContextVar
from functools import partial
from types import coroutine
from typing import Any, Protocol

from ..timeline.base import Point, Points, Timeline, Watcher
from ..timeline.critical_section import from_finalizer, requires_lock, run_locked
from .blocking import ThreadSleeper, call_helpers, deadlock_of, helpers
from .current import no_loop, running_waker
from .wakers import Sleeper, Waker


class Waiter(Protocol):
    """A host call. Closing its device and sharing out memory need to know what it waits for."""

    def is_running(self) -> bool: ...

    def add_wait(self, wait: Wait) -> None:
        """Raises if it may not wait any more."""

    def remove_wait(self, wait: Wait) -> None: ...


inside_host_call: ContextVar[Waiter | None] = ContextVar("timelane_host_call", default=None)


@requires_lock
class Wait:
    """Wakes a sleeper when one of `choices` is wholly reached, or when any point fails."""

    __slots__ = ("choices", "is_timed", "refusal", "is_open", "_sleeper", "_unmet", "_waiter")

    def __init__(self, choices: Sequence[Points], sleeper: Sleeper, is_timed: bool) -> None:
        self.choices = choices
        self.is_timed = is_timed
        self.refusal: BaseException | None = None
        """What the waiter is to raise, if the wait was broken off."""
        self.is_open = False
        self._sleeper = sleeper
        self._unmet: list[list[Point]] = []
        self._waiter = inside_host_call.get()

    def open(self) -> bool:
        """Register, and return True, unless there is nothing to wait for."""
        for points in self.choices:
            unmet = []
            for point in points:
                if point[0].value < point[1]:
                    if point[0].error is not None:
                        return False
                    unmet.append(point)
            if not unmet:
                return False
            self._unmet.append(unmet)
        self.is_open = True
        if self._waiter is not None:
            self._waiter.add_wait(self)
        for unmet in self._unmet:
            for timeline, value in unmet:
                timeline.watch(value, self)
        return True

    def __call__(self, error: BaseException | None) -> None:
        for unmet in self._unmet:
            while unmet and unmet[-1][0].value >= unmet[-1][1]:
                unmet.pop()
            if error is not None or not unmet:
                self._sleeper.wake()
                self.close()
                return

    def break_off(self, refusal: BaseException) -> None:
        if self.is_open:
            self.refusal = refusal
            self._sleeper.wake()
            self.close()

    def close(self) -> None:
        """Leave nothing registered."""
        for unmet in self._unmet:
            for timeline, value in unmet:
                timeline.unwatch(value, self)
        if self._waiter is not None:
            self._waiter.remove_wait(self)
        self.is_open = False


@coroutine
def until_settled(choices: Sequence[Points], timeout: float | None) -> Generator[Any, None, None]:
    """Suspend until a `Wait` would end or `timeout` has passed."""
    if timeout == 0:
        return
    sleeper = (running_waker() or no_loop()).sleeper()
    wait = Wait(choices, sleeper, timeout is not None)
    try:
        if not run_locked(wait.open):
            return
        if helpers:
            call_helpers(None)
        yield from sleeper.sleep(timeout)
    finally:
        if wait.is_open:  # The collector ends the tasks of a dead loop.
            from_finalizer(wait.close)
    if wait.refusal is not None:
        raise wait.refusal


@coroutine
def until_ended(timeline: Timeline, waker: Waker) -> Generator[Any, None, None]:
    """`until_settled` for the end of one operation, which can be watched directly."""
    if inside_host_call.get() is not None:
        yield from until_settled((((timeline, 1),),), None)
        return
    sleeper = waker.sleeper()
    try:
        if run_locked(_watch_unless_settled, timeline, sleeper.wake):
            if helpers:
                call_helpers(None)
            yield from sleeper.sleep(None)
    except BaseException:
        from_finalizer(partial(timeline.unwatch, 1, sleeper.wake))
        raise


def _watch_unless_settled(timeline: Timeline, watcher: Watcher) -> bool:
    if timeline.value or timeline.error is not None:
        return False
    timeline.watch(1, watcher)
    return True


def block_until_settled(
    points: Points, timeout: float | None, instead: str, expires: bool = False
) -> None:
    """The blocking form of `until_settled`. `instead` names the awaitable one, for errors.

    With `expires`, the points will fail by themselves in time.
    """
    if timeout == 0:
        return
    waker = running_waker()

    def open_wait() -> bool:
        if error := deadlock_of(waker, points, expires or timeout is not None, instead):
            raise error
        return wait.open()

    def recheck() -> None:
        if wait.is_open and (error := deadlock_of(waker, points, True, instead)):
            wait.break_off(error)

    sleeper = ThreadSleeper()
    wait = Wait((points,), sleeper, timeout is not None)
    try:
        if run_locked(open_wait):
            sleeper.sleep(timeout, recheck)
    finally:
        if wait.is_open:
            run_locked(wait.close)
    if wait.refusal is not None:
        raise wait.refusal
