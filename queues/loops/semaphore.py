"""Timeline semaphores."""

import operator
from collections.abc import Generator
from typing import Any

from ...errors import InputError
from ..timeline.counter import Counter
from .fence import Fence, fence_of

MAX_VALUE = 2**64 - 1


def _check_value(value: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InputError(f"a semaphore value must be an integer, but got {value!r}") from None
    if not 0 <= number <= MAX_VALUE:
        raise InputError(f"a semaphore value must be from 0 to 2**64 - 1, but got {number}")
    return number


class Semaphore:
    """A counter that only rises, and that tasks, threads and queue operations can wait on.

    It belongs to no loop and no device, and is safe from any thread.
    """

    __slots__ = ("_counter", "__weakref__")

    def __init__(self, value: int = 0, name: str | None = None) -> None:
        self._counter = Counter(_check_value(value), name)

    @property
    def name(self) -> str | None:
        return self._counter.name

    @name.setter
    def name(self, name: str | None) -> None:
        self._counter.name = name

    @property
    def value(self) -> int:
        """The highest value reached. A failure leaves it as it was."""
        return self._counter.value

    def at(self, value: int) -> Fence:
        """The fence that is reached when this semaphore is at `value` or above."""
        return fence_of((self._counter, _check_value(value)))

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
        return self.at(self._counter.promised).__await__()

    def __repr__(self) -> str:
        return repr(self._counter)
