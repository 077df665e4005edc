"""The copies that a call makes between the host and its device, as executors."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...queues.memory.allocator import Allocator, DeviceTensor, Memory, ReadBack
from ...queues.operation import DeviceState, Operation
from ...queues.ops.execution import Executor, InlineExecutor
from ...queues.ops.python_executor import Dispatch, PythonExecutor, Waves
from ...scheduler.ir.program import Array
from ..state.copies import AT_ONCE_BYTES, CHUNK_BYTES, Copy
from .conversion import HostInput, convert_into, is_usable, room_for


class _AtOnce(InlineExecutor):
    def __init__(self, waves: Waves) -> None:
        self._waves = waves

    def run(self) -> None:
        for wave in self._waves:
            for dispatch in wave:
                for index in range(dispatch.workgroups):
                    dispatch.run(index)


def _executor(device_state: DeviceState, waves: Waves, nbytes: int) -> Executor:
    if nbytes <= AT_ONCE_BYTES:
        return _AtOnce(waves)
    return PythonExecutor(waves, device_state.lanes.service)


def _once(action: Callable[[], object]) -> Dispatch:
    return Dispatch("", 1, lambda index: action())


def on_a_lane(device_state: DeviceState, action: Callable[[], object]) -> Executor:
    return PythonExecutor(iter([[_once(action)]]), device_state.lanes.service)


def bytes_to_convert(inputs: Sequence[Any]) -> int:
    return sum([item.nbytes for item in inputs if type(item) is HostInput])


def copy_inputs(device_state: DeviceState, inputs: list[Any], copies: Sequence[Copy]) -> Executor:
    """Replaces each `HostInput` in `inputs` by memory on the device, and then makes `copies`."""
    allocator = device_state.budget.allocator

    def waves() -> Waves:
        for position, item in enumerate(inputs):
            if type(item) is HostInput:
                yield [_once(item.array)]
                array = target = item.array()
                if allocator.shares_host_memory or not is_usable(array, item.dtype):
                    target = room_for(item.name, item.shape, item.dtype)
                    chunks = list(_chunks(item.shape, CHUNK_BYTES // item.dtype.itemsize))
                    convert = partial(_convert_chunk, item.name, array, target, chunks)
                    yield [Dispatch("", len(chunks), convert)]
                yield [_once(partial(_upload, allocator, target, inputs, position))]
        if wave := [each for copy in copies for each in copy.dispatches(allocator)]:
            yield wave

    nbytes = bytes_to_convert(inputs) + sum(copy.nbytes for copy in copies)
    return _executor(device_state, waves(), nbytes)


def _chunks(shape: Sequence[int], most: int) -> Iterator[tuple[Any, ...]]:
    """Subscripts that cover an array in pieces of at most `most` elements."""
    if math.prod(shape) <= most:
        yield (...,)
    elif (rows := most // math.prod(shape[1:])) > 0:
        yield from ((slice(start, start + rows),) for start in range(0, shape[0], rows))
    else:
        yield from ((row, *rest) for row in range(shape[0]) for rest in _chunks(shape[1:], most))


def _convert_chunk(name: str, array: Array, target: Array, chunks: list[Any], index: int) -> None:
    convert_into(name, array[chunks[index]], target[chunks[index]])


def _upload(allocator: Allocator, array: Array, inputs: list[Any], position: int) -> None:
    inputs[position] = allocator.upload(array)


def copy_arguments(
    device_state: DeviceState, memories: Sequence[Memory], types: Sequence[Any], into: list[Array]
) -> Executor:
    """Adds to `into` a host array for each memory, of the shape and dtype given for it."""
    allocator = device_state.budget.allocator
    if not allocator.shares_host_memory:
        pairs = zip(memories, types, strict=True)
        return _Reading([DeviceTensor(allocator, m, s, np.dtype(t)) for m, (s, t) in pairs], into)
    into += [np.empty(shape, dtype) for shape, dtype in types]

    def read(memory: Memory, array: Array, index: int) -> None:
        start = index * CHUNK_BYTES
        allocator.copy(memory, start, array, start, min(array.nbytes - start, CHUNK_BYTES))

    wave = [
        Dispatch("", -(-array.nbytes // CHUNK_BYTES), partial(read, memory, array))
        for memory, array in zip(memories, into, strict=True)
    ]
    return _executor(device_state, iter([wave]), sum(array.nbytes for array in into))


class _Reading(InlineExecutor):
    """Waits for read-backs. There is nothing to stop: its device keeps later writes behind them."""

    def __init__(self, tensors: Sequence[DeviceTensor], into: list[Array]) -> None:
        self._reads, self._into = [ReadBack() for _ in tensors], into
        for tensor, read in zip(tensors, self._reads, strict=True):
            tensor.allocator.read_back(tensor, read)

    def proceed(self, operation: Operation) -> bool:
        for read in self._reads:
            if not read.is_settled:
                read.watch(1, operation.wake)
                return False
        self._into += [read.result() for read in self._reads]
        return True
