"""Calls to a compiled module from a function that is being traced."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...scheduler.ir import dims
from ...scheduler.ir.dims import Dim
from ...scheduler.ir.program import (
    Function,
    Op,
    Program,
    TensorType,
    Value,
    bind_shapes,
    copy_block,
    map_type,
    types_of,
    unique_name,
    walk,
)
from ..capture.builder import add_op, current, refuse
from ..capture.shaping import conform
from ..capture.tracer import Tracer, lift
from .checks import narrowed
from .random import next_key
from .state import State, current_value
from .ufuncs import convert, promoted


def call_program(
    program: Program, name: str, args: Sequence[Any], states: Mapping[str, State]
) -> list[Tracer]:
    """Call the public function `name` of `program`. `states` stand for its globals."""
    capture, function = current(), program.functions[name]
    formal = [argument.tensor for argument in function.body.arguments]
    args = [*args[:-1], next_key()] if function.attrs.get("random") else args
    if texts := function.attrs.get("text_inputs"):
        raise refuse(f"input {texts[0]!r} takes strings, so call this module outside the function")
    values = []
    for label, arg, type in zip(function.attrs["inputs"], args, formal, strict=True):
        arg = arg if isinstance(arg, int | float) else lift(arg)
        if not np.can_cast(promoted([arg, type.dtype.type()]), type.dtype, "same_kind"):
            raise refuse(f"input {label!r} must be {type.dtype}, but is {promoted([arg])}")
        if isinstance(arg, Tracer) and arg.dtype.kind in "iu" and type.dtype.kind in "iu":
            arg = narrowed(arg, type.dtype, f"a value of input {label!r}")
        values.append(convert(arg, type.dtype))
    sizes = bind_shapes(formal, types_of(values))
    operands = [
        conform(value, [dims.substitute(dim, sizes) for dim in type.shape], f"input {label!r}")
        for label, value, type in zip(function.attrs["inputs"], values, formal, strict=True)
    ]
    used = {
        kind: [states[op.attrs["name"]] for op in function.body.ops if op.name == kind]
        for kind in ("global.load", "global.store")
    }
    operands += [current_value(capture, state) for state in used["global.load"]]

    callee = capture.program.functions[_import(program, name)]
    learnt: dict[Dim, Dim] = {}

    def outside(type: TensorType) -> Any:
        for dim in type.shape:
            if not dims.symbols(dim) <= sizes.keys() and dim not in learnt:
                learnt[dim] = capture.namer.fresh("size")
        known = map_type(type, sizes)
        assert isinstance(known, TensorType)
        return TensorType(
            tuple(learnt.get(a, b) for a, b in zip(type.shape, known.shape, strict=True)),
            type.dtype,
        )

    types = [outside(value.tensor) for value in callee.body.ops[-1].operands]
    binds = {"binds": tuple(learnt.values())} if learnt else {}
    results = add_op("call", operands, types, callee=callee.name, **binds).results
    count = len(function.attrs["outputs"])
    capture.scope.states.update(zip(used["global.store"], results[count:], strict=True))
    return [Tracer(result) for result in results[:count]]


def _import(program: Program, name: str) -> str:
    """Copy a function into the capture as a private one, which takes and gives state as values."""
    capture = current()
    if (program, name) not in capture.callees:
        body = copy_block(program.functions[name].body, {})
        for op in body.ops:
            if op.name == "global.load":
                op.result.op = None
                body.arguments.append(op.result)
        stored: list[Value] = [op.operands[0] for op in body.ops if op.name == "global.store"]
        ending = Op("return", [*body.ops[-1].operands, *stored])
        body.ops = [*(op for op in body.ops[:-1] if not op.name.startswith("global.")), ending]
        for op in walk(body):
            if op.name == "call":
                op.attrs["callee"] = _import(program, op.attrs["callee"])
        imported = Function(unique_name(name, capture.program.functions), "private", body)
        capture.callees[program, name] = capture.program.add(imported).name
    return capture.callees[program, name]
