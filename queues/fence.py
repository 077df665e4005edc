"""Fences: sets of timepoints, and the ways that the host waits for them."""

from __future__ import annotations

import numbers
import threading
from collections.abc import Generator, Iterable, Sequence
from typing import Any, TypeAlias

from ..errors import ExecutionError, InputError
from .loops.blocking import ThreadSleeper, call_helpers, refuse_deadlock
from .loops.wakers import current_waker
from .observers import AUDIENCE
from .timeline.base import Point, Timeline
from .timeline.callbacks import LOCK, Callback, Notice, deliver, from_finalizer
from .timeline.explain import TIMEOUT_POINTS, explain


class Fence:
    """An immutable set of (semaphore, value) pairs, reached when all of them are.

    `Fence()` is empty, and so already reached. Safe from any thread and any event loop.
    """

    __slots__ = ("_points",)

    def __init__(self) -> None:
        self._points: tuple[Point, ...] = ()

    @staticmethod
    def join(*fences: Waitable) -> Fence:
        """A fence that is reached when all of `fences` are. None is skipped."""
        highest: dict[Timeline, int] = {}
        for fence in fences:
            for timeline, value in as_fence(fence)._points:
                highest[timeline] = max(value, highest.get(timeline, 0))
        return fence_of(*highest.items())

    @property
    def reached(self) -> bool:
        """Whether every member has reached its value. False for good once one has failed."""
        for timeline, value in self._points:  # noqa: SIM110 (a generator costs 3x as much)
            if timeline._value < value:
                return False
        return True

    def signal(self) -> None:
        """Raise each member to its value. If any of them cannot be, none changes."""
        notices: list[Notice] = []
        with LOCK:
            for timeline, value in self._points:
                timeline._check_signal(value)
            for timeline, value in self._points:
                timeline._advance(value, notices)
            for observer in AUDIENCE.observers:
                observer.signalled(self._points)
        deliver(notices)

    def fail(self, error: BaseException) -> None:
        """Fail each member with `error`. Values that were reached stay reached."""
        if not isinstance(error, BaseException):
            raise InputError(f"fail() takes an exception instance, but got {error!r}")
        notices: list[Notice] = []
        with LOCK:
            for timeline, _ in self._points:
                timeline._fail(error, notices)
        deliver(notices)

    def __await__(self) -> Generator[Any, None, None]:
        return self.wait().__await__()

    async def wait(self, timeout: float | None = None) -> None:
        """Wait until the fence is reached; raise `ExecutionError` as soon as a member fails.

        A timeout (0 polls) or a cancellation ends this wait and changes nothing else.
        """
        await until_settled((self,), timeout)
        self._conclude(timeout)

    def wait_blocking(self, timeout: float | None = None) -> None:
        """Like `wait`, but blocks the thread."""
        block_until_settled(self, timeout, "await fence")
        self._conclude(timeout)

    def explain(self) -> str:
        """Say what the fence waits for, and who is due to signal that."""
        return explain(self._points) or "an empty fence: reached"

    def _failure(self) -> BaseException | None:
        for timeline, value in self._points:
            if timeline._error is not None and timeline._value < value:
                return timeline._error
        return None

    def _conclude(self, timeout: float | None) -> None:
        if not self.reached:
            if (error := self._failure()) is not None:
                raise failed_through(error)
            raise timed_out(timeout, self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fence) and set(self._points) == set(other._points)

    def __hash__(self) -> int:
        return hash(frozenset(self._points))

    def __repr__(self) -> str:
        with LOCK:
            return f"<Fence {'; '.join(t._describe(v) for t, v in self._points) or 'reached'}>"


class HasFence:
    """Something that stands for its fence wherever one is waited on."""

    __slots__ = ()

    @property
    def fence(self) -> Fence:
        raise NotImplementedError


Waitable: TypeAlias = "Fence | HasFence | Sequence[Waitable] | None"

REACHED = Fence()


def fence_of(*points: Point) -> Fence:
    fence = Fence.__new__(Fence)
    fence._points = points
    return fence


def as_fence(wait: Waitable) -> Fence:
    if wait is None:
        return REACHED
    if isinstance(wait, Fence):
        return wait
    if isinstance(wait, HasFence):
        return wait.fence
    if isinstance(wait, list | tuple):
        return Fence.join(*wait)
    hint = "; name a value with `semaphore.at(value)`" if isinstance(wait, Timeline) else ""
    raise InputError(
        f"expected a Fence, a Pending, a list of them or None, but got {type(wait).__name__}{hint}"
    )


def failed_through(root: BaseException) -> ExecutionError:
    error = ExecutionError(f"what this waited for failed with {root!r}")
    error.__cause__ = root
    return error


def timed_out(timeout: float | None, fence: Fence) -> TimeoutError:
    text = explain(fence._points, TIMEOUT_POINTS)
    return TimeoutError(f"timed out after {timeout} s waiting for:\n{text}")


def check_timeout(timeout: float | None) -> float | None:
    """`timeout` as seconds that every timer accepts. One that is already over polls."""
    if timeout is None:
        return None
    if not isinstance(timeout, numbers.Real) or timeout != timeout:
        raise InputError(f"timeout must be a number of seconds or None, but got {timeout!r}")
    return None if timeout >= threading.TIMEOUT_MAX else max(float(timeout), 0.0)


class Watch:
    """Calls back once, when a fence is reached or as soon as one of its members fails."""

    __slots__ = ("_points", "_callback", "_unmet")

    def __init__(self, fence: Fence, callback: Callback) -> None:
        """Register. The lock must be held, and `fence` must not have settled."""
        self._points = [point for point in fence._points if point[0]._value < point[1]]
        self._callback: Callback | None = callback
        self._unmet = len(self._points)
        for timeline, value in self._points:
            timeline._watch(value, self)

    def __call__(self, error: BaseException | None) -> None:
        with LOCK:
            self._unmet -= 1
            callback = self._callback
            if callback is None or (self._unmet and error is None):
                return
            self.close()
        callback(error)

    def close(self) -> None:
        """Leave nothing registered."""
        if self._callback is not None:
            with LOCK:
                self._callback = None
                if self._unmet:
                    for timeline, value in self._points:
                        timeline._unwatch(value, self)


def _any_settled(fences: Iterable[Fence]) -> bool:
    for fence in fences:  # noqa: SIM110
        if fence.reached or fence._failure() is not None:
            return True
    return False


async def until_settled(fences: Sequence[Fence], timeout: float | None) -> None:
    """Suspend until one of `fences` is reached or fails, or `timeout` has passed."""
    timeout = check_timeout(timeout)
    with LOCK:
        if _any_settled(fences) or timeout == 0:
            return
        sleeper = current_waker().sleeper()
        watches = [Watch(fence, sleeper.wake) for fence in fences]
    try:
        call_helpers(None)
        await sleeper.sleep(timeout)
    finally:
        for watch in watches:
            if watch._callback is not None:  # The collector ends the tasks of a dead loop.
                from_finalizer(watch.close)


def block_until_settled(
    fence: Fence, timeout: float | None, instead: str, expiry: float | None = None
) -> None:
    """The blocking form of `until_settled`. `instead` names the awaitable one, for errors.

    `expiry` is the time after which the fence will fail by itself, if there is one.
    """
    timeout = check_timeout(timeout)
    with LOCK:
        if _any_settled((fence,)) or timeout == 0:
            return
        refuse_deadlock(fence._points, expiry if timeout is None else timeout, instead)
        sleeper = ThreadSleeper()
        watch = Watch(fence, sleeper.wake)
    try:
        sleeper.sleep(timeout)
    finally:
        watch.close()


async def wait_any(*fences: Waitable, timeout: float | None = None) -> int:
    """Wait until one of `fences` is reached, and return its index: the lowest, if several are.

    Raises `ExecutionError` if one fails while none is reached.
    """
    if not fences:
        raise InputError("wait_any needs at least one fence")
    choices = [as_fence(fence) for fence in fences]
    await until_settled(choices, timeout)
    for index, fence in enumerate(choices):
        if fence.reached:
            return index
    for fence in choices:
        if (error := fence._failure()) is not None:
            raise failed_through(error)
    raise timed_out(timeout, Fence.join(*choices))
