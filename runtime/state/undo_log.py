"""How to take back the writes that one call has made to state."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...kernels.backend import Backend, Overwrite, Undo
from ...queues.memory.allocator import Memory
from ...queues.operation import Operation
from ...queues.ops.execution import Executor
from ...queues.timeline.critical_section import requires_lock, run_locked
from .copies import AT_ONCE_BYTES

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

    Undo only while none of the call's kernels is running. A long log is undone on a lane.
    """

    __slots__ = ("nbytes", "_backend", "_entries", "_originals", "_call", "_is_claimed", "_is_done")

    def __init__(self, backend: Backend) -> None:
        self.nbytes = 0
        """What its entries keep alive."""
        self._backend = backend
        self._entries: list[_Entry] = []
        self._originals: dict[int, _Original] = {}
        """By the `id` of the state's memory."""
        self._call: Operation | None = None
        self._is_claimed = self._is_done = False

    @property
    def is_short(self) -> bool:
        return self.nbytes + sum(each.nbytes for each in self._originals.values()) <= AT_ONCE_BYTES

    @requires_lock
    def add(self, executor: Executor, writes: Sequence[Overwrite], bindings: Bindings) -> None:
        """Call it before `executor` starts."""
        self._entries.append(_Entry(executor, writes, bindings))
        self.nbytes += ENTRY_BYTES
        for write in writes:
            each = write.dtype.itemsize + 8 * len(write.indices)
            self.nbytes += math.prod(write.saved_shape) * each

    def has_copy_of(self, target: Memory) -> bool:
        return id(target) in self._originals

    def compact(self) -> None:
        """All of the logged writes must have succeeded."""
        allocator, made = self._backend.allocator, {}
        for entry in self._entries:
            for write in entry.writes:
                if id(target := entry.bindings[write.target]) not in made:
                    nbytes = math.prod(write.shape) * write.dtype.itemsize
                    copy = allocator.allocate(write.shape, write.dtype)
                    allocator.copy(target, 0, copy, 0, nbytes)
                    made[id(target)] = _Original(target, copy, nbytes)
        self._undo({key: each.copy for key, each in made.items()})
        originals = self._originals | made
        self._entries, self._originals, self.nbytes = [], originals, 0

    @requires_lock
    def roll_back(self, call: Operation) -> bool:
        """Says whether it is done, or else will wake `call`. Safe to repeat."""
        if self.is_short and not self._is_done:
            self._restore()
            self._is_done = True
        if not self._is_done and self._call is None:
            call.device_state.lanes.service.put(self, call.priority)
            self._call = call
        return self._is_done

    @requires_lock
    def claim(self) -> bool:
        was_claimed, self._is_claimed = self._is_claimed, True
        return not was_claimed and not self._is_done

    def run(self) -> None:
        self._restore()
        run_locked(self._finish)

    @requires_lock
    def abandon(self, error: BaseException) -> None:
        """No lane will do it, and the state must come back all the same."""
        if not self._is_done:
            self._restore()
            self._finish()

    def orphan(self) -> None:
        """The lane that was to undo it is gone, as after a fork."""
        self._call, self._is_claimed = None, False

    @requires_lock
    def _finish(self) -> None:
        if self._call is not None:
            self._call.wake()
        self._is_done, self._call = True, None

    def _restore(self) -> None:
        self._undo({})
        for target, copy, nbytes in self._originals.values():
            self._backend.allocator.copy(copy, 0, target, 0, nbytes)

    def _undo(self, stand_ins: Mapping[int, Memory]) -> None:
        undos = []
        for executor, writes, bindings in reversed(self._entries):
            for write in reversed(writes):
                if executor.progress >= write.wave:
                    target = stand_ins.get(id(bindings[write.target]), bindings[write.target])
                    indices = [bindings[slot] for slot in write.indices]
                    undos.append(Undo(write, target, bindings[write.saved], indices))
        if undos:
            self._backend.undo(undos)
