"""Averages, covariances and counts, written with other traced functions."""

from typing import Any

import numpy as np

from ...scheduler.ir import dims
from ...scheduler.ir.dims import Dim
from ..capture.builder import refuse
from ..capture.shaping import conform, piece
from ..capture.tracer import Tracer, as_size, lift
from .arranging import full
from .checks import checked
from .registry import axis_of, implements


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    x: Any = lift(a)
    if weights is None:
        return np.mean(x, axis, keepdims=keepdims)
    given: Any = lift(weights)
    if given.ndim == x.ndim:
        given = Tracer(conform(given.value, x.value.shape, "the weights"))
    else:
        if given.ndim != 1 or not isinstance(axis, int | np.integer):
            raise refuse("np.average needs weights of the array's shape, or a vector and one axis")
        at = axis_of(axis, x.ndim)
        given = given.reshape(x.shape[at], *[1] * (x.ndim - 1 - at))
    dtype = np.result_type(x.dtype, given.dtype, np.float64 if x.dtype.kind != "f" else x.dtype)
    given = np.broadcast_to(given.astype(dtype), x.shape)
    total = np.sum(given, axis, keepdims=keepdims)
    total = checked(total, total == 0, "the weights of this average sum to zero")
    return np.sum(x * given, axis, keepdims=keepdims) / total


@implements(np.cov)
def cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Any:
    def variables(x: Any) -> Any:
        if x.ndim > 2:
            raise refuse(f"np.cov takes vectors or matrices, but got {x!r}")
        return np.atleast_2d(x if rowvar else x.T).astype(np.float64)

    rows = variables(lift(m))
    if y is not None:
        others: Any = np.atleast_2d(lift(y))
        is_one = isinstance(others.shape[0], int) and others.shape[0] == 1
        rows = np.concatenate([rows, others if is_one else variables(others)])
    centred = rows - np.mean(rows, 1, keepdims=True)
    freedom = np.maximum(rows.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    return np.squeeze(centred @ centred.T / freedom)


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    covariance = cov(x, y, rowvar)
    if covariance.ndim == 0:
        return covariance / covariance
    deviations = np.sqrt(np.diagonal(covariance))
    return np.clip(covariance / deviations[:, None] / deviations, -1, 1)


@implements(np.allclose)
def allclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    return np.all(np.isclose(a, b, rtol, atol))


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any) -> Any:
    left, right = lift(a1).value, lift(a2).value
    if len(left.shape) != len(right.shape):
        return full((), False, bool)
    excess: Dim = 0
    for axis, sizes in enumerate(zip(left.shape, right.shape, strict=True)):
        common = dims.minimum(*sizes)
        left, right = piece(left, axis, 0, common), piece(right, axis, 0, common)
        excess += dims.total(sizes) - 2 * common
    return np.all(Tracer(left) == Tracer(right)) & np.equal(full((), as_size(excess), int), 0)


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    """The length of the result depends on the data, so a call waits for it."""
    bins: Any = lift(x)
    if bins.ndim != 1 or bins.dtype.kind == "f":
        raise refuse(f"np.bincount takes a vector of integers, but got {bins!r}")
    if type(minlength) is int and minlength < 0:
        raise refuse("the minlength of np.bincount cannot be negative")
    highest = np.max(bins, initial=0).astype(np.int64)
    length, bins = np.maximum(highest + (bins.shape[0] > 0), minlength), bins.astype(np.int64)
    counts = full(length, 0, np.int64 if weights is None else np.float64)
    # A negative bin is an error, and must not count from the end.
    np.add.at(counts, np.where(bins < 0, length, bins), 1 if weights is None else weights)
    return counts
