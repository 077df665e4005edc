"""The memory behind a buffer, from before it is granted until after it is freed."""

from __future__ import annotations

import ctypes
import sys
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError
from ..timeline.callbacks import from_finalizer
from .blocks import Block, Bytes

if TYPE_CHECKING:
    from ..operation import Operation
    from .budget import Budget

PROMISED, LIVE, FREED = "promised", "live", "freed"


DATA_OFFSET = object.__basicsize__
"""NumPy's C ABI puts the address of the elements first in an array."""
_pointer_at = ctypes.c_size_t.from_address


def address_of(array: NDArray[Any]) -> int:
    """Where the elements start. Asking NumPy costs 8x more."""
    return _pointer_at(id(array) + DATA_OFFSET).value


class Storage:
    """A run of bytes. It returns to its budget once it is freed and no running operation uses it.

    `pool` is None for memory that may be handed to the user for good, and so is never reused.
    """

    __slots__ = (
        "nbytes",
        "pool",
        "state",
        "budget",
        "holder",
        "block",
        "array",
        "address",
        "users",
        "dealloca",
        "__weakref__",
    )

    def __init__(self, nbytes: int, pool: int | None = None) -> None:
        self.nbytes = nbytes
        self.pool = pool
        self.state = PROMISED
        self.budget: Budget | None = None
        self.holder: Any = None
        self.block: Block | None = None
        self.array: NDArray[Any] | None = None
        self.address = 0
        self.users = 0
        self.dealloca: Operation | None = None

    @staticmethod
    def borrow(array: NDArray[Any]) -> Storage:
        """Storage that is a C-contiguous array, outside any budget."""
        storage = Storage(array.nbytes)
        storage.adopt(array)
        return storage

    def adopt(self, array: NDArray[Any]) -> None:
        self.array = array
        self.address = address_of(array)
        self.state = LIVE

    def require_live(self) -> None:
        if self.state is PROMISED:
            raise InputError("the buffer has no contents yet: wait for the fence of its alloca")
        if self.state is FREED:
            raise InputError("the buffer has no contents any more: its dealloca has run")

    def bytes(self) -> Bytes:
        """The contents, for someone who has seen the storage live or is counted as its user."""
        assert self.array is not None
        return self.array.reshape(-1).view(np.uint8)[: self.nbytes]

    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        budget = self.budget
        if budget is not None and not finalizing():
            from_finalizer(lambda: budget.collect(self))
