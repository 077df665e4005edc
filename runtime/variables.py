"""The state of one module instance, and the order of the calls that share it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..queues.fence import REACHED, Fence
from ..queues.storage import Storage
from ..scheduler.ir import Array
from ..scheduler.ops import scatter_into, window


class Variable:
    """One `State`. `turn` is reached when the latest call that uses it is entirely over."""

    __slots__ = ("_initial", "_storage", "ready", "turn")

    def __init__(self, initial: Array) -> None:
        self._initial = initial
        self._storage: Storage | None = None
        self.ready = REACHED
        self.turn = REACHED

    @property
    def storage(self) -> Storage:
        if self._storage is None:
            self._storage = Storage.borrow(np.array(self._initial, order="C"))
        return self._storage

    def commit(self, storage: Storage, ready: Fence) -> None:
        self._storage, self.ready = storage, ready

    def copy_out(self) -> Array:
        """The value that the calls so far leave. Blocks until they are over."""
        initial = self._initial
        while True:
            turn = self.turn
            turn.wait_blocking()
            value = self.storage.bytes().view(initial.dtype).reshape(initial.shape).copy()
            if self.turn is turn:
                return value


def fresh_variables(globals: Mapping[str, Array | None]) -> dict[str, Variable]:
    return {name: Variable(initial) for name, initial in globals.items() if initial is not None}


def undo(storages: list[Storage], shape: Any, part: Any, dtype: str, place: Any) -> None:
    """Put back what an in-place write replaced: `storages` are the target, that, and
    any indices.
    """
    target, saved, *indices = (storage.bytes() for storage in storages)
    whole, old = target.view(dtype).reshape(shape), saved.view(dtype).reshape(part)
    attrs = {key: attr for key, attr in place if key != "combine"}
    if indices:
        scatter_into(whole, old, [index.view(np.int64).reshape(part) for index in indices], attrs)
    else:
        window(whole, part, attrs)[...] = old
