"""What travels through a pipeline, and the lines that it waits in."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..queues.operation import Operation
from .blame import Blame, Label, raisable

DROPPED: Any = object()
"""What a filter gives for an item that it does not keep."""


class Promise(NamedTuple):
    """A module's call that an item did not wait for before it went on to the next module."""

    call: Operation
    stage: str


class Item:
    """A value on its way from the source, a `flat_map`, a `batch` or an `unbatch` to the next of
    those, or to the consumer. One that has failed or been dropped travels on too, to leave no gap.
    """

    __slots__ = (
        *("index", "source", "value", "error", "skips", "origins", "members", "promises"),
        *("unreleased", "undone", "has_failed", "blame"),
    )

    index: int
    """Its place among the items of its window."""

    def __init__(
        self, source: Any, value: Any, origins: Sequence[Item] = (), members: Sequence[Item] = ()
    ) -> None:
        self.source = source
        """What `with_source` shows beside it."""
        self.value = value
        self.error: BaseException | None = None
        self.skips = False
        """Whether stages only pass it on. If it has no error, a filter has dropped it."""
        self.origins = origins
        """The item that it was cut from, or those that it was gathered from."""
        self.members = members
        """If it stands for a batch, the items that an `unbatch` would give."""
        self.promises: tuple[Promise, ...] = ()
        """The calls that will give `value`, or fields of it. Each waits for the one before it."""
        self.blame: Blame | None = None
        self.unreleased = self.undone = 1
        """Of it and the items cut from it: how many are in a window, and how many are not done."""
        self.has_failed = False
        """Whether it, or anything that came of it, has."""

    def labels(self) -> Iterator[Label]:
        """Those of the source items that its value came of."""
        for origin in self.origins:
            if origin.error is None:
                yield from origin.labels()

    def fail(self, error: BaseException, stage: str) -> None:
        error = raisable(error, "a stage")
        self.value, self.error, self.skips, self.has_failed = None, error, True, True
        self.blame = Blame(stage, [*{each.position: each for each in self.labels()}.values()])

    def fail_like(self, other: Item) -> None:
        """Carry on the error of an item that ends here."""
        self.error, self.blame, self.skips, self.has_failed = other.error, other.blame, True, True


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
