"""The allocator interface of a backend. Nothing above it looks inside a `Memory`."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ...errors import Error
from ..timeline.base import Point, Timeline
from ..timeline.critical_section import any_thread
from .blocks import Block, Bytes, discard_from, untouched

Memory = Any
"""A backend's handle on one allocation, which lives as long as the handle does."""

Array = NDArray[Any]
DType = np.dtype[Any]

MIN_CAPACITY = 1024
GROWTH = 4
"""On the host, a full tensor gets room for so many times its rows, which costs only addresses."""


class Allocator(Protocol):
    """Any thread may call it, even under the lock, and only `download` ever waits.

    A device that runs by itself may put off all else until its queue gets there. If it then has no
    room, the work that needs the memory fails. Others raise `MemoryError` at once.
    """

    shares_host_memory: bool
    """Whether a C-contiguous array is a `Memory` as it is, so that transfers cost nothing."""

    def allocate(self, shape: Sequence[int], dtype: DType) -> Memory:
        """Allocate an output, which the caller will own."""

    def allocate_block(self, nbytes: int) -> Memory:
        """Allocate a block for the pool, which will reuse it."""

    def capacity_for(self, rows: int) -> int:
        """How many rows to reserve for a tensor that has these, and grows."""

    def reserve(self, nbytes: int) -> Memory:
        """Room for a tensor to grow in."""

    def resident_bytes(self, row_bytes: Sequence[int], rows: int, capacity: int) -> int:
        """What tensors with room for `capacity` really take, once so many rows are written."""

    def discard(self, memory: Memory, offset: int) -> bool:
        """Give back the whole pages of reserved memory from `offset` on, if that is possible."""

    def trim(self) -> None:
        """Under the lock: give the system what is left of memory that has been dropped."""

    def upload(self, array: Array) -> Memory:
        """Memory that holds a C-contiguous array. It may be that array, or read it later."""

    def read_back(self, tensor: DeviceTensor, read: ReadBack) -> None:
        """Under the lock: have a copy delivered, as the work so far leaves the tensor."""

    def download(self, memory: Memory, shape: tuple[int, ...], dtype: DType) -> Array:
        """The tensor at the start of `memory`. It may be a view of that memory."""

    def zero(self, memory: Memory, offset: int, nbytes: int) -> None: ...

    def copy(
        self, source: Memory, start: int, target: Memory, offset: int, nbytes: int
    ) -> None: ...


class DeviceTensor(NamedTuple):
    """A result that has stayed on its device. Nothing writes to it."""

    allocator: Allocator
    memory: Memory
    shape: tuple[int, ...]
    dtype: DType
    copy: Array | None = None
    """On the host, if it has been read back."""

    def on_host(self) -> Array:
        if self.copy is not None:
            return self.copy
        return self.allocator.download(self.memory, self.shape, self.dtype)


class ReadBack(Timeline):
    """Is reached when a tensor has come from its device to the host."""

    __slots__ = ("array", "_maker")

    def __init__(self, maker: Timeline | None = None) -> None:
        """With a `maker`, it waits for that to `start` it."""
        super().__init__()
        self.array: Array | None = None
        self._maker = maker

    @property
    def is_settled(self) -> bool:
        return self.value == 1 or self.error is not None

    def start(self, tensor: DeviceTensor) -> None:
        """Safe to repeat."""
        if self._maker is not None:
            try:
                tensor.allocator.read_back(tensor, self)
            except Error as error:
                self.fail(error)
            self._maker = None

    def deliver(self, array: Array) -> None:
        if not self.is_settled:
            self.array = array
            self.rise(1)

    def fail(self, error: BaseException) -> None:
        super().fail(error)
        self._maker = None

    @any_thread
    def result(self) -> Array:
        if self.error is not None:
            raise self.error
        assert self.array is not None
        return self.array

    def describe(self, value: int) -> str:
        return "the copy of a tensor to the host"

    def needs(self, value: int) -> Sequence[Point] | None:
        return [] if self._maker is None else [(self._maker, 1)]

    def is_active(self) -> bool:
        return self._maker is None


def bytes_of(array: Array) -> Bytes:
    """A flat view of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8)


class HostAllocator:
    """For backends whose kernels run in this process. A `Memory` is a C-contiguous array."""

    shares_host_memory = True
    allocate: Any = staticmethod(np.empty)
    reserve = staticmethod(untouched)
    discard = staticmethod(discard_from)

    def allocate_block(self, nbytes: int) -> Array:
        return Block(nbytes).bytes

    def capacity_for(self, rows: int) -> int:
        return max(GROWTH * rows, MIN_CAPACITY)

    def resident_bytes(self, row_bytes: Sequence[int], rows: int, capacity: int) -> int:
        page = mmap.PAGESIZE
        return sum([-(-rows * size // page) for size in row_bytes]) * page

    def trim(self) -> None:
        """Large blocks are mapped, and so go back as they are dropped."""

    def upload(self, array: Array) -> Array:
        return array

    def read_back(self, tensor: DeviceTensor, read: ReadBack) -> None:
        read.deliver(np.array(tensor.on_host()))

    def download(self, memory: Array, shape: tuple[int, ...], dtype: DType) -> Array:
        if memory.dtype is dtype and memory.shape == shape:
            return memory
        return np.ndarray(shape, dtype, memory)

    def zero(self, memory: Array, offset: int, nbytes: int) -> None:
        bytes_of(memory)[offset : offset + nbytes] = 0

    def copy(self, source: Array, start: int, target: Array, offset: int, nbytes: int) -> None:
        bytes_of(target)[offset : offset + nbytes] = bytes_of(source)[start : start + nbytes]


HOST: Allocator = HostAllocator()
