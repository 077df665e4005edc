"""The allocator interface of a backend. Nothing above it looks inside a `Memory`."""

import mmap
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .blocks import Block, Bytes, discard_from, untouched

Memory = Any
"""A backend's handle on one allocation, which lives as long as the handle does."""

Array = NDArray[Any]
DType = np.dtype[Any]


class Allocator(Protocol):
    """Any thread may call it. It raises `MemoryError` if the system has no more to give."""

    shares_host_memory: bool
    """Whether a C-contiguous array is a `Memory` as it is, so that transfers cost nothing."""
    page_bytes: int
    """Reserved memory becomes resident in pieces of this size, as it is written."""

    def allocate(self, shape: Sequence[int], dtype: DType) -> Memory:
        """Allocate an output, which the caller will own."""

    def allocate_block(self, nbytes: int) -> Memory:
        """Allocate a block for the pool, which will reuse it."""

    def reserve(self, nbytes: int) -> Memory:
        """Room for a tensor to grow in. Only the part that is written counts against the limit."""

    def discard(self, memory: Memory, offset: int) -> bool:
        """Give back the whole pages of reserved memory from `offset` on, if that is possible."""

    def upload(self, array: Array) -> Memory:
        """Memory that holds a C-contiguous array. It may be that array."""

    def download(self, memory: Memory, shape: tuple[int, ...], dtype: DType) -> Array:
        """The tensor at the start of `memory`. It may be a view of that memory."""

    def write(self, memory: Memory, offset: int, data: Bytes) -> None: ...

    def read(self, memory: Memory, offset: int, into: Bytes) -> None: ...

    def fill(self, memory: Memory, offset: int, nbytes: int, pattern: Bytes) -> None: ...

    def copy(
        self, source: Memory, start: int, target: Memory, offset: int, nbytes: int
    ) -> None: ...

    def map(self, memory: Memory) -> Bytes:
        """A view that stays in step with `memory`. Only the user's own buffers are mapped."""


class DeviceTensor(NamedTuple):
    """A result that has stayed on its device. Nothing writes to it."""

    allocator: Allocator
    memory: Memory
    shape: tuple[int, ...]
    dtype: DType


def bytes_of(array: Array) -> Bytes:
    """A flat view of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8)


class HostAllocator:
    """For backends whose kernels run in this process. A `Memory` is a C-contiguous array."""

    shares_host_memory = True
    allocate: Any = staticmethod(np.empty)
    map = staticmethod(bytes_of)
    page_bytes = mmap.PAGESIZE
    reserve = staticmethod(untouched)
    discard = staticmethod(discard_from)

    def allocate_block(self, nbytes: int) -> Array:
        return Block(nbytes).bytes

    def upload(self, array: Array) -> Array:
        return array

    def download(self, memory: Array, shape: tuple[int, ...], dtype: DType) -> Array:
        if memory.dtype is dtype and memory.shape == shape:
            return memory
        return np.ndarray(shape, dtype, memory)

    def write(self, memory: Array, offset: int, data: Bytes) -> None:
        bytes_of(memory)[offset : offset + data.size] = data

    def read(self, memory: Array, offset: int, into: Bytes) -> None:
        into[:] = bytes_of(memory)[offset : offset + into.size]

    def fill(self, memory: Array, offset: int, nbytes: int, pattern: Bytes) -> None:
        word = pattern.view(f"u{pattern.size}")
        bytes_of(memory)[offset : offset + nbytes].view(word.dtype).fill(word[0])

    def copy(self, source: Array, start: int, target: Array, offset: int, nbytes: int) -> None:
        self.write(target, offset, bytes_of(source)[start : start + nbytes])


HOST: Allocator = HostAllocator()
