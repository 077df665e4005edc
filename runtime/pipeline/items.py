"""What travels through a pipeline, and the lines that it waits in."""

from collections import deque
from typing import Any


class Item:
    """One item of the source. A single stage owns it at any time."""

    __slots__ = ("index", "source", "value", "error", "nbytes")

    def __init__(self, index: int, source: Any, value: Any, nbytes: int) -> None:
        self.index = index
        self.source = source
        self.value = value
        self.error: BaseException | None = None
        self.nbytes = nbytes


class Line:
    """Items that wait their turn: by their place in the source, or else as they arrive."""

    def __init__(self, ordered: bool) -> None:
        self._ordered = ordered
        self._ready: deque[Item] = deque()
        self._early: dict[int, Item] = {}
        self._next = 0

    def add(self, item: Item) -> None:
        if not self._ordered:
            self._ready.append(item)
            return
        self._early[item.index] = item
        while self._next in self._early:
            self._ready.append(self._early.pop(self._next))
            self._next += 1

    def is_ready(self) -> bool:
        return bool(self._ready)

    def take(self) -> Item:
        return self._ready.popleft()

    def put_back(self, item: Item) -> None:
        self._ready.appendleft(item)

    def clear(self) -> None:
        self._ready.clear()
        self._early.clear()
