"""A backend whose memory the host cannot address, as a GPU's is. It is all in this file."""

from collections import Counter

import numpy as np

from timelane.kernels.backend import Backend, Undo
from timelane.kernels.reference import ReferenceBackend
from timelane.queues.memory.allocator import HOST


class DeviceMemory:
    """Has no buffer, address, shape or size. Only this file knows of `cells`."""

    __slots__ = ("cells",)

    def __init__(self, nbytes):
        self.cells = np.full(nbytes, 0xA5, np.uint8)  # A device's fresh memory holds anything.

    def __array__(self, *args, **options):
        raise TypeError("the host cannot address device memory")


class OpaqueAllocator:
    shares_host_memory = False

    def __init__(self):
        self.moved = Counter()
        """The bytes that have crossed, each way."""

    def allocate(self, shape, dtype):
        return DeviceMemory(int(np.prod(shape)) * np.dtype(dtype).itemsize)

    def allocate_block(self, nbytes):
        return DeviceMemory(nbytes)

    reserve, capacity_for, resident_bytes = allocate_block, HOST.capacity_for, HOST.resident_bytes

    def discard(self, memory, offset):
        memory.cells[offset:] = 0xA5
        return True

    def trim(self):
        pass

    def upload(self, array):
        assert array.flags.c_contiguous
        self.moved["to device"] += array.nbytes
        HOST.copy(array, 0, (memory := DeviceMemory(array.nbytes)).cells, 0, array.nbytes)
        return memory

    def read_back(self, tensor, read):
        read.deliver(self.download(tensor.memory, tensor.shape, tensor.dtype))

    def download(self, memory, shape, dtype):
        array = np.ndarray(shape, dtype, memory.cells).copy()
        self.moved["to host"] += array.nbytes
        return array

    def zero(self, memory, offset, nbytes):
        HOST.zero(memory.cells, offset, nbytes)

    def copy(self, source, start, target, offset, nbytes):
        HOST.copy(source.cells, start, target.cells, offset, nbytes)


class _OnDevice:
    """A recording or a submission of the reference backend, whose kernels play the device's."""

    is_small = False

    def __init__(self, inner):
        self._inner = inner

    def prepare(self, sizes):
        return _OnDevice(self._inner.prepare(sizes))

    def executor(self, memories, storages=()):
        return self._inner.executor([memory.cells for memory in memories], storages)


class OpaqueBackend(Backend):
    name = "opaque"
    lowering = ReferenceBackend.lowering

    def __init__(self, lanes):
        self.allocator = OpaqueAllocator()
        self._kernels = ReferenceBackend(lanes)

    def record(self, built, program):
        recordings = self._kernels.record(built, program)
        return {name: _OnDevice(each) for name, each in recordings.items()}

    def undo(self, undos):
        self._kernels.undo(
            [Undo(write, a.cells, b.cells, [c.cells for c in cs]) for write, a, b, cs in undos]
        )
