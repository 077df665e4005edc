"""Trims what each dispatch region binds."""

from ...ir.op_rules import STORES
from ...ir.program import Op, Program, Value, replace_uses, resolve, walk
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
    inputs, tied = op.operands, op.attrs["tied"]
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
    for_undo = [resolve(body.arguments[slot], same) for slot in op.attrs.get("undo_operands", ())]
    needed = {*loaded, *written, *for_undo}
    kept = {b: v for b, v in zip(body.arguments, inputs, strict=False) if b in needed}
    if for_undo:
        op.attrs["undo_operands"] = tuple(map(list(kept).index, for_undo))
    body.arguments = [*kept, *(binding for binding in results.values() if binding not in kept)]
    op.operands = list(kept.values())
    op.results = list(results)
    op.attrs["tied"] = tuple(list(kept).index(b) if b in kept else -1 for b in results.values())
    op.attrs["access"] = tuple(
        "read" if binding not in written else "readwrite" if binding in loaded else "write"
        for binding in body.arguments
    )
