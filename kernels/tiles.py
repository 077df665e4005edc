"""The inner loop of every matmul: a tile of sums held in registers.

Each sum adds its products one by one in the order of k, whichever tile it falls in. So a result
does not depend on how rows are grouped, or on what else is in a batch.
"""

import numpy as np

from ..queues.blocks import Block
from ..scheduler.ir import Array, DType
from .arithmetic import kind_of
from .assembly import Code, Register
from .target import Target

CACHE_LINE = 64
PREFETCH_DISTANCE = 4096


def tile_width(panel: int, dtype: DType, target: Target) -> int:
    """The most columns that fit in registers and divide a panel evenly."""
    lanes = target.vector_bytes // dtype.itemsize
    return max(n * lanes for n in range(1, target.tile[1] + 1) if panel % (n * lanes) == 0)


def pack(weight: Array, width: int) -> Block:
    """`weight` as strips of `width` columns, each contiguous; the last is padded with zeros."""
    depth, columns = weight.shape
    strips = -(-columns // width)
    block = Block(strips * depth * width * weight.itemsize)
    packed = block.bytes.view(weight.dtype).reshape(strips, depth, width)
    for number, strip in enumerate(packed):
        part = weight[:, number * width : (number + 1) * width]
        np.copyto(strip[:, : part.shape[1]], part)
        strip[:, part.shape[1] :] = 0
    return block


def write_multiply(dtype: DType, target: Target) -> str:
    """`multiply(rows, count, skip, strip, stride, depth, columns, sums, pitch, resume)`.

    It multiplies `count` rows, whose addresses are at `rows`, each from `skip` bytes on, by the
    first `columns` columns of `strip`, whose `depth` lines are `stride` bytes apart. The results go
    to lines `pitch` bytes apart at `sums`, and if `resume` is set they start from what is there.
    """
    code = Code()
    height, width = target.tile
    lanes = target.vector_bytes // dtype.itemsize
    shapes = [(rows, vectors) for rows in range(1, height + 1) for vectors in range(1, width + 1)]
    for rows, vectors in shapes:
        with code.function(f"tile{rows}x{vectors}", 8, inline=False) as parameters:
            _write_tile(code, dtype, target, rows, vectors, parameters)
    with code.function("multiply", 10) as parameters:
        addresses, count, skip, strip, stride, depth, columns, sums, pitch, resume = parameters
        needed = (columns + (lanes - 1)) // lanes
        tiles = (count + (height - 1)) // height
        done = code.variable(0)
        with code.loop(0, tiles) as tile:
            # Even tiles: 6 + 6 rows are faster than 8 + 4.
            first, left = done.get(), tiles - tile
            taken = (count - first + left - 1) // left
            arguments = addresses.word(first), skip, strip, stride, depth, sums + first * pitch
            for rows, vectors in shapes:
                with code.when((taken * 8 + needed).equals(rows * 8 + vectors)):
                    code.call(f"tile{rows}x{vectors}", "i64", *arguments, pitch, resume)
            done.set(first + taken)
    return code.text()


def _write_tile(
    code: Code, dtype: DType, target: Target, height: int, width: int, parameters: list[Register]
) -> None:
    addresses, skip, strip, stride, depth, sums, pitch, resume = parameters
    kind, size, step = kind_of(dtype), dtype.itemsize, target.vector_bytes
    lanes = step // size
    rows = [(addresses[row] + skip).pointer() for row in range(height)]
    cells = [(row, column) for row in range(height) for column in range(width)]
    totals = {cell: code.variable(code.constant(0, kind, lanes)) for cell in cells}
    with code.when(resume.differs(0)):
        for (row, column), total in totals.items():
            total.set((sums + pitch * row + column * step).load(kind, lanes))
    with code.loop(0, depth) as k:
        line = strip + k * stride
        for offset in range(0, width * step, CACHE_LINE):
            _prefetch(line + (PREFETCH_DISTANCE + offset))
        right = [(line + column * step).load(kind, lanes) for column in range(width)]
        for row, start in enumerate(rows):
            address = code.emit("ptr", 0, f"getelementptr {kind}, {start}, {k}")
            left = address.load(kind).widen(lanes)
            for column in range(width):
                total = totals[row, column]
                if left.is_float:
                    total.set(left.intrinsic("fmuladd", right[column], total.get()))
                else:
                    total.set(left * right[column] + total.get())
    for (row, column), total in totals.items():
        (sums + pitch * row + column * step).store(total.get())


def _prefetch(address: Register) -> None:
    """A hint, which never faults: for reading, into every level of the data cache."""
    code = address.code
    flags = (code.constant(flag, "i32") for flag in (0, 3, 1))
    code.call("llvm.prefetch.p0", "void", address.pointer(), *flags)
