"""How to take back the writes that one call has made to state."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...queues.memory.storage import Storage
from ...queues.ops.execution import Executor
from ...scheduler.ir.ops import scatter_into, window
from ...scheduler.ir.program import Array

ENTRY_BYTES = 2048
"""About what the objects that an entry keeps alive take."""
MIN_BYTES = 1 << 16


class _Entry(NamedTuple):
    executor: Executor
    wave: int
    storages: list[Storage]
    """The target, what the write replaced, and any indices."""
    how: Sequence[Any]

    def undo(self, target: Array) -> None:
        shape, part, dtype, place = self.how
        saved, *indices = (storage.bytes() for storage in self.storages[1:])
        whole, old = target.view(dtype).reshape(shape), saved.view(dtype).reshape(part)
        attrs = {key: attr for key, attr in place if key != "combine"}
        if indices:
            lookups = [index.view(np.int64).reshape(part) for index in indices]
            scatter_into(whole, old, lookups, attrs)
        else:
            window(whole, part, attrs)[...] = old


class UndoLog:
    """What each write replaced. Once that outgrows the state, one copy of the state replaces it."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._originals: dict[Storage, Array | None] = {}
        """The state that the call has loaded, and the copy of each, if it has come to that."""
        self._room = MIN_BYTES

    def __bool__(self) -> bool:
        return bool(self._entries)

    def watch(self, state: Storage) -> None:
        self._originals[state] = None
        self._room += state.nbytes

    def note(
        self, executor: Executor, storages: Sequence[Storage], writes: Sequence[Sequence[Any]]
    ) -> None:
        for wave, slots, *how in writes:
            target, *kept = (storages[slot] for slot in slots)
            if target in self._originals and self._originals[target] is None:
                self._entries.append(_Entry(executor, wave, [target, *kept], how))
                self._room -= ENTRY_BYTES + sum(storage.nbytes for storage in kept)

    @property
    def is_full(self) -> bool:
        return self._room < 0

    def compact(self) -> None:
        """All of the noted writes must have succeeded."""
        for entry in reversed(self._entries):
            target = entry.storages[0]
            if (original := self._originals[target]) is None:
                original = self._originals[target] = target.bytes().copy()
            entry.undo(original)
        self._entries = []
        uncopied = (state for state, original in self._originals.items() if original is None)
        self._room = MIN_BYTES + sum(state.nbytes for state in uncopied)

    def roll_back(self) -> None:
        """None of the call's kernels may be running."""
        for entry in reversed(self._entries):
            if entry.executor.progress >= entry.wave:
                entry.undo(entry.storages[0].bytes())
        for state, original in self._originals.items():
            if original is not None:
                state.bytes()[...] = original
