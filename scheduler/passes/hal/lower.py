"""Lowers regions to command buffers and queue operations, and timepoints to fences."""

from ...ir.commands import steps_of, work_of_one_pass
from ...ir.op_rules import QUEUE_OPS
from ...ir.program import (
    CONTROL,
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
)
from ..flow.prune import remove_dead
from ..stream.waves import members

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
    body = Block(region.arguments, _with_barriers(region.ops[:-1]))
    waves = enumerate(step for step in steps_of(body) if isinstance(step, list))
    undo = [_undo(op, number, body) for number, wave in waves for op in wave if "undo" in op.attrs]
    sizes = tuple(name.dim for name in symbols_of([Op("", body.arguments), *body.ops]))
    attrs = {
        "sizes": sizes,
        "category": "transfer" if execute.attrs.get("transfer") else "dispatch",
        "work": work_of_one_pass(body, program),
    }
    name = unique_name(f"{function.name}.commands", program.functions)
    program.add(Function(name, "commands", body, attrs))
    execute.attrs = {"commands": name, "sizes": sizes} | ({"undo": tuple(undo)} if undo else {})


def _with_barriers(ops: list[Op]) -> list[Op]:
    """A branch or a loop waits for what is before it, and is waited for, without one."""
    commands: list[Op] = []
    follows_wave = False
    for op in ops:
        if members(op):
            commands += [Op("barrier")] if follows_wave else []
            follows_wave = True
        elif op.name in CONTROL:
            follows_wave = False
            for region in op.regions:
                region.ops = _with_barriers(region.ops)
        commands += members(op) or [op]
    return commands


def _undo(dispatch: Op, wave: int, body: Block) -> tuple[object, ...]:
    """How to take back a write to state: after which wave, with which bindings, to which place."""
    values = [dispatch.operands[slot] for slot in dispatch.attrs.pop("undo_operands")]
    place = dispatch.attrs.pop("undo")
    bindings = [value if value.op is None else value.op.operands[0] for value in values]
    slots = tuple(body.arguments.index(binding) for binding in bindings)
    return (wave, slots, values[0].shape, values[1].shape, str(values[0].dtype), place)
