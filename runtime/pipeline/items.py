"""What travels through a pipeline, and the lines that it waits in."""

import copy
from collections import deque
from typing import Any

import numpy as np

SNAPSHOT_DEPTH = 4
"""How far into nested tuples, lists and dicts arrays are looked for."""

_HOLDERS = (np.ndarray, tuple, list, dict)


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


def snapshot(value: Any, depth: int = SNAPSHOT_DEPTH) -> tuple[Any, int]:
    """`value` with its arrays copied, and their size. What holds no array stays the same object."""
    if not isinstance(value, _HOLDERS):
        return value, 0
    if isinstance(value, np.ndarray):
        return value.copy(), value.nbytes
    parts = value.values() if isinstance(value, dict) else value
    if not depth or not any(issubclass(kind, _HOLDERS) for kind in set(map(type, parts))):
        return value, 0
    copies, sizes = zip(*(snapshot(part, depth - 1) for part in parts), strict=True)
    return (_refill(value, copies) if any(sizes) else value), sum(sizes)


def _refill(container: Any, parts: tuple[Any, ...]) -> Any:
    """A container of the same type that holds `parts`."""
    if isinstance(container, tuple):
        # Subclasses, such as named tuples, each have a constructor of their own.
        made = tuple.__new__(type(container), parts)
        if hasattr(container, "__dict__"):
            made.__dict__.update(container.__dict__)
        return made
    same = copy.copy(container)
    keys = container if isinstance(container, dict) else range(len(parts))
    for key, part in zip(keys, parts, strict=True):
        same[key] = part
    return same
