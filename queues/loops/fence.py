"""Fences: the sets of timepoints that users wait for."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import Any, TypeAlias

from ...errors import ExecutionError, InputError
from ...support.checks import check_timeout
from ..timeline.base import Point, Points, Timeline, are_reached, first_failure
from ..timeline.counter import signal_from_host
from ..timeline.critical_section import run_locked
from ..timeline.explain import explain, timed_out
from .waiting import block_until_settled, until_settled


class Fence:
    """An immutable set of (semaphore, value) pairs, reached when all of them are.

    `Fence()` is empty, and so already reached. Safe from any thread and any event loop.
    """

    __slots__ = ("points",)

    def __init__(self) -> None:
        self.points: Points = ()

    @staticmethod
    def join(*fences: Waitable) -> Fence:
        """A fence that is reached when all of `fences` are. None is skipped."""
        return fence_of(*points_of(fences))

    @property
    def reached(self) -> bool:
        """Whether every member has reached its value. False for good once one has failed."""
        return are_reached(self.points)

    def signal(self) -> None:
        """Raise each member to its value. If any of them cannot be, none changes."""
        run_locked(signal_from_host, self.points)

    def fail(self, error: BaseException) -> None:
        """Fail each member with `error`. Values that were reached stay reached."""
        if not isinstance(error, BaseException):
            raise InputError(f"fail() takes an exception instance, but got {error!r}")

        def fail_each() -> None:
            for timeline, _ in self.points:
                timeline.fail(error)

        run_locked(fail_each)

    def __await__(self) -> Generator[Any, None, None]:
        return self.wait().__await__()

    async def wait(self, timeout: float | None = None) -> None:
        """Wait until the fence is reached; raise `ExecutionError` as soon as a member fails.

        A timeout (0 polls) or a cancellation ends this wait and changes nothing else.
        """
        seconds = check_timeout(timeout)
        if not self.reached:
            await until_settled((self.points,), seconds)
            _first_reached([self.points], timeout)

    def wait_blocking(self, timeout: float | None = None) -> None:
        """Like `wait`, but blocks the thread."""
        block_until_settled(self.points, check_timeout(timeout), "await fence")
        _first_reached([self.points], timeout)

    def explain(self) -> str:
        """Say what the fence waits for, and who is due to signal that."""
        return run_locked(explain, self.points) or "an empty fence: reached"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fence) and set(self.points) == set(other.points)

    def __hash__(self) -> int:
        return hash(frozenset(self.points))

    def __repr__(self) -> str:
        members = run_locked(lambda: [timeline.describe(value) for timeline, value in self.points])
        return f"<Fence {'; '.join(members) or 'reached'}>"


class HasFence:
    """Something that stands for its fence wherever one is waited on."""

    __slots__ = ()

    @property
    def fence(self) -> Fence:
        raise NotImplementedError


Waitable: TypeAlias = "Fence | HasFence | Sequence[Waitable] | None"


def fence_of(*points: Point) -> Fence:
    fence = Fence.__new__(Fence)
    fence.points = points
    return fence


def points_of(wait: Waitable) -> Points:
    """One point for each timeline that `wait` names, with the highest value."""
    if wait is None:
        return ()
    if isinstance(wait, Fence):
        return wait.points
    if isinstance(wait, HasFence):
        return wait.fence.points
    if isinstance(wait, list | tuple):
        highest: dict[Timeline, int] = {}
        for each in wait:
            for timeline, value in points_of(each):
                highest[timeline] = max(value, highest.get(timeline, 0))
        return tuple(highest.items())
    raise InputError(f"expected a Fence, a Pending, a list of them or None, {instead_got(wait)}")


def instead_got(item: object) -> str:
    """The end of the message for something that should have been a fence."""
    name = type(item).__name__
    hint = "; name a value with `semaphore.at(value)`" if name == "Semaphore" else ""
    return f"but got {name}{hint}"


def failed_through(root: BaseException) -> ExecutionError:
    error = ExecutionError(f"what this waited for failed with {root!r}")
    error.__cause__ = root
    return error


def _first_reached(choices: Sequence[Points], timeout: float | None) -> int:
    """The result of a wait that has ended."""
    for index, points in enumerate(choices):
        if are_reached(points):
            return index
    every = [point for points in choices for point in points]
    if (error := first_failure(every)) is not None:
        raise failed_through(error)
    raise run_locked(timed_out, timeout, every)


async def wait_any(*fences: Waitable, timeout: float | None = None) -> int:
    """Wait until one of `fences` is reached, and return its index: the lowest, if several are.

    Raises `ExecutionError` if one fails while none is reached.
    """
    if not fences:
        raise InputError("wait_any needs at least one fence")
    choices = [points_of(fence) for fence in fences]
    await until_settled(choices, check_timeout(timeout))
    return _first_reached(choices, timeout)
