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

    Gives what is left of the matrix, each row's pivot, and the sign that the swaps give.
    """
    steps = arange(0, matrix.shape[-2], 1)
    rows = steps[:, None]

    def clear_column(carry: Any, k: Any) -> tuple[Any, Any]:
        matrix, sign = carry
        column = np.take(matrix, k[None], -1)
        best = np.argmax(np.where(rows >= k, abs(column), -1), -2, keepdims=True)
        pivot_row = np.take_along_axis(matrix, best, -2)
        pivot, old_row = np.take(pivot_row, k[None], -1), np.take(matrix, k[None], -2)
        column = np.where(rows == best, np.take(old_row, k[None], -1), column)
        factors = np.where(pivot == 0, 0, column / pivot)
        cleared = np.where(rows == best, old_row, matrix) - factors * pivot_row
        sign = np.where(best[..., 0, 0] == k, sign, -sign)
        return (np.where(rows == k, pivot_row, cleared), sign), pivot[..., 0, 0]

    first = matrix.astype(np.float64), full(matrix.shape[:-2], 1, np.float64)
    (matrix, sign), pivots = scan(clear_column, first, steps)
    return matrix, np.moveaxis(pivots, 0, -1), sign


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
    matrix, pivots, _ = _eliminate(joined)
    pivots = checked(pivots, pivots == 0, "this matrix is singular")
    solution = np.take(matrix, arange(0, b.shape[-1], 1) + a.shape[-1], -1) / pivots[..., None]
    return solution.astype(_result_dtype(a, b))


@implements(np.linalg.inv)
def inv(a: Any) -> Any:
    return solve(a := _square(a), _identity(a))


@implements(np.linalg.det)
def det(a: Any) -> Any:
    _, pivots, sign = _eliminate(a := _square(a))
    sign, logarithm = sign * np.prod(np.sign(pivots), -1), np.sum(np.log(abs(pivots)), -1)
    # The plain product is the more exact, but can overflow on the way to a result that fits.
    product = abs(np.prod(pivots, -1))
    is_safe = np.sum(abs(np.log(abs(pivots))), -1) < 700
    return (sign * np.where(is_safe, product, np.exp(logarithm))).astype(_result_dtype(a))


@implements(np.linalg.slogdet)
def slogdet(a: Any) -> Any:
    _, pivots, sign = _eliminate(a := _square(a))
    parts = sign * np.prod(np.sign(pivots), -1), np.sum(np.log(abs(pivots)), -1)
    return _SlogdetResult(*(part.astype(_result_dtype(a)) for part in parts))


@implements(np.linalg.cholesky)
def cholesky(a: Any, /, *, upper: bool = False) -> Any:
    a = _square(a)
    steps = arange(0, a.shape[-1], 1)

    def take_column(rest: Any, k: Any) -> tuple[Any, Any]:
        column = np.take(rest, k, -1)
        corner = np.take(column, k[None], -1)
        corner = checked(corner, corner <= 0, "this matrix is not positive definite")
        column = np.where(steps >= k, column / np.sqrt(corner), 0)
        return rest - column[..., :, None] * column[..., None, :], column

    _, columns = scan(take_column, (a.mT if upper else a).astype(np.float64), steps)
    return np.moveaxis(columns, 0, -2 if upper else -1).astype(_result_dtype(a))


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
