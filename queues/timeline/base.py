"""What a fence can point at: a counter that only rises, or fails."""

from collections.abc import Sequence

from .callbacks import Callback, Notice

Point = tuple["Timeline", int]


class Timeline:
    """The base of semaphores and of submitted operations, each of which is a timeline of one step.

    Every method here expects the lock to be held.
    """

    __slots__ = ("_value", "_error", "__weakref__")

    _value: int
    _error: BaseException | None

    def _watch(self, value: int, callback: Callback) -> None:
        """Register `callback` for `value`, which has not settled yet."""
        raise NotImplementedError

    def _unwatch(self, value: int, callback: Callback) -> None:
        """Forget `callback`, if it is still registered."""
        raise NotImplementedError

    def _check_signal(self, value: int) -> None:
        """Raise unless the user may signal `value`."""
        raise NotImplementedError

    def _advance(self, value: int, notices: list[Notice]) -> None:
        """Rise to `value`, adding the callbacks that this sets off to `notices`."""
        raise NotImplementedError

    def _fail(self, error: BaseException, notices: list[Notice]) -> None:
        """Fail for good, adding the callbacks that this sets off to `notices`."""
        raise NotImplementedError

    def _describe(self, value: int) -> str:
        raise NotImplementedError

    def _needs(self, value: int) -> Sequence[Point] | None:
        """The points that must settle before `value` can, or None if nobody is due to signal it."""
        raise NotImplementedError

    def _needs_host(self) -> bool:
        """Whether it waits for memory that only a dealloca not yet submitted can give back."""
        return False

    def _needs_loop(self) -> object | None:
        """The waker of the event loop that has to run for this timeline to advance, if any."""
        return None


def settled(point: Point) -> bool:
    timeline, value = point
    return timeline._value >= value or timeline._error is not None
