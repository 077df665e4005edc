"""A mapping from integers that finds its lowest key quickly."""

import heapq
from typing import TypeVar

T = TypeVar("T")


class LowestFirst(dict[int, T]):
    """Add keys with `put`; remove them as from any dict."""

    __slots__ = ("_heap",)

    def __init__(self) -> None:
        self._heap: list[int] = []

    def put(self, key: int, item: T) -> None:
        # Removed keys stay in the heap until they reach its top, or outnumber the live ones.
        if len(self._heap) > 2 * len(self) + 16:
            self._heap = sorted(self)
        heapq.heappush(self._heap, key)
        self[key] = item

    def lowest(self) -> int:
        """The lowest key. There must be one."""
        heap = self._heap
        while heap[0] not in self:
            heapq.heappop(heap)
        return heap[0]
