"""How a tile's sums lie in registers, and the order in which lines are added to them."""

from collections.abc import Callable, MutableMapping
from itertools import product
from typing import NamedTuple

from ...codegen.assembly import Register
from ...codegen.target import Target
from .dots import in_order, quads_in_16_bits, widened_sums

Cell = tuple[int, int]
Totals = MutableMapping[Cell, Register]
"""A cell that is missing stands for zeros."""
MultiplyAdd = Callable[[Register, Register, Register | None], Register]
"""From a left operand, a right one and a total, to the new total."""


class Operands(NamedTuple):
    left: Callable[[int, int, int], Register]
    """From a row, a line and a count, to a vector of so many elements; for a count of 0, to one."""
    right: Callable[[int, int], Register]
    """From a line and a column, to a vector."""


class Broadcast:
    """Loads each left element into a whole register. A cell is a row and a column of vectors."""

    def __init__(self, height: int, width: int, multiply_add: MultiplyAdd) -> None:
        self._height, self._width, self._multiply_add = height, width, multiply_add

    def cells(self) -> list[Cell]:
        return list(product(range(self._height), range(self._width)))

    def add(self, totals: Totals, operands: Operands, lines: range) -> None:
        for line in lines:
            rights = [operands.right(line, column) for column in range(self._width)]
            for row in range(self._height):
                left = operands.left(row, line, 0).widen(rights[0].vector_width)
                for column, right in enumerate(rights):
                    totals[row, column] = self._multiply_add(left, right, totals.get((row, column)))

    def by_row(self, totals: Totals) -> Totals:
        """The sums for each row and column of vectors."""
        return totals


class ByElement(Broadcast):
    """Arm multiplies by any one element of a register, so one load of a row serves many lines."""

    def add(self, totals: Totals, operands: Operands, lines: range) -> None:
        lefts = [operands.left(row, lines[0], len(lines)) for row in range(self._height)]
        for (number, line), column in product(enumerate(lines), range(self._width)):
            right = operands.right(line, column)
            for row, elements in enumerate(lefts):
                left = elements.shuffle(elements, [number] * right.vector_width)
                totals[row, column] = self._multiply_add(left, right, totals.get((row, column)))


class TwoLines(Broadcast):
    """For bytes so small that the products of two lines add up in 16 bits, and are widened once."""

    def __init__(self, height: int, width: int, target: Target) -> None:
        self._height, self._width, self._target = height, width, target

    def add(self, totals: Totals, operands: Operands, lines: range) -> None:
        target, columns = self._target, range(self._width)
        rights = [[operands.right(line, column) for column in columns] for line in lines]
        for row in range(self._height):
            halves: dict[int, Register] = {}
            for line, vectors in zip(lines, rights, strict=True):
                left = operands.left(row, line, 0).widen(vectors[0].vector_width)
                for column, right in enumerate(vectors):
                    halves[column] = quads_in_16_bits(target, left, right, halves.get(column))
            for column, sums in halves.items():
                total = totals[row, column] + widened_sums(target, sums)
                totals[row, column] = in_order(target, total)


class InPairs(Broadcast):
    """With i8mm, an instruction multiplies two rows by two columns, for two lines of bytes.

    The strip is packed in pairs. A cell is a pair of rows and a pair of columns.
    """

    def cells(self) -> list[Cell]:
        return list(product(range(-(-self._height // 2)), range(2 * self._width)))

    def add(self, totals: Totals, operands: Operands, lines: range) -> None:
        for line in lines[::2]:
            rows = [operands.left(row, line, 2) for row in range(self._height)]
            # A last row without a partner takes itself.
            partners = zip(rows[::2], [*rows[1::2], rows[-1]], strict=False)
            lefts = [upper.shuffle(lower, range(4)) for upper, lower in partners]
            for column, half in product(range(self._width), range(2)):
                right = operands.right(line + half, column)
                for pair, left in enumerate(lefts):
                    cell = pair, 2 * column + half
                    totals[cell] = self._multiply_add(left, right, totals.get(cell))

    def by_row(self, totals: Totals) -> Totals:
        sums = {}
        for row, column in product(range(self._height), range(self._width)):
            first, second = (totals[row // 2, 2 * column + half] for half in range(2))
            sums[row, column] = first.shuffle(second, [2 * (row % 2) + n for n in (0, 1, 4, 5)])
        return sums
