"""Running totals. A long line goes in blocks, each starting from the total of those before."""

from typing import NamedTuple

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.elementwise import identity
from ....scheduler.ir.indexing import Index, delinearize
from ...codegen.arithmetic import apply, kind_of
from ...codegen.assembly import Register
from ...codegen.elements import Elements
from ...codegen.scopes import LINES_AHEAD
from ..passes.ordering import SCAN_COLUMNS, lines_of
from .kernel import Kernel, Range
from .scratch import SUMS


class _Strip(NamedTuple):
    """Some `rows` of a `block`, in one vector of columns, whose totals are `held` meanwhile."""

    start: Index
    column: Dim
    held: Register
    rows: Range
    block: Range


class Scan(Kernel):
    def units(self, elements: Elements) -> Register:
        needless = ~self.is_last_phase() & (elements.number(self.plan.workgroups[1]) <= 1)
        return needless.select(0, super().units(elements))

    def write_unit(self, elements: Elements, unit: Register) -> None:
        shape, lines = self.op.result.shape, lines_of(self.op)
        others = [shape[axis] for axis in lines.others]
        count, columns = dims.product(others), 1 if lines.columns is None else shape[lines.columns]
        some, block, part = self.blocks(elements, unit, count, shape[lines.along], columns)
        # Going down a few rows at a time reads a wide matrix almost in order.
        rows = block[1] - block[0] if columns == 1 else LINES_AHEAD
        width = 0 if columns == 1 else self.target.vector_width
        whole = dims.divide_exactly(columns, self.target.vector_width) is not None
        needed = self.is_last_phase() | (block[1] < elements.number(shape[lines.along]))
        with (
            self.code.when(needed),
            elements.nested(),
            elements.loop(*some, count) as line,
            self.code.loop(*block, rows) as top,
            elements.nested(),
        ):
            at = dict(zip(lines.others, delinearize(line, others), strict=True))
            for column in elements.vector_loop(*part, columns, width, whole):
                index = tuple(at.get(axis, column) for axis in range(len(shape)))
                held = self.scratch + SUMS - part[0] * self.op.result.dtype.itemsize
                strip = _Strip(index, column, held, (top, (top + rows).min(block[1])), block)
                self._write_strip(elements, strip, line * columns + column, count * columns)

    def _write_strip(self, elements: Elements, strip: _Strip, line: Dim, lines: Dim) -> None:
        """`line` is the number of its first line, of so many `lines`."""
        code, op, axis = self.code, self.op, self.op.attrs["axis"]
        dtype, length, (index, column, held, rows, block) = (
            op.result.dtype,
            op.result.shape[axis],
            strip,
        )
        vector = elements.vector_of(dims.symbols(column))
        width = vector.vector_width if vector else 0
        neutral = code.constant(identity(op.attrs["combine"], dtype).item(), kind_of(dtype), width)
        number = block[0] // elements.number(self.plan.block[1])

        def combined(*two: Register) -> Register:
            return apply(op.attrs["combine"], dtype, two)

        # The total within the block, and that of the blocks before it.
        total, carried = code.variable(neutral), code.variable(neutral)
        places = {total: held, carried: held + 8 * SCAN_COLUMNS}
        with code.when(rows[0] > block[0]), elements.nested():
            for variable, place in places.items():
                variable.set(elements.load(place, column, dtype))
        if self.plan.phases > 1:
            begins = rows[0].equals(block[0]) & self.is_last_phase()
            with elements.loop(0, begins.select(number, 0), None) as earlier:
                before = elements.load(self.workspace(elements), earlier * lines + line, dtype)
                carried.set(combined(carried.get(), before))
        if self.plan.serial:
            with code.when(rows[0].equals(block[0]) & (number > 0)), elements.nested():
                total.set(elements.load(self.workspace(elements), line, dtype))
        with elements.loop(*rows, length) as position:
            at = (*index[:axis], position, *index[axis + 1 :])
            if vector is not None:
                later = dims.minimum(position + LINES_AHEAD, length - 1)
                for value in (op.operands[0], self.store.operands[0]):
                    elements.prefetch(value, (*at[:axis], later, *at[axis + 1 :]), width)
            total.set(combined(total.get(), elements.element(op.operands[0], at)))
            result = total.get() if self.plan.phases == 1 else combined(carried.get(), total.get())
            with code.when(self.is_last_phase()), elements.nested():
                elements.write(self.store, at, result)
        for variable, place in places.items():
            elements.store(place, column, dtype, variable.get())
        if self.plan.phases > 1:
            with code.when(rows[1].equals(block[1]) & ~self.is_last_phase()), elements.nested():
                saved = elements.bind(number) * lines + line
                elements.store(self.workspace(elements), saved, dtype, total.get())
        if self.plan.serial:
            followed = rows[1].equals(block[1]) & (block[1] < elements.number(length))
            with code.when(followed), elements.nested():
                elements.store(self.workspace(elements), line, dtype, total.get())
