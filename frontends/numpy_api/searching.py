"""Functions that search sorted arrays, or find the distinct elements of any."""

import math
from typing import Any

import numpy as np

from ...scheduler.ir.dims import minimum
from ..capture.builder import refuse, require
from ..capture.shaping import piece
from ..capture.tracer import Tracer, as_dim, as_size, is_traced, lift
from .arranging import arange, full, ravel
from .checks import checked
from .control import scan, while_loop
from .registry import axis_of, implements

MAX_UNROLLED_KEYS = 8
"""Rows with more columns than this are sorted in a loop."""


def _before(left: Any, right: Any) -> Any:
    """The order of `np.sort`, which puts NaN last."""
    return (left < right) | ((right != right) & (left == left))


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    """A binary search in which every element takes the same steps."""
    table, values = lift(a) if sorter is None else lift(a)[lift(sorter)], lift(np.copy(v))
    if side not in ("left", "right") or table.ndim != 1:
        raise refuse('np.searchsorted takes a vector, and side="left" or "right"')
    common = np.result_type(table.dtype, values.dtype)
    table, values = table.astype(common), values.astype(common)
    size, found = table.shape[0], full(values.shape, 0, np.int64)

    def advance(found: Any, step: Any) -> Any:
        probe = np.take(table, np.minimum(found + step, size) - 1)
        passed = _before(probe, values) if side == "left" else ~_before(values, probe)
        return np.where(passed, np.minimum(found + step, size), found)

    if not isinstance(size, int):
        halved = lambda at: (advance(at[0], at[1] - at[1] // 2), at[1] // 2)  # noqa: E731
        return while_loop(lambda at: at[1] > 0, halved, (found, full((), size, np.int64)))[0]
    for power in reversed(range(size.bit_length())):
        found = advance(found, 2**power)
    return found


def _rising(edges: Any) -> Any:
    return checked(edges, np.any(edges[1:] < edges[:-1]), "the edges of bins must be in order")


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    edges, side = lift(bins), "left" if right else "right"
    falling = np.any(edges[:1] > edges[-1:])
    found = searchsorted(_rising(np.where(falling, edges[::-1], edges)), x, side)
    return np.where(falling, edges.shape[0] - found, found)


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    at, knots, heights = (lift(each).astype(np.float64) for each in (x, xp, fp))
    if knots.ndim != 1 or heights.ndim != 1:
        raise refuse("np.interp takes vectors as `xp` and `fp`")
    count = knots.shape[0]
    require(as_dim(count) - as_dim(heights.shape[0]), "==", "`xp` and `fp` differ in length")
    require(as_dim(count) - 1, ">=", "np.interp needs at least one point")
    low = np.maximum(searchsorted(knots, at, "right") - 1, 0)
    high = np.minimum(low + 1, count - 1)
    slope = (heights[high] - heights[low]) / (knots[high] - knots[low])
    is_flat = (at == knots[low]) | (count == 1)
    result = np.where(is_flat, heights[low], slope * (at - knots[low]) + heights[low])
    result = np.where(at < knots[0], heights[0] if left is None else left, result)
    return np.where(at > knots[-1], heights[-1] if right is None else right, result)


@implements(np.histogram)
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    x = ravel(a)
    if isinstance(bins, str):
        raise refuse(f"np.histogram cannot choose its bins by {bins!r}: give a number of them")
    edges = _rising(lift(bins)) if np.ndim(bins) else _even_edges(x, bins, range)
    count = edges.shape[0] - 1
    x = x.astype(np.result_type(x.dtype, edges.dtype))
    places = searchsorted(edges, x, "right") if np.ndim(bins) else _among_even(edges, x)
    places = np.where(x == edges[-1], count, places)
    terms = lift(np.int64(1)) if weights is None else ravel(weights)
    totals: Any = full(count + 2, 0, terms.dtype)
    np.add.at(totals, places, terms)
    totals = totals[1:-1].copy()
    return (totals / np.diff(edges).astype(np.float64) / totals.sum() if density else totals), edges


def _among_even(edges: Any, x: Any) -> Any:
    """`searchsorted` from the right, by division. Rounding leaves that at most one bin out."""
    count, wide = edges.shape[0] - 1, x.astype(np.float64)
    low, high = edges[0].astype(np.float64), edges[-1].astype(np.float64)
    guess = (wide - low) / (high - low) * count
    guess = np.minimum(np.where(guess > 0, guess, 0), count - 1).astype(np.int64)
    return guess + (x >= edges[guess]) + (x >= edges[guess + 1])


def _even_edges(x: Any, count: Any, ends: Any) -> Any:
    require(as_dim(count) - 1, ">=", "a histogram needs at least one bin")
    dtype = x.dtype if x.dtype.kind == "f" else np.dtype(np.float64)
    if ends is not None and not is_traced([*ends, count]):
        return lift(np.histogram_bin_edges(np.zeros(0, dtype), count, ends))
    if ends is None:
        real, empty = x.astype(dtype), x.size == 0
        low, high = np.min(real, initial=np.inf), np.max(real, initial=-np.inf)
        ends = np.where(empty, 0, low), np.where(empty, 1, high)
    low, high = (full((), end, dtype) for end in ends)
    margin = np.equal(low, high).astype(dtype) / 2
    low, high, steps = low - margin, high + margin, arange(0, count + 1, 1)
    edges = np.where(steps == count, high, steps.astype(dtype) * ((high - low) / count) + low)
    problem = "the range of this histogram is not finite, or is too narrow for its bins"
    return checked(edges, ~np.all(edges[:-1] < edges[1:]), problem)


def distinct(x: Any, equal_nan: bool = True) -> tuple[Any, Any, Any]:
    """Groups the equal rows of `x`, in sorted order.

    Gives where each group is first met, the group of each row, and the size of each group.
    """
    count, width = x.shape[0], math.prod(x.shape[1:])
    rows, order = x.reshape(count, width), arange(0, count, 1)

    def refine(order: Any, column: Any) -> tuple[Any, None]:
        return order[np.argsort(column[order])], None

    if isinstance(width, int) and width <= MAX_UNROLLED_KEYS:
        for column in rows.T[::-1]:
            order, _ = refine(order, column)
    else:
        order, _ = scan(refine, order, rows.T[::-1])
    is_new, starts, sizes = _runs(rows[order], equal_nan)
    inverse: Any = full(count, 0, np.int64)
    inverse[order] = np.cumsum(is_new) - 1
    return order[starts], inverse, sizes


def _runs(rows: Any, equal_nan: bool) -> tuple[Any, Any, Any]:
    """Of the runs of equal rows: whether each row starts one, their starts, and their sizes."""
    count = as_dim(rows.shape[0])
    first = minimum(count, 1)
    before, here = (Tracer(piece(rows.value, 0, at, count - first)) for at in (0, first))
    differs = _differ(here, before, equal_nan)
    is_new = np.concatenate([full(as_size(first), True, bool), np.any(differs, 1)])
    starts = np.flatnonzero(is_new)
    bounds = np.append(starts, full(1, as_size(count), np.int64))
    return is_new, starts, bounds[1:] - starts


def _differ(left: Any, right: Any, equal_nan: bool) -> Any:
    return (left != right) & ((left == left) | (right == right) | (not equal_nan))


@implements(np.unique)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    x: Any = lift(ar) if axis is not None else ravel(ar)
    at = axis_of(axis or 0, x.ndim)
    if x.ndim == 1 and not (return_index or return_inverse):  # A sort is cheaper than an argsort.
        ordered = np.sort(x)
        _, starts, counts = _runs(ordered[:, None], equal_nan)
        return (ordered[starts], counts) if return_counts else ordered[starts]
    first, inverse, counts = distinct(np.moveaxis(x, at, 0), equal_nan and x.ndim == 1)
    inverse = inverse.reshape(np.shape(ar)) if axis is None else inverse
    wanted = zip(
        (first, inverse, counts), (return_index, return_inverse, return_counts), strict=True
    )
    values, extras = np.take(x, first, at), [each for each, flag in wanted if flag]
    return (values, *extras) if extras else values
