"""Matmuls and convolutions by a weight. They multiply into scratch memory, then run the epilogue.

A convolution makes no copy of its windows. For each tap it lists the address of the pixel that each
row reads, or that of a pixel of zeros where the tap falls outside.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import NamedTuple

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.encodings import HALVES
from ....scheduler.ir.indexing import Index, delinearize
from ....scheduler.ir.program import BYTE, Function, Op
from ....scheduler.ir.windows import windows_of
from ....support.internals import cached_property
from ...codegen.assembly import Operand, Register
from ...codegen.elements import Elements
from ...codegen.launch_args import Argument
from ...codegen.scopes import Vector
from ...codegen.target import Target
from ..passes.plan import Plan, main_op
from ..passes.products import RESIDENT_BYTES, weight_shape
from .amx import AmxStrip
from .encoded import Blocks, ByteBlocks, Halves
from .kernel import Kernel, Range, Workgroup
from .scratch import MAX_RUNS, ROWS, RUN_WORDS, STRIP, SUMS
from .tiles import THIN_ROWS, Multiply, Strip, strip_for


class Rows(NamedTuple):
    """The rows of one launch that are in a block. Its row 0 would have the place `origin` there."""

    elements: Elements
    low: Register
    high: Register
    origin: Register


class Runs(NamedTuple):
    """Those of a row's `total` runs that are listed."""

    first: Register | int
    listed: Register | int
    total: int


ONE_RUN = Runs(0, 1, 1)
EachLaunch = Callable[[], AbstractContextManager[Rows]]


class Packed(Kernel):
    """A unit is a row. A workgroup takes a range of them, and one block of columns."""

    @classmethod
    def strips(cls, executable: Function, target: Target) -> list[Strip]:
        op = main_op(executable.body)
        assert op is not None
        return [_strip_of(op, Plan.of(executable).panel, target)]

    @cached_property
    def strip(self) -> Strip:
        return self.strips(self.executable, self.target)[0]

    @cached_property
    def weight_shape(self) -> list[int]:
        return weight_shape(self.op)

    @property
    def is_resident(self) -> bool:
        """Whether the weight stays in cache from one block to the next."""
        return dims.nonnegative(RESIDENT_BYTES - self.op.operands[1].tensor.nbytes)

    def row_shape(self) -> dims.Shape:
        return self.op.result.shape[:-1]

    def units(self, elements: Elements) -> Register:
        return elements.number(dims.product(self.row_shape()))

    def write(self, workgroup: Workgroup) -> None:
        code, (launches, starts, first, stop, column) = self.code, workgroup
        height = self.plan.height or self.plan.block[0]
        with code.loop(first, stop, height) as top:
            bottom = (top + height).min(stop)

            @contextmanager
            def each_launch() -> Iterator[Rows]:
                number = code.variable(0)
                with code.repeat() as leave_if:
                    slot = number.get()
                    start = starts[slot]
                    leave_if(start >= bottom)
                    low, high = top.max(start) - start, bottom.min(starts[slot + 1]) - start
                    with code.when(low < high):
                        yield Rows(self.elements(launches[slot]), low, high, start - top)
                    number.set(slot + 1)

            left = column * self.plan.block[1]
            right = (left + self.plan.block[1]).min(self.weight_shape[-1])
            self.write_block(each_launch, bottom - top, left, right)

    def write_rows(
        self, elements_of: Callable[[], Elements], first: Register, stop: Register
    ) -> None:
        """As a stage of a block: every column of some rows of one launch."""
        code, height, width = self.code, self.plan.height, self.plan.block[1]
        with (
            code.loop(first, stop, height) as top,
            code.loop(0, self.weight_shape[-1], width) as left,
        ):
            bottom = (top + height).min(stop)

            @contextmanager
            def one_launch() -> Iterator[Rows]:
                yield Rows(elements_of(), top, bottom, -top)

            right = (left + width).min(self.weight_shape[-1])
            self.write_block(one_launch, bottom - top, left, right)

    @contextmanager
    def each_row(self, each_launch: EachLaunch) -> Iterator[tuple[Elements, Index, Register]]:
        """The index of each row of the block, and its place there."""
        with (
            each_launch() as (elements, low, high, origin),
            elements.each_index(low, high, self.row_shape()) as (row, number),
        ):
            yield elements, row, number + origin

    def write_block(
        self, each_launch: EachLaunch, count: Register, left: Register, right: Register
    ) -> None:
        code, (*lengths, channels, _) = self.code, self.weight_shape
        taps, size = math.prod(lengths), self.op.result.dtype.itemsize
        lines = channels * self.strip.dtype.itemsize // size
        runs = _even(taps, min(self.strip.most_lines // max(lines, 1), MAX_RUNS), 1)
        with code.loop(0, taps, runs) as tap:
            taken = (-tap + taps).min(runs)
            self.list_rows(each_launch, tap, taken)
            self.multiply_runs((left, right), count, lines, Runs(tap, taken, taps), resume=tap)
        with self.each_row(each_launch) as (elements, row, place):
            self.write_epilogue(elements, row, left, right, self.sums_of(place))

    def sums_of(self, place: Register | int) -> Register:
        """Where the sums of a row of the block are."""
        pitch: int = self.plan.block[1] * self.op.result.dtype.itemsize
        return self.scratch + SUMS + place * pitch

    def strip_at(self, column: Register, lines: int, line: Register) -> Register:
        """The address of a line of the strip that starts at `column`, if each has `lines`."""
        before = column // self.strip.width * lines + line
        return self.arguments[Argument.PACKED] + self.strip.nbytes(before)

    def multiply_runs(
        self,
        columns: Range,
        count: Register,
        lines: int,
        runs: Runs = ONE_RUN,
        resume: Register | int = 0,
    ) -> None:
        """Multiply the listed rows, whose runs have so many `lines` each, by some strips."""
        code, (left, right), size = self.code, columns, self.op.result.dtype.itemsize
        piece = _even(lines, self.strip.most_lines, self.strip.lines_together)
        width = count.like(self.strip.width)
        if self.strip.goes_in_twos and self.op.attrs.get("groups", 1) == 1:
            width = (count <= THIN_ROWS).select(2 * self.strip.width, width)
        with (
            code.loop(left, right, width) as column,
            code.loop(0, max(lines, 1), piece) as start,
        ):
            self.multiply(
                Multiply(
                    rows=self.scratch + ROWS,
                    height=count,
                    skip=self.strip.row_bytes(self._first_channel(column) + start),
                    runs=runs.listed,
                    strip=self.strip_at(column, runs.total * lines, start + runs.first * lines),
                    depth=(-start + lines).min(piece),
                    columns=(right - column).min(width),
                    sums=self.sums_of(0) + (column - left) * size,
                    pitch=self.plan.block[1] * size,
                    resume=start + resume,
                    apart=self.strip.nbytes(runs.total * lines),
                )
            )

    def multiply(self, operands: Multiply) -> None:
        if not self.is_resident:
            span = self.strip.nbytes(self.code.match(operands.depth)[0] * operands.runs)
            end = self.arguments[Argument.PACKED_END]
            operands = operands._replace(stored=operands.strip, span=span, end=end)
        self.call_tiles(operands._replace(spare=self.scratch + STRIP))

    def call_tiles(self, operands: Multiply) -> None:
        self.code.call(self.strip.symbol, "i64", *operands)

    def _first_channel(self, column: Register) -> Register:
        """The first of the channels that a column's group reads."""
        channels, features = self.weight_shape[-2:]
        groups: int = self.op.attrs.get("groups", 1)
        return column // (features // groups) * channels if groups > 1 else column.like(0)

    def list_rows(self, each_launch: EachLaunch, first: Register, count: Operand) -> None:
        """Fill the table of rows for `count` taps from the `first` on, a vector at a time.

        What a vector writes past the end of a line is overwritten by the next, or never read.
        """
        lengths, zeros = self.weight_shape[:-2], self.arguments[Argument.ZEROS]
        width = self.target.vector_bytes // 8
        with (
            each_launch() as (elements, low, high, origin),
            elements.each_line(low, high, self.row_shape()) as line,
            elements.loop(first, first + count, math.prod(lengths)) as tap,
        ):
            run = elements.number(tap) - first
            table = (self.scratch + ROWS).word(run * RUN_WORDS + line.before + origin)
            with self.code.loop(line.start, line.stop, width) as start, elements.nested():
                row = line.at(elements.bind(start, line.size, Vector(width, None)))
                addresses = self.pixel(elements, row, delinearize(tap, lengths), zeros)
                table.word(start).store(addresses.widen(width))

    def pixel(self, elements: Elements, row: Index, taps: Index, zeros: Register) -> Register:
        """The address of what one row reads for one tap."""
        source = self.op.operands[0]
        if len(self.weight_shape) == 2:
            return elements.address(source, (*row, 0))
        positions: list[Dim] = []
        inside = self.code.constant(1, "i1")
        for axis, window, tap in zip(windows_of(self.op), row[1:], taps, strict=True):
            positions.append(axis.position(window, tap))
            inside &= elements.number(positions[-1]).binary("icmp ult", elements.number(axis.size))
        return inside.select(elements.address(source, (row[0], *positions, 0)), zeros)


def _strip_of(op: Op, panel: int, target: Target) -> Strip:
    left, weight, *parameters = op.operands
    if op.name == "byte_product" and target.has_amx:
        return AmxStrip(weight.dtype, 1, target.vector_width)
    if op.name == "byte_product":
        is_paired = target.has_i8mm and math.prod(weight_shape(op)[:-1]) % 8 == 0
        return replace(strip_for(panel, weight.dtype, target), is_paired=is_paired)
    if op.name != "block_matmul" and weight.dtype not in HALVES:
        return strip_for(panel, weight.dtype, target)
    wide = strip_for(panel, op.result.dtype, target)
    shape = wide.dtype, wide.vectors, wide.vector_width
    if op.name != "block_matmul":
        return Halves(*shape, weight.dtype)
    (scales, *zeros), bits = (each.dtype for each in parameters), op.attrs["bits"]
    block = dims.evaluate(weight.shape[-1], {}) * 8 // bits
    fields = *shape, bits, block, scales, zeros[0] if zeros else None
    return ByteBlocks(*fields, is_paired=target.has_i8mm) if left.dtype == BYTE else Blocks(*fields)


def _even(total: int, most: int, multiple: int) -> int:
    """The size of as few equal pieces as make up `total`, with about `most` in each."""
    pieces = max(-(-total // max(most, 1)), 1)
    return max(-(-total // (multiple * pieces)) * multiple, 1)
