"""Matmuls of two operands that are not weights. The right one is packed a strip at a time."""

from collections.abc import Callable
from typing import NamedTuple

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.indexing import Index, delinearize, stride_of
from ....scheduler.ir.program import Function, Value
from ...codegen.arithmetic import kind_of
from ...codegen.assembly import Operand, Register
from ...codegen.elements import Elements
from ...codegen.reductions import Total, across
from ...codegen.scopes import CACHE_LINE, LINES_AHEAD
from ...codegen.target import Target
from ..passes.plan import Plan, main_op
from ..passes.products import DEPTH_CHUNK, FEW_ROWS, MAX_ROWS
from .kernel import Kernel, Range
from .scratch import DEPTH_BLOCK, PASSING, ROWS, STRIP, SUMS
from .tiles import Multiply, Strip, strip_for
from .transposes import Span, copy_transposed

FEW_COLUMNS, MIN_DOT = 4, 64
"""So few columns would leave a tile almost empty. With that many terms, each is a dot product."""
LINES_AT_ONCE = 8

_COLUMNS = SUMS + 8 * MAX_ROWS * 96
assert _COLUMNS + 8 * FEW_COLUMNS * DEPTH_CHUNK <= PASSING


class Product(NamedTuple):
    """Some rows times a part of one matrix of `right`."""

    right: Value
    batch: Index
    strip: Strip
    rows: Register
    """A table of their addresses, each that of the first element which is multiplied."""
    height: Register
    sums: Register
    pitch: Operand

    def write(
        self, elements: Elements, lines: Range, columns: Range, resume: Register | int
    ) -> None:
        code, (first, last), (left, right) = elements.code, lines, columns
        size, width = self.right.dtype.itemsize, self.strip.width
        with (
            code.loop(first, last.max(first + 1), DEPTH_BLOCK) as start,
            code.loop(left, right, width) as column,
            elements.nested(),
        ):
            stop, end = (start + DEPTH_BLOCK).min(last), (column + width).min(right)
            self._pack(elements, (start, stop), (column, end))
            operands = Multiply(
                rows=self.rows,
                height=self.height,
                skip=(start - first) * size,
                runs=1,
                strip=elements.scratch + STRIP,
                depth=stop - start,
                columns=end - column,
                sums=self.sums + (column - left) * size,
                pitch=self.pitch,
                resume=start - first + resume,
            )
            code.call(self.strip.symbol, "i64", *operands)

    def _pack(self, elements: Elements, lines: Range, columns: Range) -> None:
        operand, side = self.right, self.strip.vector_width
        (depth, count), batch = operand.shape[-2:], self.batch[: len(operand.shape) - 2]

        def read(k: Dim, column: Dim) -> Register:
            return elements.element(operand, (*batch, k, column))

        def place(k: Register, column: Register) -> Register:
            offset = (k - lines[0]) * self.strip.width + column - columns[0]
            return elements.scratch + STRIP + offset * operand.dtype.itemsize

        if depth != 1 and stride_of(operand, -2) == 1:
            copy_transposed(elements, read, Span(*lines, depth), Span(*columns, count), side, place)
            return
        whole = dims.divide_exactly(count, side) is not None
        with elements.loop(*lines, depth) as k:
            later = dims.minimum(k + LINES_AHEAD, depth - 1), elements.bind(columns[0], count)
            elements.prefetch(operand, (*batch, *later), self.strip.width + side)
            for column in elements.vector_loop(*columns, count, side, whole):
                target = place(elements.number(k), elements.number(column, first_only=True))
                target.store(read(k, column).widen(side))


def list_rows(
    table: Register, rows: Range, elements: Elements, at: Callable[[Dim], Register]
) -> None:
    with elements.loop(*rows, None) as row:
        table[elements.number(row) - rows[0]] = at(row)


class Batched(Kernel):
    """If the sums are long, a first phase leaves those of all chunks but one in the workspace."""

    @classmethod
    def strips(cls, executable: Function, target: Target) -> list[Strip]:
        op = main_op(executable.body)
        assert op is not None
        return [strip_for(Plan.of(executable).panel, op.result.dtype, target)]

    def _spare_chunks(self, elements: Elements) -> Register:
        return (elements.number(self.op.operands[0].shape[-1]).max(1) - 1) // DEPTH_CHUNK

    def units(self, elements: Elements) -> Register:
        chunks = self.is_last_phase().select(1, self._spare_chunks(elements))
        return super().units(elements) * chunks

    def write_unit(self, elements: Elements, unit: Register) -> None:
        code, (*batch, height, columns) = self.code, self.op.result.shape
        count, each = dims.product(batch), super().units(elements)
        chunk = self.is_last_phase().select(0, unit // each + 1)
        matrices, rows, part = self.blocks(elements, unit % each, count, height, columns)
        first = chunk * DEPTH_CHUNK
        lines = first, (first + DEPTH_CHUNK).min(elements.number(self.op.operands[0].shape[-1]))
        with elements.loop(*matrices, count) as matrix:
            at = delinearize(matrix, batch)
            self._multiply(elements, at, rows, lines, part)
            with elements.loop(*rows, height) as row:
                sums = self._sums(elements, elements.number(row) - rows[0])
                if self.plan.phases > 1:
                    with code.when(self._spare_chunks(elements) > 0), elements.nested():
                        self._exchange(elements, chunk, matrix * height + row, part, sums)
                with code.when(self.is_last_phase()), elements.nested():
                    if (target := self.store.operands[0]).shape == self.op.result.shape:
                        later = dims.minimum(row + 4, height - 1), elements.bind(part[0], columns)
                        elements.prefetch(target, (*at, *later), 2 * self.plan.panel)
                    self.write_epilogue(elements, (*at, row), *part, sums)

    def write_matrix_rows(self, elements: Elements, batch: Index, rows: Range) -> None:
        """As a stage of a chain: every column of some rows of one matrix."""
        code, columns = self.code, elements.number(self.op.result.shape[-1])
        lines = code.constant(0), elements.number(self.op.operands[0].shape[-1])
        width = elements.number(self.plan.block[2])
        with code.loop(0, columns, width) as left, elements.nested():
            part = left, (left + width).min(columns)
            self._multiply(elements, batch, rows, lines, part)
            with elements.loop(*rows, self.op.result.shape[-2]) as row:
                sums = self._sums(elements, elements.number(row) - rows[0])
                self.write_epilogue(elements, (*batch, row), *part, sums)

    def epilogue_block(self) -> Dim:
        return 2 * self.plan.panel

    def _pitch(self, elements: Elements) -> Register:
        return elements.number(self.plan.block[2] * self.op.result.dtype.itemsize)

    def _sums(self, elements: Elements, row: Register) -> Register:
        return self.scratch + SUMS + row * self._pitch(elements)

    def _multiply(
        self, elements: Elements, batch: Index, rows: Range, lines: Range, columns: Range
    ) -> None:
        (left, right), table, size = (
            self.op.operands,
            self.scratch + ROWS,
            self.op.result.dtype.itemsize,
        )

        def first_term(row: Dim) -> Register:
            return elements.address(left, (*batch, row, 0)) + lines[0] * size

        few = FEW_COLUMNS - right.shape[-1], right.shape[-2] - MIN_DOT
        for as_dots in elements.cases(few):
            if as_dots:
                self._write_dots(elements, batch, rows, lines)
                continue
            is_thin = FEW_ROWS - left.shape[-2] if stride_of(right, -1) == 1 else -1
            for in_place in elements.cases((is_thin,)):
                if in_place:
                    self._write_in_place(elements, batch, rows, lines, columns)
                    continue
                list_rows(table, rows, elements, first_term)
                (strip,) = self.strips(self.executable, self.target)
                sums = self.scratch + SUMS, self._pitch(elements)
                product = Product(right, batch, strip, table, rows[1] - rows[0], *sums)
                product.write(elements, lines, columns, resume=0)

    def _write_in_place(
        self, elements: Elements, batch: Index, rows: Range, lines: Range, columns: Range
    ) -> None:
        """For so few rows that packing would cost more: add a few lines at a time to each."""
        code, (left, right), dtype = self.code, self.op.operands, self.op.result.dtype
        (depth, count), width = right.shape[-2:], self.target.vector_bytes // dtype.itemsize
        own, whole = batch[: len(right.shape) - 2], lines[1] - (lines[1] - lines[0]) % LINES_AT_ONCE

        def add_lines(first: Register, number: int) -> None:
            terms = [elements.bind(first + n, depth) for n in range(number)]
            with elements.loop(*rows, left.shape[-2]) as row:
                sums = self._sums(elements, elements.number(row) - rows[0])
                for column in elements.vector_loop(*columns, count, width):
                    total = Total(code, "add", dtype, width)
                    for k in terms:
                        factors = (left, (*batch, row, k)), (right, (*own, k, column))
                        total.add_product(*(elements.element(*f).widen(width) for f in factors))
                    offset = elements.number(column, first_only=True) - columns[0]
                    place = sums + offset * dtype.itemsize
                    place.store(place.load(kind_of(dtype), width) + total.get())

        with (
            code.loop(0, rows[1] - rows[0]) as row,
            code.loop(0, (columns[1] - columns[0]) * dtype.itemsize, CACHE_LINE) as offset,
        ):
            (self._sums(elements, row) + offset).store(code.constant(0, "i8", CACHE_LINE))
        for part, step in (((lines[0], whole), LINES_AT_ONCE), ((whole, lines[1]), 1)):
            with code.loop(*part, step) as first, elements.nested():
                add_lines(first, step)

    def _write_dots(self, elements: Elements, batch: Index, rows: Range, lines: Range) -> None:
        """Copy each column of the right operand to a row, and take its product with each row."""
        code, (left, right), dtype = self.code, self.op.operands, self.op.result.dtype
        (depth, columns), size = right.shape[-2:], dtype.itemsize
        width, pitch = 2 * self.target.vector_bytes // size, DEPTH_CHUNK * size

        def copy_of(column: Dim) -> Register:
            return self.scratch + _COLUMNS + elements.number(column) * pitch - lines[0] * size

        with elements.loop(0, elements.number(columns), columns) as column:
            copy = copy_of(column)
            for k in elements.vector_loop(*lines, depth, width):
                at = (*batch[: len(right.shape) - 2], k, column)
                elements.store(copy, k, dtype, elements.element(right, at))
        elements.streams = True
        with (
            elements.loop(*rows, left.shape[-2]) as row,
            elements.loop(0, elements.number(columns), columns) as column,
        ):
            total, copy = Total(code, "add", dtype, width), copy_of(column)
            for k in elements.vector_loop(*lines, depth, width):
                factors = elements.element(left, (*batch, row, k)), elements.load(copy, k, dtype)
                total.add_product(*(each.widen(width) for each in factors))
            place = (
                self._sums(elements, elements.number(row) - rows[0])
                + elements.number(column) * size
            )
            place.store(across(total.get(), Register.__add__))
        elements.streams = False

    def _exchange(
        self, elements: Elements, chunk: Register, row: Dim, columns: Range, sums: Register
    ) -> None:
        """Save one row of a later chunk's sums, or add all that were saved to the first chunk's."""
        code, result = self.code, self.op.result
        size, kind = result.dtype.itemsize, kind_of(result.dtype)
        saved = self.workspace(elements) + elements.number(row * result.shape[-1]) * size
        apart = elements.number(result.tensor.nbytes)
        with code.loop(*columns) as column:
            own, others = sums + (column - columns[0]) * size, saved + column * size
            with code.when(chunk > 0):
                (others + (chunk - 1) * apart).store(own.load(kind))
            with code.when(chunk.equals(0)):
                wide = "double" if kind == "float" else kind
                total = code.variable(own.load(kind).convert("fpext", wide))
                with code.loop(0, self._spare_chunks(elements)) as number:
                    term = (others + number * apart).load(kind)
                    total.set(total.get() + term.convert("fpext", wide))
                own.store(total.get().convert("fptrunc", kind))
