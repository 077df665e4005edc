"""Lets a loop copy the next piece of its input while it computes on this one."""

from ...ir import dims
from ...ir.program import (
    Handle,
    Op,
    Program,
    Value,
    all_host_blocks,
    replace_uses,
    storage_of,
    walk,
)
from .timepoints import TIMEPOINT


def pipeline_transfers(program: Program) -> None:
    for block in all_host_blocks(program):
        ops: list[Op] = []
        for op in block.ops:
            staging = _staging(op) if op.name == "for" else None
            ops += [op] if staging is None else _double(op, staging)
        block.ops = ops


def _staging(loop: Op) -> Op | None:
    """The alloca of the buffers that `loop` copies into, if none of them outlives its iteration."""
    (body,) = loop.regions
    copy = next((op for op in body.ops if op.name == "execute" and op.attrs.get("transfer")), None)
    alloca = copy.operands[-1].made_by("alloca") if copy is not None else None
    if alloca is None or alloca.operands != body.arguments[-1:]:
        return None
    buffers = set(alloca.results[:-1])
    for op in walk(body):
        for slot, operand in enumerate(op.operands):
            reads = op.name in ("execute", "host_call", "reshape")
            if storage_of(operand) in buffers and (not reads or slot in op.attrs.get("writes", ())):
                return None
    return alloca


def _double(loop: Op, alloca: Op) -> list[Op]:
    (body,) = loop.regions
    *buffers, ready = alloca.results
    types = [buffer.type for buffer in buffers] * 2
    pair = Op("alloca", loop.operands[-1:], [*types, TIMEPOINT], {"pooled": (True,) * len(types)})
    *doubled, allocated = pair.results

    # Iteration i reuses the buffers of iteration i - 2, so its copy waits only for that one to end.
    previous, before_previous = body.arguments[-1], Value(TIMEPOINT)
    loop.operands[-1:] = [allocated, allocated]
    body.arguments.insert(-1, before_previous)
    loop.results.insert(-1, Value(TIMEPOINT, loop))
    body.ops[-1].operands.insert(-1, previous)

    parity = Op("index", (), [Handle.SCALAR], {"value": dims.mod(loop.binds[0].dim, 2)})
    selects = [
        Op("select", [parity.result, odd, even]).adopt([buffer])
        for buffer, even, odd in zip(buffers, doubled, doubled[len(buffers) :], strict=False)
    ]
    body.ops = [parity, *selects, *(op for op in body.ops if op is not alloca)]
    replace_uses(body, {ready: before_previous})
    return [pair, loop, *(Op("dealloca", [b, loop.results[-1]], [TIMEPOINT]) for b in doubled)]
