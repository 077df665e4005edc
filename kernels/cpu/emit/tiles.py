"""The inner loop of every matmul: a tile of sums held in registers.

Each sum adds its products one by one in the order of k, whichever tile it falls in, and is then
added to that of the earlier blocks of k. So a result does not depend on how rows are grouped, or on
what else is in a batch.

A matmul of narrow integers takes two or four neighbours along k as one 32-bit element.
"""

import math
from dataclasses import astuple, dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from ....scheduler.ir.program import DType
from ...codegen.arithmetic import kind_of
from ...codegen.assembly import Code, Operand, Register, Variable
from ...codegen.scopes import CACHE_LINE
from ...codegen.target import Target
from ..packing import InStrips, Packing
from .dots import add_on_arm, add_pairs, add_quads, in_order, less_bias
from .scratch import RUN_WORDS
from .tile_sums import Broadcast, ByElement, Cell, InPairs, Operands, TwoLines

MAX_HEIGHT = 8
"""Each row of a tile needs a register for its address."""
STREAM_DISTANCE = 4096
"""How far ahead a lone tile fetches the strip that it is reading."""
SPARSE = 4
"""From this many tiles on, each issues this many times fewer prefetches."""
WEIGHT_BLOCK = 128 << 10
"""The most bytes of a weight in one pass of the tiles. As many again are on their way, and both
must stay in the second level of the cache."""
THIN_ROWS = 2
"""So few rows by a narrow strip have too few sums to hide the latency of adding to them."""
MAX_LINES = 1024
"""Nor does one pass have more terms than this, which bounds the error of its sums."""

Count = TypeVar("Count", int, Register)


@dataclass(frozen=True)
class Strip:
    """A kind of right operand: lines of so many `vectors`, each of `vector_width` elements."""

    dtype: DType
    vectors: int
    vector_width: int
    is_paired: bool = field(default=False, kw_only=True)
    """Whether its words of bytes are laid out for `InPairs`."""
    is_doubled: bool = field(default=False, kw_only=True)
    """Whether its tiles add the products of two lines of bytes in 16 bits, as `TwoLines` does."""

    @property
    def width(self) -> int:
        return self.vectors * self.vector_width

    @property
    def element(self) -> DType:
        return np.dtype(np.int32) if self.dtype.itemsize < 4 else self.dtype

    @property
    def line_bytes(self) -> int:
        return self.width * self.element.itemsize

    @property
    def symbol(self) -> str:
        return "_".join(map(str, ("multiply", type(self).__name__, *astuple(self))))

    @property
    def imports(self) -> tuple["Strip", ...]:
        """Those whose `multiply` its own calls."""
        return ()

    @property
    def most_lines(self) -> int:
        """How many lines one call of its `multiply` should take."""
        return min(WEIGHT_BLOCK // self.line_bytes, MAX_LINES)

    @property
    def lines_together(self) -> int:
        """A call starts at a multiple of this many lines."""
        return 8

    @property
    def goes_in_twos(self) -> bool:
        """Whether its `multiply` takes two strips at once, for up to `THIN_ROWS` rows."""
        return self.dtype.kind == "f" and self.line_bytes <= CACHE_LINE

    def nbytes(self, lines: Count) -> Count:
        return lines * self.line_bytes

    def row_bytes(self, lines: Count) -> Count:
        """How much of a row of the left operand goes with so many lines."""
        return lines * self.element.itemsize

    @property
    def packing(self) -> Packing:
        return InStrips(self.dtype, self.width, self.is_paired)

    def write(self, target: Target) -> str:
        """The code of its `multiply`."""
        return write_multiply(self, target)


def strip_for(panel: int, dtype: DType, target: Target) -> Strip:
    """The widest that fits in registers and divides a panel evenly."""
    vector_width = math.gcd(panel, target.vector_bytes // max(dtype.itemsize, 4))
    count, best = panel // vector_width, target.tile[1]
    most = best if count % best == 0 else best + 1
    return Strip(dtype, max(n for n in range(1, most + 1) if count % n == 0), vector_width)


def tile_height(kind: Strip, target: Target) -> int:
    rows, vectors = target.tile
    if target.is_arm:
        return rows  # There each row holds a register, however few the vectors.
    if kind.is_doubled:  # Two lines of the strip stay in registers, and four more are worked in.
        registers = 32 if target.vector_bytes == 64 else 16
        return min((registers - 4) // kind.vectors - 2, MAX_HEIGHT)
    if kind.dtype == np.int8 and target.vector_bytes < 64:
        rows -= target.quad_product is None  # Two of its 16 registers go to widening the sums.
    return min(rows * vectors // kind.vectors, MAX_HEIGHT)


def is_biased(kind: Strip, target: Target) -> bool:
    """Whether its tiles take `BIAS` off each element of the left operand."""
    return kind.dtype == np.int8 and target.has_sdot and not kind.is_paired


class Multiply(NamedTuple):
    """The arguments of a strip's `multiply`."""

    rows: Register
    """A table with the address of each row, for each of `runs` runs. Runs are `RUN_WORDS` apart."""
    height: Operand
    skip: Operand
    """How many bytes after its address a run starts."""
    runs: Operand
    strip: Register
    depth: Operand
    """The number of elements in each run."""
    columns: Operand
    """How many columns are wanted. Any beyond the strip's are those of the next strip."""
    sums: Register
    pitch: Operand
    """The bytes from one row of `sums` to the next."""
    resume: Operand
    """If not 0, the products are added to what is at `sums`."""
    stored: Operand = 0
    span: Operand = 0
    end: Operand = 0
    """If not 0, the end of a weight that has to be fetched from memory.

    The tiles then share out the fetching of what follows the `span` bytes that are `stored` for
    this call, so that memory is kept busy all the time, and not only while the first tile runs.
    """
    spare: Operand = 0
    """Room for a widened copy of the strip, if it is narrow."""
    apart: Operand = 0
    """The bytes from a line of the strip to that of the next."""


def write_multiply(kind: Strip, target: Target) -> str:
    code = Code()
    height, full = tile_height(kind, target), kind.vectors
    shapes = [(rows, vectors, 1) for rows in range(1, height + 1) for vectors in range(1, full + 1)]
    shapes += [(height - 1, full, SPARSE), (height, full, SPARSE)]
    resident = [(rows, full, 0) for rows in (1, 2, height)]
    twos = [(rows, 2 * full, 1) for rows in range(1, THIN_ROWS + 1) if kind.goes_in_twos]
    for shape in (*shapes, *resident, *twos):
        words = 10 + (shape in twos)
        with code.function("tile{}x{}x{}".format(*shape), words, inline=False) as parameters:
            _Tile(code, kind, target, *shape).write(*parameters)
    with code.function(kind.symbol, len(Multiply._fields)) as parameters:
        addresses, count, skip, runs, strip, depth, columns, sums, pitch, resume, *cache = (
            parameters
        )
        stored, span, end, _, apart = cache
        needed = (columns + (kind.vector_width - 1)) // kind.vector_width
        for rows, vectors, _ in twos:
            with code.when(count.equals(rows) & (needed > full)):
                soon = (stored + span.min(STREAM_DISTANCE)).min(end - span - apart)
                ahead = end.equals(0).select(strip, soon), span.min(CACHE_LINE)
                operands = addresses, skip, runs, strip, depth, sums
                code.call(f"tile{rows}x{vectors}x1", "i64", *operands, pitch, resume, *ahead, apart)
                code.give(0)
        # Whole tiles of a weight that is in cache, such as the one row of a recurrent step.
        for rows, _, _ in resident:
            fits = (count % rows).equals(0) if rows == height else count.equals(rows)
            with code.when(end.equals(0) & needed.equals(full) & fits):
                with code.loop(0, count, rows) as first:
                    operands = addresses.word(first), skip, runs, strip, depth, sums + first * pitch
                    code.call(f"tile{rows}x{full}x0", "i64", *operands, pitch, resume, 0, 0)
                code.give(0)
        tiles = ((count + (height - 1)) // height).max(1)
        # Even tiles: 6 + 6 rows are faster than 8 + 4.
        least, extra = count // tiles, count % tiles
        sparse = (tiles >= SPARSE) & needed.equals(full) & (least >= height - 1)
        spacing, cold = sparse.select(SPARSE, 1), end.differs(0)
        following = stored + tiles.equals(1).select(span.min(STREAM_DISTANCE), span)
        following = cold.select(following.min(end - span), strip)
        read = (runs * depth * kind.line_bytes).max(1)
        share, pace = span // tiles, spacing * CACHE_LINE * span // (tiles * read)
        with code.loop(0, tiles) as tile:
            first = tile * least + tile.min(extra)
            taken = least + (tile < extra).convert("zext", "i64")
            operands = addresses.word(first), skip, runs, strip, depth, sums + first * pitch
            chosen = (taken * 8 + needed) * 8 + spacing
            for rows, vectors, every in shapes:
                with code.when(chosen.equals((rows * 8 + vectors) * 8 + every)):
                    ahead = following + tile * share, pace
                    name = f"tile{rows}x{vectors}x{every}"
                    code.call(name, "i64", *operands, pitch, resume, *ahead)
    return code.text()


class _Tile:
    """With a `spacing` of 0 it fetches nothing ahead. One wider than a strip takes the next too."""

    def __init__(
        self, code: Code, kind: Strip, target: Target, height: int, width: int, spacing: int
    ) -> None:
        self._code, self._strip, self._target = code, kind, target
        self._height, self._width, self._spacing = height, width, spacing
        self._kind, self._vector_width = kind_of(kind.element), kind.vector_width
        self._order = Broadcast(height, width, self._multiply_add)
        self._together = 1
        """How many lines go into one step of `_order`."""
        is_whole = kind.vector_width * kind.element.itemsize == target.vector_bytes
        if kind.is_paired:
            self._order, self._together = (
                InPairs(height, width, partial(add_on_arm, target, "usmmla")),
                2,
            )
        elif kind.is_doubled:
            self._order, self._together = TwoLines(height, width, target), 2
        elif target.is_arm and is_whole and (kind.dtype.kind == "f" or is_biased(kind, target)):
            self._order = ByElement(height, width, self._multiply_add)
            self._together = target.vector_bytes // kind.element.itemsize

    def write(self, *parameters: Register) -> None:
        addresses, skip, runs, strip, depth, sums, pitch, resume, ahead, pace, *apart = parameters
        code, kind, vector_width = self._code, self._kind, self._vector_width
        zero = code.constant(0, kind, vector_width)
        totals = {cell: code.variable(zero) for cell in self._order.cells()}

        # Counting costs instructions that a core shared with another thread cannot spare.
        line, step = self._strip.line_bytes, vector_width * self._strip.element.itemsize
        least = 2 if self._strip.is_paired or self._strip.is_doubled else 1
        unroll = (8 if self._spacing > 1 else 4) if self._width >= self._strip.vectors else least
        if self._strip.dtype == np.int8 and not self._target.sums_bytes_exactly:
            unroll = least  # A line is three times as long, and LLVM would spill sums between two.
        fetches = -(-unroll * line // (CACHE_LINE * self._spacing)) if self._spacing else 0
        cursor, whole = code.variable(ahead), depth - depth % unroll
        together = min(self._together, unroll)
        with code.loop(0, runs) as run:
            table = addresses.word(run * RUN_WORDS)
            rows = [(table[row] + skip).pointer() for row in range(self._height)]
            first = strip + run * depth * line
            lines = [start.pointer() for start in (first, *(first + each for each in apart))]
            with code.loop(0, whole, unroll) as k:
                for n in range(0, unroll, together):
                    for _ in range((n + together) * fetches // unroll - n * fetches // unroll):
                        for address in (cursor.get(), *(cursor.get() + each for each in apart)):
                            address.prefetch()
                        cursor.set(cursor.get() + pace)
                    self._add(totals, self._operands(rows, lines, k), range(n, n + together))
            if unroll > least:
                with code.loop(whole, depth, least) as k:
                    self._add(totals, self._operands(rows, lines, k), range(least))
        ordered = self._order.by_row({cell: total.get() for cell, total in totals.items()})
        results = {cell: code.variable(total) for cell, total in ordered.items()}
        with code.when(resume.differs(0)):
            for (row, column), total in results.items():
                total.set(
                    total.get() + (sums + pitch * row + column * step).load(kind, vector_width)
                )
        for (row, column), total in results.items():
            (sums + pitch * row + column * step).store(total.get())

    def _add(self, totals: dict[Cell, Variable], operands: Operands, lines: range) -> None:
        values = {cell: total.get() for cell, total in totals.items()}
        self._order.add(values, operands, lines)
        for cell, total in totals.items():
            total.set(values[cell])

    def _operands(self, rows: list[Register], strips: list[Register], k: Register) -> Operands:
        """Their line 0 is line `k`."""
        code, kind, width = self._code, self._kind, self._strip.width

        def element(start: Register, position: Register, offset: int) -> Register:
            base = code.emit("ptr", 0, f"getelementptr {kind}, {start}, {position}")
            return code.emit("ptr", 0, f"getelementptr {kind}, {base}, i64 {offset}")

        def left(row: int, line: int, count: int) -> Register:
            loaded = element(rows[row], k, line).load(kind, count)
            return less_bias(loaded) if is_biased(self._strip, self._target) else loaded

        def right(line: int, column: int) -> Register:
            number, column = divmod(column, self._strip.vectors)
            place = element(strips[number], k * width, line * width + column * self._vector_width)
            return place.load(kind, self._vector_width)

        return Operands(left, right)

    def _multiply_add(self, left: Register, right: Register, total: Register | None) -> Register:
        assert total is not None
        if left.is_float:
            total = left.intrinsic("fmuladd", right, total)
            return in_order(self._target, total) if self._together > 1 else total
        if self._strip.dtype.itemsize >= 4:
            return left * right + total
        if is_biased(self._strip, self._target):
            return add_on_arm(self._target, "sdot", right, left, total)
        add = add_quads if self._strip.dtype == np.int8 else add_pairs
        return add(self._target, left, right, total)
