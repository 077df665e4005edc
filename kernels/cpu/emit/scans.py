"""Running totals. A long line goes in blocks, each starting from the total of those before."""

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.elementwise import identity
from ....scheduler.ir.indexing import Index, delinearize
from ...codegen.arithmetic import apply, kind_of
from ...codegen.assembly import Register
from ...codegen.elements import Elements
from ...codegen.scopes import Extent
from ..passes.ordering import SCAN_COLUMNS, lines_of
from .kernel import LINES_AHEAD, Kernel, Range


class Scan(Kernel):
    def units(self, elements: Elements) -> Register:
        needless = self._is_totalling() & (elements.number(self.plan.workgroups[1]) <= 1)
        return needless.select(0, super().units(elements))

    def _is_totalling(self) -> Register:
        return self.phase() < self.plan.phases - 1

    def write_unit(self, elements: Elements, unit: Register) -> None:
        shape, lines = self.op.result.shape, lines_of(self.op)
        others = [shape[axis] for axis in lines.others]
        count, columns = dims.product(others), 1 if lines.columns is None else shape[lines.columns]
        some, block, part = self.blocks(elements, unit, count, shape[lines.along], columns)
        extent = Extent.of(columns, SCAN_COLUMNS)
        with elements.loop(*some, count) as line:
            for column in elements.covering_loop(*part, columns, extent, registers=4):
                at = dict(zip(lines.others, delinearize(line, others), strict=True))
                index = tuple(at.get(axis, column) for axis in range(len(shape)))
                self._write_block(elements, index, block, line * columns + column, count * columns)

    def _write_block(
        self, elements: Elements, index: Index, block: Range, line: Dim, lines: Dim
    ) -> None:
        code, op, axis = self.code, self.op, self.op.attrs["axis"]
        combine, dtype, length = op.attrs["combine"], op.result.dtype, op.result.shape[axis]
        vector = elements.vector_of(dims.symbols(line))
        width = vector.vector_width if vector else 0
        neutral = code.constant(identity(combine, dtype).item(), kind_of(dtype), width)
        total, carried = code.variable(neutral), code.variable(neutral)

        def run(writes: bool) -> None:
            with elements.loop(*block, length) as position:
                at = (*index[:axis], position, *index[axis + 1 :])
                if vector is not None:
                    later = dims.minimum(position + LINES_AHEAD, length - 1)
                    for value in (op.operands[0], self.store.operands[0]):
                        elements.prefetch(value, (*at[:axis], later, *at[axis + 1 :]), width)
                total.set(
                    apply(combine, dtype, [total.get(), elements.element(op.operands[0], at)])
                )
                if writes and self.plan.phases > 1:
                    elements.write(
                        self.store, at, apply(combine, dtype, [carried.get(), total.get()])
                    )
                elif writes:
                    elements.write(self.store, at, total.get())

        if self.plan.phases == 1:
            run(writes=True)
            return
        saved, number = self.workspace(elements), block[0] // self.plan.block[1]
        followed = block[1] < elements.number(length)
        with code.when(self._is_totalling() & followed), elements.nested():
            run(writes=False)
            elements.store(saved, elements.bind(number) * lines + line, dtype, total.get())
        with code.when(~self._is_totalling()), elements.nested():
            with elements.loop(0, number, None) as earlier:
                before = elements.load(saved, earlier * lines + line, dtype)
                carried.set(apply(combine, dtype, [carried.get(), before]))
            run(writes=True)
