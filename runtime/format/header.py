"""The header of a safetensors file.

The safetensors package does not read these files here, because it copies each array while holding
the GIL.
"""

import json
import math
import os
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

from ...errors import CompileError
from ...scheduler.ir.program import DTYPES, MAX_RANK, DType
from .backing import Span

MAX_HEADER_BYTES = 100_000_000
"""The limit of safetensors itself."""
STORED_DTYPES = {name.upper(): dtype for name, dtype in DTYPES.items()}


class Listed(NamedTuple):
    """An array that a header lists."""

    span: Span
    dtype: DType
    shape: tuple[int, ...]


def damaged(name: str, reason: str) -> CompileError:
    return CompileError(f"{name} is damaged: {reason}")


def is_container(start: bytes) -> bool:
    """Whether a file that begins with `start` is in the safetensors format."""
    return start[4:9] == b"\0\0\0\0{"


class Header:
    """`name` names the file in messages, and `kind` says what it should be."""

    def __init__(self, file: BinaryIO, name: str, kind: str) -> None:
        self._name, self._size = name, os.fstat(file.fileno()).st_size
        file.seek(0)
        start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise CompileError(f"{name} is a Git LFS pointer: run `git lfs pull`")
        length = int.from_bytes(start[:8], "little")
        if not is_container(start) or length > MAX_HEADER_BYTES:
            raise CompileError(f"{name} is damaged, or is not {kind}")
        self._start = 8 + length
        if self._start > self._size:
            raise damaged(name, f"it has {self._size} bytes, which is less than its header")
        file.seek(8)
        try:
            self._entries = json.loads(file.read(length).decode())
        except (ValueError, RecursionError):
            raise damaged(name, "its header is not JSON") from None
        self.metadata: Any = self._entries.pop("__metadata__", {})

    def arrays(self, dtypes: Mapping[str, DType] = STORED_DTYPES) -> dict[str, Listed]:
        """They are checked to fill the rest of the file."""
        listed = {}
        for name in self._entries:
            try:
                listed[name] = self._listed(name, dtypes)
            except (KeyError, TypeError, ValueError):
                problem = f"its header makes no sense of the shape and place of {name:.200}"
                raise damaged(self._name, problem) from None
        end = self._start
        for first, count in sorted(each.span for each in listed.values()):
            if first != end:
                raise damaged(self._name, "its arrays overlap or leave a gap")
            end += count
        if end != self._size:
            raise damaged(self._name, f"it has {self._size} bytes, but should have {end}")
        return listed

    def _listed(self, name: str, dtypes: Mapping[str, DType]) -> Listed:
        entry = self._entries[name]
        if (dtype := dtypes.get(entry["dtype"])) is None:
            raise CompileError(
                f"{self._name} is damaged or unsupported: {name} has the dtype {entry['dtype']}"
            )
        shape, (first, stop) = tuple(entry["shape"]), entry["data_offsets"]
        are_counts = all(type(n) is int and n >= 0 for n in (*shape, first, stop))
        if len(shape) > MAX_RANK or not are_counts:
            raise ValueError
        # NumPy limits the other sizes even of an array that is empty.
        room = math.prod(max(size, 1) for size in shape) * dtype.itemsize
        if room >= 2**63 or math.prod(shape) * dtype.itemsize != stop - first:
            raise ValueError
        return Listed((self._start + first, stop - first), dtype, shape)
