"""The outside of a .tlm file: named arrays in a safetensors file, with a version and a checksum.

The safetensors package writes the file but does not read it, because its reader maps the file, and
copies each array while holding the GIL.
"""

import json
import math
import os
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from ...errors import CompileError
from ...scheduler.ir.program import BYTE, DTYPES, MAX_RANK, Array, DType
from ...support.platform.files import flush_to_disk, replace, set_mode
from ...support.progress import report
from .backing import CHUNK, Span, copy_spans

VERSION = 2
"""Version 2 added the operation `attention`, and a program's precision."""
MAX_HEADER_BYTES = 100_000_000
"""The limit of safetensors itself."""

# One key, because safetensors writes several in an order that changes from run to run.
_KEY = "timelane"
_DTYPES = {name.upper(): dtype for name, dtype in DTYPES.items()}


class Contents(NamedTuple):
    """The arrays of a file, which are read-only and independent of it. `name` is for messages."""

    name: str
    arrays: Mapping[str, Array]
    checksum: str


def damaged(name: str, reason: str) -> CompileError:
    return CompileError(f"{name} is damaged: {reason}")


def is_container(start: bytes) -> bool:
    """Whether a file that begins with `start` is in the safetensors format."""
    return start[4:9] == b"\0\0\0\0{"


def dense(arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {name: np.asarray(array, order="C") for name, array in arrays.items()}


def checksum(arrays: Mapping[str, Array], notes: Any) -> str:
    """It depends on the contents alone, and not on how the file lays them out."""
    state = xxhash.xxh3_128(json.dumps(notes, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        state.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        data = array.reshape(-1).view(BYTE)
        for start in range(0, len(data), CHUNK):
            report("checking weights")
            state.update(data[start : start + CHUNK].data)
    return state.hexdigest()


def write_container(path: Path, arrays: Mapping[str, Array], notes: Any = None) -> None:
    """Write `path` in place. `notes` is anything that JSON can hold."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    tensors = dense(arrays)
    label = {"version": VERSION, "checksum": checksum(tensors, notes), "notes": notes}
    try:
        save_file(tensors, path, {_KEY: json.dumps(label)})
    except SafetensorError as error:
        raise OSError(str(error)) from None


def replace_container(path: Path, arrays: Mapping[str, Array]) -> None:
    """Whatever happens, even a power cut, `path` is either what it was or the whole new file."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError(f"cannot save to {path}: it is not a regular file")
    temporary = target.with_name(f".timelane-{os.urandom(8).hex()}.part")
    try:
        temporary.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        mode = stat.S_IMODE((target if target.exists() else temporary).stat().st_mode)
        write_container(temporary, arrays)
        with temporary.open("r+b") as file:
            set_mode(temporary, mode)
            flush_to_disk(file)
        replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


class Container:
    """An open file whose header has been read and checked."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name = file, name
        size = os.fstat(file.fileno()).st_size
        header, start = self._read_header(size)
        try:
            label = header.pop("__metadata__", {}).get(_KEY)
            if label is None:
                raise CompileError(f"{name} is a safetensors file, but not a saved module")
            label = json.loads(label)
            self._check_version(label["version"])
            self._checksum, self.notes = label["checksum"], label["notes"]
            self._entries = {key: _entry(entry, start) for key, entry in header.items()}
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
            raise damaged(self._name, "its header makes no sense") from None
        end = start
        for first, count in sorted(span for span, _, _ in self._entries.values()):
            if first != end:
                raise damaged(self._name, "its arrays overlap or leave a gap")
            end += count
        if end != size:
            raise damaged(self._name, f"it has {size} bytes, but should have {end}")

    def _read_header(self, size: int) -> tuple[Any, int]:
        self._file.seek(0)
        start = self._file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise CompileError(f"{self._name} is a Git LFS pointer: run `git lfs pull`")
        length = int.from_bytes(start[:8], "little")
        if not is_container(start) or length > MAX_HEADER_BYTES:
            raise CompileError(f"{self._name} is damaged, or is not a saved module")
        if 8 + length > size:
            raise damaged(self._name, f"it has {size} bytes, which is less than its header")
        self._file.seek(8)
        try:
            return json.loads(self._file.read(length).decode()), 8 + length
        except (ValueError, RecursionError):
            raise damaged(self._name, "its header is not JSON") from None

    def _check_version(self, version: Any) -> None:
        if type(version) is not int or version < 1:
            raise ValueError
        if version > VERSION:
            raise CompileError(
                f"{self._name} has format version {version}, but this Timelane reads only up to "
                f"version {VERSION}: upgrade Timelane"
            )

    def read(self) -> Contents:
        try:
            parts = copy_spans(self._file, [span for span, _, _ in self._entries.values()])
        except EOFError:
            raise damaged(self._name, "it was cut short while it was being read") from None
        arrays = {
            key: part.view(dtype).reshape(shape)
            for (key, (_, dtype, shape)), part in zip(self._entries.items(), parts, strict=True)
        }
        if checksum(arrays, self.notes) != self._checksum:
            raise damaged(self._name, "its checksum does not match its contents")
        return Contents(self._name, arrays, self._checksum)


def _entry(entry: Any, start: int) -> tuple[Span, DType, tuple[int, ...]]:
    dtype, shape = _DTYPES[entry["dtype"]], tuple(entry["shape"])
    first, stop = entry["data_offsets"]
    if len(shape) > MAX_RANK or not all(type(n) is int and n >= 0 for n in (*shape, first, stop)):
        raise ValueError
    # NumPy limits the other sizes even of an array that is empty.
    room = math.prod(max(size, 1) for size in shape) * dtype.itemsize
    if room >= 2**63 or math.prod(shape) * dtype.itemsize != stop - first:
        raise ValueError
    return (start + first, stop - first), dtype, shape
