"""Buffers: the user's handles on ranges of device memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ...errors import InputError
from ..memory.blocks import Bytes
from ..memory.storage import Storage
from ..timeline.callbacks import LOCK
from .execution import Access
from .host_call import inside_host_call


class Buffer:
    """A range of bytes from `queue.alloca`. It has contents between its alloca and its dealloca."""

    __slots__ = ("_storage", "_offset", "_nbytes", "_writable", "_pinned")

    def __init__(
        self,
        storage: Storage,
        offset: int,
        nbytes: int,
        writable: bool = True,
        pinned: Bytes | None = None,
    ) -> None:
        """`pinned` is the whole storage, in a buffer that is handed to a running dispatch."""
        self._storage = storage
        self._offset = offset
        self._nbytes = nbytes
        self._writable = writable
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
        offset = self._offset + first
        return Buffer(self._storage, offset, last - first, self._writable, self._pinned)

    def readonly(self) -> Buffer:
        """The same bytes, which no command and no view may write through this handle."""
        return Buffer(self._storage, self._offset, self._nbytes, False, self._pinned)

    def numpy(
        self, dtype: DTypeLike = np.uint8, shape: int | Sequence[int] | None = None
    ) -> NDArray[Any]:
        """A view of the contents, not a copy. While it lives, the memory is not reused."""
        whole = self._pinned
        if whole is None:
            with LOCK:
                self._storage.require_live()
                whole = self._storage.bytes()
            if (call := inside_host_call.get()) is not None:
                call.device._observe_view(call, self._access())
        try:
            kind = np.dtype(dtype)
            if kind.hasobject:
                raise TypeError("device memory cannot hold Python objects")
            flat = whole[self._offset : self._offset + self._nbytes]
            sizes = (-1,) if shape is None else tuple(np.atleast_1d(shape).tolist())
            if min(sizes, default=0) >= 0:
                flat = flat[: math.prod(sizes) * kind.itemsize]
            view = flat.view(kind).reshape(sizes)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"cannot view {self._nbytes} bytes as dtype {dtype!r} with shape {shape}: {error}"
            ) from None
        view.flags.writeable = self._writable
        return view

    def _access(self) -> Access:
        return Access(self._storage, self._offset, self._offset + self._nbytes, self._writable)

    def _overlaps(self, other: Buffer) -> bool:
        start = max(self._offset, other._offset)
        stop = min(self._offset + self._nbytes, other._offset + other._nbytes)
        return self._storage is other._storage and start < stop

    def _pin(self) -> Buffer:
        """For a user of the storage: a handle that stays valid if the dealloca runs meanwhile."""
        whole = self._storage.bytes()
        return Buffer(self._storage, self._offset, self._nbytes, self._writable, whole)

    def __repr__(self) -> str:
        access = "" if self._writable else ", read-only"
        return f"<Buffer of {self._nbytes} bytes, {self._storage.state}{access}>"
