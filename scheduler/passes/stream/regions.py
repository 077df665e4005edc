"""Gathers the work of the device into as few execution regions as that of the host allows.

Each operation gets the earliest slot that its dependencies allow. Even slots hold what the VM does,
and each odd slot becomes one region, which is one submission.
"""

from itertools import groupby

from ...ir.dims import Symbol
from ...ir.offloaded import is_offloaded, vm_blocks
from ...ir.op_rules import TERMINATORS
from ...ir.program import (
    CONTROL,
    LOOPS,
    Block,
    Op,
    Program,
    Value,
    copy_op,
    inputs_of,
    storage_of,
    symbols_of,
    walk,
)
from ..flow.prune import remove_dead

_BEFORE_ALL = -2


def form_regions(program: Program) -> None:
    for block in [each for function in program.routines() for each in vm_blocks(function.body)]:
        slots = _assign_slots(block)
        users: dict[Value, set[int]] = {}
        for op in block.ops:
            if op.name != "reshape":
                for value in inputs_of(op):
                    users.setdefault(storage_of(value), set()).add(slots[op])
        ops: list[Op] = []
        for slot, group in groupby(sorted(block.ops, key=slots.__getitem__), slots.__getitem__):
            together = list(group)
            ops += [_region(together, slot, users)] if slot % 2 else together
        block.ops = [op for op in ops if op.name != "reshape" or storage_of(op.result) in users]
    for function in program.routines():
        remove_dead(function.body)


def is_device_work(op: Op) -> bool:
    return op.name == "dispatch" or is_offloaded(op)


def overwritten(work: Op) -> list[Value]:
    """The storage from outside that `work` writes in place, or passes on as a result."""
    if work.name == "dispatch":
        return [storage_of(work.operands[slot]) for slot in work.attrs["tied"] if slot >= 0]
    consumed: set[Value] = set()
    for op in walk(Block([], [work])):
        if op.name == "dispatch":
            consumed.update(overwritten(op))
        elif op.name in (*LOOPS, "yield"):
            consumed.update(map(storage_of, op.operands))
    return [storage for storage in map(storage_of, inputs_of(work)) if storage in consumed]


def _assign_slots(block: Block) -> dict[Op, int]:
    slots: dict[Op, int] = {}
    made: dict[Value | Symbol, int] = {}
    last_read: dict[Value, int] = {}
    floor = last = _BEFORE_ALL
    for op in block.ops:
        on_device = is_device_work(op)
        inputs = inputs_of(op)
        storages = [storage_of(value) for value in inputs]
        needs: list[Value | Symbol] = [*(storages if on_device else inputs), *symbols_of([op])]
        written = overwritten(op) if on_device else storages if op.name in CONTROL else []
        slot = max(
            last if op.name in (*TERMINATORS, "global.store") else floor,
            *(made.get(need, floor) for need in needs),
            *(last_read.get(storage, floor) for storage in written),
            floor if op.attrs.get("transfer") or op.name == "require" else 0,
        )
        slot += (slot % 2 == 1) != on_device
        slots[op], last = slot, max(last, slot)
        made.update(dict.fromkeys((*op.results, *op.binds), slot))
        if op.name == "require":
            floor = slot  # A kernel may run only once the sizes that it relies on are checked.
        elif op.name != "reshape":
            for storage in storages:
                last_read[storage] = max(slot, last_read.get(storage, slot))
    return slots


def _region(works: list[Op], slot: int, users: dict[Value, set[int]]) -> Op:
    body = Block()
    operands: list[Value] = []
    inside: dict[Value, Value] = {}
    writes: list[Value] = []
    escaping: dict[Value, None] = {}
    for work in works:
        for operand in inputs_of(work):
            storage = storage_of(operand)
            if storage not in inside:
                if storage.op is not None and storage.op.name == "constant":
                    body.ops.append(copy_op(storage.op, inside))
                else:
                    operands.append(storage)
                    inside[storage] = Value(storage.type)
                    body.arguments.append(inside[storage])
            if operand not in inside:
                body.ops.append(Op("reshape", [inside[storage]], [operand.type]))
                inside[operand] = body.ops[-1].result
        writes += overwritten(work)
        body.ops.append(copy_op(work, inside))
        # What undoes a write to state must outlive the region.
        for_undo = work.attrs.get("undo_operands", ())[1:]
        escaping.update((work.operands[at], None) for at in for_undo)
        escaping.update((r, None) for r in work.results if users.get(r, {slot}) != {slot})
    results = [value for value in escaping if inside[value].op is not None]
    body.ops.append(Op("yield", [inside[value] for value in results]))
    attrs: dict[str, object] = {"transfer": True} if slot < 0 else {}
    written = set(writes)
    if positions := tuple(at for at, operand in enumerate(operands) if operand in written):
        attrs["writes"] = positions
    return Op("execute", operands, (), attrs, [body]).adopt(results)
