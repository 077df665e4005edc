"""The outside of a .tlm file: named arrays in a safetensors file, with a version and a checksum."""

import json
import os
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from ...errors import CompileError
from ...scheduler.ir.program import BFLOAT16, BYTE, Array
from ...support.platform.files import flush_to_disk, replace, set_mode
from ...support.progress import report
from .backing import CHUNK, copy_spans
from .header import Header, damaged

VERSION = 2
"""Version 2 added the operations `attention` and `from_bfloat16`, and a program's precision."""

# One key, because safetensors writes several in an order that changes from run to run.
_KEY = "timelane"


class Contents(NamedTuple):
    """The arrays of a file, which are read-only and independent of it. `name` is for messages."""

    name: str
    arrays: Mapping[str, Array]
    checksum: str


def dense(arrays: Mapping[str, Array]) -> dict[str, Array]:
    plain = {name: x.view(np.uint16) if x.dtype == BFLOAT16 else x for name, x in arrays.items()}
    return {name: np.asarray(array, order="C") for name, array in plain.items()}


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
        header = Header(file, name, "a saved module")
        try:
            label = header.metadata.get(_KEY)
            if label is None:
                raise CompileError(f"{name} is a safetensors file, but not a saved module")
            label = json.loads(label)
            self._check_version(label["version"])
            self._checksum, self.notes = label["checksum"], label["notes"]
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
            raise damaged(self._name, "its header makes no sense") from None
        self._entries = header.arrays()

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
