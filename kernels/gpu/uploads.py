"""Puts memory on the GPU."""

from collections.abc import Hashable

import numpy as np

from ...queues.memory.allocator import bytes_of
from ...scheduler.ir.program import Array
from ...support.progress import report
from .adapters import Gpu
from .emit.gemm import halved
from .heap import Chunk, GpuMemory

STAGED_BYTES = 64 << 20
"""The driver copies what is uploaded, and holds the copy until the GPU has taken it."""


def resident(gpu: Gpu, memory: GpuMemory, is_weight: bool = False) -> Chunk:
    """Give `memory` its place and its contents, if it has none yet."""
    if memory.error is not None:
        raise memory.error
    chunk = memory.chunk or gpu.heap.place(memory, is_weight)
    if memory.contents is not None:
        write(gpu, memory, memory.contents)
        memory.contents = None
    return chunk


def write(gpu: Gpu, memory: GpuMemory, array: Array) -> None:
    """It takes effect ahead of the next submission."""
    assert memory.chunk is not None
    data, whole = bytes_of(array), array.nbytes & -4
    tail = np.pad(data[whole:], (0, -array.nbytes % 4)) if array.nbytes % 4 else data[:0]
    for start, words in (0, data[:whole]), (whole, tail):
        if words.size:
            gpu.device.queue.write_buffer(memory.chunk.buffer, memory.offset + start, words)


class Weights:
    """Those of one program, each uploaded once."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._staged = gpu, 0
        self._uploaded: dict[Hashable, GpuMemory] = {}

    def memory_of(self, array: Array, halved_columns: int) -> GpuMemory:
        """Unless `halved_columns` is 0, it is a matrix of so many columns, to keep in float16."""
        key = array.ctypes.data, array.shape, array.strides, array.dtype, halved_columns
        if key not in self._uploaded:
            report("uploading weights")
            contents = np.ascontiguousarray(array)
            if halved_columns:
                contents = halved(contents.reshape(-1, halved_columns))
            self._uploaded[key] = memory = GpuMemory(contents.nbytes, contents)
            resident(self._gpu, memory, is_weight=True)
            self._staged += memory.nbytes
            if self._staged > STAGED_BYTES:
                self._gpu.device.queue.submit([])
                self._gpu.device.queue.on_submitted_work_done_sync()
                self._staged = 0
        return self._uploaded[key]
