"""Averages, quantiles and reductions that skip NaN, written with other traced functions."""

from typing import Any

import numpy as np

from ...scheduler.ir import dims
from ..capture.builder import refuse, require
from ..capture.shaping import conform
from ..capture.tracer import Tracer, as_size, is_traced, lift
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
    kept = [at - x.ndim for at in axes_of(axis, x.ndim)]  # From the end, after any axes of `q`.
    return np.expand_dims(result, kept) if keepdims else result


@implements(np.median)
def median(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    x = lift(a)
    ranked = _ranked(x, axis)
    length = ranked.shape[-1]
    middle = np.stack([ranked[..., (length - 1) // 2], ranked[..., length // 2]])
    return _finish(np.mean(middle, 0), ranked, x, axis, keepdims)


_ROUNDINGS: dict[str, Any] = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}


@implements(np.quantile)
def quantile(
    a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Any:
    if method not in ("linear", "midpoint", *_ROUNDINGS):
        raise refuse(f"a traced quantile has no method {method!r}")
    x, levels = lift(a), lift(q)
    example = q if type(q) in (int, float) else np.zeros(1, levels.dtype)
    levels = checked(levels, _is_outside(q), "a quantile is out of its range")
    dtype = np.quantile(np.zeros(1, x.dtype), example, method=method).dtype  # type: ignore[call-overload]
    ranked = _ranked(x, axis)
    last = ranked.shape[-1] - 1
    position = full((), last, np.float64) * levels

    def element(place: Any) -> Any:
        found = np.take(ranked, np.minimum(place.astype(np.int64), last), -1)
        return np.moveaxis(found, range(-levels.ndim, 0), range(levels.ndim))

    if method in _ROUNDINGS or (method == "linear" and levels.dtype.kind != "f"):
        result = element(_ROUNDINGS.get(method, np.floor)(position))
    else:
        place = np.floor(position)
        share = position - place if method == "linear" else np.sign(position - place) / 2
        share = share.reshape(*levels.shape, *[1] * (ranked.ndim - 1)).astype(dtype)
        below, above = element(place), element(place + 1)
        # From the nearer end, as NumPy does it, so that the result never passes either.
        gap = above - below
        result = np.where(share < 0.5, below + gap * share, above - gap * (1 - share))
    return _finish(result.astype(dtype), ranked, x, axis, keepdims)


def _is_outside(q: Any) -> Any:
    levels: Any = lift(q) if is_traced(q) else np.asarray(q)
    return ~((levels >= 0) & (levels <= 1))


@implements(np.percentile)
def percentile(
    a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Any:
    levels = q / 100 if type(q) in (int, float) else np.divide(lift(q) if is_traced(q) else q, 100)
    return quantile(a, levels, axis, method=method, keepdims=keepdims)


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


def _skipping_nan(reduce: Any) -> Any:
    def skipping(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        return reduce(a, axis, keepdims=keepdims, where=a == a)

    return skipping


def _spread_skipping_nan(reduce: Any) -> Any:
    def skipping(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
        result = reduce(a, axis, ddof=ddof, keepdims=keepdims, where=a == a)
        return np.where(np.sum(a == a, axis, keepdims=keepdims) > ddof, result, np.nan)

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
implements(np.nanprod)(_skipping_nan(np.prod))
implements(np.nanvar)(_spread_skipping_nan(np.var))
implements(np.nanstd)(_spread_skipping_nan(np.std))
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
