"""The copies that give a call state of its own to write."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ...queues.memory.allocator import Allocator, Memory
from ...queues.ops.python_executor import Dispatch
from ...scheduler.ir.program import BYTE

CHUNK_BYTES = 2 << 20
"""Large copies run as workgroups of this size, so that they can be shared and cancelled."""
AT_ONCE_BYTES = 256 << 10
"""Copying this much takes no longer than handing it to a lane."""


class Source(NamedTuple):
    """The start of `memories[position]`, which need not be there until the copy is made."""

    memories: Sequence[Memory]
    position: int
    nbytes: int


class Copy(NamedTuple):
    """Puts new memory at `memories[position]`: its sources one after another, or else zeros."""

    memories: list[Memory]
    position: int
    sources: Sequence[Source]
    nbytes: int
    capacity: int | None = None
    """If it is to grow, the bytes to reserve."""

    def dispatches(self, allocator: Allocator) -> Iterator[Dispatch]:
        pieces = [(each.memories[each.position], each.nbytes) for each in self.sources]
        if self.capacity is None:
            target = allocator.allocate((self.nbytes,), BYTE)
        else:
            target = allocator.reserve(self.capacity)
        self.memories[self.position], offset = target, 0
        for source, nbytes in pieces or [(None, self.nbytes)]:
            if nbytes:
                run = partial(_copy_chunk, allocator, source, target, offset, nbytes)
                yield Dispatch("", -(-nbytes // CHUNK_BYTES), run)
            offset += nbytes


def _copy_chunk(
    allocator: Allocator, source: Memory, target: Memory, offset: int, nbytes: int, index: int
) -> None:
    start = index * CHUNK_BYTES
    size = min(nbytes - start, CHUNK_BYTES)
    if source is None:
        allocator.zero(target, offset + start, size)
    else:
        allocator.copy(source, start, target, offset + start, size)
