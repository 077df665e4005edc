"""Elementwise code that reads some of its operands across their rows."""

from collections.abc import Callable

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.indexing import Index, delinearize, trace_indices, window_index
from ....scheduler.ir.program import Value
from ...codegen.assembly import Register
from ...codegen.elements import Elements, always
from ...codegen.scopes import MAX_SHUFFLED_STRIDE, Extent
from ...codegen.vectors import transpose
from ..passes.loops import MAX_TRANSPOSED, TRANSPOSE_COLUMNS, Transposition, transposition_of
from .kernel import Range
from .loops import FEW_COLUMNS, Loops
from .scratch import PANEL, SUMS

_STAGED_BYTES = 16 * 8 * TRANSPOSE_COLUMNS
assert PANEL + MAX_TRANSPOSED * _STAGED_BYTES <= SUMS


class Transpose(Loops):
    """Before each few rows, it copies what they read of the transposed operands into rows.

    A matrix that is too small for that, one way or the other, is left to plain loops.
    """

    def write_unit(self, elements: Elements, unit: Register) -> None:
        turn = transposition_of(self.body, self.plan.split)
        assert turn is not None
        count, height, width = turn.extents
        sheets, rows, part = self.blocks(elements, unit, count, height, width)
        side = self.target.vector_width
        while isinstance(height, int) and side > height:
            side //= 2
        with elements.loop(*sheets, count) as sheet:
            for in_squares in elements.cases((height - side, width - FEW_COLUMNS - 1)):
                if not in_squares:
                    before = elements.number(sheet * height)
                    own = before + rows[0], before + rows[1]
                    elements.likely_stride = MAX_SHUFFLED_STRIDE  # As of the channels of pixels.
                    self.write_part(elements, own, part, self.plan.block[2])
                    elements.likely_stride = 1
                    continue
                with (
                    self.code.loop(*part, TRANSPOSE_COLUMNS) as left,
                    self.code.loop(*rows, side) as top,
                    elements.nested(),
                ):
                    some = top, (top + side).min(rows[1])
                    across = left, (left + TRANSPOSE_COLUMNS).min(part[1])
                    self._write_squares(elements, turn, sheet, some, across, side)

    def _write_squares(
        self,
        elements: Elements,
        turn: Transposition,
        sheet: Dim,
        rows: Range,
        across: Range,
        side: int,
    ) -> None:
        space, (_, height, width) = self.store.operands[1], turn.extents

        def index_of(row: Dim, column: Dim) -> Index:
            parts = map(delinearize, (sheet, row, column), turn.shapes)
            return tuple(position for part in parts for position in part)

        # The last squares overlap those before them, so that they need no masks.
        top = rows[0].min(elements.number(height) - side)
        staged = {
            binding: self.scratch + PANEL + number * _STAGED_BYTES
            for number, binding in enumerate(turn.bindings)
        }
        for binding, start in staged.items():
            self._stage(elements, binding, index_of, (height, width), top, across, start, side)
        extent = Extent.of(width, TRANSPOSE_COLUMNS)
        with elements.loop(*rows, height) as row:
            later = dims.minimum(row + side, height - 1), elements.bind(across[0], width)
            target = window_index(self.store, index_of(*later))
            elements.prefetch(self.store.operands[0], target, extent.most or TRANSPOSE_COLUMNS)
            before = (elements.number(row) - top) * TRANSPOSE_COLUMNS - across[0]
            for column in elements.covering_loop(*across, width, extent):
                for binding, start in staged.items():
                    dtype = binding.dtype
                    value = elements.load(start + before * dtype.itemsize, column, dtype)
                    elements.sources[binding] = always(value)
                index = index_of(row, column)
                elements.write(self.store, index, elements.element(space, index))
        for binding in staged:
            del elements.sources[binding]

    def _stage(
        self,
        elements: Elements,
        binding: Value,
        index_of: Callable[[Dim, Dim], Index],
        extents: tuple[Dim, Dim],
        top: Register,
        columns: Range,
        start: Register,
        height: int,
    ) -> None:
        """Copy `height` rows to `start`, in whole squares, each turned round in registers."""
        space, size = self.store.operands[1], binding.dtype.itemsize
        side = min(height, self.target.vector_bytes // size)

        def read(row: Dim, column: Register) -> Register:
            index = index_of(row, elements.bind(column.min(columns[1] - 1), extents[1]))
            (at,) = trace_indices(self.body, [space], index)[binding]
            elements.prefetch(binding, (*at[:-1], at[-1] + 2 * self.target.vector_width), 1)
            value = elements.element(binding, at).widen(side)
            return value.convert("zext", "i8") if value.kind == "i1" else value

        with self.code.loop(*columns, side) as left, elements.nested():
            for row in elements.vector_loop(top, top + height, extents[0], side, whole=True):
                turned = transpose([read(row, left + number) for number in range(side)])
                for number, vector in enumerate(turned):
                    line = elements.number(row, first_only=True) - top + number
                    (start + (line * TRANSPOSE_COLUMNS + left - columns[0]) * size).store(vector)
