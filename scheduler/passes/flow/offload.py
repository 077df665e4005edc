"""Marks the branches and loops that need nothing from the host, for the device to run by itself.

All of their memory is laid out before they start, so no size in them may come from data or change
from one step to the next.
"""

from ...ir import dims
from ...ir.dims import Dim, Symbol
from ...ir.ops import IN_PLACE, TENSOR_OPS
from ...ir.program import (
    BOOL,
    CONTROL,
    LOOPS,
    Block,
    Op,
    Program,
    Value,
    copy_op,
    inputs_of,
    replace_uses,
    storage_of,
    symbols_of,
    walk,
)
from .legalize import clone
from .prune import remove_dead
from .save_overwritten import state_values
from .staging import STAGED_FROM

MAX_COPIED_STATE = 1 << 20
"""The device keeps no log of what a loop overwrites, so it works on a copy of the state. Copying
more bytes than this takes longer than a step of the VM, which keeps such a log."""

_NEED_NO_HOST = frozenset((*TENSOR_OPS, *CONTROL, "define", "require", "item", "yield"))


def offload(program: Program) -> None:
    for function in program.routines():
        if any(op.name in CONTROL for op in function.body.ops):
            _visit(function.body, state_values(function))
            remove_dead(function.body)


def _visit(block: Block, state: set[Value]) -> None:
    ops: list[Op] = []
    for op in block.ops:
        if op.name in CONTROL:
            changed = _changed_state(op, state)
            if _can_offload(op) and all(map(_is_cheap_to_copy, changed)):
                replace_uses(Block([], [op]), {value: clone(value, op, ops) for value in changed})
                for each in list(walk(Block([], [op]))):
                    _mark(each)
            else:
                for region in op.regions:
                    _visit(region, state)
        ops.append(op)
    block.ops = ops


def _changed_state(control: Op, state: set[Value]) -> list[Value]:
    """The state that `control` takes from outside, and may write or give as a result."""
    consumed: list[Value] = []
    for op in walk(Block([], [control])):
        if op.name in (*LOOPS, "yield"):
            consumed += op.operands
        elif op.name in IN_PLACE:
            consumed.append(op.operands[0])
    storages = set(map(storage_of, consumed))
    return [v for v in inputs_of(control) if v in state and storage_of(v) in storages]


def _is_cheap_to_copy(value: Value) -> bool:
    return dims.nonnegative(MAX_COPIED_STATE - value.tensor.nbytes)


def _can_offload(control: Op) -> bool:
    ops = list(walk(Block([], [control])))
    if any(op.name not in _NEED_NO_HOST or _is_streamed(op) for op in ops):
        return False
    return all(_is_self_contained(op) for op in ops if op.name in CONTROL)


def _is_streamed(op: Op) -> bool:
    """Whether `op` stages a piece that is large in every call. Small ones are read in place."""
    if not op.attrs.get("transfer"):
        return False
    nbytes = op.result.tensor.nbytes
    return dims.evaluate(nbytes, dict.fromkeys(dims.symbols(nbytes), 1)) >= STAGED_FROM


def _is_self_contained(op: Op) -> bool:
    if not all(result.is_tensor for result in op.results):
        return False
    if op.name == "for":
        return len(op.binds) == 1 and _only_indexes(op.binds[0], op.regions[0])
    items = [each.operands[0].made_by("item") for each in _testers(op)]
    return not op.binds and all(item and item.operands[0].dtype == BOOL for item in items)


def _testers(op: Op) -> list[Op]:
    """The operations whose first operand is the condition of `op`."""
    return {"if": [op], "while": [op, op.regions[0].ops[-1]], "for": []}[op.name]


def _only_indexes(counter: Symbol, body: Block) -> bool:
    """Whether nothing that the host works out before the loop depends on `counter`."""
    checked_at_ends = {
        op
        for op in body.ops
        if op.name == "require" and dims.stride_in(op.attrs["value"], counter) is not None
    }
    for op in walk(body):
        sizes = [size for result in op.results if result.is_tensor for size in result.shape]
        if op.name == "for":
            sizes.append(op.attrs["count"])
        elif op.name == "item":
            sizes.append(_known_truth(op.operands[0]) or 0)
        elif op.name in ("define", "require") and op not in checked_at_ends:
            sizes += [name.dim for name in symbols_of([op])]
        if any(counter in dims.symbols(size) for size in sizes):
            return False
    return True


def _known_truth(condition: Value) -> Dim | None:
    """1 or 0, if `condition` follows from the sizes of a call."""
    cast = condition.made_by("cast")
    if cast is None or (size := cast.operands[0].made_by("size")) is None:
        return None
    return dims.minimum(dims.maximum(size.attrs["value"], -size.attrs["value"]), 1)


def _mark(op: Op) -> None:
    op.attrs.pop("transfer", None)
    if op.name not in CONTROL:
        return
    op.attrs["device"] = True
    for tester in _testers(op):
        item = tester.operands[0].op
        assert item is not None
        tester.operands[0] = item.operands[0]
    if op.name == "if" and (truth := _known_truth(op.operands[0])) is not None:
        op.attrs["possible"] = truth, 1 - truth
    elif op.name == "for":
        _check_at_ends(op)


def _check_at_ends(loop: Op) -> None:
    """A size that moves evenly with the counter is right at every step if it is at both ends."""
    (body,), counter = loop.regions, loop.binds[0]
    ops: list[Op] = []
    for op in body.ops:
        if op.name == "require" and counter in symbols_of([op]):
            ends = 0, loop.attrs["count"] - 1
            ops += [copy_op(op, {}, dims.substitution({counter: end})) for end in ends]
        else:
            ops.append(op)
    body.ops = ops
