"""Taking memory from the system, and giving it back."""

import contextlib
import ctypes
import mmap
import sys

import numpy as np


def map_private(nbytes: int) -> mmap.mmap:
    """Zeros that are this process's own, or `MemoryError`."""
    try:
        if sys.platform == "win32":
            mapping = mmap.mmap(-1, nbytes)
        else:
            mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(str(error)) from None
    return mapping


def ask_for_pages(mapping: mmap.mmap, huge: bool, start: int, nbytes: int) -> None:
    """Huge ones or small ones, from the `start` of a page on. Only Linux heeds it."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # The kernel may be built without huge pages.
            mapping.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE, start, nbytes)


def discard_pages(mapping: mmap.mmap, offset: int) -> bool:
    """Free the whole pages of `map_private` memory from `offset` on. Only Linux does so at once."""
    start = offset + -offset % mmap.PAGESIZE
    if start >= len(mapping):
        return True
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # The process has locked its memory.
            mapping.madvise(mmap.MADV_DONTNEED, start)
            return True
    return False


def page_out(mapping: mmap.mmap, start: int = 0, nbytes: int | None = None) -> None:
    """Take a file's mapping out of resident memory. What is read again comes back by itself."""
    stop = len(mapping) if nbytes is None else start + nbytes
    start -= start % mmap.PAGESIZE
    if sys.platform == "win32":
        # That is what unlocking does to pages which are not locked.
        address = ctypes.c_void_p(np.frombuffer(mapping, np.uint8).ctypes.data + start)
        ctypes.windll.kernel32.VirtualUnlock(address, ctypes.c_size_t(stop - start))
    elif stop > start:
        with contextlib.suppress(OSError):  # The process has locked its memory.
            mapping.madvise(mmap.MADV_DONTNEED, start, stop - start)


def trim_heap() -> None:
    """Have the C library return the memory that has been freed, which glibc keeps for good."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
