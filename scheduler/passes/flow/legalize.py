"""Puts tensor operations into the forms that kernels can be made of."""

import math

from ...ir import dims
from ...ir.indexing import (
    contiguous_axes,
    is_view,
    linearize,
    merges_axes,
    through_views,
    variables,
)
from ...ir.ops import IN_PLACE, SOURCES, VIEWS
from ...ir.program import Block, Op, Program, TensorType, Value, copy_op, host_blocks
from ...ir.windows import suits_winograd
from .prune import remove_dead

MAX_PIECES = 8
"""A concat reads every piece for every element, so a wider one is built from narrower ones."""
MIN_RUN = 16
"""A matmul copies its left operand if that lies in memory in shorter runs than this."""


def legalize(program: Program) -> None:
    for function in program.routines():
        blocks = list(host_blocks(function.body))
        for block in blocks:
            _localize(block)
        for block in blocks:
            ops: list[Op] = []
            for op in block.ops:
                _legalize(op, ops)
                ops.append(op)
            block.ops = ops
        remove_dead(function.body)


def under_views(value: Value) -> Value:
    while value.op is not None and value.op.name in VIEWS:
        value = value.op.operands[0]
    return value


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


def _copy(value: Value, user: Op, ops: list[Op]) -> Value:
    ops.append(Op("clone", [value], [value.type], location=user.location))
    return ops[-1].result


def _run_length(value: Value, count: int) -> dims.Dim:
    """How many elements of the last `count` axes of `value` can be read straight from memory."""
    base, _ = through_views(value, variables("i", value.shape))
    if base.made_by(*SOURCES) or (base.made_by("constant") and base.tensor.size == 1):
        return 0
    axes = contiguous_axes(value, count)
    return dims.product(value.shape[-axes:]) if axes else 0


def _sum_over_windows(op: Op, ops: list[Op]) -> None:
    """Let a matmul read a view of several axes in runs, and not from a flattened copy of it."""
    left, weight = op.operands
    if (reshape := left.made_by("reshape")) is None or left.dtype.itemsize < 4:
        return
    (source,) = reshape.operands
    count = len(source.shape) - len(left.shape) + 1
    if count < 2 or source.shape[:-count] != left.shape[:-1]:
        return
    for view, needed in ((source, []), _from_a_copy(source)):
        if view.op is None or not is_view(view.op):
            return
        # Calls of different shapes run as one, so their runs must lie equally far apart.
        start = (*[0] * (len(left.shape) - 1), *variables("k", view.shape[-count:]))
        base, at = through_views(view, start)
        fixed = all(name.limit is not None for name in dims.symbols(linearize(at, base.shape)))
        in_runs = dims.nonnegative(_run_length(view, count) - MIN_RUN)
        if in_runs and (fixed or suits_winograd(view, weight)):
            ops += needed
            op.operands[0], op.attrs["summed"] = view, count
            return


def _from_a_copy(windows: Value) -> tuple[Value, list[Op]]:
    """The same windows, over a contiguous copy of what they slide on, and the ops for that."""
    views: list[Op] = []
    value = windows
    while value.op is not None and is_view(value.op):
        views.insert(0, value.op)
        value = value.op.operands[0]
    while views and views[0].name != "unfold":
        value = views.pop(0).result
    if not views:
        return windows, []
    ops: list[Op] = []
    copies = {value: _copy(value, views[0], ops)}
    ops += [copy_op(view, copies) for view in views]
    return copies[windows], ops


def _legalize(op: Op, ops: list[Op]) -> None:
    """Change `op`, after adding what it needs to `ops`."""
    if op.name == "matmul":
        weight = op.operands[1]
        if weight.made_by("constant") and len(weight.shape) == 2 and weight.tensor.size != 1:
            op.attrs["packed"] = True
            _sum_over_windows(op, ops)
        if _run_length(op.operands[0], 1) == 0:
            op.operands[0] = _copy(op.operands[0], op, ops)
    elif op.name in IN_PLACE:
        # An element must not be read after another workgroup has overwritten it.
        target = under_views(op.operands[0])
        for position, operand in enumerate(op.operands):
            if position and under_views(operand) is target:
                op.operands[position] = _copy(operand, op, ops)
    while op.name == "concat" and len(op.operands) > MAX_PIECES:
        axis, pieces = op.attrs["axis"], op.operands
        step = min(MAX_PIECES, math.ceil(len(pieces) / MAX_PIECES))
        op.operands = []
        for group in (pieces[start : start + step] for start in range(0, len(pieces), step)):
            shape = list(group[0].shape)
            shape[axis] = dims.total(piece.shape[axis] for piece in group)
            type = TensorType(tuple(shape), group[0].dtype)
            ops.append(Op("concat", group, [type], op.attrs, location=op.location))
            op.operands.append(ops[-1].result)
