"""Aligned blocks of memory, and a bounded cache of idle ones."""

import contextlib
import mmap
import sys

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 64
HUGE_PAGE = 2 << 20
MAPPED_FROM = 256 << 10
"""Blocks this large are mapped, so that dropping one returns it to the system at once."""

Bytes = NDArray[np.uint8]


class Block:
    __slots__ = ("bytes", "address", "_root", "_references")

    def __init__(self, nbytes: int) -> None:
        alignment = HUGE_PAGE if nbytes >= HUGE_PAGE else ALIGNMENT
        if nbytes >= MAPPED_FROM:
            try:
                mapping = mmap.mmap(-1, nbytes + alignment, flags=mmap.MAP_PRIVATE)
            except (OSError, OverflowError) as error:
                raise MemoryError(str(error)) from None
            if alignment == HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
                with contextlib.suppress(OSError):  # The kernel may be built without them.
                    mapping.madvise(mmap.MADV_HUGEPAGE)
            self._root = np.frombuffer(mapping, np.uint8)
        else:
            self._root = np.empty(nbytes + alignment, np.uint8)
        start = -self._root.ctypes.data % alignment
        self.bytes: Bytes = self._root[start : start + nbytes]
        self.address: int = self._root.ctypes.data + start
        self._references = sys.getrefcount(self._root)

    def is_viewed(self) -> bool:
        """Whether any NumPy view of the block is alive: each one refers to the root array."""
        return sys.getrefcount(self._root) > self._references


def size_class(nbytes: int) -> int:
    """`nbytes` rounded up by at most a quarter, so that similar requests share blocks."""
    step = max(1 << max(nbytes.bit_length() - 3, 0), ALIGNMENT)
    return -(-nbytes // step) * step


class BlockCache:
    """Idle blocks by pool and size. Hold the lock."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._idle: dict[tuple[int, int], list[Block]] = {}

    def take(self, pool: int, nbytes: int) -> Block:
        key = (pool, size_class(nbytes))
        blocks = self._idle.get(key)
        if blocks is None:
            return Block(key[1])
        self.nbytes -= key[1]
        if len(blocks) == 1:
            del self._idle[key]
        return blocks.pop()

    def give(self, pool: int, block: Block) -> None:
        """Keep `block` for reuse, unless a view still shows it: then it lives as long as that."""
        if not block.is_viewed():
            size = len(block.bytes)
            self._idle.setdefault((pool, size), []).append(block)
            self.nbytes += size

    def shrink(self, nbytes: int) -> None:
        """Drop blocks, from the sizes idle for longest, until at most `nbytes` are left."""
        while self.nbytes > nbytes:
            key = next(iter(self._idle))
            self.take(*key)
