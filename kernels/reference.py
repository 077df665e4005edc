"""Runs the command buffers of a scheduled program with NumPy, in the very same memory."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..errors import InputError, OutOfMemory
from ..queues.memory.storage import Storage
from ..queues.ops.execution import Access, PythonExecutor, Step, Waves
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

Sizes = Mapping[Symbol, int]


def out_of_range(where: str, index: int, size: int) -> InputError:
    return InputError(
        f"{where}: index {index} is out of range for an axis of size {size}"
        + (f" (expected {-size} to {size - 1})" if size else "")
    )


def _bind(formal: Sequence[Any], actual: Sequence[int]) -> Sizes:
    return {name: size for dim, size in zip(formal, actual, strict=True) for name in dim.symbols}


class ReferenceRecording:
    is_light = False

    def __init__(self, commands: Function, program: Program) -> None:
        self._commands, self._program = commands, program
        self._waves = waves_of(commands)

    def executor(
        self, sizes: Sequence[int], storages: Sequence[Storage], ready: bool, patient: bool
    ) -> PythonExecutor:
        known = _bind(self._commands.attrs["sizes"], sizes)
        bound = dict(zip(self._commands.body.arguments, storages, strict=True))

        def waves() -> Waves:
            return ([self._step(op, known, bound) for op in wave] for wave in self._waves)

        return PythonExecutor(waves)

    def _step(self, dispatch: Op, sizes: Sizes, storages: Mapping[Value, Storage]) -> Step:
        executable = self._program.functions[dispatch.attrs["entry"]]
        places: list[tuple[Storage | Array, int, Any]] = []
        accesses = []
        for operand, access in zip(dispatch.operands, executable.attrs["access"], strict=True):
            base, offset = place_of(operand)
            type, start = concrete(operand.tensor, sizes), dims.evaluate(offset, sizes)
            places.append(
                (storages[base] if base.op is None else base.op.attrs["value"], start, type)
            )
            if base.op is None:
                stop = start + dims.evaluate(type.nbytes, {})
                accesses.append(Access(storages[base], start, stop, access != "read"))
        actual = [dims.evaluate(size, sizes) for size in dispatch.attrs["sizes"]]
        inner = _bind(executable.attrs["sizes"], actual)
        run = partial(
            _run, self._program, executable, places, inner, dispatch.attrs.get("checks", ())
        )
        name = "transfer" if dispatch.attrs.get("transfer") else f"dispatch {executable.name}"
        return Step(name, 1, run, accesses)


def _run(
    program: Program,
    executable: Function,
    places: Sequence[tuple[Storage | Array, int, Any]],
    sizes: Sizes,
    checks: Sequence[str],
    workgroup: int,
) -> None:
    def view(base: Storage | Array, start: int, type: Any) -> Array:
        if isinstance(base, Storage):
            base = base.bytes()[start : start + type.nbytes].view(type.dtype)
        return base.reshape(type.shape)

    fault = _evaluate(program, executable, [view(*place) for place in places], sizes)
    if fault is not None:
        # Raised here, because a traceback that held the views would keep their memory from reuse.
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
