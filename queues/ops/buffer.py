"""Buffers: the user's handles on ranges of device memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ...errors import InputError
from ..loops.waiting import inside_host_call
from ..memory.blocks import Bytes
from ..memory.storage import BufferStorage
from ..operation import Access, Operation
from ..timeline.critical_section import run_locked


class Buffer:
    """A range of bytes from `queue.alloca`. It has contents between its alloca and its dealloca."""

    __slots__ = ("storage", "offset", "_nbytes", "writable", "_pinned")

    def __init__(
        self,
        storage: BufferStorage,
        offset: int,
        nbytes: int,
        writable: bool = True,
        pinned: Bytes | None = None,
    ) -> None:
        """`pinned` is the whole storage, in a buffer that is handed to a running dispatch."""
        self.storage = storage
        self.offset = offset
        self._nbytes = nbytes
        self.writable = writable
        self._pinned = pinned

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def __len__(self) -> int:
        return self._nbytes

    def __getitem__(self, span: slice) -> Buffer:
        """The bytes from `start` to `stop`. A range outside the buffer is refused, not clipped."""
        if not isinstance(span, slice) or span.step not in (None, 1):
            raise InputError(f"a buffer takes a range of bytes, [start:stop], but got {span!r}")
        start = 0 if span.start is None else span.start
        stop = self._nbytes if span.stop is None else span.stop
        if not all(isinstance(end, int | np.integer) for end in (start, stop)):
            raise InputError(f"a range of bytes needs integer ends, but got {span!r}")
        first, last = (int(end) + self._nbytes if end < 0 else int(end) for end in (start, stop))
        if not 0 <= first <= last <= self._nbytes:
            raise InputError(
                f"the range [{start}:{stop}] is out of bounds for a buffer of {self._nbytes} bytes"
            )
        offset = self.offset + first
        return Buffer(self.storage, offset, last - first, self.writable, self._pinned)

    def readonly(self) -> Buffer:
        """The same bytes, which no command and no view may write through this handle."""
        return Buffer(self.storage, self.offset, self._nbytes, False, self._pinned)

    def numpy(
        self, dtype: DTypeLike = np.uint8, shape: int | Sequence[int] | None = None
    ) -> NDArray[Any]:
        """A view of the contents, not a copy. While it lives, the memory is not reused."""
        whole = self._pinned
        if whole is None:
            whole = run_locked(self._view)
        try:
            kind = np.dtype(dtype)
            if kind.hasobject:
                raise TypeError("device memory cannot hold Python objects")
            flat = whole[self.offset : self.offset + self._nbytes]
            sizes = (-1,) if shape is None else tuple(np.atleast_1d(shape).tolist())
            if min(sizes, default=0) >= 0:
                flat = flat[: math.prod(sizes) * kind.itemsize]
            view = flat.view(kind).reshape(sizes)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"cannot view {self._nbytes} bytes as dtype {dtype!r} with shape {shape}: {error}"
            ) from None
        view.flags.writeable = self.writable
        return view

    def _view(self) -> Bytes:
        self.storage.require_live()
        call = inside_host_call.get()
        if isinstance(call, Operation) and call.is_running():
            for observer in call.device_state.observers:
                observer.touching(call, [(call.label(), [access_of(self)])])
        return self.storage.view()

    def __repr__(self) -> str:
        access = "" if self.writable else ", read-only"
        return f"<Buffer of {self._nbytes} bytes, {self.storage.state}{access}>"


def access_of(buffer: Buffer) -> Access:
    return Access(buffer.storage, buffer.offset, buffer.offset + buffer.nbytes, buffer.writable)


def overlap(left: Buffer, right: Buffer) -> bool:
    start = max(left.offset, right.offset)
    stop = min(left.offset + left.nbytes, right.offset + right.nbytes)
    return left.storage is right.storage and start < stop


def pinned(buffer: Buffer) -> Buffer:
    """For a user of the storage, under the lock: a handle that outlasts a dealloca."""
    storage = buffer.storage
    return Buffer(storage, buffer.offset, buffer.nbytes, buffer.writable, storage.view())
