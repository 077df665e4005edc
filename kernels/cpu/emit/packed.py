"""Matmuls and convolutions by a packed weight: a GEMM into scratch memory, then the epilogue.

A convolution makes no copy of its windows. For each tap it lists the address of the pixel that each
row reads, or that of a pixel of zeros where the tap falls outside.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.indexing import Index, delinearize
from ....scheduler.ir.program import Op
from ....scheduler.ir.windows import windows_of
from ....support.internals import cached_property
from ...codegen.assembly import Operand, Register
from ...codegen.elements import Elements
from ...codegen.launch_args import Argument, Held
from ...codegen.scopes import Vector
from ...codegen.sizes import even_block
from ...codegen.target import Target
from ..gemm.arguments import RUN_WORDS, GemmCall
from ..gemm.driver import Gemm, Runs
from ..gemm.quantized import QuantizedProduct
from ..gemm.quantizer import QuantizeCall
from ..passes.plan import KernelPlan
from ..passes.products import MAX_WEIGHT_ROWS, RESIDENT_BYTES, weight_shape
from ..quantization import MAX_RUNS
from .direct_sums import direct_sum, is_nan
from .kernel import Kernel, Range, UnitRange
from .scratch import ADDRESSES, PANEL, QUANTIZED, ROWS, SUMS


class LaunchRows(NamedTuple):
    """The rows of one launch that are in a block. Its row 0 would have the place `origin` there."""

    elements: Elements
    low: Register
    high: Register
    origin: Register


Test = Callable[[Register], Register]
EachLaunch = Callable[[], AbstractContextManager[LaunchRows]]


class Packed(Kernel):
    """A unit is a row. A workgroup takes a range of them, and one block of columns."""

    _is_repeat: Register
    """Whether the last block that this lane wrote had the same rows."""

    @classmethod
    def gemms(cls, op: Op, plan: KernelPlan, target: Target) -> list[Gemm]:
        quantized = QuantizedProduct.of(op, plan.panel, target)
        return [quantized.gemm if quantized else Gemm.by_weight(op, plan.panel, target)]

    @cached_property
    def quantized(self) -> QuantizedProduct | None:
        return QuantizedProduct.of(self.op, self.plan.panel, self.target)

    @cached_property
    def weight_shape(self) -> list[int]:
        return weight_shape(self.op)

    def row_shape(self) -> dims.Shape:
        return self.op.result.shape[:-1]

    def units(self, elements: Elements) -> Register:
        return elements.number(dims.product(self.row_shape()))

    def write(self, workgroup: UnitRange) -> None:
        code, (launches, starts, first, stop, column) = self.code, workgroup
        height = self.plan.height or self.plan.block[0]
        with code.loop(first, stop, height) as top:
            bottom = (top + height).min(stop)

            @contextmanager
            def each_launch() -> Iterator[LaunchRows]:
                number = code.variable(0)
                with code.repeat() as leave_if:
                    slot = number.get()
                    start = starts[slot]
                    leave_if(start >= bottom)
                    low, high = top.max(start) - start, bottom.min(starts[slot + 1]) - start
                    with code.when(low < high):
                        yield LaunchRows(self.elements(launches[slot]), low, high, start - top)
                    number.set(slot + 1)

            rows = top * (MAX_WEIGHT_ROWS + 1) + bottom - top
            self._is_repeat = self.scratch[Held.ROWS].equals(rows)
            self.scratch[Held.ROWS] = rows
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
            def one_launch() -> Iterator[LaunchRows]:
                yield LaunchRows(elements_of(), top, bottom, -top)

            right, self._is_repeat = (left + width).min(self.weight_shape[-1]), left > 0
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
        if self.quantized is None:
            self._multiply(each_launch, count, (left, right))
        else:
            self._multiply_quantized(self.quantized, each_launch, count, (left, right))
        with self.each_row(each_launch) as (elements, row, place):
            self.write_epilogue(elements, row, left, right, self.sums_of(place))

    def _multiply(self, each_launch: EachLaunch, count: Register, columns: Range) -> None:
        (*lengths, channels, features), (gemm,) = self.weight_shape, self.own_gemms
        taps, steps, groups = (
            math.prod(lengths),
            gemm.k_steps(channels),
            self.op.attrs.get("groups", 1),
        )
        group_columns = features // groups if groups > 1 else None
        runs = even_block(taps, min(gemm.panel.most_steps // max(steps, 1), MAX_RUNS))
        with self.code.loop(0, taps, runs) as tap:
            taken = (-tap + taps).min(runs)
            self.list_rows(each_launch, tap, taken)
            call = self.gemm_call(count, accumulate=tap)
            gemm.multiply_weight(call, columns, steps, Runs(tap, taken, taps), group_columns)

    def _multiply_quantized(
        self, product: QuantizedProduct, each_launch: EachLaunch, count: Register, columns: Range
    ) -> None:
        code, scratch, blocks = self.code, self.scratch, product.blocks
        call = self.gemm_call(count, accumulate=0)._replace(rows=scratch + ADDRESSES)
        with code.when(~self._is_repeat):
            scratch[Held.SPECIAL] = 0
            with code.loop(0, count) as row:
                call.rows[row] = scratch + QUANTIZED + row * blocks.row_bytes
            with code.loop(0, blocks.total) as number:
                tap = number // blocks.in_tap * blocks.runs
                taken = (-tap + blocks.taps).min(blocks.runs)
                with code.when((number % blocks.in_tap).equals(0)):
                    self.list_rows(each_launch, tap, taken)
                rows = QuantizeCall(scratch + ROWS, count, call.panel, call.rows, scratch + PANEL)
                rows = rows._replace(runs=taken, results_skip=number * blocks.record_bytes)
                scratch[Held.SPECIAL] |= product.quantize(rows, number)
        product.multiply(call, columns)
        with code.when(scratch[Held.SPECIAL].differs(0)):
            if self.op.name == "conv":
                with self.each_row(each_launch) as (elements, row, place):
                    self.mend_pixel(elements, row, self.sums_of(place), columns, is_nan)
            else:  # Its rows are still listed.
                with code.loop(0, count) as place:
                    listed = scratch + ROWS
                    self._mend(lambda tap: listed[place], self.sums_of(place), columns, is_nan)

    def mend_pixel(
        self, elements: Elements, pixel: Index, sums: Register, columns: Range, is_suspect: Test
    ) -> None:
        def inputs_of(tap: Register) -> Register:
            lengths = self.weight_shape[:-2]
            with elements.nested():
                index = delinearize(elements.bind(tap, math.prod(lengths)), lengths)
                return self.pixel(elements, pixel, index, self.arguments[Argument.ZEROS])

        self._mend(inputs_of, sums, columns, is_suspect)

    def _mend(
        self,
        inputs_of: Callable[[Register], Register],
        sums: Register,
        columns: Range,
        is_suspect: Test,
    ) -> None:
        weight = self.op.operands[1].dtype, self.weight_shape, self.arguments[Argument.UNPACKED]
        with self.code.loop(*columns) as column:
            place = sums + (column - columns[0]) * 4
            with self.code.when(is_suspect(place.load("float"))):
                place.store(direct_sum(inputs_of, *weight, column))

    def sums_of(self, place: Register | int) -> Register:
        """Where the sums of a row of the block are."""
        pitch: int = self.plan.block[1] * self.op.result.dtype.itemsize
        return self.scratch + SUMS + place * pitch

    def gemm_call(self, count: Register, accumulate: Operand) -> GemmCall:
        """For the listed rows of a block, and the weight."""
        is_resident = dims.nonnegative(RESIDENT_BYTES - self.op.operands[1].tensor.nbytes)
        return GemmCall(
            rows=self.scratch + ROWS,
            height=count,
            sums=self.sums_of(0),
            pitch=self.plan.block[1] * self.op.result.dtype.itemsize,
            accumulate=accumulate,
            panel=self.arguments[Argument.PACKED],
            spare=self.scratch + PANEL,
            end=0 if is_resident else self.arguments[Argument.PACKED_END],
        )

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
