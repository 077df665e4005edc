"""Timeline semaphores."""

import operator
from collections.abc import Generator, Sequence
from itertools import islice
from typing import Any

from ...errors import ExecutionError, InputError
from ..fence import Fence, Watch, fence_of
from .base import Point, Timeline
from .callbacks import LOCK, Callback, Notice
from .explain import MAX_POINTS
from .lowest_first import LowestFirst

MAX_VALUE = 2**64 - 1


def _check_value(value: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InputError(f"a semaphore value must be an integer, but got {value!r}") from None
    if not 0 <= number <= MAX_VALUE:
        raise InputError(f"a semaphore value must be from 0 to 2**64 - 1, but got {number}")
    return number


class Semaphore(Timeline):
    """A counter that only rises, and that tasks, threads and queue operations can wait on.

    It belongs to no loop and no device, and is safe from any thread.
    """

    __slots__ = ("name", "_waiters", "_due", "_promised")

    def __init__(self, value: int = 0, name: str | None = None) -> None:
        self.name = name
        self._value = self._promised = _check_value(value)
        self._error = None
        self._waiters: LowestFirst[dict[Callback, None]] = LowestFirst()
        self._due: LowestFirst[Timeline] = LowestFirst()

    @property
    def value(self) -> int:
        """The highest value reached. A failure leaves it as it was."""
        return self._value

    def at(self, value: int) -> Fence:
        """The fence that is reached when this semaphore is at `value` or above."""
        return fence_of((self, _check_value(value)))

    def signal(self, value: int) -> None:
        """Rise to `value`, which must be above the current one, and wake all who waited for it."""
        self.at(value).signal()

    def fail(self, error: BaseException) -> None:
        """Fail every unmet wait, now and later. The first error stays."""
        self.at(0).fail(error)

    async def wait(self, value: int, timeout: float | None = None) -> None:
        """Wait for `value`, as `Fence.wait` does."""
        await self.at(value).wait(timeout)

    def __await__(self) -> Generator[Any, None, None]:
        """Wait until all the work submitted so far has signalled this semaphore."""
        return self.at(self._promised).__await__()

    def __repr__(self) -> str:
        failure = "" if self._error is None else f", failed with {self._error!r}"
        return f"<{self._label()} at {self._value}{failure}>"

    def _label(self) -> str:
        return f"semaphore {id(self):#x}" if self.name is None else f"semaphore {self.name!r}"

    def _watch(self, value: int, callback: Callback) -> None:
        if (callbacks := self._waiters.get(value)) is None:
            self._waiters.put(value, {callback: None})
        else:
            callbacks[callback] = None

    def _unwatch(self, value: int, callback: Callback) -> None:
        if (callbacks := self._waiters.get(value)) is not None:
            callbacks.pop(callback, None)
            if not callbacks:
                del self._waiters[value]

    def _check_signal(self, value: int) -> None:
        if self._error is not None:
            raise ExecutionError(f"cannot signal {self!r}") from self._error
        self._check_ahead(value)

    def _check_ahead(self, value: int) -> None:
        if value <= self._value:
            raise InputError(
                f"cannot signal {value}: {self._label()} is already at {self._value}, "
                "and its value only rises"
            )

    def _advance(self, value: int, notices: list[Notice]) -> None:
        # Operations that finished early were held back by the lower values that are now passed.
        due = self._due
        while due and ((lowest := due.lowest()) <= value or due[lowest]._value):
            del due[lowest]
            value = max(value, lowest)
        self._value = value
        waiters = self._waiters
        while waiters and (lowest := waiters.lowest()) <= value:
            notices.append((waiters.pop(lowest), None))

    def _fail(self, error: BaseException, notices: list[Notice]) -> None:
        if self._error is None:
            self._error = error
            notices.extend((self._waiters[value], error) for value in sorted(self._waiters))
            self._waiters, self._due = LowestFirst(), LowestFirst()

    def _check_promise(self, value: int) -> None:
        """Raise unless an operation may be submitted to signal `value`."""
        self._check_ahead(value)
        if value in self._due:
            raise InputError(
                f"{self._due[value]._describe(1)} is already due to signal "
                f"{value} on {self._label()}"
            )

    def _promise(self, value: int, operation: Timeline) -> None:
        self._promised = max(self._promised, value)
        if self._error is None:
            self._due.put(value, operation)

    def _keep_promise(self, notices: list[Notice]) -> None:
        """Rise past the operations that have finished, in the order of their values."""
        if self._error is None:
            self._advance(self._value, notices)

    def _describe(self, value: int) -> str:
        return f"{self._label()} >= {value} (now {self._value})"

    def _needs(self, value: int) -> Sequence[Point] | None:
        with LOCK:
            due = self._due
            if value not in due:
                above = (key for key in due if key > value)
                return None if (key := min(above, default=None)) is None else [(self, key)]
            # Signals take effect in order, so the one before this is needed too.
            if value == due.lowest():
                return [(due[value], 1)]
            below = (key for key in islice(due, MAX_POINTS) if key < value)
            previous = value - 1 if value - 1 in due else max(below, default=due.lowest())
            return [(due[value], 1), (self, previous)]


class Milestone(Semaphore):
    """Reaches 1 once some operations are entirely over, whether or not they succeeded."""

    __slots__ = ("_causes",)

    def __init__(self, name: str, causes: Sequence[Point]) -> None:
        super().__init__(0, name)
        self._causes = causes

    def reach_after(self, earlier: Fence) -> None:
        """Reach 1 as soon as `earlier`, which is made of milestones, is reached."""
        with LOCK:
            if not earlier.reached:
                Watch(earlier, lambda _: self.reach())
                return
        self.reach()

    def reach(self) -> None:
        self._causes = ()
        if self._error is None and not self._value:
            fence_of((self, 1)).signal()

    def _describe(self, value: int) -> str:
        return str(self.name)

    def _needs(self, value: int) -> Sequence[Point] | None:
        return self._causes
