"""Plans the kernels that are loops: elementwise code, reductions and transposes."""

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim, ceildiv, floordiv, maximum, minimum
from ....scheduler.ir.elementwise import ELEMENTWISE
from ....scheduler.ir.indexing import (
    delinearize,
    find,
    iteration_space,
    last_long_axis,
    linearize,
    reduced_lengths,
    symbols_in,
    trace_indices,
    variables,
    window_index,
)
from ....scheduler.ir.ops import VIEWS
from ....scheduler.ir.program import Block, Value
from .plan import WORKGROUP_WORK, Kind, Plan

WORK_PER_INSTRUCTION = 4
"""One vector instruction on one element takes about as long as this many matmul operations."""
COLUMN_STEP = 64
"""A block of columns starts at a multiple of this, which the widest vectors divide."""
MAX_TRANSPOSED = 2
TRANSPOSE_COLUMNS = 128
MIN_SQUARE = 8
"""With a side shorter than this, gathering elements is faster than transposing squares."""


def cost_of(body: Block) -> int:
    """The work of the elementwise operations of a kernel, for one element."""
    total = 0
    for op in body.ops:
        if op.name in ELEMENTWISE:
            total += ELEMENTWISE[op.name].cost
        elif op.name == "concat":
            total -= 2 * (len(op.operands) - 2)  # An element comes from one piece only.
        elif op.name not in (*VIEWS, "splat"):
            total += 2
    return max(total, 2) * WORK_PER_INSTRUCTION


def plan_loops(body: Block) -> Plan:
    space, _ = iteration_space(body)
    last = last_long_axis(space.shape) or 0
    if find(body, "reduce", "concat", "gather", "store.scatter") is not None:
        return _plan_rows(body, last)
    strides = [_strides(body, split) for split in range(last + 1)]
    for split, found in enumerate(strides):
        if found <= {0, 1}:
            return _plan_rows(body, split)
    for split, found in enumerate(strides):
        if None not in found and transposed_bindings(body, split):
            return _plan_transpose(body, split)
    return _plan_rows(body, last)


def _offsets(body: Block, split: int) -> tuple[dims.Symbol, dict[Value, list[Dim]]]:
    """A variable for the axes from `split` on, and where each binding is read or written."""
    space, _ = iteration_space(body)
    shape, store = space.shape, body.ops[-1]
    column = dims.Symbol("#column", dims.product(shape[split:]))
    index = (*variables("i", shape[:split]), *delinearize(column.dim, shape[split:]))
    target = store.operands[0]
    offsets = {target: [linearize(window_index(store, index), target.shape)]}
    for value, indices in trace_indices(body, [space], index).items():
        if value.op is None or value.op.name == "iota":
            offsets.setdefault(value, []).extend(linearize(at, value.shape) for at in indices)
    return column, offsets


def _strides(body: Block, split: int) -> set[Dim | None]:
    """How the addresses move, if the axes from `split` on are one loop."""
    column, offsets = _offsets(body, split)
    return {dims.stride_in(offset, column) for each in offsets.values() for offset in each}


def transposed_bindings(body: Block, split: int) -> list[Value]:
    """Those in which the neighbours of an element are in the same column of the next rows."""
    shape = iteration_space(body)[0].shape
    axis = last_long_axis(shape[:split])
    if axis is None:
        return []
    sides = shape[axis], dims.product(shape[split:])
    if any(isinstance(side, int) and side < MIN_SQUARE for side in sides):
        return []
    (row,), (column, offsets) = dims.symbols(variables("i", shape)[axis]), _offsets(body, split)
    return [
        value
        for value, (offset, *others) in offsets.items()
        if value.op is None and value is not body.ops[-1].operands[0] and not others
        if dims.stride_in(offset, row) == 1 and dims.stride_in(offset, column) not in (0, 1)
    ][:MAX_TRANSPOSED]


def _plan_transpose(body: Block, split: int) -> Plan:
    shape = iteration_space(body)[0].shape
    axis, each = last_long_axis(shape[:split]) or 0, 2 * cost_of(body)
    extents = dims.product(shape[:axis]), shape[axis], dims.product(shape[split:])
    width = minimum(extents[2], TRANSPOSE_COLUMNS)
    height = ceildiv(WORKGROUP_WORK // 16, maximum(width, 1) * each) * 16
    sheets = floordiv(WORKGROUP_WORK, maximum(minimum(height, extents[1]) * width * each, 1))
    block = sheets, height, TRANSPOSE_COLUMNS
    return Plan.over(Kind.TRANSPOSE, extents, block, dims.product(shape) * each, split=split)


def _plan_rows(body: Block, split: int) -> Plan:
    space, _ = iteration_space(body)
    shape, store = space.shape, body.ops[-1]
    rows, columns = dims.product(shape[:split]), dims.product(shape[split:])
    if space.made_by("empty"):
        rows = 0

    index = variables("i", shape)
    inner = symbols_in(index[split:])
    needed = trace_indices(body, store.operands[1:], index)
    each: Dim = cost_of(body)
    per_element, per_row, step = each, dims.total(()), COLUMN_STEP
    for op in (op for op in body.ops if op.name == "reduce"):
        lengths = reduced_lengths(op)
        source = op.operands[0].shape
        length = dims.product(minimum(source[axis], size) for axis, size in lengths.items())
        if any(inner & symbols_in(at) for at in needed.get(op.result, ())):
            per_element = per_element + each * length
            if last_long_axis(source) in lengths:
                step = 1  # The reduction has the vectors, so the columns go one by one.
        else:
            per_row = per_row + each * length

    # What is computed once for a row would be repeated by each workgroup that shared the row.
    width = columns
    if per_row == 0:
        width = minimum(columns, ceildiv(WORKGROUP_WORK // step, per_element) * step)
    height = floordiv(WORKGROUP_WORK, maximum(width * per_element + per_row, 1))
    if store.name == "store.scatter":
        # Elements that may land on one another are written in order, by one workgroup.
        racing = [a for a, size in enumerate(shape) if size != 1 and a not in store.attrs["axes"]]
        height = rows if any(axis < split for axis in racing) else height
        width = columns if any(axis >= split for axis in racing) else width
    work = rows * (columns * per_element + per_row)
    return Plan.over(Kind.LOOPS, (rows, columns), (height, width), work, split=split)
