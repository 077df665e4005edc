"""Keeps the weights of a loaded file at hand, but out of resident memory.

Kernels read packed copies of most weights, while saving, pickling and inlining need the originals.
Those are mapped from a private copy of the file, which has no name. A mapping of the file itself
would crash the process as soon as someone truncated it, as `cp` does to its target.
"""

import contextlib
import mmap
import os
import tempfile
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import BinaryIO

import numpy as np

from ...queues.memory.blocks import ALIGNMENT
from ...scheduler.ir.program import BYTE, Array
from ...support.disk_cache import make_root
from ...support.parameter_files import MAPPED_FROM, ParameterFile
from ...support.platform.files import copy_some
from ...support.platform.memory import page_out, trim_heap
from ...support.progress import report

CHUNK = 64 << 20

Span = tuple[int, int]
"""Where some bytes start in a file, and how many they are."""


class _Mapping(mmap.mmap):
    pass


def copy_spans(file: BinaryIO, spans: Sequence[Span]) -> list[Array]:
    """Read-only bytes that no later change to `file` affects. Raises `EOFError` if it is short."""
    if sum(size for _, size in spans) >= MAPPED_FROM:
        # The cache comes first because the system's temporary folder is often in memory.
        for folder in (make_root, tempfile.gettempdir):
            with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder()) as copy:
                return _map(file, spans, copy.fileno())
    return [_read(file, *span) for span in spans]


def _map(file: BinaryIO, spans: Sequence[Span], copy: int) -> list[Array]:
    places = [0, *accumulate(size + -size % ALIGNMENT for _, size in spans)]
    os.ftruncate(copy, places[-1])
    for place, (start, size) in _runs(spans, places).items():
        os.lseek(copy, place, os.SEEK_SET)
        while size:
            report("reading weights")
            if not (count := copy_some(file, start, min(size, CHUNK), copy)):
                raise EOFError
            start, size = start + count, size - count
    mapping = _Mapping(copy, places[-1], access=mmap.ACCESS_READ)
    pairs = zip(spans, places, strict=False)
    return [np.ndarray(size, BYTE, mapping, place) for (_, size), place in pairs]


def _runs(spans: Sequence[Span], places: Sequence[int]) -> dict[int, Span]:
    """By their places in the copy. Spans that lie together there as in the file become one."""
    runs: dict[int, Span] = {}
    first = 0
    for (start, size), place in zip(spans, places, strict=False):
        if first not in runs or start - runs[first][0] != place - first:
            first = place
        runs[first] = start - (place - first), place - first + size
    return runs


def _read(file: BinaryIO, start: int, size: int) -> Array:
    array = np.empty(size, BYTE)
    file.seek(start)
    if file.readinto(array.data) < size:  # type: ignore[attr-defined]
        raise EOFError
    array.flags.writeable = False
    return array


def release_pages(weights: Iterable[object]) -> None:
    """Take mapped weights out of resident memory. What is read again comes back by itself."""
    mappings = set()
    for owner in weights:
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, _Mapping | ParameterFile):
            mappings.add(owner)
    for mapping in mappings:
        page_out(mapping)
    if mappings:
        trim_heap()  # Of the scratch memory of packing.
