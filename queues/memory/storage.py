"""One allocation, from before it has memory until after it is freed."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from ...errors import InputError
from ..timeline.critical_section import from_finalizer, requires_lock
from .allocator import HOST, Allocator, Memory
from .blocks import Bytes
from .budget import Account, Budget, Holding, Owner

_BYTE = np.dtype(np.uint8)


@requires_lock
class Storage:
    """A run of bytes that operations can be recorded against.

    `pool` is None for an output, which the caller may come to own, and so is never reused.
    """

    __slots__ = ("nbytes", "pool", "memory", "__weakref__")

    def __init__(self, nbytes: int, pool: int | None = None, memory: Memory = None) -> None:
        self.nbytes = nbytes
        self.pool = pool
        self.memory = memory

    def _allocator(self, budget: Budget) -> Allocator:
        return budget.allocator

    def allocate(self, budget: Budget) -> None:
        """Get memory for bytes that have been taken from `budget`."""
        if self.pool is None:
            self.memory = budget.allocator.allocate((self.nbytes,), _BYTE)
        else:
            self.memory = budget.pool.take(self._allocator(budget), self.pool, self.nbytes)
        budget.trim_idle()

    def recycle(self, budget: Budget) -> None:
        """Let go of the memory. Safe to repeat."""
        memory, self.memory = self.memory, None
        if memory is not None and self.pool is not None:
            budget.pool.give(self._allocator(budget), self.pool, self.nbytes, memory)


def storages_for(nbytes: Sequence[int], pooled: Sequence[bool]) -> list[Storage]:
    """Those of one alloca of the VM."""
    return [Storage(size, 0 if reused else None) for size, reused in zip(nbytes, pooled)]  # noqa: B905


class BufferStorage(Storage):
    """That of a user's buffer. It is freed by a dealloca, or with its last reference.

    It is the host's memory on every device, since Python works on it through views.
    """

    __slots__ = ("budget", "account", "is_freed", "dealloca", "_users", "_view")

    def __init__(self, nbytes: int, pool: int, budget: Budget) -> None:
        super().__init__(nbytes, pool)
        self.budget = budget
        self.account = Account(None, Holding.BUFFER)
        """Its owner is the alloca until that has ended, and then the dealloca, if there is one."""
        self.is_freed = False
        self.dealloca: Owner | None = None
        self._users: set[object] = set()
        self._view: weakref.ref[Bytes] | None = None

    def _allocator(self, budget: Budget) -> Allocator:
        return HOST

    @property
    def state(self) -> str:
        return "freed" if self.is_freed else "promised" if self.memory is None else "live"

    def require_live(self) -> None:
        if self.is_freed:
            raise InputError("the buffer has no contents any more: its dealloca has run")
        if self.memory is None:
            raise InputError("the buffer has no contents yet: wait for the fence of its alloca")

    def view(self) -> Bytes:
        """The contents. While any array that shows them lives, the memory is not reused."""
        view = None if self._view is None else self._view()
        if view is None:
            # Going through a memoryview makes this array the base of all that are made from it.
            view = np.frombuffer(self.memory.data, np.uint8)
            self._view = weakref.ref(view)
        return view

    def add_user(self, user: object) -> None:
        """Keep the memory from reuse until `remove_user`. Raises if there is none."""
        self.require_live()
        self._users.add(user)

    def remove_user(self, user: object) -> None:
        self._users.discard(user)
        if self.is_freed:
            self.free()

    def free(self) -> None:
        """End its life. The memory comes back when its last user lets go. Safe to repeat."""
        if self.account.owner is not None:  # An alloca that is still in line has nothing to do.
            self.account.owner.wake()
        self.is_freed, self.dealloca = True, None
        if not self._users:
            if self._view is not None and self._view() is not None:
                self.memory = None
            self.recycle(self.budget)
            self.budget.close(self.account)

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not self.is_freed and not finalizing():
            from_finalizer(self.free)
