"""What the backends that run in this process, on its own memory, have in common."""

from collections.abc import Sequence

import numpy as np

from ..errors import InputError
from ..queues.memory.allocator import HOST
from ..scheduler.ir.places import positions, window
from .backend import Backend, Undo


class HostBackend(Backend):
    allocator = HOST

    def undo(self, undos: Sequence[Undo]) -> None:
        for each in undos:
            undo_on_host(each)


def undo_on_host(undo: Undo) -> None:
    """An element whose index was out of range has replaced nothing."""
    write = undo.write
    whole = np.ndarray(write.shape, write.dtype, undo.target)
    old = np.ndarray(write.saved_shape, write.dtype, undo.saved)
    if not undo.indices:
        window(whole, write.saved_shape, write.place)[...] = old
        return
    lookups = [np.ndarray(write.saved_shape, np.int64, index) for index in undo.indices]
    sizes = [size for size, axis in zip(write.shape, write.place["axes"], strict=True) if axis < 0]
    inside = np.all([(-n <= at) & (at < n) for at, n in zip(lookups, sizes, strict=True)], 0)
    if inside.any():
        found = positions(whole, [np.where(inside, at, 0) for at in lookups], write.place)
        whole[tuple(np.broadcast_to(at, old.shape)[inside] for at in found)] = old[inside]


def out_of_range(where: str, index: int, size: int) -> InputError:
    if where.endswith("."):  # A frontend's check of a value, which says itself what is wrong.
        return InputError(where)
    return InputError(
        f"{where}: index {index} is out of range for an axis of size {size}"
        + (f" (expected {-size} to {size - 1})" if size else "")
    )
