"""Weights that stay narrow in memory: 16-bit floats, and blocks of a few bits with scales.

A lone tile is bound by memory, and widens each line in registers. Several tiles share a widened
copy of a piece of the strip. Both add the same products in the same order.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import product

import numpy as np

from ....scheduler.ir.encodings import (
    BFLOAT16,
    RECORD_TAIL,
    row_block,
)
from ....scheduler.ir.program import DType
from ...codegen.arithmetic import cast, kind_of
from ...codegen.assembly import Code, Register
from ...codegen.scopes import CACHE_LINE
from ...codegen.target import Target
from ..packing import InBlocks, Packing
from .dots import BIAS, add_on_arm, add_quads, less_bias, quads_in_16_bits, widened_sums
from .scratch import DEPTH_BLOCK, RUN_WORDS
from .tile_sums import Broadcast, ByElement, InPairs, Operands, Totals
from .tiles import STREAM_DISTANCE, Count, Multiply, Strip, tile_height

FLOAT32 = np.dtype(np.float32)
ARM_BLOCK_ROWS = 4
WIDENED_BYTES = 18 << 10
"""A widened piece of this size stays in the first level of the cache."""

Line = tuple[Register, list[Register]]
"""The number of a line, and its vectors."""


def _floats(address: Register, dtype: DType, vector_width: int) -> Register:
    stored = address.load(kind_of(dtype), vector_width)
    if dtype == BFLOAT16:
        return (stored.convert("zext", "i32") << 16).convert("bitcast", "float")
    return cast(stored, dtype, FLOAT32)


def _fetch_ahead(address: Register, nbytes: int) -> None:
    for offset in range(0, nbytes, CACHE_LINE):
        (address + (STREAM_DISTANCE + offset)).prefetch()


@dataclass(frozen=True)
class Encoded(Strip):
    """A strip of float32 in some other form."""

    @property
    def imports(self) -> tuple[Strip, ...]:
        return (Strip(self.dtype, self.vectors, self.vector_width),)

    @property
    def most_lines(self) -> int:
        return min(WIDENED_BYTES // self.line_bytes, DEPTH_BLOCK)

    @property
    def goes_in_twos(self) -> bool:
        return False

    def most_rows(self, target: Target) -> int:
        """Of a tile that reads the weight as it is stored."""
        return tile_height(self, target)

    def lines(self, start: Register, depth: Register, fetches: bool) -> Iterator[Line]:
        """Write a loop over `depth` lines. What the caller writes for each goes into that loop."""
        raise NotImplementedError

    def write(self, target: Target) -> str:
        code, (wide,) = Code(), self.imports
        heights = range(1, self.most_rows(target) + 1)
        for height in heights:
            with code.function(f"tile{height}", len(Multiply._fields), inline=False) as parameters:
                self._write_tile(code, height, Multiply(*parameters))
        with code.function(self.symbol, len(Multiply._fields)) as parameters:
            given = Multiply(*parameters)
            _, count, _, runs, strip, depth, *_ = parameters
            for height in heights:
                with code.when(count.equals(height)):
                    code.give(code.call(f"tile{height}", "i64", *given))
            spare = code.match(given.spare)[0]
            for k, vectors in self.lines(strip, runs * depth, fetches=False):
                for column, vector in enumerate(vectors):
                    (spare + k * wide.line_bytes + 4 * column * self.vector_width).store(vector)
            code.call(wide.symbol, "i64", *given._replace(strip=spare))
        return code.text()

    def _write_tile(self, code: Code, height: int, given: Multiply) -> None:
        cells = list(product(range(height), range(self.vectors)))
        zero, depth = code.constant(0, "float", self.vector_width), code.match(given.depth)[0]
        totals = {cell: code.variable(zero) for cell in cells}
        with code.loop(0, given.runs) as run:
            table = given.rows.word(run * RUN_WORDS)
            rows = [table[row] + given.skip for row in range(height)]
            for k, right in self.lines(given.strip + self.nbytes(run * depth), depth, fetches=True):
                for row, start in enumerate(rows):
                    left = (start + k * 4).load("float")
                    for column, vector in enumerate(right):
                        total = totals[row, column]
                        total.set(left.intrinsic("fmuladd", vector, total.get()))
        with code.when(code.match(given.resume)[0].differs(0)):
            for cell, total in totals.items():
                total.set(total.get() + self.sum_at(given, *cell).load("float", self.vector_width))
        for cell, total in totals.items():
            self.sum_at(given, *cell).store(total.get())

    def sum_at(self, given: Multiply, row: int, column: int) -> Register:
        return given.sums + given.pitch * row + 4 * column * self.vector_width


@dataclass(frozen=True)
class Halves(Encoded):
    stored: DType

    def nbytes(self, lines: Count) -> Count:
        return lines * (2 * self.width)

    def lines(self, start: Register, depth: Register, fetches: bool) -> Iterator[Line]:
        with start.code.loop(0, depth) as k:
            line = start + self.nbytes(k)
            if fetches:
                _fetch_ahead(line, self.nbytes(1))
            places = (line + offset for offset in range(0, self.nbytes(1), 2 * self.vector_width))
            yield k, [_floats(place, self.stored, self.vector_width) for place in places]


@dataclass(frozen=True)
class Blocks(Encoded):
    """Levels of a few bits with scales, laid out as `InBlocks` says."""

    bits: int
    block: int
    scales: DType
    zeros: DType | None

    @property
    def lines_together(self) -> int:
        return self.block

    def most_rows(self, target: Target) -> int:
        """Arm's wider tiles leave too few registers for the levels and the scales."""
        return ARM_BLOCK_ROWS if target.is_arm else tile_height(self, target)

    @property
    def _head_bytes(self) -> int:
        zero = 0 if self.zeros is None else self.zeros.itemsize
        return self.width * (self.scales.itemsize + zero)

    def nbytes(self, lines: Count) -> Count:
        return lines // self.block * (self._head_bytes + self.width * self.block * self.bits // 8)

    @property
    def packing(self) -> Packing:
        return InBlocks(self.bits, self.width, self.is_paired)

    def parameters(self, block: Register, column: int) -> tuple[Register, Register]:
        """The scales and the zeros of one vector of a block."""
        first, count = column * self.vector_width, self.vector_width
        scales = _floats(block + first * self.scales.itemsize, self.scales, count)
        if self.zeros is None:
            return scales, scales.like(2 ** (self.bits - 1))
        offset = self.width * self.scales.itemsize + first * self.zeros.itemsize
        return scales, _floats(block + offset, self.zeros, count)

    def words(self, block: Register, k: Register, fetches: bool) -> list[Register]:
        """The line of words that has the levels of a block from its line `k` on."""
        line = block + self._head_bytes + k * (self.width * self.bits) // 8
        if fetches:
            _fetch_ahead(line, 4 * self.width)
        offsets = range(0, 4 * self.width, 4 * self.vector_width)
        return [(line + offset).load("i32", self.vector_width) for offset in offsets]

    def lines(self, start: Register, depth: Register, fetches: bool) -> Iterator[Line]:
        code, in_word = start.code, 32 // self.bits
        with code.loop(0, depth, self.block) as first:
            block = start + self.nbytes(first)
            if fetches:
                _fetch_ahead(block, self._head_bytes)
            decoders = [self._decoder(*self.parameters(block, n)) for n in range(self.vectors)]
            with code.loop(0, self.block, in_word) as k:
                pairs = list(zip(decoders, self.words(block, k, fetches), strict=True))
                for number in range(in_word):
                    shift = number % 4 * 8 + number // 4 * self.bits
                    fields = ((decode, word.binary("lshr", shift)) for decode, word in pairs)
                    yield first + k + number, [decode(field) for decode, field in fields]

    def _decoder(self, scales: Register, zeros: Register) -> Callable[[Register], Register]:
        """From words whose lowest field is a level, to the floats that those stand for."""
        offsets = -(zeros * scales)

        def decode(words: Register) -> Register:
            levels: Register = (words & (2**self.bits - 1)).convert("sitofp", "float")
            return levels.intrinsic("fmuladd", scales, offsets)

        return decode


@dataclass(frozen=True)
class ByteBlocks(Blocks):
    """The same, for quantised rows. A block's products are summed as integers, and then scaled."""

    @property
    def imports(self) -> tuple[Strip, ...]:
        return ()

    @property
    def most_lines(self) -> int:
        return 4096

    def row_bytes(self, lines: Count) -> Count:
        return lines // row_block(self.block) * (row_block(self.block) + RECORD_TAIL)

    def write(self, target: Target) -> str:
        code, most = Code(), self.most_rows(target)
        for height in range(1, most + 1):
            with code.function(f"tile{height}", len(Multiply._fields), inline=False) as parameters:
                self._write_byte_tile(code, target, height, Multiply(*parameters))
        with code.function(self.symbol, len(Multiply._fields)) as parameters:
            given = Multiply(*parameters)
            with code.loop(0, given.height, most) as first:
                own = given._replace(
                    rows=given.rows.word(first), sums=given.sums + first * given.pitch
                )
                for height in range(1, most + 1):
                    with code.when((-first + given.height).min(most).equals(height)):
                        code.call(f"tile{height}", "i64", *own)
        return code.text()

    def _write_byte_tile(self, code: Code, target: Target, height: int, given: Multiply) -> None:
        """The registers hold the integers. The floats change once a block, and stay in memory."""
        cells, length = list(product(range(height), range(self.vectors))), row_block(self.block)
        with code.when(code.match(given.resume)[0].equals(0)):
            for cell in cells:
                self.sum_at(given, *cell).store(code.constant(0, "float", self.vector_width))
        rows = [given.rows[row] + given.skip for row in range(height)]
        # Without an instruction for it, a product of whole bytes is two of 4 bits.
        halves = (0, 4) if self.bits == 8 and not target.sums_bytes_exactly else (0,)
        with code.loop(0, given.depth, length) as first:
            block = given.strip + self.nbytes(first)
            records = [row + self.row_bytes(first) for row in rows]
            _fetch_ahead(block, self._head_bytes)
            for half in halves:
                sums = self._block_sums(target, block, first % self.block, records, half)
                parameters = [self.parameters(block, column) for column in range(self.vectors)]
                for (row, column), total in sums.items():
                    (scales, zeros), tail = parameters[column], records[row] + length
                    real, place = total.convert("sitofp", "float"), self.sum_at(given, row, column)
                    if self._is_biased(target):
                        zeros -= BIAS
                    if not half:
                        real = (-zeros).intrinsic("fmuladd", (tail + 4).load("float"), real)
                    before = place.load("float", self.vector_width)
                    place.store(real.intrinsic("fmuladd", scales * tail.load("float"), before))

    def _is_biased(self, target: Target) -> bool:
        """Narrower levels are signed bytes as they are."""
        return self.bits == 8 and target.has_sdot

    def _block_sums(
        self, target: Target, block: Register, first: Register, records: list[Register], half: int
    ) -> Totals:
        is_direct, in_byte = target.sums_bytes_exactly, 8 // self.bits
        mask = 0x01010101 * (2 ** (self.bits if is_direct else min(self.bits, 4)) - 1)

        @cache
        def words(number: int) -> list[Register]:
            return self.words(block, first + 4 * in_byte * number, fetches=not half)

        def levels(line: int, column: int) -> Register:
            word = words(line // in_byte)[column]
            fields = word.binary("lshr", line % in_byte * self.bits + half) & mask
            return less_bias(fields) if self._is_biased(target) else fields

        def elements(row: int, line: int, count: int) -> Register:
            return (records[row] + 4 * line).load("i32", count)

        order, totals = self._order(target, len(records)), dict[tuple[int, int], Register]()
        for line in range(0, row_block(self.block) // 4, 4):
            order.add(totals, Operands(elements, levels), range(line, line + 4))
        if is_direct:
            return order.by_row(totals)
        return {
            cell: widened_sums(target, total, 0x10001 << half) for cell, total in totals.items()
        }

    def _order(self, target: Target, height: int) -> Broadcast:
        if self.is_paired:
            return InPairs(height, self.vectors, partial(add_on_arm, target, "smmla"))
        kind, add = Broadcast, partial(quads_in_16_bits, target)
        if target.has_sdot:
            kind, add = ByElement, partial(add_on_arm, target, "sdot")
        elif target.sums_bytes_exactly:
            add = partial(add_quads, target)
        return kind(height, self.vectors, lambda row, levels, total: add(levels, row, total))
