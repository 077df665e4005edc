"""Trims what each dispatch region binds."""

from ...ir.op_rules import STORES
from ...ir.program import Op, Program, Value, replace_uses, walk
from .prune import remove_dead


def simplify_closures(program: Program) -> None:
    for function in program.routines():
        remove_dead(function.body)
        used = {operand for op in walk(function.body) for operand in op.operands}
        for op in walk(function.body):
            if op.name == "dispatch" and op.regions:
                _simplify(op, used)


def _simplify(op: Op, used: set[Value]) -> None:
    (body,) = op.regions
    inputs, tied = op.inputs, op.attrs["tied"]
    fresh = iter(body.arguments[len(inputs) :])
    outputs = [next(fresh) if slot == -1 else body.arguments[slot] for slot in tied]
    loaded = {each.operands[0] for each in body.ops if each.name == "load"}
    results = {
        result: binding
        for result, binding in zip(op.results, outputs, strict=True)
        if result in used or binding in loaded
    }
    written = set(results.values())
    body.ops = [each for each in body.ops if each.name not in STORES or each.operands[0] in written]

    first: dict[Value, Value] = {}
    same: dict[Value, Value] = {}
    for operand, binding in zip(inputs, body.arguments, strict=False):
        if binding not in written and first.setdefault(operand, binding) is not binding:
            same[binding] = first[operand]
    replace_uses(body, same)
    loads: dict[object, Value] = {}
    for each in body.ops:
        if each.name == "load" and each.operands[0] not in written:
            key = (each.operands[0], each.result.type, *each.attrs.items())
            if loads.setdefault(key, each.result) is not each.result:
                same[each.result] = loads[key]
    replace_uses(body, same)
    remove_dead(body)

    loaded = {each.operands[0] for each in body.ops if each.name == "load"}
    kept = {b: v for b, v in zip(body.arguments, inputs, strict=False) if b in loaded | written}
    body.arguments = [*kept, *(binding for binding in results.values() if binding not in kept)]
    op.operands = [*kept.values(), *op.operands[len(inputs) :]]
    op.results = list(results)
    op.attrs["tied"] = tuple(list(kept).index(b) if b in kept else -1 for b in results.values())
    op.attrs["access"] = tuple(
        "read" * (binding in loaded) + "write" * (binding in written) for binding in body.arguments
    )
