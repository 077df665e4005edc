"""Marks the weights that matmuls read in a packed form, and gives matmuls rows that are runs."""

from ....scheduler.ir import dims
from ....scheduler.ir.indexing import contiguous_axes, is_view, linearize, through_views, variables
from ....scheduler.ir.ops import SOURCES
from ....scheduler.ir.program import Op, Program, Value, copy_op, host_blocks
from ....scheduler.passes.flow.legalize import clone
from ....scheduler.passes.flow.prune import remove_dead
from .winograd import suits_winograd

MIN_RUN = 16
"""A matmul copies its left operand if that lies in memory in shorter runs than this."""


def pack_weights(program: Program) -> None:
    for function in program.routines():
        for block in host_blocks(function.body):
            ops: list[Op] = []
            for op in block.ops:
                if op.name == "matmul":
                    _prepare(op, ops)
                ops.append(op)
            block.ops = ops
        remove_dead(function.body)


def _prepare(op: Op, ops: list[Op]) -> None:
    weight = op.operands[1]
    if weight.made_by("constant") and len(weight.shape) == 2 and weight.tensor.size != 1:
        op.attrs["packed"] = True
        _sum_over_windows(op, ops)
    if _run_length(op.operands[0], 1) == 0:
        op.operands[0] = clone(op.operands[0], op, ops)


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
    copies = {value: clone(value, views[0], ops)}
    ops += [copy_op(view, copies) for view in views]
    return copies[windows], ops
