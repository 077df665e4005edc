"""The GPU's allocator. It only queues commands, so it may be called under the lock."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from ...queues.loops.waiting import block_until_settled
from ...queues.memory.allocator import DeviceTensor, ReadBack
from ...queues.timeline.critical_section import after_unlock, holds_lock, run_locked
from ...scheduler.ir import dims
from ...scheduler.ir.program import Array, Block, DType, Function, Op, TensorType, Value
from .adapters import Gpu
from .batch import Batch, Run
from .heap import GpuMemory
from .queue import Command, Encoded, Flight, GpuQueue
from .segments import CompiledKernel, Segment
from .uploads import Weights

MIN_CAPACITY = 64
_BYTE, _WORD = np.dtype(np.uint8), np.dtype(np.uint32)


class GpuAllocator:
    shares_host_memory = False

    def __init__(self, queue: GpuQueue) -> None:
        self._queue = queue

    def allocate(self, shape: Sequence[int], dtype: DType) -> GpuMemory:
        return GpuMemory(math.prod(shape) * dtype.itemsize)

    def allocate_block(self, nbytes: int) -> GpuMemory:
        return GpuMemory(nbytes)

    reserve = allocate_block

    def capacity_for(self, rows: int) -> int:
        return max(rows + rows // 2, MIN_CAPACITY)

    def resident_bytes(self, row_bytes: Sequence[int], rows: int, capacity: int) -> int:
        return sum(row_bytes) * capacity

    def discard(self, memory: GpuMemory, offset: int) -> bool:
        return False

    def trim(self) -> None:
        if self._queue.gpu.lost is None:
            after_unlock(functools.partial(self._queue.gpu.heap.trim, keeps_spares=False))

    def upload(self, array: Array) -> GpuMemory:
        return GpuMemory(array.nbytes, array)

    def read_back(self, tensor: DeviceTensor, read: ReadBack) -> None:
        self._queue.follow(_Read(tensor, read))

    def download(self, memory: GpuMemory, shape: tuple[int, ...], dtype: DType) -> Array:
        if (contents := memory.contents) is not None:
            return np.ndarray(shape, dtype, contents)
        assert not holds_lock()
        read = ReadBack()
        run_locked(self._queue.put, _Read(DeviceTensor(self, memory, shape, dtype), read))
        block_until_settled(((read, 1),), None, "await asyncio.to_thread(...)")
        return read.result()

    def zero(self, memory: GpuMemory, offset: int, nbytes: int) -> None:
        run_locked(self._queue.follow, _Copy(None, 0, memory, offset, nbytes))

    def copy(
        self, source: GpuMemory, start: int, target: GpuMemory, offset: int, nbytes: int
    ) -> None:
        run_locked(self._queue.follow, _Copy(source, start, target, offset, nbytes))


class _Read(Command):
    only_reads = True

    def __init__(self, tensor: DeviceTensor, read: ReadBack) -> None:
        super().__init__([tensor.memory], ())
        self._shape, self._dtype, self._read = tensor.shape, tensor.dtype, read

    def encode(self, batch: Batch) -> Encoded:
        batch.read(self, self.reads[0], 0, math.prod(self._shape) * self._dtype.itemsize)
        return Encoded.READ

    def finish(self, flight: Flight | None) -> None:
        if self.error is not None:
            self._read.fail(self.error)
        else:
            self._read.deliver(self.received.pop().view(self._dtype).reshape(self._shape))


class _Copy(Command):
    """It is a kernel, as WebGPU copies only whole words, and only from one buffer to another."""

    def __init__(
        self, source: GpuMemory | None, start: int, target: GpuMemory, offset: int, nbytes: int
    ) -> None:
        """With no source, it writes zeros."""
        super().__init__([] if source is None else [source], [target])
        self._start, self._offset, self._nbytes = start, offset, nbytes

    def encode(self, batch: Batch) -> Encoded:
        start, offset = self._start, self._offset
        unit = _BYTE if (start | offset | self._nbytes) % 4 else _WORD
        segment = _copy_segment(batch.gpu, unit, bool(self.reads))
        places = [*((each, start & -4) for each in self.reads), (self.writes[0], offset & -4)]
        sized = segment.sized(self._nbytes // unit.itemsize, start % 4, offset % 4)
        batch.run(self, Run(segment, sized, places))
        return Encoded.ALL


@functools.lru_cache(16)
def _copy_segment(gpu: Gpu, unit: DType, has_source: bool) -> Segment:
    sizes = count, start, offset = tuple(dims.symbol(f"s{number}") for number in range(3))
    source, target = (Value(TensorType((first + count,), unit)) for first in (start, offset))
    type, bindings = TensorType((count,), unit), [source, target] if has_source else [target]
    values = Op("splat", (), [type], {"value": np.zeros((), unit)})
    if has_source:
        values = Op("load", [source], [type], {"starts": (start,), "steps": (1,)})
    store = Op("store", [target, values.result], (), {"starts": (offset,), "steps": (1,)})
    attrs = {"sizes": sizes, "access": ("read", "write")[-len(bindings) :]}
    executable = Function("copy", "executable", Block(bindings, [values, store]), attrs)
    kernel = CompiledKernel(gpu, executable, may_halve=False)
    dispatch = Op("dispatch", bindings, (), {"sizes": sizes})
    return Segment([[dispatch]], lambda op: kernel, Weights(gpu), [])
