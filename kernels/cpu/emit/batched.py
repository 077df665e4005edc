"""GEMMs of two operands that are not weights. The right one is read in place."""

from collections.abc import Iterator

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.indexing import Index, delinearize, stride_of
from ....scheduler.ir.program import Op, Value
from ...codegen.arithmetic import kind_of
from ...codegen.assembly import Operand, Register
from ...codegen.elements import Elements
from ...codegen.sizes import round_up
from ...codegen.target import Target
from ..gemm.arguments import GemmCall
from ..gemm.driver import Gemm, Segment
from ..gemm.panels import FEW_ROWS
from ..passes.plan import KernelPlan
from ..passes.products import DEPTH_CHUNK, MAX_ROWS, ROW_TILE
from .kernel import Kernel, Range
from .scratch import ADDRESSES, PANEL, PASSING, ROWS, SUMS

MIN_TRANSPOSED = 32
"""With fewer terms in a sum, copying the sums back would cost what transposing saves."""

_TRANSPOSED_PITCH = 8 * (MAX_ROWS + 64)
_TRANSPOSED_SUMS = SUMS + 8 * MAX_ROWS * 96
_COLUMNS = _TRANSPOSED_SUMS + FEW_ROWS * _TRANSPOSED_PITCH
assert _COLUMNS + 8 * FEW_ROWS * DEPTH_CHUNK <= PASSING


def segment_of(elements: Elements, matrix: Value, batch: Index, axis: int) -> Segment:
    """The lines that `axis` counts, in one matrix of a view."""
    stride = stride_of(matrix, axis)
    assert stride is not None
    first = elements.address(matrix, (*batch[: len(matrix.shape) - 2], 0, 0))
    size, other = matrix.dtype.itemsize, matrix.shape[-3 - axis]
    return Segment(first, *map(elements.number, (stride * size, matrix.shape[axis], other * size)))


def in_place_call(scratch: Register, height: Register, sums: Register, pitch: Operand) -> GemmCall:
    """For the rows that are listed at `ROWS`."""
    return GemmCall(scratch + ROWS, height, sums, pitch, 0, scratch + ADDRESSES, scratch + PANEL)


class Batched(Kernel):
    """If the sums are long, a first phase leaves those of all chunks but one in the workspace."""

    @classmethod
    def gemms(cls, op: Op, plan: KernelPlan, target: Target) -> list[Gemm]:
        """For the right operand, and for the left one transposed, if there may be few columns."""
        dtype, layouts = op.result.dtype, [stride_of(op.operands[1], -1) == 1]
        if not dims.nonnegative(op.result.shape[-1] - FEW_ROWS - 1):
            layouts.append(False)
        return [Gemm.in_place(dtype, dtype, each, plan.panel, target) for each in layouts]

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
        ks = first, (first + DEPTH_CHUNK).min(elements.number(self.op.operands[0].shape[-1]))
        with elements.loop(*matrices, count) as matrix:
            at = delinearize(matrix, batch)
            self._multiply(elements, at, rows, ks, part)
            if self.plan.phases > 1:
                with code.when(self._spare_chunks(elements) > 0), elements.nested():
                    for row, sums in self._rows_of_sums(elements, rows, part):
                        self._exchange(elements, chunk, matrix * height + row, part, sums)
            with code.when(self.is_last_phase()), elements.nested():
                for row, sums in self._rows_of_sums(elements, rows, part):
                    if (target := self.store.operands[0]).shape == self.op.result.shape:
                        self._prefetch_result(elements, target, (*at, row), part)
                    self.write_epilogue(elements, (*at, row), *part, sums)

    def _rows_of_sums(
        self, elements: Elements, rows: Range, columns: Range
    ) -> Iterator[tuple[Dim, Register]]:
        """Write a loop over `rows`, with the address of each one's sums."""
        pitch = self._pitch(columns)
        origin = self.scratch + SUMS - rows[0] * pitch
        with elements.loop(*rows, self.op.result.shape[-2]) as row:
            yield row, origin + elements.number(row) * pitch

    def _prefetch_result(self, elements: Elements, target: Value, row: Index, part: Range) -> None:
        """That of a later row. The CPU sees to it if the rows of a block follow one another."""
        *_, height, columns = target.shape
        for is_part in elements.cases((columns - self.plan.block[2] - 1,)):
            if is_part:
                later = dims.minimum(row[-1] + 4, height - 1), elements.bind(part[0], columns)
                elements.prefetch(target, (*row[:-1], *later), 2 * self.plan.panel)

    def write_matrix_rows(self, elements: Elements, batch: Index, rows: Range) -> None:
        """As a stage of a chain: every column of some rows of one matrix."""
        code, columns = self.code, elements.number(self.op.result.shape[-1])
        ks = code.constant(0), elements.number(self.op.operands[0].shape[-1])
        is_low = rows[1] - rows[0] <= ROW_TILE
        width = is_low.select(elements.number(self.plan.block[2]), 2 * self.plan.panel)
        with code.loop(0, columns, width) as left, elements.nested():
            part = left, (left + width).min(columns)
            self._multiply(elements, batch, rows, ks, part)
            for row, sums in self._rows_of_sums(elements, rows, part):
                self.write_epilogue(elements, (*batch, row), *part, sums)

    def epilogue_block(self) -> Dim:
        return 2 * self.plan.panel

    def _pitch(self, columns: Range) -> Register:
        return round_up(columns[1] - columns[0], self.plan.panel) * self.op.result.dtype.itemsize

    def _multiply(
        self, elements: Elements, batch: Index, rows: Range, ks: Range, columns: Range
    ) -> None:
        left, right = self.op.operands
        height, depth = left.shape[-2:]
        narrow = FEW_ROWS - right.shape[-1], height - 4 * FEW_ROWS, depth - MIN_TRANSPOSED
        for is_narrow in elements.cases(narrow):
            if is_narrow:
                self._multiply_transposed(elements, batch, rows, ks, columns)
                continue
            count, sums = rows[1] - rows[0], self.scratch + SUMS
            call = in_place_call(self.scratch, count, sums, self._pitch(columns))
            lines = segment_of(elements, left, batch, -2)
            lines = lines._replace(first=lines.first + ks[0] * left.dtype.itemsize)
            self.own_gemms[0].list_lines(call.rows, [lines], *rows)
            segment = segment_of(elements, right, batch, -2 if stride_of(right, -1) == 1 else -1)
            self.own_gemms[0].multiply_in_place(call, [segment], ks, columns)

    def _multiply_transposed(
        self, elements: Elements, batch: Index, rows: Range, ks: Range, part: Range
    ) -> None:
        """A few columns would leave vectors almost empty. As rows, they give the same bits."""
        (left, right), table, dtype = self.op.operands, self.scratch + ROWS, self.op.result.dtype
        (depth, columns), size = right.shape[-2:], dtype.itemsize
        count, sums = elements.number(columns), self.scratch + _TRANSPOSED_SUMS
        with elements.loop(0, count, columns) as column:
            copy = self.scratch + _COLUMNS + elements.number(column) * (DEPTH_CHUNK * size)
            table[elements.number(column)] = copy
            with elements.loop(*ks, depth) as k:
                value = elements.element(right, (*batch[: len(right.shape) - 2], k, column))
                (copy + (elements.number(k) - ks[0]) * size).store(value)
        call = in_place_call(self.scratch, count, sums, _TRANSPOSED_PITCH)
        self.own_gemms[1].multiply_in_place(call, [segment_of(elements, left, batch, -2)], ks, rows)
        for row, target in self._rows_of_sums(elements, rows, part):
            source = sums + (elements.number(row) - rows[0]) * size
            with self.code.loop(0, count) as slot:
                (target + slot * size).store(
                    (source + slot * _TRANSPOSED_PITCH).load(kind_of(dtype))
                )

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
