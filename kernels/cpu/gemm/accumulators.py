"""How a tile's sums lie in registers, and the order in which k steps are added to them."""

from collections.abc import Callable
from itertools import product

from ...codegen.assembly import Register
from ...codegen.sizes import ceildiv
from ...codegen.target import Target
from .instructions import in_order, pair_sums, sum_of_halves

Totals = dict[tuple[int, int], Register]
MultiplyAdd = Callable[[Target, Register, Register, Register], Register]
Left = Callable[[int, int, int], Register]
"""From a row, a k step and a count, to a vector of so many steps; for a count of 0, to one."""
Right = Callable[[int, int], Register]
"""From a k step and the number of one of a panel's vectors, to that vector."""


class Broadcast:
    """Loads each left element into a whole register. A cell is a row and a column of vectors."""

    step_multiple = 1
    """`add` needs a multiple of this many k steps."""
    steps_at_once = 1
    """It does best with this many."""

    def __init__(self, target: Target, multiply_add: MultiplyAdd, height: int, width: int) -> None:
        self._target, self._multiply_add = target, multiply_add
        self._rows, self._columns = range(height), range(width)

    def cells(self) -> list[tuple[int, int]]:
        return list(product(self._rows, self._columns))

    def _update(self, totals: Totals, cell: tuple[int, int], a: Register, b: Register) -> None:
        totals[cell] = self._multiply_add(self._target, a, b, totals[cell])

    def add(self, totals: Totals, left: Left, right: Right, steps: range) -> None:
        for step in steps:
            vectors = [right(step, column) for column in self._columns]
            for row in self._rows:
                element = left(row, step, 0).widen(vectors[0].vector_width)
                for column, vector in enumerate(vectors):
                    self._update(totals, (row, column), element, vector)

    def by_row(self, totals: Totals) -> Totals:
        """The sums for each row and column of vectors."""
        return totals

    def is_crossed(self, cell: tuple[int, int]) -> bool:
        """Whether its sum has the cross terms of `FastInnerProduct` too."""
        return False


class FastInnerProduct(Broadcast):
    """Winograd's rule of 1968 takes two k steps of int16 in one multiplication and two additions:

        a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1

    The last two, the *cross terms*, are summed once for each row and once for each column. Sums
    wrap, so the result is exact. Where two cells in three go this way, a CPU with as many adders
    as multipliers keeps all of them busy, and does 1.5 times the work.
    """

    step_multiple = steps_at_once = 2

    def is_crossed(self, cell: tuple[int, int]) -> bool:
        return (cell[0] * len(self._columns) + cell[1]) % 3 != 0

    def add(self, totals: Totals, left: Left, right: Right, steps: range) -> None:
        b0, b1 = ([right(step, column) for column in self._columns] for step in steps)
        for row in self._rows:
            a0, a1 = (left(row, step, 0).widen(b0[0].vector_width) for step in steps)
            plain = [column for column in self._columns if not self.is_crossed((row, column))]
            for column in self._columns:
                pair = a0, b0[column]
                if column not in plain:
                    pair = sum_of_halves(a0, b1[column]), sum_of_halves(a1, b0[column])
                self._update(totals, (row, column), *pair)
                totals[row, column] = in_order(self._target, totals[row, column])
            for column in plain:
                self._update(totals, (row, column), a1, b1[column])
                totals[row, column] = in_order(self._target, totals[row, column])


class ByElement(Broadcast):
    """Arm multiplies by any one element of a register, so one load of a row serves many steps."""

    steps_at_once = 4

    def add(self, totals: Totals, left: Left, right: Right, steps: range) -> None:
        rows = [left(row, steps[0], len(steps)) for row in self._rows]
        for (number, step), column in product(enumerate(steps), self._columns):
            vector = right(step, column)
            for row, elements in enumerate(rows):
                element = elements.shuffle(elements, [number] * vector.vector_width)
                self._update(totals, (row, column), element, vector)


class TwoSteps(Broadcast):
    """For bytes so small that the products of two steps add up in int16, and are widened once."""

    step_multiple = steps_at_once = 2

    def add(self, totals: Totals, left: Left, right: Right, steps: range) -> None:
        panel = {step: [right(step, column) for column in self._columns] for step in steps}
        for row in self._rows:
            halves = {(row, column): totals[row, column].like(0) for column in self._columns}
            for step, vectors in panel.items():
                element = left(row, step, 0).widen(vectors[0].vector_width)
                for column, vector in enumerate(vectors):
                    self._update(halves, (row, column), element, vector)
            for cell, sums in halves.items():
                totals[cell] = in_order(self._target, totals[cell] + pair_sums(self._target, sums))


class InPairs(Broadcast):
    """With i8mm, an instruction multiplies two rows by two columns, for two k steps.

    The panel is packed in pairs. A cell is a pair of rows and a pair of columns.
    """

    step_multiple = steps_at_once = 2

    def cells(self) -> list[tuple[int, int]]:
        return list(product(range(ceildiv(len(self._rows), 2)), range(2 * len(self._columns))))

    def add(self, totals: Totals, left: Left, right: Right, steps: range) -> None:
        for step in steps[::2]:
            rows = [left(row, step, 2) for row in self._rows]
            # A last row without a partner takes itself.
            partners = zip(rows[::2], [*rows[1::2], rows[-1]], strict=False)
            pairs = [upper.shuffle(lower, range(4)) for upper, lower in partners]
            for column, half in product(self._columns, range(2)):
                vector = right(step + half, column)
                for number, pair in enumerate(pairs):
                    self._update(totals, (number, 2 * column + half), pair, vector)

    def by_row(self, totals: Totals) -> Totals:
        sums = {}
        for row, column in product(self._rows, self._columns):
            first, second = (totals[row // 2, 2 * column + half] for half in range(2))
            sums[row, column] = first.shuffle(second, [2 * (row % 2) + n for n in (0, 1, 4, 5)])
        return sums
