"""The state of one module instance, and the order of the calls that share it."""

from collections.abc import Mapping

import numpy as np

from ...queues.fence import REACHED, Fence
from ...queues.memory.storage import Storage
from ...scheduler.ir.program import Array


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
