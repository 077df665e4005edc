"""The inner loop of every matmul: a tile of sums held in registers.

Each sum adds its products one by one in the order of k, whichever tile it falls in. So a result
does not depend on how rows are grouped, or on what else is in a batch.

A matmul of narrow integers takes two or four neighbours along k as one 32-bit element.
"""

from typing import NamedTuple

import numpy as np

from ....queues.memory.blocks import Block
from ....scheduler.ir.program import Array, DType
from ...codegen.arithmetic import kind_of
from ...codegen.assembly import Code, Register, Variable
from ...codegen.target import Target

CACHE_LINE = 64
STREAM_DISTANCE = 4096
"""How far ahead a lone tile fetches the strip that it is reading."""
SPARSE = 4
"""From this many tiles on, each issues this many times fewer prefetches."""


class Strip(NamedTuple):
    """A kind of right operand: lines of `width` elements."""

    dtype: DType
    width: int

    @property
    def element(self) -> DType:
        return np.dtype(np.int32) if self.dtype.itemsize < 4 else self.dtype

    @property
    def line_bytes(self) -> int:
        return self.width * self.element.itemsize

    @property
    def symbol(self) -> str:
        return f"multiply_{self.dtype}_{self.width}"


def strip_for(panel: int, dtype: DType, target: Target) -> Strip:
    """The widest that fits in registers and divides a panel evenly."""
    if dtype == np.int8 and target.quad_product is None:
        dtype = np.dtype(np.int16)
    vector_width = target.vector_bytes // max(dtype.itemsize, 4)
    widths = (n * vector_width for n in range(1, target.tile[1] + 1))
    return Strip(dtype, max(width for width in widths if panel % width == 0))


def pack(weight: Array, kind: Strip) -> Block:
    """`weight` as strips, each contiguous; the last is padded with zeros."""
    width = kind.width
    if (count := 4 // kind.dtype.itemsize) > 1:
        neighbours = [weight[n::count] for n in range(count)]
        weight = np.stack(neighbours, -1, dtype=kind.dtype).view(np.int32)[..., 0]
    depth, columns = weight.shape
    whole, strips = columns // width, -(-columns // width)
    block = Block(strips * depth * width * weight.itemsize)
    packed = block.bytes.view(weight.dtype).reshape(strips, depth, width)
    # In pieces, so that the other threads of a process that is loading a model get the GIL.
    for first in range(0, whole, 64):
        count = min(64, whole - first)
        part = weight[:, first * width : (first + count) * width]
        packed[first : first + count] = part.reshape(depth, count, width).swapaxes(0, 1)
    packed[whole:] = 0
    packed[whole:, :, : columns - whole * width] = weight[:, whole * width :]
    return block


def write_multiply(kind: Strip, target: Target) -> str:
    """`multiply(rows, count, skip, runs, gap, strip, depth, columns, sums, pitch, resume, cold)`.

    It multiplies `count` rows, whose addresses are at `rows`, by the first `columns` columns of the
    lines at `strip`. From `skip` bytes on, a row has `runs` runs of `depth` elements, which start
    `gap` bytes apart. The results go to lines `pitch` bytes apart at `sums`, and if `resume` is set
    they start from what is there.

    With `cold`, the tiles share out the fetching of what follows the strip, so that memory is kept
    busy all the time, and not only while the first tile runs.
    """
    code = Code()
    height = target.tile[0]
    vector_width = target.vector_bytes // kind.element.itemsize
    full = kind.width // vector_width
    shapes = [(rows, vectors, 1) for rows in range(1, height + 1) for vectors in range(1, full + 1)]
    shapes += [(height - 1, full, SPARSE), (height, full, SPARSE)]
    for shape in shapes:
        with code.function("tile{}x{}x{}".format(*shape), 11, inline=False) as parameters:
            _Tile(code, kind, target, *shape).write(*parameters)
    with code.function(kind.symbol, 12) as parameters:
        addresses, count, skip, runs, gap, strip, depth, columns, sums, pitch = parameters[:-2]
        resume, cold = parameters[-2:]
        needed = (columns + (vector_width - 1)) // vector_width
        tiles = ((count + (height - 1)) // height).max(1)
        # Even tiles: 6 + 6 rows are faster than 8 + 4.
        least, extra = count // tiles, count % tiles
        sparse = (tiles >= SPARSE) & needed.equals(full) & (least >= height - 1)
        spacing = sparse.select(SPARSE, 1)
        span = cold.equals(0).select(0, runs * depth * kind.line_bytes)
        following = strip + tiles.equals(1).select(span.min(STREAM_DISTANCE), span)
        share, pace = span // tiles, cold.equals(0).select(0, spacing * CACHE_LINE // tiles)
        with code.loop(0, tiles) as tile:
            first = tile * least + tile.min(extra)
            taken = least + (tile < extra).convert("zext", "i64")
            operands = addresses.word(first), skip, runs, gap, strip, depth
            results = sums + first * pitch, pitch, resume
            chosen = (taken * 8 + needed) * 8 + spacing
            for rows, vectors, every in shapes:
                with code.when(chosen.equals((rows * 8 + vectors) * 8 + every)):
                    ahead = following + tile * share, pace
                    code.call(f"tile{rows}x{vectors}x{every}", "i64", *operands, *results, *ahead)
    return code.text()


class _Tile:
    def __init__(
        self, code: Code, kind: Strip, target: Target, height: int, width: int, spacing: int
    ) -> None:
        self._code, self._strip, self._target = code, kind, target
        self._height, self._width, self._spacing = height, width, spacing
        self._kind = kind_of(kind.element)
        self._vector_width = target.vector_bytes // kind.element.itemsize

    def write(self, *parameters: Register) -> None:
        addresses, skip, runs, gap, strip, depth, sums, pitch, resume, ahead, pace = parameters
        code, kind, vector_width, step = (
            self._code,
            self._kind,
            self._vector_width,
            self._target.vector_bytes,
        )
        cells = [(row, column) for row in range(self._height) for column in range(self._width)]
        totals = {cell: code.variable(code.constant(0, kind, vector_width)) for cell in cells}
        with code.when(resume.differs(0)):
            for (row, column), total in totals.items():
                total.set((sums + pitch * row + column * step).load(kind, vector_width))

        # Counting costs instructions that a core shared with another thread cannot spare.
        line = self._strip.line_bytes
        unroll = (8 if self._spacing > 1 else 4) if self._width * step == line else 1
        fetches = -(-unroll * line // (CACHE_LINE * self._spacing))
        cursor, whole = code.variable(ahead), depth - depth % unroll
        with code.loop(0, runs) as run:
            rows = [(addresses[row] + skip + run * gap).pointer() for row in range(self._height)]
            lines = (strip + run * depth * line).pointer()
            with code.loop(0, whole, unroll) as k:
                for n in range(unroll):
                    for _ in range((n + 1) * fetches // unroll - n * fetches // unroll):
                        cursor.get().prefetch()
                        cursor.set(cursor.get() + pace)
                    self._step(rows, lines, k, n, totals)
            if unroll > 1:
                with code.loop(whole, depth) as k:
                    self._step(rows, lines, k, 0, totals)
        for (row, column), total in totals.items():
            (sums + pitch * row + column * step).store(total.get())

    def _step(
        self,
        rows: list[Register],
        strip: Register,
        k: Register,
        n: int,
        totals: dict[tuple[int, int], Variable],
    ) -> None:
        """Add the products for line `k + n`."""
        code, kind, vector_width, width = (
            self._code,
            self._kind,
            self._vector_width,
            self._strip.width,
        )

        def element(start: Register, position: Register, offset: int) -> Register:
            base = code.emit("ptr", 0, f"getelementptr {kind}, {start}, {position}")
            return code.emit("ptr", 0, f"getelementptr {kind}, {base}, i64 {offset}")

        right = [
            element(strip, k * width, n * width + column * vector_width).load(kind, vector_width)
            for column in range(self._width)
        ]
        for row, start in enumerate(rows):
            left = element(start, k, n).load(kind).widen(vector_width)
            for column in range(self._width):
                total = totals[row, column]
                total.set(self._multiply_add(left, right[column], total.get()))

    def _multiply_add(self, left: Register, right: Register, total: Register) -> Register:
        if left.is_float:
            return left.intrinsic("fmuladd", right, total)
        if self._strip.dtype.itemsize >= 4:
            return left * right + total
        code, vector_width = self._code, self._vector_width
        if self._strip.dtype == np.int8:
            assert self._target.quad_product is not None
            return code.call(
                self._target.quad_product, "i32", total, left, right, vector_width=vector_width
            )
        if (name := self._target.pair_product) is None:
            low = ((left << 16) >> 16) * ((right << 16) >> 16)
            return total + low + (left >> 16) * (right >> 16)
        halves = [
            code.emit("i16", 2 * vector_width, f"bitcast {each} to <{2 * vector_width} x i16>")
            for each in (left, right)
        ]
        summed = total + code.call(name, "i32", *halves, vector_width=vector_width)
        # Left alone, LLVM regroups integer sums in a way that runs out of registers.
        return code.emit(
            "i32", vector_width, f'call {summed.type} asm sideeffect "", "=v,0"({summed})'
        )
