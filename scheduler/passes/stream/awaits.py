"""Turns host awaits into waits on the device, and sinks the rest to where the host needs them."""

from collections import Counter

from ...ir.op_rules import is_time
from ...ir.program import CONTROL, Block, Op, Program, Value, count_uses
from .timepoints import join


def fold_awaits(program: Program) -> None:
    for function in program.routines():
        _fold(function.body, {}, count_uses(function.body))


def _fold(
    block: Block, unready: dict[Value, tuple[Value, list[Value]]], uses: Counter[Value]
) -> None:
    """`unready` maps what was awaited to the same tensor before that, and to its timepoints."""
    ops: list[Op] = []
    for op in block.ops:
        waits = [t for operand in op.operands for t in unready.get(operand, (operand, []))[1]]
        op.operands = [unready.get(operand, (operand,))[0] for operand in op.operands]
        if op.name == "await":
            *tensors, timepoint = op.operands
            # An await that is the only way to learn of a failure has to stay.
            if tensors and (uses[timepoint] > 1 or any(uses[result] for result in op.results)):
                sources = [(tensor, [*waits, timepoint]) for tensor in tensors]
                unready.update(zip(op.results, sources, strict=True))
                continue
        if waits and op.name == "reshape":
            unready[op.result] = (op.result, waits)
        elif waits and op.operands and is_time(op.operands[-1]):
            op.operands[-1] = join([op.operands[-1], *waits], ops)
        elif waits and op.name == "return" and ops and ops[-1].name == "timepoint.export":
            export = ops.pop()
            export.operands = [join([*export.operands, *waits], ops)]
            ops.append(export)
        elif waits:
            tensors = [operand for operand in op.operands if operand.is_tensor]
            awaited = Op("await", [*tensors, join(waits, ops)], [value.type for value in tensors])
            ready = dict(zip(tensors, awaited.results, strict=True))
            op.operands = [ready.get(operand, operand) for operand in op.operands]
            ops.append(awaited)
        if op.name in CONTROL:
            for region in op.regions:
                _fold(region, unready, uses)
        ops.append(op)
    block.ops = ops
