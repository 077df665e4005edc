"""Idle blocks of a device's memory, kept for reuse."""

from functools import lru_cache

from ..timeline.critical_section import requires_lock
from .allocator import Allocator, Memory
from .blocks import ALIGNMENT

MAX_IDLE_BYTES = 1 << 30


@lru_cache(256)
def size_class(nbytes: int) -> int:
    """`nbytes` rounded up by at most a quarter, so that similar requests share blocks."""
    step = max(1 << max(nbytes.bit_length() - 3, 0), ALIGNMENT)
    return -(-nbytes // step) * step


@requires_lock
class BlockPool:
    """Blocks by pool number, size and allocator."""

    def __init__(self) -> None:
        self._idle: dict[tuple[int, int, Allocator], list[Memory]] = {}
        self.at_most = 0
        """The idle bytes, or more than that after an interruption."""

    def idle_bytes(self) -> int:
        self.at_most = sum(size * len(blocks) for (_, size, _), blocks in self._idle.items())
        return self.at_most

    def take(self, allocator: Allocator, pool: int, nbytes: int) -> Memory:
        key = (pool, size_class(nbytes), allocator)
        if blocks := self._idle.get(key):
            block = blocks.pop()
            self.at_most -= key[1]
            return block
        return allocator.allocate_block(key[1])

    def give(self, allocator: Allocator, pool: int, nbytes: int, block: Memory) -> None:
        """Let go of `block` first, so that an interruption can lose it but not give it twice."""
        key = (pool, size_class(nbytes), allocator)
        self.at_most += key[1]
        blocks = self._idle.pop(key, [])
        blocks.append(block)
        self._idle[key] = blocks
        if self.at_most > MAX_IDLE_BYTES:
            self.shrink(MAX_IDLE_BYTES)

    def shrink(self, nbytes: int) -> None:
        """Drop blocks, from the sizes idle for longest, until at most `nbytes` are left."""
        self.idle_bytes()
        for key, blocks in tuple(self._idle.items()):
            while blocks and self.at_most > nbytes:
                blocks.pop()
                self.at_most -= key[1]
            if not blocks:
                del self._idle[key]
