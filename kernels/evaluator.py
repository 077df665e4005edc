"""Runs the command buffers of a scheduled program with NumPy, in the very same memory."""

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ..errors import OutOfMemory
from ..queues.memory.allocator import Memory, bytes_of
from ..queues.memory.storage import Storage
from ..queues.operation import Access
from ..queues.ops.python_executor import Dispatch, InnerWave, PythonExecutor, Waves
from ..scheduler.ir import dims
from ..scheduler.ir.commands import bind_sizes, miss_of, place_of, steps_of, violation
from ..scheduler.ir.dims import Symbol
from ..scheduler.ir.op_rules import checked_indices
from ..scheduler.ir.ops import (
    concrete,
    concrete_attrs,
    run_reference,
)
from ..scheduler.ir.places import OutOfRange, scatter_into, window
from ..scheduler.ir.program import Array, Block, Function, Op, Program, Value, carried
from .host import out_of_range

Sizes = Mapping[Symbol, int]


class NumPyRecording:
    def __init__(self, commands: Function, program: Program) -> None:
        self._commands, self._program = commands, program

    def prepare(self, sizes: Sequence[int]) -> "_Submission":
        known = bind_sizes(self._commands.attrs["sizes"], sizes)
        return _Submission(self._program, self._commands.body, known)


@dataclass
class _Submission:
    program: Program
    commands: Block
    sizes: Sizes
    is_small: bool = False

    def executor(
        self, memories: Sequence[Memory], storages: Sequence[Storage] = ()
    ) -> PythonExecutor:
        named = storages or [Storage(memory.nbytes) for memory in memories]
        places = (_Place(*each, 0) for each in zip(memories, named, strict=True))
        bound = dict(zip(self.commands.arguments, places, strict=True))
        return PythonExecutor(_Walk(self.program, bound, dict(self.sizes)).waves(self.commands))


class _Place(NamedTuple):
    memory: Memory
    storage: Storage
    start: int


_NO_WORK = Dispatch("", 1, lambda workgroup: None)


@dataclass
class _Walk:
    """One run of a command buffer."""

    program: Program
    places: dict[Value, _Place]
    """Those of the bindings, and of what loops carry."""
    sizes: dict[Symbol, int]

    def waves(self, block: Block) -> Waves:
        for op in block.ops:
            if op.name == "require" and dims.evaluate(miss_of(op), self.sizes):
                raise violation(op, self.sizes)
        for step in steps_of(block):
            if isinstance(step, list):
                yield [self._dispatch(op) for op in step]
            elif step.name == "if":
                arm = step.regions[0 if self._array(step.operands[0]) else 1]
                yield from map(InnerWave, self.waves(arm))
            else:
                yield from map(InnerWave, self._loop(step))

    def _loop(self, loop: Op) -> Waves:
        (body,), operands = loop.regions, loop.operands
        for counter in itertools.count():
            if loop.name == "for":
                goes_on = counter < dims.evaluate(loop.attrs["count"], self.sizes)
                self.sizes[loop.binds[0]] = counter
            else:
                goes_on = bool(self._array(operands[0]))
            buffers = [self._place(value) for value in carried(loop, operands)]
            self.places.update(
                zip(body.arguments if goes_on else loop.results, buffers, strict=True)
            )
            if not goes_on:
                return
            waves = self.waves(body)
            # Even a step with nothing to do takes a turn on a lane, so that it can be stopped.
            yield next(waves, [_NO_WORK])
            yield from waves
            operands = body.ops[-1].operands

    def _place(self, operand: Value) -> _Place:
        base, offset = place_of(operand)
        memory, storage, start = self.places[base]
        return _Place(memory, storage, start + dims.evaluate(offset, self.sizes))

    def _array(self, operand: Value) -> Array:
        shape = [dims.evaluate(size, self.sizes) for size in operand.shape]
        if (constant := place_of(operand)[0].made_by("constant")) is not None:
            value: Array = constant.attrs["value"]
            return value.reshape(shape)
        memory, _, start = self._place(operand)
        stop = start + math.prod(shape) * operand.dtype.itemsize
        return bytes_of(memory)[start:stop].view(operand.dtype).reshape(shape)

    def _dispatch(self, dispatch: Op) -> Dispatch:
        executable = self.program.functions[dispatch.attrs["entry"]]
        accesses = []
        for operand, access in zip(dispatch.operands, executable.attrs["access"], strict=True):
            if place_of(operand)[0] in self.places:
                _, storage, start = self._place(operand)
                stop = start + dims.evaluate(operand.tensor.nbytes, self.sizes)
                accesses.append(Access(storage, start, stop, access != "read"))
        name = "transfer" if dispatch.attrs.get("transfer") else f"dispatch {executable.name}"
        return Dispatch(name, 1, partial(self._run, dispatch, executable), accesses)

    def _run(self, dispatch: Op, executable: Function, workgroup: int) -> None:
        actual = [dims.evaluate(size, self.sizes) for size in dispatch.attrs["sizes"]]
        sizes = bind_sizes(executable.attrs["sizes"], actual)
        arrays = [self._array(operand) for operand in dispatch.operands]
        if (fault := _evaluate(self.program, executable, arrays, sizes)) is not None:
            raise out_of_range(dispatch.attrs["checks"][fault[0]], *fault[1:])


def _evaluate(
    program: Program, executable: Function, bindings: Sequence[Array], sizes: Sizes
) -> tuple[int, int, int] | None:
    """Gives the number of the check that failed, if one did, with the index and its bound."""
    values = dict(zip(executable.body.arguments, bindings, strict=True))
    checked = 0
    try:
        for op in executable.body.ops:
            arrays = [values[operand] for operand in op.operands]
            if op.name == "dispatch":
                stage = program.functions[op.attrs["entry"]]
                inner = bind_sizes(stage.attrs["sizes"], concrete_attrs(op, sizes)["sizes"])
                _evaluate(program, stage, arrays, inner)
            elif op.name == "store":
                window(arrays[0], arrays[1].shape, concrete_attrs(op, sizes))[...] = arrays[1]
            elif op.name == "store.scatter":
                with np.errstate(all="ignore"):
                    scatter_into(arrays[0], arrays[1], arrays[2:], op.attrs)
            else:
                values[op.result] = _compute(op, arrays, sizes)
            checked += len(checked_indices(op))
    except OutOfRange as error:
        return checked + error.operand, error.index, error.size
    return None


def _compute(op: Op, arrays: Sequence[Array], sizes: Sizes) -> Array:
    """NumPy makes whole arrays of values that a native kernel never stores."""
    type = concrete(op.result.tensor, sizes)
    # NumPy counts the axes of an empty array too, and raises ValueError if they overflow.
    if math.prod(max(dims.evaluate(size, {}), 1) for size in type.shape) < 2**56:
        with contextlib.suppress(MemoryError):
            return run_reference(op, arrays, sizes)
    raise OutOfMemory(f"the reference device has no room for a {op.name} of {type}")
