"""Caches that only grow, such as a decoder's KV cache, and how forks share them.

A cache is stored row after row along its growing axis, in up to `MAX_SEGMENTS` segments. An append
writes past the end of the last one, so the old length is all that it takes to undo it. Of the forks
that share a segment, the first to append goes on in it, and the others begin segments of their own.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...queues.memory.allocator import Allocator, Memory
from ...queues.memory.budget import Budget
from ...queues.timeline.critical_section import requires_lock
from ...scheduler.ir.carry import MAX_SEGMENTS
from ...scheduler.ir.program import Array, DType
from .copies import Copy, Source
from .shares import Holdings, Shape, Share

SPARE_SHARES = 8
MIN_SHARED_ROWS = 8
"""Fewer rows than this are copied, which saves a segment for a longer common part."""


@requires_lock
class Segment(Share):
    """Some rows of all the variables of one cache."""

    __slots__ = ("memories", "row_bytes", "capacity", "is_appended", "touched", "_allocator")

    def __init__(self, allocator: Allocator, row_bytes: Sequence[int], capacity: int) -> None:
        super().__init__()
        self.memories: list[Memory] = [None] * len(row_bytes)
        self.row_bytes, self.capacity, self._allocator = row_bytes, capacity, allocator
        self.is_appended = False
        """Whether a call is under way that writes past its end."""
        self.touched = 0
        """The rows that may be resident."""

    def bytes_for(self, rows: int) -> int:
        return self._allocator.resident_bytes(self.row_bytes, rows, self.capacity)

    def counted_bytes(self, budget: Budget) -> int:
        """It first gives back the pages that no holder sees, where the system allows that."""
        rows = max(self.holders.values())
        if self.is_appended:  # The call has been charged for what it adds.
            return self.bytes_for(rows)
        if rows < self.touched:
            pairs = zip(self.memories, self.row_bytes, strict=True)
            if all(self._allocator.discard(memory, rows * size) for memory, size in pairs):
                self.touched = rows
        return self.bytes_for(self.touched)

    def is_free_after(self, rows: int, holder: Holdings) -> bool:
        """Whether nobody but `holder` sees or writes anything past these."""
        others = (seen for other, seen in self.holders.items() if other is not holder)
        return not self.is_appended and max(others, default=0) <= rows


class Piece(NamedTuple):
    segment: Segment
    rows: int


class Cache(NamedTuple):
    """Variables that grow together. Their `shapes` leave out the axis along which they do."""

    shapes: tuple[Shape, ...]
    pieces: tuple[Piece, ...]

    @property
    def length(self) -> int:
        return sum([piece.rows for piece in self.pieces])

    def cut(self, length: int) -> Cache:
        kept = []
        for segment, rows in self.pieces:
            if length > 0:
                kept.append(Piece(segment, min(rows, length)))
            length -= rows
        return Cache(self.shapes, tuple(kept))

    def read(self, allocator: Allocator, variable: int, dtype: DType) -> Array:
        """A copy on the host, with the growing axis first."""
        array = np.empty((self.length, *self.shapes[variable]), dtype)
        start = 0
        for segment, rows in self.pieces:
            piece = array[start : start + rows]
            piece[...] = allocator.download(segment.memories[variable], piece.shape, dtype)
            start += rows
        return array


class Append(NamedTuple):
    """What a call must do to add rows to a cache."""

    after: Cache
    copies: Sequence[Copy]
    nbytes: int
    """What it makes resident."""


def plan_append(
    before: Cache,
    given: Mapping[int, Source],
    row_bytes: Sequence[int],
    lengths: tuple[int, int],
    holder: Holdings,
) -> Append:
    """From the first of `lengths` to the second. What is `given` replaces a variable's old rows."""
    kept, copied, added = list(before.pieces), list[Piece](), lengths[1] - lengths[0]
    if given:
        kept, copied = [], kept
    elif kept:
        tail, rows = kept[-1]
        is_free = tail.is_free_after(rows, holder)
        if is_free and rows + added <= tail.capacity:
            after = Cache(before.shapes, (*kept[:-1], Piece(tail, rows + added)))
            return Append(after, (), tail.bytes_for(rows + added) - tail.bytes_for(rows))
        if len(tail.holders) == 1 or len(kept) == MAX_SEGMENTS or rows < MIN_SHARED_ROWS:
            copied = [kept.pop()]
    old_rows = lengths[0] - sum(piece.rows for piece in kept)
    rows, budget = old_rows + added, holder.budget
    capacity = _capacity(budget, row_bytes, rows)
    tail, copies = Segment(budget.allocator, row_bytes, capacity), []
    for variable, size in enumerate(row_bytes):
        held = [Source(each.segment.memories, variable, each.rows * size) for each in copied]
        sources = [given[variable]] if variable in given else held
        copies.append(Copy(tail.memories, variable, sources, old_rows * size, capacity * size))
    return Append(Cache(before.shapes, (*kept, Piece(tail, rows))), copies, tail.bytes_for(rows))


def _capacity(budget: Budget, row_bytes: Sequence[int], rows: int) -> int:
    """Where room to grow takes real memory, a segment gets only a share of what is free."""
    allocator, size = budget.allocator, max(sum(row_bytes), 1)
    capacity = max(rows, min(allocator.capacity_for(rows), budget.limit // size))
    roomy, tight = (allocator.resident_bytes(row_bytes, rows, each) for each in (capacity, rows))
    spare = max(budget.limit - budget.live - tight, 0) // SPARE_SHARES
    return capacity if roomy - tight <= spare else rows + spare // size
