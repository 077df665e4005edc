"""A backend whose memory the host cannot address, as a GPU's is. It is all in this file."""

from collections import Counter

import numpy as np

from timelane.kernels.backend import Backend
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
        """The bytes that have crossed, each way, and the number of mappings."""

    def allocate(self, shape, dtype):
        return DeviceMemory(int(np.prod(shape)) * np.dtype(dtype).itemsize)

    def allocate_block(self, nbytes):
        return DeviceMemory(nbytes)

    reserve, page_bytes = allocate_block, 1

    def discard(self, memory, offset):
        memory.cells[offset:] = 0xA5
        return True

    def upload(self, array):
        assert array.flags.c_contiguous
        self.write(memory := DeviceMemory(array.nbytes), 0, array.reshape(-1).view(np.uint8))
        return memory

    def download(self, memory, shape, dtype):
        array = np.empty(shape, dtype)
        self.read(memory, 0, array.reshape(-1).view(np.uint8))
        return array

    def write(self, memory, offset, data):
        self.moved["to device"] += data.size
        HOST.write(memory.cells, offset, data)

    def read(self, memory, offset, into):
        self.moved["to host"] += into.size
        HOST.read(memory.cells, offset, into)

    def fill(self, memory, offset, nbytes, pattern):
        HOST.fill(memory.cells, offset, nbytes, pattern)

    def copy(self, source, start, target, offset, nbytes):
        HOST.copy(source.cells, start, target.cells, offset, nbytes)

    def map(self, memory):
        """As managed memory does. The queues' own buffers promise views; a call never asks."""
        self.moved["mappings"] += 1
        return memory.cells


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

    def undo(self, write, *memories):
        self._kernels.undo(write, *(memory.cells for memory in memories))
