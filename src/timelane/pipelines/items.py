"""What travels through a pipeline, and the lines that it waits in."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

from ..queues.operation import Operation

DROPPED: Any = object()
"""What a filter gives for an item that it does not keep."""


class Item:
    """A value on its way from the source, a `flat_map` or a `batch` to the next of those, or to the
    consumer. One that has failed or been dropped travels on too, so that it leaves no gap.
    """

    __slots__ = (
        *("index", "source", "value", "error", "skips", "origins", "promise"),
        *("unreleased", "undone", "has_failed"),
    )

    index: int
    """Its place among the items of its window."""

    def __init__(self, source: Any, value: Any, origins: Sequence[Item] = ()) -> None:
        self.source = source
        """What `with_source` shows beside it."""
        self.value = value
        self.error: BaseException | None = None
        self.skips = False
        """Whether stages only pass it on. If it has no error, a filter has dropped it."""
        self.origins = origins
        """The item that it was cut from, or those that it was gathered from."""
        self.promise: Operation | None = None
        """The call that will give `value`, if it went on to the next module before that ended."""
        self.unreleased = self.undone = 1
        """Of it and the items cut from it: how many are in a window, and how many are not done."""
        self.has_failed = False
        """Whether it, or anything that came of it, has."""

    def fail(self, error: BaseException) -> None:
        if isinstance(error, StopIteration | StopAsyncIteration):
            # Raised as it is, it would end the consumer's loop as if all had gone well.
            cause, error = error, RuntimeError(f"a stage raised {type(error).__name__}")
            error.__cause__ = cause
        self.value, self.error, self.skips, self.has_failed = None, error, True, True


class Line:
    """Items that wait their turn: by their place in the window, or else as they arrive."""

    def __init__(self, ordered: bool) -> None:
        self.ready: deque[Item] = deque()
        self.arrivals = 0
        self._ordered = ordered
        self._early: dict[int, Item] = {}
        self._next = 0

    def add(self, item: Item) -> None:
        self.arrivals += 1
        if self._ordered and item.index != self._next:
            self._early[item.index] = item
            return
        self.ready.append(item)
        self._next += 1
        while self._next in self._early:
            self.ready.append(self._early.pop(self._next))
            self._next += 1

    def clear(self) -> None:
        self.ready.clear()
        self._early.clear()
