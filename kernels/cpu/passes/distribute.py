"""Cuts each executable's loops into blocks, the workgroups that lanes share.

An executable gets `block`, the size of one workgroup along each axis of its grid, `workgroups`,
their number, and `work`, an estimate of its time in units of one floating-point operation.
"""

from typing import Any

from ....errors import CompileError
from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim, ceildiv, floordiv, maximum, minimum
from ....scheduler.ir.elementwise import ELEMENTWISE
from ....scheduler.ir.indexing import (
    Index,
    delinearize,
    find,
    iteration_space,
    last_long_axis,
    linearize,
    symbols_in,
    trace_indices,
    variables,
    window_index,
)
from ....scheduler.ir.ops import ALONG_AXIS, VIEWS
from ....scheduler.ir.program import Block, Op, Program
from .winograd import suits_winograd, tiles_of

WORK_PER_INSTRUCTION = 4
"""One vector instruction on one element takes about as long as this many matmul operations."""
LOOP_BLOCK = 1 << 20
LEFT_BYTES = 160 << 10
"""A block of rows of about this size stays in cache while a weight streams past."""
MAX_ROWS = 144
MAX_COLUMNS = 384
ROW_TILE = 24
"""Blocks of rows are multiples of this, which every target's tile height divides."""
MAX_TILES = 72
MAX_TILE_COLUMNS = 96
"""These two bound a block of a convolution that goes by Winograd's rule."""
MAX_BYTE_DEPTH = 8192
"""Where bytes cannot be multiplied as they are, a block of rows is widened in scratch memory."""


def distribute(program: Program) -> None:
    for executable in program.of_kind("executable"):
        body = executable.body
        if (matmul := find(body, "matmul")) is not None:
            executable.attrs.update(_matmul(body, matmul))
        elif (along := find(body, *ALONG_AXIS)) is not None:
            executable.attrs.update(_along_axis(along))
        else:
            executable.attrs.update(_loops(body))


def grid(extents: tuple[Dim, ...], block: tuple[Dim, ...], work: Dim) -> dict[str, Any]:
    block = tuple(maximum(size, 1) for size in block)
    counts = tuple(map(ceildiv, extents, block))
    return {"block": block, "workgroups": counts, "work": work}


def _cost(op: Op) -> int:
    if op.name in ELEMENTWISE:
        return ELEMENTWISE[op.name].cost * WORK_PER_INSTRUCTION
    return 0 if op.name in (*VIEWS, "splat") else 2 * WORK_PER_INSTRUCTION


def panel_width(columns: Dim) -> int:
    """The width, a whole number of vectors on every target, that wastes least on `columns`."""
    if not isinstance(columns, int):
        return 48
    # Narrower panels do fewer multiplications for each load.
    slowness = {48: 1.0, 32: 1.1, 16: 1.8}
    return min(slowness, key=lambda width: -(-columns // width) * width * slowness[width])


def _matmul(body: Block, op: Op) -> dict[str, Any]:
    *batch, rows, columns = op.result.shape
    depth, panel = op.operands[1].shape[-2], panel_width(columns)
    size = op.operands[0].dtype.itemsize
    too_deep = size == 1 and not dims.nonnegative(MAX_BYTE_DEPTH - depth)
    if too_deep or (size < 4 and not op.attrs.get("packed")):
        raise CompileError(
            f"{op.location}: a matmul of 8 or 16 bits needs a constant right operand, "
            f"and one of 8 bits a depth of at most {MAX_BYTE_DEPTH}"
        )
    work = op.result.tensor.size * (depth * (2 if size >= 4 else 1) + sum(map(_cost, body.ops)))
    if op.attrs.get("packed") and suits_winograd(*op.operands):
        assert isinstance(depth, int) and isinstance(columns, int)
        # Many tiles at a time if the weight has to stream from memory, and else few.
        height = MAX_TILES if depth * columns > 2**18 else ROW_TILE
        extents = dims.product(tiles_of(op.result.shape)), columns
        blocks = grid(extents, (height, MAX_TILE_COLUMNS // panel * panel), floordiv(work, 2))
        blocks["winograd"] = True
    elif op.attrs.get("packed"):
        assert isinstance(depth, int) and isinstance(columns, int)
        row_bytes = max(depth, 1) * max(size, 2)
        panels = max(
            min(MAX_COLUMNS // panel, 2**17 // (row_bytes * panel), columns // 8 // panel), 1
        )
        # With fewer rows than two tiles of them, memory cannot deliver a weight fast enough.
        fitting = LEFT_BYTES // row_bytes // ROW_TILE * ROW_TILE
        height = max(min(fitting, MAX_ROWS), 2 * ROW_TILE)
        blocks = grid((dims.product((*batch, rows)), columns), (height, panel * panels), work)
    else:
        height_, width = minimum(rows, MAX_ROWS), minimum(columns, 2 * panel)
        together = floordiv(LOOP_BLOCK, maximum(2 * height_ * width * (depth + 16), 1))
        blocks = grid((dims.product(batch), rows, columns), (together, MAX_ROWS, 2 * panel), work)
    return blocks | {"panel": panel}


def _along_axis(op: Op) -> dict[str, Any]:
    shape, axis = op.result.shape, op.attrs["axis"]
    rows = dims.product((*shape[:axis], *shape[axis + 1 :]))
    row_work = shape[axis] * (200 if op.name == "accumulate" else 10_000)
    return grid((rows,), (floordiv(LOOP_BLOCK, maximum(row_work, 1)),), rows * row_work)


def loop_index(shape: dims.Shape, split: int, row: Dim, column: Dim) -> Index:
    """The element at `row` and `column`, where axes from `split` on count as the columns."""
    return (*delinearize(row, shape[:split]), *delinearize(column, shape[split:]))


def _can_merge(body: Block, split: int) -> bool:
    """Whether the axes from `split` on can be one loop, with every address linear in it."""
    space, _ = iteration_space(body)
    shape, store = space.shape, body.ops[-1]
    column = dims.Symbol("#column", dims.product(shape[split:]))
    index = (*variables("i", shape[:split]), *delinearize(column.dim, shape[split:]))
    offsets = [linearize(window_index(store, index), store.operands[0].shape)]
    for value, indices in trace_indices(body, [space], index).items():
        if value.op is None or value.op.name == "iota":
            offsets += [linearize(at, value.shape) for at in indices]
    return all(dims.stride_in(offset, column) in (0, 1) for offset in offsets)


def _loops(body: Block) -> dict[str, Any]:
    space, _ = iteration_space(body)
    shape, store = space.shape, body.ops[-1]
    split = last_long_axis(shape) or 0
    if find(body, "reduce", "concat", "gather", "store.scatter") is None:
        split = next((axis for axis in range(split) if _can_merge(body, axis)), split)
    rows, columns = dims.product(shape[:split]), dims.product(shape[split:])
    if space.made_by("empty"):
        rows = 0

    index = variables("i", shape)
    inner = symbols_in(index[split:])
    needed = trace_indices(body, store.operands[1:], index)
    each: Dim = sum(map(_cost, body.ops))
    per_element, per_row = each, dims.total(())
    for op in (op for op in body.ops if op.name == "reduce"):
        length = dims.product(op.operands[0].shape[axis] for axis in op.attrs["axes"])
        if any(inner & symbols_in(at) for at in needed.get(op.result, ())):
            per_element = per_element + each * length
        else:
            per_row = per_row + each * length

    # What is computed once for a row would be repeated by each workgroup that shared the row.
    width = (
        columns if per_row != 0 else minimum(columns, ceildiv(LOOP_BLOCK // 16, per_element) * 16)
    )
    height = floordiv(LOOP_BLOCK, maximum(width * per_element + per_row, 1))
    if store.name == "store.scatter":
        # Elements that may land on one another are written in order, by one workgroup.
        racing = [a for a, size in enumerate(shape) if size != 1 and a not in store.attrs["axes"]]
        height = rows if any(axis < split for axis in racing) else height
        width = columns if any(axis >= split for axis in racing) else width
    work = rows * (columns * per_element + per_row)
    return grid((rows, columns), (height, width), work) | {"split": split}
