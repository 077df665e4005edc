"""Chooses a GEMM for a product, and writes the loops over its panels and its blocks of k."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ....scheduler.ir import dims
from ....scheduler.ir.encodings import HALVES
from ....scheduler.ir.program import BYTE, DTYPE_NAMES, DType, Op
from ...codegen.assembly import Register
from ...codegen.scopes import CACHE_LINE
from ...codegen.sizes import even_block, round_up
from ...codegen.target import Target
from ..packing import InBlocks, InPanels, Packing
from ..passes.products import weight_shape
from . import amx
from .accumulators import InPairs
from .arguments import GemmCall
from .dispatch import LONE_PANELS, THIN_ROWS, GemmLibrary
from .microkernels import microkernels_for
from .panels import (
    K_BLOCK,
    LINES_AHEAD,
    ColumnMajor,
    Halves,
    Int8Blocks,
    Panel,
    QuantizedBlocks,
    RowMajor,
    Unpacked,
)

STREAMED_STEPS = 16
"""Up to two tiles go along so many rows of a row-major operand at a time, as memory prefers."""

Range = tuple[Register, Register]


class Runs(NamedTuple):
    """Those of a row's `total` runs that are listed."""

    first: Register | int = 0
    listed: Register | int = 1
    total: int = 1


ONE_RUN = Runs()


class Segment(NamedTuple):
    """So many lines of `nbytes` each, `pitch` bytes apart: the rows or the columns of a matrix."""

    first: Register
    pitch: Register
    length: Register
    nbytes: Register


def prefetch_first_lines(segments: Sequence[Segment], start: Register) -> None:
    """Those from `start` on that come too soon for a microkernel to prefetch them."""
    for first, pitch, length, nbytes in segments:
        with (
            start.code.loop(start.max(0), length.min(start + LINES_AHEAD)) as line,
            start.code.loop(0, nbytes, CACHE_LINE) as offset,
        ):
            (first + line * pitch + offset).prefetch()
        start -= length


def panel_shape(multiple: int, dtype: DType, target: Target) -> tuple[DType, int, int]:
    """The widest that fits in registers, and divides `multiple` columns evenly."""
    vector_width = math.gcd(multiple, target.vector_bytes // max(dtype.itemsize, 4))
    count, best = multiple // vector_width, target.tile[1]
    most = best if count % best == 0 else best + 1
    return dtype, max(n for n in range(1, most + 1) if count % n == 0), vector_width


def _types(left: DType, right: DType) -> str:
    return f"{DTYPE_NAMES[left]}*{DTYPE_NAMES[right]}"


class Gemm(GemmLibrary):
    @classmethod
    def of(cls, dtype: DType, multiple: int, target: Target) -> "Gemm":
        """For operands of one `dtype`, the right one packed."""
        panel = Panel(*panel_shape(multiple, dtype, target))
        return cls(microkernels_for(_types(dtype, dtype), target)[0], panel, target)

    @classmethod
    def in_place(
        cls, dtype: DType, stored: DType, is_row_major: bool, multiple: int, target: Target
    ) -> "Gemm":
        """For a right operand that is not a weight."""
        kind = RowMajor if is_row_major else ColumnMajor
        panel = kind(*panel_shape(multiple, dtype, target), stored)
        return cls(microkernels_for(_types(dtype, dtype), target)[0], panel, target)

    @classmethod
    def by_weight(cls, op: Op, multiple: int, target: Target) -> "Gemm":
        left, weight, *parameters = (operand.dtype for operand in op.operands)
        shape = panel_shape(multiple, op.result.dtype, target)
        panel, operands, steps = Panel(weight, *shape[1:]), _types(left, left), 0
        if op.name == "block_matmul":
            (scales, *zeros), bits = parameters, op.attrs["bits"]
            block = dims.evaluate(op.operands[1].shape[-1], {}) * 8 // bits
            kind = Int8Blocks if left == BYTE else QuantizedBlocks
            panel = kind(*shape, scales, bits, block, zeros[0] if zeros else None)
            operands = f"i8*u{bits}" if left == BYTE else operands
        elif weight in HALVES:
            panel = Halves(*shape, weight)
        else:
            operands = _types(left, weight)
            steps = math.prod(weight_shape(op)[:-1]) * weight.itemsize // panel.element.itemsize
        microkernel = microkernels_for(operands, target, steps)[0]
        return cls(microkernel, Panel(weight, 1, amx.SIDE) if microkernel.is_amx else panel, target)

    @property
    def packing(self) -> Packing:
        panel, is_paired = self.panel, self.microkernel.layout is InPairs
        if isinstance(panel, QuantizedBlocks):
            return InBlocks(panel.bits, panel.width, is_paired)
        depth = panel.element.itemsize // panel.dtype.itemsize
        return InPanels(panel.width, depth, is_paired, amx.SIDE if self.microkernel.is_amx else 1)

    def k_steps(self, depth: int) -> int:
        """Those of a packed weight with so many rows."""
        steps = depth * self.panel.dtype.itemsize // self.panel.element.itemsize
        return round_up(steps, amx.SIDE) if self.microkernel.is_amx else steps

    def multiply_piece(self, call: GemmCall) -> None:
        """By a piece of one panel of a weight."""
        span = self.panel.nbytes(call.rows.code.match(call.depth)[0] * call.runs)
        self.call(call._replace(ahead=call.panel, span=span) if call.end else call)

    def multiply_weight(
        self,
        call: GemmCall,
        columns: Range,
        steps: int,
        runs: Runs = ONE_RUN,
        group_columns: int | None = None,
    ) -> None:
        """By some `columns` of the weight at `call.panel`, with so many k `steps` in each run.

        In a grouped convolution, each `group_columns` columns go with the next part of a run.
        """
        code, panel, (left, right) = call.rows.code, self.panel, columns
        piece = even_block(steps, panel.most_steps, panel.step_multiple)
        width = call.height.like(panel.width)
        if self.microkernel.is_amx:
            piece, width = steps, right - left
        elif self.takes_two_panels and group_columns is None:
            width = (call.height <= THIN_ROWS).select(2 * panel.width, width)
        with code.loop(left, right, width) as column, code.loop(0, max(steps, 1), piece) as k:
            before = (column // panel.width * runs.total + runs.first) * steps + k
            group = column.like(0) if group_columns is None else column // group_columns
            self.multiply_piece(
                call._replace(
                    skip=panel.row_bytes(group * steps + k),
                    runs=runs.listed,
                    panel=call.panel + panel.nbytes(before),
                    depth=(-k + steps).min(piece),
                    columns=(right - column).min(width),
                    sums=call.sums + (column - left) * panel.element.itemsize,
                    accumulate=k + call.accumulate,
                    apart=panel.nbytes(runs.total * steps),
                )
            )

    def multiply_in_place(
        self, call: GemmCall, segments: Sequence[Segment], ks: Range, columns: Range
    ) -> None:
        """By some rows `ks` and some `columns` of the matrix whose lines `segments` hold.

        `call.panel` is room for their addresses, and `call.spare` must hold two tiles' rows of C.
        The listed rows of A begin at the first of `ks`.
        """
        code, panel, (left, right) = call.rows.code, self.panel, columns
        assert isinstance(panel, Unpacked)
        size = panel.dtype.itemsize
        if isinstance(panel, ColumnMajor):
            self.list_lines(call.panel, segments, left, right + panel.width + panel.lines_ahead)
        with code.loop(ks[0], ks[1].max(ks[0] + 1), K_BLOCK) as start:
            stop, done = (start + K_BLOCK).min(ks[1]), left.like(0)
            block = call._replace(
                skip=(start - ks[0]) * size,
                depth=stop - start,
                columns=right - left,
                accumulate=start - ks[0] + call.accumulate,
                offset=(left if isinstance(panel, RowMajor) else start) * panel.stored.itemsize,
            )
            if isinstance(panel, RowMajor):
                self.list_lines(call.panel, segments, start, stop + panel.lines_ahead)
                whole = right - left - (right - left) % panel.width
                done = (call.height <= 2 * self.height).select(whole, 0)
                with code.when(done > 0):
                    self._stream(panel, block._replace(columns=done))
            with code.loop(done, right - left, panel.width) as column:
                self.call(panel.columns_of(block, column, panel.width))

    def _stream(self, panel: RowMajor, call: GemmCall) -> None:
        """Go along a few rows of B at a time, and keep the unfinished sums in the spare room."""
        code, size = call.rows.code, panel.dtype.itemsize
        depth, spare = code.match(call.depth, call.spare)
        width = (depth.like(LONE_PANELS) // call.height.max(1)).max(1) * panel.width
        with (
            code.loop(0, depth.max(1), STREAMED_STEPS) as k,
            code.loop(0, call.columns, width) as column,
            code.loop(0, call.height, self.height) as top,
        ):
            own, is_last = panel.columns_of(call, column, width), depth - k <= STREAMED_STEPS
            partial = spare + top * call.pitch + column * size
            own = own._replace(
                rows=call.rows.word(top),
                height=(call.height - top).min(self.height),
                skip=k * size + call.skip,
                panel=call.panel.word(k),
                depth=(depth - k).min(STREAMED_STEPS),
                partial=(k > 0).select(partial, 0),
                sums=is_last.select(own.sums + top * call.pitch, partial),
                accumulate=is_last.select(call.accumulate, 0),
            )
            self.call(own)

    def list_lines(
        self, table: Register, segments: Sequence[Segment], start: Register, stop: Register
    ) -> None:
        """The addresses of some lines. The last line stands in for those beyond the end."""
        code, width, before = table.code, self.target.vector_bytes // 8, start.like(0)
        for first, pitch, length, _ in segments:
            low, high = start.max(before), stop.min(before + length)
            with code.when(low < high):
                addresses = code.variable(first + (low - before) * pitch + code.iota(width) * pitch)
                with code.loop(low, high, width) as line:
                    table.word(line - start).store(addresses.get())
                    addresses.set(addresses.get() + pitch * width)
                last = (first + (high - before - 1) * pitch).widen(width)
                with code.loop(high, stop, width) as line:
                    table.word(line - start).store(last)
            before += length
