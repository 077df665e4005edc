"""The argsort of booleans: a stable partition, in linear time. `nonzero` is its first part.

In a long line, the first phase counts the false elements of each block. That tells the second where
each block's positions go.
"""

from collections.abc import Iterator

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.indexing import Index, delinearize
from ...codegen.assembly import Register
from ...codegen.elements import Elements
from .kernel import Kernel, Range

WORD_BITS = 64


class Partition(Kernel):
    def units(self, elements: Elements) -> Register:
        needed = self.is_last_phase() | (elements.number(self.plan.workgroups[1]) > 1)
        return needed.select(super().units(elements), 0)

    def write_unit(self, elements: Elements, unit: Register) -> None:
        code, shape, axis = self.code, self.op.operands[0].shape, self.op.attrs["axis"]
        others = (*shape[:axis], *shape[axis + 1 :])
        lines, block = self.blocks(elements, unit, dims.product(others), shape[axis])
        own = block[0] // elements.number(self.plan.block[1])
        blocks = elements.number(self.plan.workgroups[1])
        with elements.loop(*lines, dims.product(others)) as line:
            at, earlier, later = delinearize(line, others), code.variable(0), code.variable(0)
            if self.plan.phases > 1:
                counts = self.workspace(elements).word(elements.number(line) * blocks)
                with code.when(~self.is_last_phase()), elements.nested():
                    counts[own] = self._count_false(elements, at, block)
                for total, part in ((earlier, (0, own)), (later, (own + 1, blocks))):
                    with code.when(self.is_last_phase()), code.loop(*part) as other:
                        total.set(total.get() + counts[other])
            with code.when(self.is_last_phase()), elements.nested():
                self._write_positions(elements, at, block, earlier.get(), later.get())

    def _index(self, line: Index, position: Dim) -> Index:
        axis = self.op.attrs["axis"]
        return (*line[:axis], position, *line[axis:])

    def _words(
        self, elements: Elements, line: Index, block: Range, wanted: Register
    ) -> Iterator[tuple[Register, Register]]:
        """Yield a position, and a bit for each element from there on that is the `wanted` one."""
        (source,) = self.op.operands
        length = source.shape[self.op.attrs["axis"]]
        rest = block[1] - (block[1] - block[0]) % WORD_BITS
        for part, width in (((block[0], rest), WORD_BITS), ((rest, block[1]), 0)):
            for position in elements.vector_loop(*part, length, width, whole=True):
                hits = elements.element(source, self._index(line, position)).equals(wanted)
                word = hits.widen(width).bits() if width else hits.convert("zext", "i64")
                yield elements.number(position, first_only=True), word

    def _count_false(self, elements: Elements, line: Index, block: Range) -> Register:
        count = self.code.variable(0)
        for _, word in self._words(elements, line, block, self.code.constant(0, "i1")):
            count.set(count.get() + word.intrinsic("ctpop"))
        return count.get()

    def _write_positions(
        self, elements: Elements, line: Index, block: Range, earlier: Register, later: Register
    ) -> None:
        """`earlier` and `later` count the false elements of the blocks on either side."""
        code, kept = self.code, self.op.result.shape[self.op.attrs["axis"]]
        place, keep = code.variable(earlier), elements.number(kept)
        with code.loop(0, 2) as wanted, code.when(place.get() < keep), elements.nested():
            for first, word in self._words(elements, line, block, wanted.differs(0)):
                with code.each_bit(word) as bit, code.when(place.get() < keep), elements.nested():
                    index = self._index(line, elements.bind(place.get(), kept))
                    elements.write(self.store, index, first + bit)
                    place.set(place.get() + 1)
            place.set(place.get() + later + block[0] - earlier)
