"""How to take back the writes that one call has made to state."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...kernels.backend import Backend, Overwrite
from ...queues.memory.allocator import Memory
from ...queues.ops.execution import Executor

ENTRY_BYTES = 2048
"""About what the objects that an entry keeps alive take."""
MIN_BYTES = 1 << 16

Bindings = Sequence[Memory] | Mapping[int, Memory]


class _Entry(NamedTuple):
    executor: Executor
    writes: Sequence[Overwrite]
    bindings: Bindings


class _Original(NamedTuple):
    target: Memory
    copy: Memory
    nbytes: int


class UndoLog:
    """What each write replaced. Once that outgrows the state, one copy of the state replaces it.

    Use it in a step, and undo only while none of the call's kernels is running.
    """

    __slots__ = ("_backend", "_entries", "_originals", "nbytes")

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._entries: list[_Entry] = []
        self._originals: dict[int, _Original] = {}
        """By the `id` of the state's memory."""
        self.nbytes = 0
        """Whoever may add entries without end keeps count here."""

    def add(self, executor: Executor, writes: Sequence[Overwrite], bindings: Bindings) -> None:
        """Call before `executor` starts."""
        self._entries.append(_Entry(executor, writes, bindings))

    def has_copy_of(self, target: Memory) -> bool:
        return id(target) in self._originals

    def compact(self) -> None:
        """All of the logged writes must have succeeded."""
        allocator, made = self._backend.allocator, {}
        for entry in self._entries:
            for write in entry.writes:
                if id(target := entry.bindings[write.target]) not in made:
                    nbytes = int(np.prod(write.shape)) * write.dtype.itemsize
                    copy = allocator.allocate(write.shape, write.dtype)
                    allocator.copy(target, 0, copy, 0, nbytes)
                    made[id(target)] = _Original(target, copy, nbytes)
        self._undo({key: each.copy for key, each in made.items()})
        originals = self._originals | made
        self._entries, self._originals, self.nbytes = [], originals, 0

    def roll_back(self) -> None:
        """Safe to repeat."""
        self._undo({})
        for target, copy, nbytes in self._originals.values():
            self._backend.allocator.copy(copy, 0, target, 0, nbytes)

    def _undo(self, stand_ins: Mapping[int, Memory]) -> None:
        for executor, writes, bindings in reversed(self._entries):
            for write in reversed(writes):
                if executor.progress >= write.wave:
                    target = bindings[write.target]
                    kept = (bindings[slot] for slot in (write.saved, *write.indices))
                    self._backend.undo(write, stand_ins.get(id(target), target), *kept)
