"""Averages, quantiles and reductions that skip NaN, written with other traced functions."""

from typing import Any

import numpy as np

from ...scheduler.ir import dims
from ..capture.builder import refuse, require
from ..capture.shaping import conform
from ..capture.tracer import Tracer, as_size, lift
from .arranging import full
from .checks import checked
from .registry import axes_of, axis_of, implements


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


def _ranked(x: Any, axis: Any) -> Any:
    """`x` with `axis`, which may be several or all, made one sorted last axis."""
    axes = axes_of(axis, x.ndim)
    length = dims.product(x.value.shape[at] for at in axes)
    require(length - 1, ">=", "cannot take a quantile of an empty axis")
    moved = np.moveaxis(x, axes, range(-len(axes), 0))
    return np.sort(moved.reshape([*moved.shape[: x.ndim - len(axes)], as_size(length)]))


def _finish(result: Any, ranked: Any, x: Any, axis: Any, keepdims: bool) -> Any:
    if ranked.dtype.kind == "f":
        result = np.where(ranked[..., -1] != ranked[..., -1], np.nan, result)  # NaN sorts last.
    return np.expand_dims(result, axes_of(axis, x.ndim)) if keepdims else result


@implements(np.median)
def median(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    x = lift(a)
    ranked = _ranked(x, axis)
    length = ranked.shape[-1]
    middle = np.stack([ranked[..., (length - 1) // 2], ranked[..., length // 2]])
    return _finish(np.mean(middle, 0), ranked, x, axis, keepdims)


@implements(np.quantile)
def quantile(a: Any, q: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    if type(q) not in (int, float) or not 0 <= q <= 1:
        raise refuse("a traced quantile takes one fixed Python number, within its range")
    x = lift(a)
    ranked = _ranked(x, axis)
    last = ranked.shape[-1] - 1
    if type(q) is int:
        return _finish(ranked[..., last * q].copy(), ranked, x, axis, keepdims)
    position = full((), last, np.float64) * q
    place = np.floor(position).astype(np.int64)
    below, above = (np.take(ranked, at, -1) for at in (place, np.minimum(place + 1, last)))
    share, gap = (position - place).item(), above - below
    # From the nearer end, as NumPy does it, so that the result never passes either.
    result = np.where(share < 0.5, below + gap * share, above - gap * (1 - share))
    return _finish(result, ranked, x, axis, keepdims)


@implements(np.percentile)
def percentile(a: Any, q: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return quantile(a, q / 100 if type(q) in (int, float) else q, axis, keepdims=keepdims)


def _skipping_nan(reduce: Any) -> Any:
    def skipping(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        return reduce(a, axis, keepdims=keepdims, where=a == a)

    return skipping


def _extreme_skipping_nan(reduce: Any, neutral: float) -> Any:
    def skipping(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        if a.dtype.kind != "f":
            return reduce(a, axis, keepdims=keepdims)
        result = reduce(np.where(a == a, a, neutral), axis, keepdims=keepdims)
        return np.where(np.any(a == a, axis, keepdims=keepdims), result, np.nan)

    return skipping


implements(np.nansum)(_skipping_nan(np.sum))
implements(np.nanmean)(_skipping_nan(np.mean))
implements(np.nanmax)(_extreme_skipping_nan(np.max, -np.inf))
implements(np.nanmin)(_extreme_skipping_nan(np.min, np.inf))


@implements(np.allclose)
def allclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    return np.all(np.isclose(a, b, rtol, atol))


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    """The length of the result depends on the data, so a call waits for it."""
    bins: Any = lift(x)
    if bins.ndim != 1 or bins.dtype.kind == "f":
        raise refuse(f"np.bincount takes a vector of integers, but got {bins!r}")
    bins = bins.astype(np.int64)
    if type(minlength) is int and minlength < 0:
        raise refuse("the minlength of np.bincount cannot be negative")
    length = np.maximum(np.max(bins, initial=-1) + 1, minlength)
    counts = full(length, 0, np.int64 if weights is None else np.float64)
    # A negative bin is an error, and must not count from the end.
    np.add.at(counts, np.where(bins < 0, length, bins), 1 if weights is None else weights)
    return counts
