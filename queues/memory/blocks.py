"""Aligned blocks of the host's memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...support.platform.memory import ask_for_pages, discard_pages, map_private

ALIGNMENT = 64
HUGE_PAGE = 2 << 20
MAPPED_FROM = 256 << 10
"""Blocks this large are mapped, so that dropping one returns it to the system at once."""

Bytes = NDArray[np.uint8]


class Block:
    __slots__ = ("bytes", "address")

    def __init__(self, nbytes: int) -> None:
        alignment = HUGE_PAGE if nbytes >= HUGE_PAGE else ALIGNMENT
        if nbytes >= MAPPED_FROM:
            root = np.frombuffer(mapping := map_private(nbytes + alignment), np.uint8)
        else:
            root = np.empty(nbytes + alignment, np.uint8)
        start = -root.ctypes.data % alignment
        if alignment == HUGE_PAGE:  # Only whole ones: the last might be nearly all waste.
            whole = nbytes - nbytes % HUGE_PAGE
            ask_for_pages(mapping, True, start, whole)
            ask_for_pages(mapping, False, start + whole, len(mapping) - start - whole)
        self.bytes: Bytes = root[start : start + nbytes]
        self.address: int = root.ctypes.data + start


def untouched(nbytes: int) -> Bytes:
    """Memory that the system supplies a small page at a time, as it is first written."""
    mapping = map_private(max(nbytes, 1))
    ask_for_pages(mapping, False, 0, len(mapping))
    return np.frombuffer(mapping, np.uint8)


def discard_from(memory: Bytes, offset: int) -> bool:
    """Make the pages of `untouched` memory from `offset` on so again, if the system can."""
    view: Any = memory.base
    return discard_pages(view.obj, offset)
