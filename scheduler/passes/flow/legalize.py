"""Puts tensor operations into the forms that kernels can be made of."""

from ...ir import dims
from ...ir.indexing import (
    merges_axes,
    under_views,
)
from ...ir.ops import IN_PLACE, SOURCES, VIEWS
from ...ir.program import Block, Op, Program, TensorType, Value, copy_op, host_blocks
from .prune import remove_dead

MAX_PIECES = 8
"""Each piece of a concat is code in a kernel, so a wider one is built from narrower ones."""

Joined = dict[tuple[int, tuple[Value, ...]], Value]
"""Those, by axis and pieces. Concats that begin alike, as in a dense block, share them."""


def legalize(program: Program) -> None:
    for function in program.routines():
        blocks = list(host_blocks(function.body))
        for block in blocks:
            _localize(block)
        for block in blocks:
            ops: list[Op] = []
            joined: Joined = {}
            for op in block.ops:
                _legalize(op, ops, joined)
                ops.append(op)
            block.ops = ops
        remove_dead(function.body)


def _localize(block: Block) -> None:
    """Copy the constants and views that `block` uses into it, where they can fuse."""
    local = {*block.arguments, *(result for op in block.ops for result in op.results)}
    copies: dict[Value, Value] = {}
    ops: list[Op] = []
    for op in block.ops:
        for operand in op.operands:
            chain = []
            while operand not in local and operand not in copies and operand.op is not None:
                if operand.op.name not in (*VIEWS, *SOURCES, "constant") or merges_axes(operand.op):
                    break
                chain.append(operand.op)
                if not operand.op.operands:
                    break
                operand = operand.op.operands[0]
            ops += [copy_op(link, copies) for link in reversed(chain)]
        op.operands = [copies.get(operand, operand) for operand in op.operands]
        ops.append(op)
    block.ops = ops


def clone(value: Value, user: Op, ops: list[Op]) -> Value:
    ops.append(Op("clone", [value], [value.type], location=user.location))
    return ops[-1].result


def _legalize(op: Op, ops: list[Op], joined: Joined) -> None:
    """Change `op`, after adding what it needs to `ops`."""
    if op.name in IN_PLACE:
        # An element must not be read after another workgroup has overwritten it.
        target = under_views(op.operands[0])
        for position, operand in enumerate(op.operands):
            if position and under_views(operand) is target:
                op.operands[position] = clone(operand, op, ops)
    while op.name == "concat" and len(op.operands) > MAX_PIECES:
        axis, pieces = op.attrs["axis"], op.operands
        whole = len(pieces) - len(pieces) % MAX_PIECES
        groups = [
            tuple(pieces[start : start + MAX_PIECES]) for start in range(0, whole, MAX_PIECES)
        ]
        for group in (group for group in groups if (axis, group) not in joined):
            shape = list(group[0].shape)
            shape[axis] = dims.total(piece.shape[axis] for piece in group)
            type = TensorType(tuple(shape), group[0].dtype)
            ops.append(Op("concat", group, [type], op.attrs, location=op.location))
            joined[axis, group] = ops[-1].result
        op.operands = [*(joined[axis, group] for group in groups), *pieces[whole:]]
