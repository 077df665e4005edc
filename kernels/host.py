"""What the backends that run in this process, on its own memory, have in common."""

import numpy as np

from ..errors import InputError
from ..queues.memory.allocator import HOST, Memory
from ..scheduler.ir.places import scatter_into, window
from .backend import Backend, Overwrite


class HostBackend(Backend):
    allocator = HOST

    def undo(self, write: Overwrite, target: Memory, saved: Memory, *indices: Memory) -> None:
        whole = np.ndarray(write.shape, write.dtype, target)
        old = np.ndarray(write.saved_shape, write.dtype, saved)
        if indices:
            lookups = [np.ndarray(write.saved_shape, np.int64, index) for index in indices]
            scatter_into(whole, old, lookups, write.place)
        else:
            window(whole, write.saved_shape, write.place)[...] = old


def out_of_range(where: str, index: int, size: int) -> InputError:
    if where.endswith("."):  # A frontend's check of a value, which says itself what is wrong.
        return InputError(where)
    return InputError(
        f"{where}: index {index} is out of range for an axis of size {size}"
        + (f" (expected {-size} to {size - 1})" if size else "")
    )
