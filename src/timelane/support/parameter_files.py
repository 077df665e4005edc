"""Parameters: weights that stay in a mapped file, outside the programs that use them.

A program's build is cached without them. So a pass may take views of a parameter, but what it makes
must not depend on the elements.
"""

import contextlib
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from ..errors import CompileError
from .disk_cache import make_root
from .platform.memory import page_out

Array = NDArray[Any]

MAPPED_FROM = 4 << 20
"""Less than this is not worth the file descriptor that a mapping holds."""


class ParameterFile(mmap.mmap):
    """An array that is made directly on it is a *tensor*. Tensors do not overlap."""

    names: dict[int, str]
    """Of its tensors, by their addresses."""
    _name: str | None
    _descriptor: int
    _stamp: tuple[int, int]

    @classmethod
    def of(cls, file: BinaryIO, name: str | None) -> "ParameterFile":
        """`name` is for messages. A file of Timelane's own, which nothing overwrites, has none."""
        mapping = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapping._name, mapping._descriptor = name, os.dup(file.fileno())
        weakref.finalize(mapping, os.close, mapping._descriptor)
        mapping._stamp = _stamp(mapping._descriptor)
        mapping.names = {}
        return mapping

    def check_unchanged(self) -> None:
        if self._name is not None and _stamp(self._descriptor) != self._stamp:
            raise CompileError(
                f"{self._name} has been overwritten since tl.parameters opened it: open it again"
            )

    def release(self, array: Array) -> None:
        low, high = byte_bounds(array)
        page_out(self, low - np.frombuffer(self, np.uint8).ctypes.data, high - low)


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def tensor_of(item: object) -> Array | None:
    """The whole tensor, if `item` is a parameter or a view of one."""
    while isinstance(item, np.ndarray):
        if isinstance(item.base, ParameterFile):
            return item
        item = item.base
    return None


def is_parameter(item: object) -> bool:
    return tensor_of(item) is not None


def _file_of(item: object) -> Any:
    return None if (tensor := tensor_of(item)) is None else tensor.base


def name_of(item: object) -> str | None:
    tensor: Any = tensor_of(item)
    return None if tensor is None else tensor.base.names.get(tensor.ctypes.data)


def check_unchanged(items: Iterable[object]) -> None:
    """Ask before parameters are read, as a file that was cut short would crash the process."""
    for file in set(map(_file_of, items)) - {None}:
        file.check_unchanged()


def release(array: Array) -> None:
    """Take a parameter out of resident memory. What is read again comes back by itself."""
    if (file := _file_of(array)) is not None:
        file.release(array)


def private_copy(array: Array) -> Array:
    """A contiguous copy. A large one is resident only as it is read."""
    return _copies([array])[0] if array.flags.c_contiguous else np.array(array, order="C")


def private_views(arrays: Sequence[Array]) -> list[Array]:
    """The same views of parameters, but of copies of their tensors."""
    tensors: list[Any] = list(map(tensor_of, arrays))
    distinct = {id(tensor): tensor for tensor in tensors}
    copies = dict(zip(distinct, _copies([*distinct.values()]), strict=True))
    views = []
    for array, tensor in zip(arrays, tensors, strict=True):
        memory, offset = _bytes_of(copies[id(tensor)]), array.ctypes.data - tensor.ctypes.data
        views.append(np.ndarray(array.shape, array.dtype, memory, offset, array.strides))
    return views


def _bytes_of(contiguous: Array) -> Array:
    return contiguous.reshape(-1).view(np.uint8)


def _copies(arrays: Sequence[Array]) -> list[Array]:
    """Of contiguous arrays. Unless they are small, they go in one file with no name."""
    is_large = sum(array.nbytes for array in arrays) >= MAPPED_FROM
    # The cache comes first because the system's temporary folder is often in memory.
    for folder in (make_root, tempfile.gettempdir) if is_large else ():
        with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder()) as copy:
            offsets = [_append(copy, _bytes_of(array)) for array in arrays]
            copy.flush()
            mapping = mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)
            placed = zip(arrays, offsets, strict=True)
            return [np.ndarray(each.shape, each.dtype, mapping, at) for each, at in placed]
    return [np.array(array) for array in arrays]


def _append(file: IO[bytes], data: Array) -> int:
    """Gives the offset of `data`."""
    file.write(bytes(-file.tell() % mmap.PAGESIZE))
    offset = file.tell()
    for start in range(0, len(data), MAPPED_FROM):
        file.write((part := data[start : start + MAPPED_FROM]).data)
        release(part)
    return offset
