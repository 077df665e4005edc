"""Inlines calls, so that fusion and scheduling see through them."""

from collections import Counter

from ...ir.dims import Dim, Symbol, substitution
from ...ir.program import (
    CONTROL,
    Function,
    Namer,
    Op,
    Program,
    Value,
    bind_shapes,
    copy_op,
    host_blocks,
    replace_uses,
    types_of,
    walk,
)
from ...ir.verifier import callees_first


def inline_calls(program: Program) -> None:
    """A function with control flow stays a call if it is used twice: little would fuse anyway."""
    namer = Namer(program)
    calls = [op for each in program.routines() for op in walk(each.body) if op.name == "call"]
    sites = Counter(op.attrs["callee"] for op in calls)
    for function in callees_first(program):
        replacements: dict[Value, Value] = {}
        for block in list(host_blocks(function.body)):
            ops: list[Op] = []
            for op in block.ops:
                target = program.functions[op.attrs["callee"]] if op.name == "call" else None
                if target is not None and (sites[target.name] == 1 or _is_straight(target)):
                    ops += _expand(op, target, namer, replacements)
                else:
                    ops.append(op)
            block.ops = ops
        replace_uses(function.body, replacements)
    _drop_uncalled(program)


def _is_straight(function: Function) -> bool:
    return not any(op.name in (*CONTROL, "call") for op in function.body.ops)


def _expand(call: Op, target: Function, namer: Namer, replacements: dict[Value, Value]) -> list[Op]:
    body = target.body
    sizes: dict[Symbol, Dim] = bind_shapes(types_of(body.arguments), types_of(call.operands))
    sizes.update((name, namer.fresh(name.name)) for op in walk(body) for name in op.binds)
    values = dict(zip(body.arguments, call.operands, strict=True))
    *ops, ending = (copy_op(op, values, substitution(sizes)) for op in body.ops)
    # Sizes that the callee finds out take the names that the caller knows them by.
    learnt = bind_shapes(types_of(call.results), types_of(ending.operands))
    ops += [
        Op("define", attrs={"binds": (name.dim,), "value": learnt[name]}) for name in call.binds
    ]
    for result, returned in zip(call.results, ending.operands, strict=True):
        if result.type == returned.type:
            replacements[result] = returned
        else:
            ops.append(Op("reshape", [returned], location=call.location).adopt([result]))
    return ops


def _drop_uncalled(program: Program) -> None:
    needed: set[str] = set()
    for function in reversed(callees_first(program)):
        if function.kind == "public" or function.name in needed:
            needed.update(op.attrs["callee"] for op in walk(function.body) if op.name == "call")
        else:
            del program.functions[function.name]
