"""What an instance carries from one call to the next, and how that is moved."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ...queues.memory.allocator import Allocator, Memory, bytes_of
from ...queues.ops.python_executor import Dispatch
from ...scheduler.ir.program import Array, DType

MOVE_BYTES = 2 << 20
"""The most that one workgroup of a move copies."""
_ZERO = np.zeros(1, np.uint8)


class Layout(NamedTuple):
    """A tensor in memory that has room for `capacity` along its `axis`, if it has one."""

    shape: tuple[int, ...]
    dtype: DType
    axis: int | None = None
    capacity: int = 0

    @classmethod
    def exact(cls, shape: tuple[int, ...], dtype: DType, axis: int | None) -> "Layout":
        return cls(shape, dtype, axis, 0 if axis is None else shape[axis])

    @property
    def nbytes(self) -> int:
        """Of the contents. The rest of the room is never touched."""
        return math.prod(self.shape) * self.dtype.itemsize

    def runs(self) -> tuple[int, int, int]:
        """The contents as runs of bytes: their number, their length, and how far apart they are."""
        if self.axis is None:
            return 1, self.nbytes, self.nbytes
        row = math.prod(self.shape[self.axis + 1 :]) * self.dtype.itemsize
        return math.prod(self.shape[: self.axis]), self.shape[self.axis] * row, self.capacity * row


class Carried(NamedTuple):
    """The variables of one instance. An append shares memories with the value before it."""

    memories: Sequence[Memory]
    layouts: tuple[Layout, ...]
    nbytes: int


def read(allocator: Allocator, memory: Memory, layout: Layout) -> Array:
    """A copy on the host."""
    array = np.empty(layout.shape, layout.dtype)
    count, length, pitch = layout.runs()
    for number, run in enumerate(bytes_of(array).reshape(count, length)):
        allocator.read(memory, number * pitch, run)
    return array


class Move(NamedTuple):
    """Gives an argument new memory that holds its contents, or zeros if it has none yet."""

    position: int
    old: Layout | None
    new: Layout

    def waves(self, allocator: Allocator, arguments: list[Memory]) -> Iterator[list[Dispatch]]:
        source, (count, length, pitch) = arguments[self.position], self.new.runs()
        if pitch > length:
            target = allocator.reserve(count * pitch)
        else:
            target = allocator.allocate(self.new.shape, self.new.dtype)
        arguments[self.position] = target
        if count and length:
            together, pieces = max(MOVE_BYTES // length, 1), -(-length // MOVE_BYTES)
            run = partial(self._run, allocator, source, target, together, pieces)
            yield [Dispatch("", -(-count // together) * pieces, run)]

    def _run(
        self,
        allocator: Allocator,
        source: Memory,
        target: Memory,
        together: int,
        pieces: int,
        index: int,
    ) -> None:
        """One piece of each of `together` runs."""
        count, length, pitch = self.new.runs()
        first, start = index // pieces * together, index % pieces * MOVE_BYTES
        nbytes = min(length - start, MOVE_BYTES)
        for run in range(first, min(first + together, count)):
            if self.old is None:
                allocator.fill(target, run * pitch + start, nbytes, _ZERO)
            else:
                origin = run * self.old.runs()[2] + start
                allocator.copy(source, origin, target, run * pitch + start, nbytes)
