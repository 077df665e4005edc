"""Runs the command buffers of a scheduled program with NumPy, in the very same memory."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..errors import OutOfMemory
from ..queues.memory.allocator import Memory, bytes_of
from ..queues.memory.storage import Storage
from ..queues.operation import Access
from ..queues.ops.python_executor import Dispatch, InnerWave, PythonExecutor, Waves
from ..scheduler.ir import dims
from ..scheduler.ir.commands import bind_sizes, place_of
from ..scheduler.ir.dims import Symbol
from ..scheduler.ir.op_rules import checked_indices
from ..scheduler.ir.ops import (
    concrete,
    concrete_attrs,
    run_reference,
)
from ..scheduler.ir.places import OutOfRange, scatter_into, window
from ..scheduler.ir.program import Array, Function, Op, Program, Value
from .command_walk import Condition, Script, Walk
from .host import out_of_range

Sizes = Mapping[Symbol, int]


class NumPyRecording:
    def __init__(self, commands: Function, program: Program) -> None:
        self._script, self._program = Script[list[Op]](commands, iter), program

    def prepare(self, sizes: Sequence[int]) -> "_Submission":
        return _Submission(self._program, self._script, sizes)


@dataclass
class _Submission:
    program: Program
    script: Script[list[Op]]
    sizes: Sequence[int]
    is_small: bool = False

    def executor(
        self, memories: Sequence[Memory], storages: Sequence[Storage] = ()
    ) -> PythonExecutor:
        named = storages or [Storage(memory.nbytes) for memory in memories]
        run = _Run(self.program, Walk(self.script, self.sizes), memories, named)
        return PythonExecutor(run.waves())


_NO_WORK = Dispatch("", 1, lambda workgroup: None)


@dataclass
class _Run:
    program: Program
    walk: Walk[list[Op]]
    memories: Sequence[Memory]
    storages: Sequence[Storage]

    def waves(self) -> Waves:
        for step in self.walk:
            if isinstance(step, Condition):
                step.holds = bool(bytes_of(self.memories[step.place.binding])[step.place.offset])
            else:
                wave = [self._dispatch(op) for op in step.commands] or [_NO_WORK]
                yield InnerWave(wave) if step.is_inner else wave

    def _array(self, operand: Value) -> Array:
        shape = [dims.evaluate(size, self.walk.sizes) for size in operand.shape]
        if (constant := place_of(operand)[0].made_by("constant")) is not None:
            value: Array = constant.attrs["value"]
            return value.reshape(shape)
        binding, start = self.walk.place(operand)
        stop = start + math.prod(shape) * operand.dtype.itemsize
        return bytes_of(self.memories[binding])[start:stop].view(operand.dtype).reshape(shape)

    def _dispatch(self, dispatch: Op) -> Dispatch:
        executable = self.program.functions[dispatch.attrs["entry"]]
        accesses = []
        for operand, access in zip(dispatch.operands, executable.attrs["access"], strict=True):
            if not place_of(operand)[0].made_by("constant"):
                binding, start = self.walk.place(operand)
                stop = start + dims.evaluate(operand.tensor.nbytes, self.walk.sizes)
                accesses.append(Access(self.storages[binding], start, stop, access != "read"))
        name = "transfer" if dispatch.attrs.get("transfer") else f"dispatch {executable.name}"
        return Dispatch(name, 1, partial(self._run, dispatch, executable), accesses)

    def _run(self, dispatch: Op, executable: Function, workgroup: int) -> None:
        actual = [dims.evaluate(size, self.walk.sizes) for size in dispatch.attrs["sizes"]]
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
