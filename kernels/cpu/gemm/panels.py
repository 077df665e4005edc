"""The formats in which a GEMM takes its right operand.

Microkernels are made for the packed one. The others are decoded to the same vectors: by a lone
tile in its registers, as it is bound by memory, and for several tiles into a packed copy.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import ClassVar, NamedTuple

import numpy as np

from ....scheduler.ir.encodings import RECORD_TAIL, row_block
from ....scheduler.ir.program import BFLOAT16, DType
from ...codegen.arithmetic import cast, kind_of
from ...codegen.assembly import Register
from ...codegen.scopes import CACHE_LINE
from ...codegen.sizes import Count, ceildiv
from ...codegen.target import Target
from ...codegen.vectors import load_strided, transpose_within
from ..quantization import BIAS, INT8, piece_rows
from .accumulators import Right
from .arguments import GemmCall
from .instructions import less_bias, pair_sums
from .microkernels import Microkernel

K_BLOCK = 256
"""The most k steps of a packed copy."""
MAX_STEPS = 1024
"""No sum has more terms than this before it is added to C, which bounds its error."""
WEIGHT_BLOCK = 128 << 10
"""The most bytes of a weight in one pass of the tiles. As many again are on their way, and both
must stay in the second level of the cache."""
DECODED_BYTES = 18 << 10
"""A packed copy of this size stays in the first level of the cache."""
STREAM_DISTANCE = 4096
"""How many bytes ahead a lone tile prefetches a weight."""
LINES_AHEAD = 16
"""How many rows or columns ahead an operand that is read in place is prefetched."""
FEW_ROWS = 4
"""A taller tile leaves too few registers for decoding that needs many."""


def widened_weight(loaded: Register, stored: DType, dtype: DType) -> Register:
    if stored == BFLOAT16:
        return (loaded.convert("zext", "i32") << 16).convert("bitcast", "float")
    return loaded if stored == dtype else cast(loaded, stored, dtype)


class KSteps(NamedTuple):
    """Some k steps, which `steps` and `right` count from the step `k`."""

    k: Register
    steps: range
    right: Right


@dataclass(frozen=True)
class Panel:
    """Packed: for each k step, so many `vectors` of `vector_width` elements."""

    dtype: DType
    vectors: int
    vector_width: int

    arguments: ClassVar[tuple[str, ...]] = ("ahead", "span", "apart")
    """The fields of a `GemmCall` that its microkernels need, beyond those that all do."""

    @property
    def width(self) -> int:
        return self.vectors * self.vector_width

    @property
    def element(self) -> DType:
        """That of the words which are multiplied, and of their sums."""
        return np.dtype(np.int32) if self.dtype.itemsize < 4 else self.dtype

    @property
    def step_bytes(self) -> int:
        return self.width * self.element.itemsize

    @property
    def most_steps(self) -> int:
        """How many k steps one call should take."""
        return min(WEIGHT_BLOCK // self.step_bytes, MAX_STEPS)

    @property
    def step_multiple(self) -> int:
        """A call starts at a multiple of this many k steps."""
        return 8

    def most_rows(self, target: Target, usual: int) -> int:
        return usual

    def nbytes(self, steps: Count) -> Count:
        size: Count = steps * self.step_bytes
        return size

    def row_bytes(self, steps: Register) -> Register:
        """How much of a row of the left operand goes with so many k steps."""
        return steps * self.element.itemsize


@dataclass(frozen=True)
class Scaled(Panel):
    """Quantised floats, as in `InQuantizedPanels`. A call takes one block, and C is float32."""

    in_groups: bool
    is_crossed: bool

    def nbytes(self, steps: Count) -> Count:
        rows = piece_rows(steps, self.dtype, self.in_groups, self.is_crossed)
        size: Count = rows * self.step_bytes
        return size

    def _last_row(self, call: GemmCall, column: int) -> Register:
        size = self.nbytes(call.rows.code.match(call.depth)[0])
        return call.panel + size + (column * 4 * self.vector_width - self.step_bytes)

    def cross_terms(self, row: Register, call: GemmCall, column: int) -> Register:
        """Those of a quantised `row`, plus those of one vector of the piece of a call."""
        columns = (self._last_row(call, column) - self.step_bytes).load("i32", self.vector_width)
        return columns + (row + row.code.match(call.depth)[0] * 4).load("i32")

    def dequantized(self, total: Register, row: Register, call: GemmCall, column: int) -> Register:
        """One vector of the sums of a quantised `row` and the piece of a call."""
        last, width = self._last_row(call, column), self.vector_width
        if self.dtype == INT8 and not self.in_groups:
            total += (last - self.step_bytes).load("i32", width)
        real = total.convert("bitcast" if self.dtype == BFLOAT16 else "sitofp", "float")
        scale = row + row.code.match(call.depth)[0] * 4 + 4 * self.is_crossed
        return real * last.load("float", width) * scale.load("float")


@dataclass(frozen=True)
class Decoded(Panel):
    """Elements of `dtype`, or their scales, are `stored` in another."""

    stored: DType

    arguments: ClassVar[tuple[str, ...]] = ()

    @property
    def most_steps(self) -> int:
        return min(DECODED_BYTES // self.step_bytes, K_BLOCK)

    def decode(self, call: GemmCall, depth: Register, is_lone: bool) -> Iterator[KSteps]:
        """Write a loop over `depth` k steps. What the caller writes for each goes into it."""
        raise NotImplementedError

    def pack(self, call: GemmCall) -> None:
        """Copy the piece of a call to its `spare` room."""
        depth = call.rows.code.match(call.depth)[0] * call.runs
        for k, steps, right in self.decode(call, depth, is_lone=False):
            for step in steps:
                for column in range(self.vectors):
                    place = (k + step) * self.width + column * self.vector_width
                    (place * self.dtype.itemsize + call.spare).store(right(step, column))

    def _widened(self, vector: Register, stored: DType) -> Register:
        return widened_weight(vector, stored, self.dtype)

    def _vector(self, row: Register, stored: DType, column: int) -> Register:
        address = row + column * self.vector_width * stored.itemsize
        return self._widened(address.load(kind_of(stored), self.vector_width), stored)

    def _one_step(self, k: Register, row: Register) -> KSteps:
        return KSteps(k, range(1), lambda step, column: self._vector(row, self.stored, column))


def _prefetch(address: Register, nbytes: int, distance: int = STREAM_DISTANCE) -> None:
    for offset in range(distance, distance + nbytes, CACHE_LINE):
        (address + offset).prefetch()


@dataclass(frozen=True)
class Halves(Decoded):
    """Packed, in float16 or bfloat16."""

    def nbytes(self, steps: Count) -> Count:
        size: Count = steps * (2 * self.width)
        return size

    def decode(self, call: GemmCall, depth: Register, is_lone: bool) -> Iterator[KSteps]:
        with depth.code.loop(0, depth) as k:
            row = call.panel + self.nbytes(k)
            if is_lone:
                _prefetch(row, self.nbytes(1))
            yield self._one_step(k, row)


@dataclass(frozen=True)
class Unpacked(Decoded):
    """Read where it lies, through a table with the address of each line."""

    @property
    def lines_ahead(self) -> int:
        return max(LINES_AHEAD, self.width)

    def columns_of(self, call: GemmCall, first: Register, most: Register | int) -> GemmCall:
        """The part of a call for some of its columns."""
        sums, columns = call.sums + first * self.dtype.itemsize, (-first + call.columns).min(most)
        call = call._replace(sums=sums, columns=columns)
        if isinstance(self, RowMajor):
            return call._replace(offset=first * self.stored.itemsize + call.offset)
        return call._replace(panel=call.panel.word(first))


@dataclass(frozen=True)
class RowMajor(Unpacked):
    """Its lines are rows, as are the values of attention."""

    arguments: ClassVar[tuple[str, ...]] = ("offset", "partial")

    def decode(self, call: GemmCall, depth: Register, is_lone: bool) -> Iterator[KSteps]:
        columns = call.columns if isinstance(call.columns, int) else self.width
        with depth.code.loop(0, depth) as k:
            _prefetch(
                call.panel[k + self.lines_ahead] + call.offset, columns * self.stored.itemsize, 0
            )
            yield self._one_step(k, call.panel[k] + call.offset)

    def pack(self, call: GemmCall) -> None:
        code, width = call.rows.code, self.vector_width
        with code.when(is_whole := code.match(call.columns)[0].equals(self.width)):
            super().pack(call)
        with code.when(~is_whole), code.loop(0, call.columns, width) as column:
            mask = code.iota(width, "i32") < (-column + call.columns).convert("trunc", "i32")
            nothing = code.constant(0, kind_of(self.stored), width)
            with code.loop(0, call.depth) as k:
                address = call.panel[k] + call.offset + column * self.stored.itemsize
                vector = self._widened(load_strided(address, 1, nothing, mask), self.stored)
                ((k * self.width + column) * self.dtype.itemsize + call.spare).store(vector)


@dataclass(frozen=True)
class ColumnMajor(Unpacked):
    """Its lines are columns, as are the keys of attention."""

    arguments: ClassVar[tuple[str, ...]] = ("offset",)

    def most_rows(self, target: Target, usual: int) -> int:
        return FEW_ROWS

    def decode(self, call: GemmCall, depth: Register, is_lone: bool) -> Iterator[KSteps]:
        code, size, together = depth.code, self.stored.itemsize, 16 // self.dtype.itemsize
        whole = depth - depth % together
        later, done = code.variable(call.panel.word(self.lines_ahead)), code.variable(0)

        def steps_at(k: Register, count: int) -> KSteps:
            turned = cache(partial(self._transposed, call.panel, k * size + call.offset, count))
            return KSteps(k, range(count), lambda step, column: turned(column)[step])

        with code.loop(0, whole, together) as k:
            # As much as it reads, but one column after another, as they lie in memory.
            for _ in range(ceildiv(self.width * together * size, 2 * CACHE_LINE)):
                _prefetch(later.get()[0] + call.offset + done.get(), 2 * CACHE_LINE, 0)
                is_over = done.get() + 2 * CACHE_LINE >= depth * size
                later.set(is_over.select(later.get().word(1), later.get()))
                done.set(is_over.select(0, done.get() + 2 * CACHE_LINE))
            yield steps_at(k, together)
        with code.loop(whole, depth) as k:
            yield steps_at(k, 1)

    def _transposed(
        self, table: Register, offset: Register, count: int, column: int
    ) -> list[Register]:
        """One of the panel's vectors, for `count` k steps. Loads join columns for nothing."""
        numbers = range(column * self.vector_width, (column + 1) * self.vector_width)
        pieces = [(table[n] + offset).load(kind_of(self.stored), count) for n in numbers]
        joined = (_joined(pieces[first::count]) for first in range(count))
        return transpose_within([self._widened(each, self.stored) for each in joined])


def _joined(vectors: Sequence[Register]) -> Register:
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [low.shuffle(high, range(2 * low.vector_width)) for low, high in pairs]
    return vectors[0]


@dataclass(frozen=True)
class QuantizedBlocks(Decoded):
    """Quantised values of a few bits with scales, laid out as `InBlocks` says."""

    bits: int
    block: int
    zeros: DType | None

    @property
    def step_multiple(self) -> int:
        return self.block

    def most_rows(self, target: Target, usual: int) -> int:
        return FEW_ROWS if target.is_arm else usual

    @property
    def _head_bytes(self) -> int:
        zero = 0 if self.zeros is None else self.zeros.itemsize
        return self.width * (self.stored.itemsize + zero)

    def nbytes(self, steps: Count) -> Count:
        block_bytes = self._head_bytes + self.width * self.block * self.bits // 8
        size: Count = steps // self.block * block_bytes
        return size

    def _parameters(self, block: Register, column: int) -> tuple[Register, Register]:
        """The scales and the zero points of one vector of a block."""
        scales = self._vector(block, self.stored, column)
        if self.zeros is None:
            return scales, scales.like(2 ** (self.bits - 1))
        return scales, self._vector(block + self.width * self.stored.itemsize, self.zeros, column)

    def _words(self, block: Register, k: Register, prefetches: bool) -> list[Register]:
        """The vectors of words that have the values of a block from its step `k` on."""
        row = block + self._head_bytes + k * (self.width * self.bits) // 8
        if prefetches:
            _prefetch(row, 4 * self.width)
        offsets = range(0, 4 * self.width, 4 * self.vector_width)
        return [(row + offset).load("i32", self.vector_width) for offset in offsets]

    def decode(self, call: GemmCall, depth: Register, is_lone: bool) -> Iterator[KSteps]:
        code, in_word = depth.code, 32 // self.bits

        def dequantized(step: int, column: int) -> Register:
            field = words[column].binary("lshr", step % 4 * 8 + step // 4 * self.bits)
            value: Register = (field & (2**self.bits - 1)).convert("sitofp", "float")
            return value.intrinsic("fmuladd", *factors[column])

        with code.loop(0, depth, self.block) as first:
            block = call.panel + self.nbytes(first)
            if is_lone:
                _prefetch(block, self._head_bytes)
            parameters = (self._parameters(block, column) for column in range(self.vectors))
            factors = [(scales, -(zeros * scales)) for scales, zeros in parameters]
            with code.loop(0, self.block, in_word) as k:
                words = self._words(block, k, is_lone)
                for step in range(in_word):
                    yield KSteps(first + k, range(step, step + 1), dequantized)


class ScaledSteps(NamedTuple):
    """K steps whose products are summed as integers, and then scaled."""

    skip: Register
    """Where they start in a row of the left operand, in bytes."""
    steps: range
    right: Right
    add_scaled: Callable[[Register, int, Register, Register], Register]
    """From where they start in a row, a column, its integer sums and C, to the new C."""


@dataclass(frozen=True)
class Int8Blocks(QuantizedBlocks):
    """The same, multiplied as int8 by quantised rows. It is never copied."""

    @property
    def most_steps(self) -> int:
        return 4096

    def row_bytes(self, steps: Register) -> Register:
        return steps // row_block(self.block) * (row_block(self.block) + RECORD_TAIL)

    def blocks(self, call: GemmCall, kernel: Microkernel, target: Target) -> Iterator[ScaledSteps]:
        code, length, in_byte = call.rows.code, row_block(self.block), 8 // self.bits
        is_biased = kernel.is_biased and self.bits == 8  # Fewer bits are a signed byte already.
        taken = min(self.bits, 4) if kernel.saturates else self.bits

        def values(step: int, column: int) -> Register:
            fields = words(step // in_byte)[column].binary("lshr", step % in_byte * self.bits + low)
            fields &= 0x01010101 * (2**taken - 1)
            return less_bias(fields) if is_biased else fields

        def add_scaled(record: Register, column: int, total: Register, c: Register) -> Register:
            if kernel.saturates:
                total = pair_sums(target, total, 0x10001 << low)
            (scales, zeros), real = parameters(column), total.convert("sitofp", "float")
            if not low:
                zeros = zeros - BIAS if is_biased else zeros
                real = (-zeros).intrinsic("fmuladd", (record + (length + 4)).load("float"), real)
            return real.intrinsic("fmuladd", scales * (record + length).load("float"), c)

        with code.loop(0, call.depth, length) as k:
            block = call.panel + self.nbytes(k)
            _prefetch(block, self._head_bytes)
            # Where 8 bits would saturate, the `low` bit of each half takes its turn.
            for low in range(0, self.bits, taken):

                @cache
                def words(number: int, is_first: bool = not low) -> list[Register]:
                    return self._words(block, k % self.block + 4 * in_byte * number, is_first)

                parameters = cache(partial(self._parameters, block))
                yield ScaledSteps(self.row_bytes(k), range(length // 4), values, add_scaled)
