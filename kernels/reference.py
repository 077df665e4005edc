"""Runs the command buffers of a scheduled program with NumPy, in the very same memory."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..errors import OutOfMemory
from ..queues.memory.allocator import Memory, bytes_of
from ..queues.memory.storage import Storage
from ..queues.operation import Access
from ..queues.ops.python_executor import Dispatch, PythonExecutor
from ..scheduler.ir import dims
from ..scheduler.ir.commands import place_of, waves_of
from ..scheduler.ir.dims import Symbol
from ..scheduler.ir.op_rules import checked_indices
from ..scheduler.ir.ops import (
    OutOfRange,
    concrete,
    concrete_attrs,
    run_reference,
    scatter_into,
    window,
)
from ..scheduler.ir.program import Array, Function, Op, Program, Value
from .backend import Recording
from .cpu.passes import CPU_LOWERING
from .host import HostBackend, out_of_range

Sizes = Mapping[Symbol, int]


def _bind(formal: Sequence[Any], actual: Sequence[int]) -> Sizes:
    return {name: size for dim, size in zip(formal, actual, strict=True) for name in dim.symbols}


class ReferenceBackend(HostBackend):
    """It runs what the CPU's passes make, so a fault that both devices share is not a kernel's."""

    name = "reference"
    lowering = CPU_LOWERING

    def record(self, program: Program) -> dict[str, Recording]:
        return {each.name: _Recording(each, program) for each in program.of_kind("commands")}


class _Recording:
    def __init__(self, commands: Function, program: Program) -> None:
        self._commands, self._program = commands, program
        self._waves = waves_of(commands)

    def prepare(self, sizes: Sequence[int]) -> "_Submission":
        known = _bind(self._commands.attrs["sizes"], sizes)
        return _Submission(self._program, self._commands.body.arguments, self._waves, known)


@dataclass
class _Submission:
    program: Program
    bindings: Sequence[Value]
    waves: Sequence[Sequence[Op]]
    sizes: Sizes
    is_small: bool = False

    def executor(
        self, memories: Sequence[Memory], storages: Sequence[Storage] = ()
    ) -> PythonExecutor:
        named = storages or [Storage(memory.nbytes) for memory in memories]
        bound = dict(zip(self.bindings, zip(memories, named, strict=True), strict=True))
        return PythonExecutor([self._dispatch(op, bound) for op in wave] for wave in self.waves)

    def _dispatch(self, dispatch: Op, bound: Mapping[Value, tuple[Memory, Storage]]) -> Dispatch:
        sizes = self.sizes
        executable = self.program.functions[dispatch.attrs["entry"]]
        places: list[tuple[Array, Any]] = []
        accesses = []
        for operand, access in zip(dispatch.operands, executable.attrs["access"], strict=True):
            base, offset = place_of(operand)
            type, start = concrete(operand.tensor, sizes), dims.evaluate(offset, sizes)
            if base.op is None:
                memory, storage = bound[base]
                stop = start + dims.evaluate(type.nbytes, {})
                places.append((bytes_of(memory)[start:stop].view(type.dtype), type.shape))
                accesses.append(Access(storage, start, stop, access != "read"))
            else:
                places.append((base.op.attrs["value"], type.shape))
        actual = [dims.evaluate(size, sizes) for size in dispatch.attrs["sizes"]]
        inner = _bind(executable.attrs["sizes"], actual)
        run = partial(
            _run, self.program, executable, places, inner, dispatch.attrs.get("checks", ())
        )
        name = "transfer" if dispatch.attrs.get("transfer") else f"dispatch {executable.name}"
        return Dispatch(name, 1, run, accesses)


def _run(
    program: Program,
    executable: Function,
    places: Sequence[tuple[Array, Any]],
    sizes: Sizes,
    checks: Sequence[str],
    workgroup: int,
) -> None:
    fault = _evaluate(program, executable, [base.reshape(shape) for base, shape in places], sizes)
    if fault is not None:
        raise out_of_range(checks[fault[0]], *fault[1:])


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
                inner = _bind(stage.attrs["sizes"], concrete_attrs(op, sizes)["sizes"])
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
