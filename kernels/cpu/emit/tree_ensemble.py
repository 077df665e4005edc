"""Tree ensembles. A row goes down several trees at once, so that their lookups overlap.

No branch depends on a test, and scalar loads are used because gathers are slow on many CPUs.
"""

from functools import reduce
from operator import add

from ...codegen.arithmetic import kind_of
from ...codegen.assembly import Register
from ...codegen.elements import Elements
from ..passes.tree_ensemble import WALKS
from .kernel import Kernel


class TreeEnsemble(Kernel):
    def write_unit(self, elements: Elements, unit: Register) -> None:
        code, (x, table), (count, trees) = self.code, self.op.operands, self.op.result.shape
        rows, (first, stop) = self.blocks(elements, unit, count, trees)
        slots = elements.address(table, (0, 0))
        # The rows are the inner loop, so that the trees stay in cache.
        with (
            code.loop(first, stop, WALKS) as tree,
            elements.nested(),
            elements.loop(*rows, count) as row,
        ):
            features, ends = (elements.address(v, (row, 0)) for v in (x, self.store.operands[0]))
            roots = [(tree + n).min(stop - 1) for n in range(WALKS)]
            walks, before = list(map(code.variable, roots)), code.variable(-1)
            with code.repeat() as leave_if:
                for walk in walks:
                    walk.set(self._step(slots, features, walk.get()))
                # A walk only ever moves to a later slot.
                total = reduce(add, (walk.get() for walk in walks))
                leave_if(total.equals(before.get()))
                before.set(total)
            for root, walk in zip(roots, walks, strict=True):
                (ends + root * 4).store(walk.get().convert("trunc", "i32"))

    def _step(self, slots: Register, features: Register, at: Register) -> Register:
        real, integer = (kind_of(operand.dtype) for operand in self.op.operands)
        bits: int = self.op.attrs["bits"]
        size: int = self.op.operands[0].dtype.itemsize
        slot = slots + at * (2 * size)
        word, threshold = slot.load(integer).convert("sext", "i64"), (slot + size).load(real)
        value = (features + (word & ((1 << bits) - 1)) * size).load(real)
        return (word >> bits) + value.binary("fcmp ugt", threshold).convert("zext", "i64")
