"""Copies a tensor wherever it is about to be overwritten, or given away, but is still needed.

A tensor is *consumed* by an in-place write, by entering a loop, by leaving a block, and by being
stored as state. Only its owner may consume it, and only in its last use.
"""

from collections import Counter

from ...ir.program import CONTROL, LOOPS, Block, Op, Program, Value, inputs_of, storage_of, walk
from .fuse import clone_dispatch


def insert_copies(program: Program) -> None:
    for function in program.routines():
        ops = list(walk(function.body))
        replaced = {op.attrs["name"] for op in ops if op.name == "global.store"}
        state = (op for op in ops if op.name == "global.load" and op.attrs["name"] in replaced)
        caches = (function.body.arguments[slot] for slot in function.attrs.get("owned", ()))
        loads = {op.results[0]: op.attrs["name"] for op in state}
        _visit(function.body, {*loads, *caches})
        # Forks share state, so a call needs a copy of its own of each variable that it consumes.
        taken = (storage_of(op.operands[n]) for op in walk(function.body) for n in _consumed(op))
        if names := {loads[value]: None for value in taken if value in loads}:
            function.attrs["consumes"] = tuple(names)


def _consumed(op: Op) -> list[int]:
    if op.name == "dispatch":
        return [slot for slot in op.attrs["tied"] if slot >= 0]
    if op.name in (*LOOPS, "yield", "return", "global.store"):
        return [slot for slot, operand in enumerate(op.operands) if operand.is_tensor]
    return []


def _visit(block: Block, owned: set[Value]) -> None:
    last_use = {storage_of(value): op for op in block.ops for value in inputs_of(op)}
    ops = []
    for op in block.ops:
        captured = [] if op.name not in CONTROL else inputs_of(Op("", regions=op.regions))
        uses = Counter(storage_of(value) for value in (*op.operands, *captured))
        dying = {storage for storage in uses if storage in owned and last_use[storage] is op}
        for slot in _consumed(op):
            storage = storage_of(op.operands[slot])
            if storage not in dying or uses[storage] > 1:
                ops.append(clone_dispatch(op.operands[slot], op.location))
                op.operands[slot] = ops[-1].result
                uses[storage] -= 1
        if op.name in CONTROL:
            for region in op.regions:
                _visit(region, set(region.arguments) if op.name in LOOPS else set(dying))
        if op.name in ("dispatch", "call", "host_call", *CONTROL):
            owned.update(op.results)
        ops.append(op)
    block.ops = ops
