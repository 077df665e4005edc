"""Chooses a GEMM for a product, and writes the loops over its panels and its blocks of k."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ....scheduler.ir import dims
from ....scheduler.ir.encodings import HALVES
from ....scheduler.ir.program import BYTE, DTYPE_NAMES, DType, Op
from ...codegen.assembly import Register
from ...codegen.sizes import even_block, round_up
from ...codegen.target import Target
from ..packing import InBlocks, InPanels, Packing
from ..passes.products import weight_shape
from . import amx
from .accumulators import InPairs
from .arguments import GemmCall
from .dispatch import THIN_ROWS, GemmLibrary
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
)

STREAMED_STEPS = 16
"""A lone tile goes along so many rows of a row-major operand at a time, as memory prefers."""

Range = tuple[Register, Register]


class Runs(NamedTuple):
    """Those of a row's `total` runs that are listed."""

    first: Register | int = 0
    listed: Register | int = 1
    total: int = 1


ONE_RUN = Runs()


class Segment(NamedTuple):
    """So many rows or columns in memory, `pitch` bytes apart."""

    first: Register
    pitch: Register
    length: Register


def _panel_shape(multiple: int, dtype: DType, target: Target) -> tuple[DType, int, int]:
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
        panel = Panel(*_panel_shape(multiple, dtype, target))
        return cls(microkernels_for(_types(dtype, dtype), target)[0], panel, target)

    @classmethod
    def in_place(
        cls, dtype: DType, stored: DType, is_row_major: bool, multiple: int, target: Target
    ) -> "Gemm":
        """For a right operand that is not a weight."""
        kind = RowMajor if is_row_major else ColumnMajor
        panel = kind(*_panel_shape(multiple, dtype, target), stored)
        return cls(microkernels_for(_types(dtype, dtype), target)[0], panel, target)

    @classmethod
    def by_weight(cls, op: Op, multiple: int, target: Target) -> "Gemm":
        (left, weight, *parameters), steps = op.operands, 0
        shape, operands = _panel_shape(multiple, op.result.dtype, target), _types(*[left.dtype] * 2)
        if op.name == "block_matmul":
            (scales, *zeros), bits = (each.dtype for each in parameters), op.attrs["bits"]
            block = dims.evaluate(weight.shape[-1], {}) * 8 // bits
            kind = Int8Blocks if left.dtype == BYTE else QuantizedBlocks
            panel: Panel = kind(*shape, scales, bits, block, zeros[0] if zeros else None)
            operands = f"i8*u{bits}" if left.dtype == BYTE else operands
        elif weight.dtype in HALVES:
            panel = Halves(*shape, weight.dtype)
        else:
            panel, operands = Panel(weight.dtype, *shape[1:]), _types(left.dtype, weight.dtype)
            steps = math.prod(weight_shape(op)[:-1]) * weight.dtype.itemsize // 4
        gemm = cls(microkernels_for(operands, target, steps)[0], panel, target)
        return (
            cls(gemm.microkernel, Panel(panel.dtype, 1, amx.SIDE), target) if gemm.is_amx else gemm
        )

    @property
    def packing(self) -> Packing:
        panel, is_paired = self.panel, self.microkernel.layout is InPairs
        if isinstance(panel, QuantizedBlocks):
            return InBlocks(panel.bits, panel.width, is_paired)
        depth = panel.element.itemsize // panel.dtype.itemsize
        return InPanels(panel.width, depth, is_paired, amx.SIDE if self.is_amx else 1)

    def k_steps(self, depth: int) -> int:
        """Those of a packed weight with so many rows."""
        steps = depth * self.panel.dtype.itemsize // self.panel.element.itemsize
        return round_up(steps, amx.SIDE) if self.is_amx else steps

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
        if self.is_amx:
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

        `call.panel` is room for their addresses. The listed rows of A begin at the first of `ks`.
        """
        code, panel, (left, right) = call.rows.code, self.panel, columns
        assert isinstance(panel, RowMajor | ColumnMajor)
        size, stored_size = panel.dtype.itemsize, panel.stored.itemsize

        def piece(k: Register, stop: Register, column: Register) -> GemmCall:
            line, offset = (
                (k - start, column) if isinstance(panel, RowMajor) else (column - left, k)
            )
            return call._replace(
                skip=(k - ks[0]) * size,
                panel=call.panel.word(line),
                offset=offset * stored_size,
                depth=stop - k,
                columns=(right - column).min(panel.width),
                sums=call.sums + (column - left) * size,
                accumulate=start - ks[0] + call.accumulate,
            )

        if isinstance(panel, ColumnMajor):
            listed = right + panel.width + max(LINES_AHEAD, panel.width)
            self._list(call.panel, segments, left, listed)
        with code.loop(ks[0], ks[1].max(ks[0] + 1), K_BLOCK) as start:
            stop, rest = (start + K_BLOCK).min(ks[1]), left
            if isinstance(panel, RowMajor):
                self._list(call.panel, segments, start, stop + LINES_AHEAD)
                whole = right - (right - left) % panel.width
                rest = (call.height <= self.height).select(whole, left)
                with (
                    code.when(left < rest),
                    code.loop(start, stop.max(start + 1), STREAMED_STEPS) as k,
                    code.loop(left, rest, panel.width) as column,
                ):
                    own = piece(k, (k + STREAMED_STEPS).min(stop), column)
                    partial, goes_on = (
                        (column - left) * size + call.spare,
                        k + STREAMED_STEPS < stop,
                    )
                    self.call(
                        own._replace(
                            partial=(k > start).select(partial, 0),
                            sums=goes_on.select(partial, own.sums),
                            accumulate=goes_on.select(0, own.accumulate),
                        )
                    )
            with code.loop(rest, right, panel.width) as column:
                self.call(piece(start, stop, column))

    def _list(
        self, table: Register, segments: Sequence[Segment], start: Register, stop: Register
    ) -> None:
        """The addresses of some lines. The last line stands in for those beyond the end."""
        code, width, before = table.code, self.target.vector_bytes // 8, start.like(0)
        for first, pitch, length in segments:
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
