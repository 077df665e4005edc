"""Plans the kernels of matmuls, convolutions and pools, for the sizes of the caches."""

import math

from ....errors import CompileError
from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim, ceildiv, floordiv, maximum, minimum
from ....scheduler.ir.program import Block, Op, Value
from ....scheduler.ir.windows import windows_of
from ...codegen.launch_args import PASSING_BYTES
from ...codegen.sizes import even_block, round_up
from ..quantization import NARROW_TYPES, DepthBlocks
from .loops import cost_of
from .plan import WORK_PER_BYTE, WORKGROUP_WORK, KernelKind, KernelPlan
from .winograd import suits_winograd, tiles_of

ROW_TILE = 24
"""Blocks of rows are multiples of this, which every target's tile height divides."""
MAX_ROWS = 288
FEW_ROWS = 4
FEW_TERMS = 16
MAX_WEIGHT_ROWS = 144
MAX_COLUMNS = 384
"""A block of a product by a weight has at most `MAX_WEIGHT_ROWS` rows of this many columns."""
LEFT_BYTES = 160 << 10
"""A block of rows of about this size stays in cache while a weight streams past."""
NEAR_BYTES = 16 << 10
"""This much stays in the first level of the cache, beside what streams through it."""
RESIDENT_BYTES = 64 << 10
"""A weight of up to this size stays in cache from one block of rows to the next."""
MAX_TILES = 72
MAX_TILE_COLUMNS = 96
"""These two bound a block of a convolution that goes by Winograd's rule."""
INT8_ROWS_BYTES = 384 << 10
"""The room for a copy of a block of rows of uint8. Each takes up to two cache lines more."""
MAX_INT8_DEPTH = INT8_ROWS_BYTES // ROW_TILE - 128
QUANTIZED_BYTES = 256 << 10
"""The room for a block of quantised rows. A kernel that is no stage also has that of a chain."""
DEPTH_CHUNK = 8192
"""A longer product of two arguments is summed in pieces of this depth, by several workgroups."""
WINDOW_TILE = 8
"""The most neighbouring results that a depthwise convolution or a pool holds in registers."""
MAX_WINDOW_CHANNELS = 127


def panel_width(columns: Dim) -> int:
    """The width, a whole number of vectors on every target, that wastes least on `columns`."""
    if not isinstance(columns, int):
        return 48
    # Narrower panels do fewer multiplications for each load, and a ragged one has a slower tile.
    slowness, ragged = {16: 1.8, 32: 1.15, 48: 1.0, 64: 1.005}, 0.15

    def time(width: int) -> float:
        whole, rest = divmod(columns, width)
        last = round_up(rest, 16)
        return whole * width * slowness[width] + last * (slowness.get(last, 0) + ragged)

    return min(slowness, key=time)


def weight_operands(op: Op) -> list[Value]:
    """The constants that are packed for a product."""
    return op.operands[1:] if op.name == "block_matmul" else op.operands[1:2]


def weight_shape(op: Op) -> list[int]:
    """That of the weight which a product's operands stand for."""
    shape = [dims.evaluate(size, {}) for size in op.operands[1].shape]
    if op.name != "block_matmul":
        return shape
    columns, blocks, size = shape
    return [blocks * size * 8 // op.attrs["bits"], columns]


def plan_quantize(body: Block, op: Op) -> KernelPlan:
    *rows, depth = op.operands[0].shape
    row_work = depth * 48
    together = floordiv(WORKGROUP_WORK, row_work)
    return KernelPlan.over(
        KernelKind.QUANTIZE, (dims.product(rows),), (together,), dims.product(rows) * row_work
    )


def _work(body: Block, op: Op, depth: Dim) -> Dim:
    narrow = op.operands[0].dtype.itemsize < 4
    return op.result.tensor.size * (depth * (1 if narrow else 2) + cost_of(body))


def plan_packed(body: Block, op: Op) -> KernelPlan:
    *taps, channels, columns = weight_shape(op)
    depth, size = math.prod(taps) * channels, op.operands[0].dtype.itemsize
    if op.name == "int8_gemm":
        return _plan_int8(op, depth, columns, _work(body, op, depth))
    if op.name == "conv" and suits_winograd(op):
        return _plan_winograd(op, depth, columns, _work(body, op, depth))
    groups, panel = op.attrs.get("groups", 1), panel_width(columns)
    if groups > 1:
        # No panel may hold columns of two groups.
        panel = next(n for n in (48, 32, 24, 16, 12, 8, 4, 2, 1) if columns // groups % n == 0)
    rows, row_bytes = dims.product(op.result.shape[:-1]), max(depth, 1) * max(size, 2)
    if row_bytes * columns <= RESIDENT_BYTES:
        # The epilogue is much of the work, so it runs while the sums are in the nearest cache.
        width = _even_width(columns, panel, MAX_COLUMNS // panel)
        fitting = min(NEAR_BYTES // (4 * width), LEFT_BYTES // row_bytes)
        height = _whole_tiles(fitting, 1, MAX_WEIGHT_ROWS)
        row_work = width * (2 * depth + cost_of(body))
        grain = height * max(2 * WORKGROUP_WORK // (height * row_work), 1)
    elif "quantized" in op.attrs:
        # A lane quantises its rows once for all the blocks of columns that it takes in turn.
        width = _even_width(columns, panel, min(MAX_COLUMNS // 2, columns // 8) // panel)
        held = quantized_row_bytes(op)
        height = _whole_tiles(LEFT_BYTES // held, 2, MAX_WEIGHT_ROWS)
        # AMX reads a few rows more.
        grain = height = min(height, (QUANTIZED_BYTES + 2 * PASSING_BYTES) // held - 4)
    else:
        panels = min(MAX_COLUMNS // panel, 2**17 // (row_bytes * panel))
        few_rows = not isinstance(in_one_call := _rows_of_an_item(op), int) or in_one_call < 512
        if few_rows:
            panels = min(panels, columns // 8 // panel)
        width = _even_width(columns, panel, panels)
        # Windows overlap. With few rows at a time, memory cannot deliver a weight fast enough.
        read = max(channels, 1) * max(size, 2) * min(math.prod(taps), 3)
        grain = height = _whole_tiles(LEFT_BYTES // read, 3 if size > 1 else 2, MAX_WEIGHT_ROWS)
    work = _work(body, op, depth)
    return KernelPlan.over(
        KernelKind.PACKED, (rows, columns), (grain, width), work, panel=panel, height=height
    )


def quantized_row_bytes(op: Op) -> int:
    """The most that a row takes, whichever type a kernel chooses."""
    *taps, channels, _ = weight_shape(op)
    dtypes = (NARROW_TYPES[name] for name in op.attrs["quantized"])
    return max(DepthBlocks.of(math.prod(taps), channels, dtype).row_bytes for dtype in dtypes)


def _rows_of_an_item(op: Op) -> Dim:
    """The rows of a result, if its first axis is a batch of one."""
    first, *others = op.result.shape[:-1]
    return dims.product(others) * (first if isinstance(first, int) else 1)


def _whole_tiles(rows: int, least: int, most: int) -> int:
    return min(max(rows // ROW_TILE, least) * ROW_TILE, most)


def _even_width(columns: int, panel: int, most: int) -> int:
    """The width of as few equal blocks as cover `columns`, with at most `most` panels each."""
    return even_block(columns, max(most, 1) * panel, panel)


def _plan_int8(op: Op, depth: int, columns: int, work: Dim) -> KernelPlan:
    """Each block of columns copies its rows anew, so the blocks are wide."""
    panel = panel_width(columns)
    panels = min(MAX_COLUMNS // panel, 2**19 // (depth * panel))
    if not isinstance(in_one_call := _rows_of_an_item(op), int) or in_one_call < 512:
        panels = min(panels, max(columns // 4, 256) // panel)
    width = _even_width(columns, panel, max(panels, 2))
    if depth * columns <= RESIDENT_BYTES:
        height = _whole_tiles(NEAR_BYTES // (4 * width + depth), 1, MAX_WEIGHT_ROWS)
        grain = height * max(4 * WORKGROUP_WORK // (height * width * (depth + 64)), 1)
    else:
        most = min(INT8_ROWS_BYTES // (depth + 128), MAX_WEIGHT_ROWS)
        grain = height = _whole_tiles(min(max(LEFT_BYTES // depth, 3 * ROW_TILE), most), 1, most)
    extents = dims.product(op.result.shape[:-1]), columns
    return KernelPlan.over(
        KernelKind.INT8, extents, (grain, width), work, panel=panel, height=height
    )


def _plan_winograd(op: Op, depth: int, columns: int, work: Dim) -> KernelPlan:
    # An even number of blocks keeps two lanes busy where there is only one block of tiles.
    panel = 64 if columns % 128 == 0 else panel_width(columns)
    width = _even_width(columns, panel, MAX_TILE_COLUMNS // panel)
    # Many tiles at a time if the weight has to stream from memory, and else few.
    height = MAX_TILES if depth * columns > 2**18 else ROW_TILE
    extents = dims.product(tiles_of(op.result.shape)), columns
    return KernelPlan.over(
        KernelKind.WINOGRAD, extents, (height, width), floordiv(work, 2), panel=panel
    )


def _is_positive(number: Dim) -> Dim:
    """1 or 0."""
    return minimum(maximum(number, 0), 1)


def plan_batched(body: Block, op: Op) -> KernelPlan:
    left, right = op.operands
    if left.dtype.itemsize < 4:
        raise CompileError(f"{op.location}: a matmul of 16 bits needs a constant right operand")
    *batch, rows, columns = op.result.shape
    depth, panel = right.shape[-2], panel_width(columns)
    height, width = minimum(rows, MAX_ROWS), minimum(columns, 2 * panel)
    # The right operand is read a part of each line at a time, at half the speed of a copy.
    reading = WORK_PER_BYTE * (left.tensor.nbytes + 2 * right.tensor.nbytes)
    column_work = 2 * (height + WORK_PER_BYTE * right.dtype.itemsize) * (depth + 16)
    together = floordiv(WORKGROUP_WORK, maximum(column_work * width, 1))
    spare = floordiv(maximum(depth, 1) - 1, DEPTH_CHUNK)
    # With few rows, reading the right operand is all the work, and with few terms, writing the
    # result is. Both are faster in long runs.
    is_wide = _is_positive(columns - 2 * panel)
    few, shallow = _is_positive(FEW_ROWS + 1 - rows), _is_positive(FEW_TERMS + 1 - depth)
    panels = 2 + is_wide * maximum(14 * few, 10 * shallow)
    most = MAX_ROWS - is_wide * shallow * (MAX_ROWS - ROW_TILE)
    # Equal blocks, as each packs the right operand anew.
    even = ceildiv(rows, maximum(ceildiv(rows, maximum(most, 1)), 1))
    return KernelPlan.over(
        KernelKind.BATCHED,
        (dims.product(batch), rows, columns),
        (together, even, panels * panel),
        _work(body, op, depth) + reading,
        panel=panel,
        phases=1 if spare == 0 else 2,
        workspace=spare * op.result.tensor.nbytes,
    )


def window_tile(count: Dim) -> int:
    """How many neighbouring results are computed together, in a line of `count`."""
    if not isinstance(count, int) or count < 1:
        return WINDOW_TILE
    return even_block(count, WINDOW_TILE)


def plan_window(body: Block, op: Op) -> KernelPlan:
    """A block is some lines of results, a part of their length, and some of their channels."""
    *outer, inner = windows_of(op)
    *lines, count, channels = op.result.shape
    taps, tile = math.prod(axis.length for axis in (*outer, inner)), window_tile(count)
    depth = 64
    if isinstance(channels, int):
        depth = _even_width(channels, 16, MAX_WINDOW_CHANNELS // 16 if taps <= 9 else 4)
    # The lines that one line of results reads should still be near when the next reads them.
    reach = math.prod(axis.length for axis in outer) * inner.step * depth * op.result.dtype.itemsize
    each = 4 * taps + cost_of(body)
    most = NEAR_BYTES * 3 // 2 // reach if outer else WORKGROUP_WORK // (depth * each)
    length = max(most // tile, 1) * tile
    if isinstance(count, int):
        length = _even_width(count, tile, length // tile)
    height = ceildiv(WORKGROUP_WORK, maximum(minimum(count, length) * depth * each, 1))
    if outer and isinstance(side := outer[-1].windows, int) and isinstance(height, int):
        height = _even_width(side, 1, height)
    extents = dims.product(lines), count, channels
    return KernelPlan.over(
        KernelKind.WINDOW, extents, (height, length, depth), op.result.tensor.size * each
    )
