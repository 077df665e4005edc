"""Lowers regions to command buffers and queue operations, and timepoints to fences."""

from ...ir import dims
from ...ir.commands import work_of
from ...ir.op_rules import QUEUE_OPS
from ...ir.program import (
    Block,
    Function,
    Handle,
    Op,
    Program,
    Value,
    host_blocks,
    replace_uses,
    symbols_of,
    unique_name,
    walk,
)
from ..flow.prune import remove_dead
from ..stream.allocate import members

_RENAMED = {
    "timepoint.immediate": "fence.none",
    "timepoint.import": "fence.import",
    "timepoint.join": "fence.join",
    # The call's own fence is signalled when it returns, so exporting is waiting.
    "timepoint.export": "fence.await",
    "await": "fence.await",
    **{name: f"queue.{name}" for name in QUEUE_OPS},
}


def lower_to_hal(program: Program) -> None:
    for function in program.routines():
        replacements: dict[Value, Value] = {}
        for block in host_blocks(function.body):
            for op in block.ops:
                if op.name == "await":
                    replacements.update(zip(op.results, op.operands, strict=False))
                    op.operands, op.results = op.operands[-1:], []
                elif op.name == "execute":
                    _record(op, function, program)
                if op.name in QUEUE_OPS and op.operands[-1].made_by(
                    "timepoint.immediate", "fence.none"
                ):
                    op.operands.pop()
                op.name = _RENAMED.get(op.name, op.name)
            block.ops = [op for op in block.ops if not _awaits_nothing(op)]
            for value in (*block.arguments, *(r for op in block.ops for r in op.results)):
                if value.type is Handle.TIMEPOINT:
                    value.type = Handle.FENCE
        replace_uses(function.body, replacements)
        remove_dead(function.body)


def _awaits_nothing(op: Op) -> bool:
    immediate = ("timepoint.immediate", "fence.none")
    return op.name == "fence.await" and op.operands[0].made_by(*immediate) is not None


def _record(execute: Op, function: Function, program: Program) -> None:
    region = execute.regions.pop()
    body = Block(region.arguments)
    undo = []
    barriers = -1
    for op in region.ops[:-1]:
        if members(op):
            barriers += 1
            if barriers:
                body.ops.append(Op("barrier"))
        body.ops += members(op) or [op]
        undo += [_undo(each, barriers, body) for each in members(op) if "undo" in each.attrs]
    sizes = tuple(name.dim for name in symbols_of([Op("", body.arguments), *body.ops]))
    dispatches = [op for op in walk(body) if op.name == "dispatch"]
    attrs = {
        "sizes": sizes,
        "category": "transfer" if execute.attrs.get("transfer") else "dispatch",
        "work": dims.total(work_of(op, program) for op in dispatches),
    }
    name = unique_name(f"{function.name}.commands", program.functions)
    program.add(Function(name, "commands", body, attrs))
    execute.attrs = {"commands": name, "sizes": sizes} | ({"undo": tuple(undo)} if undo else {})


def _undo(dispatch: Op, wave: int, body: Block) -> tuple[object, ...]:
    """How to take back a write to state: after which wave, with which bindings, to which place."""
    values = [dispatch.operands[slot] for slot in dispatch.attrs.pop("undo_operands")]
    place = dispatch.attrs.pop("undo")
    bindings = [value if value.op is None else value.op.operands[0] for value in values]
    slots = tuple(body.arguments.index(binding) for binding in bindings)
    return (wave, slots, values[0].shape, values[1].shape, str(values[0].dtype), place)
