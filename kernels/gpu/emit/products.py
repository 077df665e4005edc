"""Matmuls and convolutions as GEMMs: their sizes, and the elements of their operands."""

from typing import NamedTuple

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim, Shape
from ....scheduler.ir.indexing import Index, delinearize
from ....scheduler.ir.program import Op
from ..wgsl.elements import Elements
from ..wgsl.numbers import cast


class Place(NamedTuple):
    """A row or a column of one matrix of the batch."""

    matrix: Dim
    number: Dim


class Product:
    """A matmul. Against a single matrix, all of its leading axes count as rows."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.batch: Shape = op.operands[1].shape[:-2] if op.name == "matmul" else ()
        self.row_shape = op.result.shape[len(self.batch) : -1]
        self.depth, self.columns = op.operands[0].shape[-1], op.result.shape[-1]

    def result_index(self, row: Place, column: Dim) -> Index:
        matrix = delinearize(row.matrix, self.batch)
        return (*matrix, *delinearize(row.number, self.row_shape), column)

    def left(self, elements: Elements, row: Place, k: Dim) -> str:
        return elements.element(self.op.operands[0], self.result_index(row, k))

    def right(self, elements: Elements, k: Dim, column: Place) -> str:
        index = (*delinearize(column.matrix, self.batch), k, column.number)
        return elements.element(self.op.operands[1], index)


class BlockProduct(Product):
    """Its right operand is quantised in blocks, as `encodings` describes."""

    def right(self, elements: Elements, k: Dim, column: Place) -> str:
        (_, values, scales, *zeros), bits = self.op.operands, self.op.attrs["bits"]
        block, byte, field = delinearize(k, (*values.shape[1:], 8 // bits))
        packed = elements.element(values, (column.number, block, byte))
        value = f"f32(extractBits({packed}, u32({elements.shader.number(field * bits)}), {bits}u))"
        zero = f"{2 ** (bits - 1)}.0"
        for given in zeros:
            stored = elements.element(given, (column.number, block))
            zero = cast(stored, given.dtype, self.op.result.dtype)
        return f"({value} - {zero}) * {elements.element(scales, (column.number, block))}"


class Convolution(Product):
    """Each window is a row, which is read in place, and each group is a matrix of the batch."""

    def __init__(self, op: Op) -> None:
        super().__init__(op)
        groups, (*self._window, features) = op.attrs["groups"], op.operands[1].shape
        self.batch, self.depth = (groups,), dims.product(self._window)
        self.columns = dims.floordiv(features, groups)

    def result_index(self, row: Place, column: Dim) -> Index:
        return (*delinearize(row.number, self.row_shape), row.matrix * self.columns + column)

    def left(self, elements: Elements, row: Place, k: Dim) -> str:
        x, (*taps, channel) = self.op.operands[0], delinearize(k, self._window)
        at, conditions = elements.tap(self.op, self.result_index(row, 0), taps)
        index = (*at, row.matrix * self._window[-1] + channel)
        return elements.guarded(conditions, x.dtype, lambda: elements.element(x, index))

    def right(self, elements: Elements, k: Dim, column: Place) -> str:
        index = (*delinearize(k, self._window), column.matrix * self.columns + column.number)
        return elements.element(self.op.operands[1], index)


PRODUCTS = {"matmul": Product, "block_matmul": BlockProduct, "conv": Convolution}
