"""Solving with small dense matrices, or stacks of them. Like NumPy, these work in float64."""

import operator
from typing import Any

import numpy as np

from ..capture.builder import refuse
from ..capture.shaping import broadcast, conform
from ..capture.tracer import Tracer, lift
from .arranging import arange, full, moveaxis
from .checks import checked
from .control import scan
from .registry import implements

_SlogdetResult: Any = type(np.linalg.slogdet(np.zeros((0, 0))))


def _square(a: Any) -> Any:
    value = lift(a).value
    if len(value.shape) < 2:
        raise refuse(f"this needs a square matrix or a stack of them, but got {value.type}")
    size = next((size for size in value.shape[-2:] if isinstance(size, int)), value.shape[-1])
    return Tracer(conform(value, (*value.shape[:-2], size, size), "a square matrix"))


def _result_dtype(*arrays: Any) -> Any:
    if any(x.dtype == np.float16 for x in arrays):
        raise refuse("np.linalg does not take float16; use `.astype(np.float32)`")
    return np.float32 if all(x.dtype == np.float32 for x in arrays) else np.float64


def _identity(like: Any) -> Any:
    steps = arange(0, like.shape[-1], 1)
    return np.broadcast_to(steps[:, None] == steps, like.shape).astype(like.dtype)


def _eliminate(matrix: Any) -> tuple[Any, Any, Any]:
    """Gauss-Jordan elimination with partial pivoting, of the square at the left of `matrix`.

    Rows stay where they are. Gives what is left of the matrix, and each column's pivot and its row.
    """
    steps = arange(0, matrix.shape[-2], 1)

    def clear_column(carry: Any, k: Any) -> tuple[Any, Any]:
        matrix, is_free = carry
        column = np.take(matrix, k, -1)
        best = np.argmax(np.where(is_free, abs(column), -1), -1, keepdims=True)
        pivot, pivot_row = (
            np.take_along_axis(column, best, -1),
            np.take_along_axis(matrix, best[..., None], -2),
        )
        factors = np.where((pivot == 0) | (steps == best), 0, column / pivot)
        cleared = matrix - factors[..., None] * pivot_row
        return (cleared, is_free & (steps != best)), (pivot[..., 0], best[..., 0])

    first = matrix.astype(np.float64), full(matrix.shape[:-1], True, np.bool_)
    (matrix, _), (pivots, rows) = scan(clear_column, first, steps)
    return matrix, np.moveaxis(pivots, 0, -1), np.moveaxis(rows, 0, -1)


def _signed_pivots(a: Any) -> tuple[Any, Any]:
    """The sign of the determinant, and the sizes of the pivots."""
    _, pivots, rows = _eliminate(a)
    steps = arange(0, a.shape[-1], 1)
    inversions = np.sum((steps[:, None] < steps) & (rows[..., None] > rows[..., None, :]), (-2, -1))
    return (1 - 2 * (inversions & 1)) * np.prod(np.sign(pivots), -1), abs(pivots)


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Any:
    a, b = _square(a), lift(b)
    if b.ndim == 0:
        raise refuse("np.linalg.solve needs a vector or a matrix on the right, but got a scalar")
    if b.ndim == 1:
        return solve(a, b[:, None])[..., 0].copy()
    left, right = broadcast([a.value, b.value], keep=2)
    right = conform(right, (*left.shape[:-1], right.shape[-1]), "the right-hand side")
    joined = np.concatenate([Tracer(left), Tracer(right)], -1, dtype=np.float64)
    matrix, pivots, rows = _eliminate(joined)
    pivots = checked(pivots, pivots == 0, "this matrix is singular")
    right_side = matrix[..., a.shape[-1] :]
    solution = np.take_along_axis(right_side, rows[..., None], -2) / pivots[..., None]
    return solution.astype(_result_dtype(a, b))


@implements(np.linalg.inv)
def inv(a: Any) -> Any:
    return solve(a := _square(a), _identity(a))


@implements(np.linalg.det)
def det(a: Any) -> Any:
    sign, sizes = _signed_pivots(a := _square(a))
    # The plain product is the more exact, but can overflow on the way to a result that fits.
    is_safe = np.sum(abs(logarithms := np.log(sizes)), -1) < 700
    size = np.where(is_safe, np.prod(sizes, -1), np.exp(np.sum(logarithms, -1)))
    return (sign * size).astype(_result_dtype(a))


@implements(np.linalg.slogdet)
def slogdet(a: Any) -> Any:
    sign, sizes = _signed_pivots(a := _square(a))
    parts = sign, np.sum(np.log(sizes), -1)
    return _SlogdetResult(*(part.astype(_result_dtype(a)) for part in parts))


@implements(np.linalg.cholesky)
def cholesky(a: Any, /, *, upper: bool = False) -> Any:
    a = _square(a)
    steps = arange(0, a.shape[-1], 1)

    columns = (a if upper else a.mT).astype(np.float64)

    def add_row(done: Any, k: Any) -> tuple[Any, Any]:
        """Of the upper factor. Those below it are still 0."""
        row = np.take(columns, k, -2) - np.sum(np.take(done, k[None], -1) * done, -2)
        corner = np.take(row, k[None], -1)
        done[..., k, :] = np.where(steps >= k, row / np.sqrt(corner), 0)
        return done, corner[..., 0]

    factor, corners = scan(add_row, np.zeros_like(columns), steps)
    is_bad = np.any(corners <= 0, 0)[..., None, None]
    factor = checked(factor if upper else factor.mT, is_bad, "this matrix is not positive definite")
    return factor.astype(_result_dtype(a))


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: int) -> Any:
    base, exponent = _square(a), operator.index(n)
    if exponent == 0:
        return _identity(base)
    result = base = inv(base) if exponent < 0 else base
    for bit in f"{abs(exponent):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


@implements(np.cross, np.linalg.cross)
def cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    def components(x: Any) -> Any:
        value = moveaxis(lift(x), axis, 0).value
        return Tracer(conform(value, (3, *value.shape[1:]), "a vector of a cross product"))

    (a0, a1, a2), (b0, b1, b2) = components(a), components(b)
    return np.stack([a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0], axis)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return np.linalg.norm(x, ord, (-2, -1), keepdims)


implements(np.linalg.diagonal)(lambda x, *, offset=0: np.diagonal(x, offset, -2, -1))
implements(np.linalg.trace)(lambda x, *, offset=0: np.trace(x, offset, -2, -1))
implements(np.linalg.matrix_transpose)(lambda x: np.matrix_transpose(x))
implements(np.linalg.outer)(lambda x1, x2: np.outer(x1, x2))
implements(np.linalg.tensordot)(lambda x1, x2, *, axes=2: np.tensordot(x1, x2, axes))
