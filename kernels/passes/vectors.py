"""Writes a product with a vector or a tiny matrix as a sum, which reads memory once as it lies.

A GEMM would transpose the matrix first, or leave most of each register empty.
"""

from functools import reduce

from ...scheduler.ir import dims
from ...scheduler.ir.program import Op, Program, Value
from ...scheduler.ir.rewriting import Rewriter, rewrite

FEW_TERMS = 4


def sum_vector_products(program: Program) -> None:
    rewrite(program, lambda new, op: _as_sum(new, op) if op.name == "matmul" else None)


def _term_by_term(new: Rewriter, left: Value, right: Value, op: Op) -> Value:
    """For a product such as that of many points and a rotation."""
    shape, last = op.result.shape, len(left.shape) - 1
    terms = []
    for k in range(dims.evaluate(left.shape[-1], {})):
        factors = new.piece(left, last, k, 1), new.piece(right, last - 1, k, 1)
        terms.append(new.make("multiply", [new.make("broadcast", [f], shape) for f in factors]))
    return reduce(lambda a, b: new.make("add", [a, b]), terms)


def _as_sum(new: Rewriter, op: Op) -> Value | None:
    left, right = op.operands
    *batch, rows, columns = op.result.shape
    if left.dtype.itemsize < 4:
        return None
    rank, depth = len(left.shape), left.shape[-1]
    leading = (1,) * (rank - len(right.shape)) + right.shape[:-2]
    if depth == 1 or all(isinstance(n, int) and 0 < n <= FEW_TERMS for n in (depth, columns)):
        return _term_by_term(new, left, new.reshape(right, (*leading, depth, columns)), op)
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
