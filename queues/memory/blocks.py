"""Aligned blocks of the host's memory."""

import contextlib
import mmap

import numpy as np
from numpy.typing import NDArray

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
            root = _mapped(nbytes + alignment, "MADV_HUGEPAGE" if alignment == HUGE_PAGE else "")
        else:
            root = np.empty(nbytes + alignment, np.uint8)
        start = -root.ctypes.data % alignment
        self.bytes: Bytes = root[start : start + nbytes]
        self.address: int = root.ctypes.data + start


def untouched(nbytes: int) -> Bytes:
    """Memory that the system supplies a small page at a time, as it is first written."""
    return _mapped(max(nbytes, 1), "MADV_NOHUGEPAGE")


def _mapped(nbytes: int, advice: str) -> Bytes:
    try:
        mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(str(error)) from None
    if hasattr(mmap, advice):
        with contextlib.suppress(OSError):  # The kernel may be built without huge pages.
            mapping.madvise(getattr(mmap, advice))
    return np.frombuffer(mapping, np.uint8)
