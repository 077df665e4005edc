"""Writes a product of a matrix and a vector as a sum, which reads the matrix once as it lies.

A matmul's tiles would copy the matrix first, or leave most of each register empty.
"""

from ....scheduler.ir.program import Op, Program, Value
from ....scheduler.ir.rewriting import Rewriter, rewrite


def sum_vector_products(program: Program) -> None:
    rewrite(program, lambda new, op: _as_sum(new, op) if op.name == "matmul" else None)


def _as_sum(new: Rewriter, op: Op) -> Value | None:
    left, right = op.operands
    *batch, rows, columns = op.result.shape
    if left.dtype.itemsize < 4:
        return None
    rank, depth = len(left.shape), left.shape[-1]
    leading = (1,) * (rank - len(right.shape)) + right.shape[:-2]
    if columns == 1:
        matrix, vector, axis = left, new.reshape(right, (*leading, 1, depth)), rank - 1
    elif rows == 1 and leading == tuple(batch) and not right.made_by("constant"):
        matrix, vector, axis = right, new.reshape(left, (*batch, depth, 1)), rank - 2
    else:
        return None
    # The vector takes the matrix's layout, so that the sum does too.
    order, layout = list(range(len(matrix.shape))), matrix.made_by("transpose")
    if len(vector.shape) != len(order):
        vector, axis = new.reshape(vector, vector.shape[-2:]), 0
    if layout is not None:
        order = list(layout.attrs["axes"])
    back = [order.index(at) for at in range(len(order))]
    matrix, vector = new.transpose(matrix, back), new.transpose(vector, back)
    products = new.make("multiply", [matrix, new.make("broadcast", [vector], matrix.shape)])
    sums = new.make("reduce", [products], axes=(order[axis],), combine="add")
    return new.reshape(new.transpose(sums, order), op.result.shape)
