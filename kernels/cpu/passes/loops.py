"""Plans the kernels that are loops: elementwise code, reductions and transposes."""

from typing import NamedTuple

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim, Shape, ceildiv, floordiv, maximum, minimum
from ....scheduler.ir.elementwise import ELEMENTWISE
from ....scheduler.ir.indexing import (
    Index,
    delinearize,
    find,
    iteration_space,
    last_long_axis,
    linearize,
    reduced_lengths,
    symbols_in,
    through_views,
    trace_indices,
    variables,
    window_index,
)
from ....scheduler.ir.ops import VIEWS
from ....scheduler.ir.program import Block, Op, Value
from .plan import WORK_PER_BYTE, WORKGROUP_WORK, KernelKind, KernelPlan

WORK_PER_INSTRUCTION = 4
"""One vector instruction on one element takes about as long as this many matmul operations."""
COLUMN_STEP = 64
"""A block of columns starts at a multiple of this, which the widest vectors divide."""
LONG_ROW = 1 << 18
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


def plan_loops(body: Block) -> KernelPlan:
    space, _ = iteration_space(body)
    last = last_long_axis(space.shape) or 0
    if find(body, "reduce", "store.scatter") is not None:
        return _plan_rows(body, last)
    regular = []
    for split in range(min(_first_split(body), last), last + 1):
        if (found := _strides(body, split)) <= {0, 1}:
            return _plan_rows(body, split)
        if None not in found and find(body, "concat", "gather") is None:
            regular.append(split)
    for split in regular:
        if (turn := transposition_of(body, split)) is not None:
            return _plan_transpose(body, split, turn)
    return _plan_rows(body, last)


def _first_split(body: Block) -> int:
    """Columns may span several axes if no lookup, and at most one whole concat, varies along them.

    That concat must lie along the first of them, so that each of its pieces is one run of columns.
    """
    space, _ = iteration_space(body)
    index = variables("i", space.shape)
    needed = trace_indices(body, [space], index)
    axes = {name: axis for axis, position in enumerate(index) for name in dims.symbols(position)}
    first, cut = 0, set[int]()
    for op in (op for op in body.ops if op.name in ("concat", "gather")):
        for at in needed[op.result]:
            if op.name == "gather":
                varying = [through_views(lookup, at)[1] for lookup in op.operands[1:]]
                is_whole = False
            else:
                axis = op.attrs["axis"]
                varying = [(at[axis],)]
                spans = zip(index, space.shape, strict=True)
                is_whole = (at[axis], op.result.shape[axis]) in spans and at == needed[op.result][0]
            for axis in {axes[name] for each in varying for name in symbols_in(each) & axes.keys()}:
                first = max(first, axis if is_whole and axis not in cut else axis + 1)
                cut.add(axis)
    return first


def _offsets(body: Block, index: Index) -> dict[Value, list[Dim]]:
    """Where each binding is read or written."""
    space, _ = iteration_space(body)
    store = body.ops[-1]
    target = store.operands[0]
    offsets = {target: [linearize(window_index(store, index), target.shape)]}
    for value, indices in trace_indices(body, [space], index).items():
        if value.op is None or value.op.name == "iota":
            offsets.setdefault(value, []).extend(linearize(at, value.shape) for at in indices)
    return offsets


def _one_loop(name: str, shape: Shape) -> tuple[dims.Symbol, Index]:
    variable = dims.Symbol(name, dims.product(shape))
    return variable, delinearize(variable.dim, shape)


def _strides(body: Block, split: int) -> set[Dim | None]:
    """How the addresses move, if the axes from `split` on are one loop."""
    shape = iteration_space(body)[0].shape
    column, inner = _one_loop("#column", shape[split:])
    offsets = _offsets(body, (*variables("i", shape[:split]), *inner))
    return {dims.stride_in(offset, column) for each in offsets.values() for offset in each}


class Transposition(NamedTuple):
    shapes: tuple[Shape, Shape, Shape]
    """The axes that count matrices, those that count rows, and those that count columns."""
    bindings: list[Value]
    """Those in which the neighbours of an element are in the same column of the next rows."""

    @property
    def extents(self) -> tuple[Dim, ...]:
        return tuple(map(dims.product, self.shapes))


def transposition_of(body: Block, split: int) -> Transposition | None:
    """The one with the most rows, if there is any."""
    shape, target = iteration_space(body)[0].shape, body.ops[-1].operands[0]
    for first in range(split):
        shapes = shape[:first], shape[first:split], shape[split:]
        if any(dims.nonnegative(MIN_SQUARE - 1 - dims.product(side)) for side in shapes[1:]):
            continue
        (row, down), (column, along) = map(_one_loop, ("#row", "#column"), shapes[1:])
        offsets = _offsets(body, (*variables("i", shapes[0]), *down, *along))
        bindings = [
            value
            for value, (offset, *others) in offsets.items()
            if value.op is None and value is not target and not others
            if dims.stride_in(offset, row) == 1 and dims.stride_in(offset, column) not in (0, 1)
        ]
        if bindings:
            return Transposition(shapes, bindings[:MAX_TRANSPOSED])
    return None


def _plan_transpose(body: Block, split: int, turn: Transposition) -> KernelPlan:
    (_, rows, columns), each = turn.extents, 2 * cost_of(body)
    room = WORKGROUP_WORK // each
    height = ceildiv(max(room // 16, 1), maximum(minimum(columns, TRANSPOSE_COLUMNS), 1)) * 16
    width = maximum(floordiv(room // TRANSPOSE_COLUMNS, maximum(rows, 1)), 1) * TRANSPOSE_COLUMNS
    block = floordiv(room, maximum(rows * columns, 1)), height, width
    return KernelPlan.over(
        KernelKind.TRANSPOSE, turn.extents, block, dims.product(turn.extents) * each, split=split
    )


def _plan_rows(body: Block, split: int) -> KernelPlan:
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
    of_rows = []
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
            of_rows.append(op)

    # What is computed once for a row would be repeated by each workgroup that shared the row.
    width, passes = columns, 0
    if per_row == 0:
        width = minimum(columns, ceildiv(WORKGROUP_WORK // step, per_element) * step)
    elif store.name == "store" and all(_is_along(op, split, columns) for op in of_rows):
        # A long row is cut up all the same, and each of its reductions takes a phase.
        width = minimum(columns, LONG_ROW)
        passes = 0 if width == columns else len(of_rows)
    height = floordiv(WORKGROUP_WORK, maximum(width * per_element + per_row, 1))
    serial: set[int] = set()
    if store.name == "store.scatter":
        # Elements that may land on one another are written in order.
        racing = [a for a, size in enumerate(shape) if size != 1 and a not in store.attrs["axes"]]
        serial = {int(axis >= split) for axis in racing}
    moving = 2 * WORK_PER_BYTE * space.dtype.itemsize
    work = rows * (columns * (per_element + moving) + per_row)
    pieces = ceildiv(columns, LONG_ROW) * minimum(floordiv(maximum(columns, 1) - 1, LONG_ROW), 1)
    return KernelPlan.over(
        KernelKind.LOOPS,
        (rows, columns),
        (height, width),
        work,
        split=split,
        phases=1 + passes,
        workspace=8 * passes * rows * pieces,
        serial=tuple(sorted(serial)),
    )


def _is_along(reduction: Op, axis: int, length: Dim) -> bool:
    shape, attrs = reduction.operands[0].shape, reduction.attrs
    return attrs["axes"] == (axis,) and shape[axis] == length and "chunks" not in attrs
