"""Functions that put elements in, leave them out or renumber them, written with others."""

import math
import operator
from typing import Any

import numpy as np

from ...scheduler.ir.dims import maximum, minimum
from ..capture.builder import no_contents, refuse, require
from ..capture.shaping import piece
from ..capture.tracer import Size, Tracer, as_dim, as_size, lift
from .arranging import arange, checked_shape, concatenate, expand_dims, full, ravel
from .checks import checked
from .control import scan
from .registry import axis_of, implements
from .ufuncs import as_array


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    x = lift(arr) if axis is not None else ravel(arr)
    at = axis_of(axis or 0, x.ndim)
    if isinstance(obj, int | np.integer | Size):
        size, given = x.value.shape[at], as_dim(obj)
        place = given + size * minimum(maximum(-given, 0), 1)
        require(minimum(place, size - 1 - place), ">=", "index ", given, " is out of range")
        pieces = piece(x.value, at, 0, place), piece(x.value, at, place + 1, size - 1 - place)
        return concatenate(list(map(Tracer, pieces)), at)
    is_fixed = isinstance(x.shape[at], int) and not isinstance(obj, Tracer)
    kept: Any = np.ones(x.shape[at], bool) if is_fixed else full(x.shape[at], True, bool)
    kept[list(obj) if isinstance(obj, tuple) else obj] = False
    return np.take(x, np.flatnonzero(kept), at)


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    if not isinstance(obj, int | np.integer | Size):
        raise refuse("np.insert takes one position here; for several, use `np.concatenate`")
    x: Any = lift(arr) if axis is not None else ravel(arr)
    at = axis_of(axis or 0, x.ndim)
    moved, new = np.moveaxis(x, at, 0), expand_dims(values, range(x.ndim - np.ndim(values)))
    block = full((new.shape[0], *moved.shape[1:]), new, x.dtype)
    is_outside = np.greater(abs(lift(obj)), moved.shape[0])
    block = checked(block, is_outside, "the position to insert at is out of range")
    return np.moveaxis(concatenate([moved[:obj], block, moved[obj:]]), 0, at)


@implements(np.compress)
def compress(condition: Any, a: Any, axis: Any = None) -> Any:
    return np.take(lift(a), np.flatnonzero(condition), axis)


@implements(np.extract)
def extract(condition: Any, arr: Any) -> Any:
    return compress(condition, arr)


@implements(np.resize)
def resize(a: Any, new_shape: Any) -> Any:
    flat, shape = ravel(a), _sizes(new_shape)
    places = arange(0, math.prod(shape), 1) % np.maximum(flat.size, 1)
    # An empty array gives zeros.
    return np.append(flat, np.zeros(1, flat.dtype))[places].reshape(shape)


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    target = _writable(arr)
    require(np.ndim(indices) - target.ndim, "==", "the indices need as many axes as the array")
    key = [
        arange(0, size, 1).reshape(size, *[1] * (target.ndim - 1 - at))
        for at, size in enumerate(target.shape)
    ]
    key[axis_of(axis, target.ndim)] = indices
    target[tuple(key)] = values


@implements(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any) -> None:
    target = _writable(a)
    if target.ndim != 2 or np.ndim(val):
        raise refuse("np.fill_diagonal takes a matrix and one value here")
    steps = arange(0, np.diagonal(target).shape[0], 1)
    target[steps, steps] = val


def _writable(array: Any) -> Tracer:
    if not isinstance(array, Tracer):
        raise no_contents("a plain array cannot take traced values; make it with `tl.full`")
    return array


def _sizes(shape: Any) -> list[Any]:
    return [as_size(size) for size in checked_shape(shape)]


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any) -> tuple[Any, ...]:
    flat, sizes = lift(indices).astype(np.int64, casting="same_kind"), _sizes(shape)
    is_outside = (flat < 0) | (flat >= math.prod(sizes))
    flat, found = checked(flat, is_outside, "an index to unravel is out of range"), []
    for size in reversed(sizes):
        flat, rest = divmod(flat, size)
        found.append(rest)
    return tuple(reversed(found))


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any) -> Any:
    flat: Any = 0
    for given, size in zip(multi_index, _sizes(dims), strict=True):
        index = lift(given).astype(np.int64, casting="same_kind")
        flat = flat * size + checked(
            index, (index < 0) | (index >= size), "an index is out of range"
        )
    return flat


@implements(np.rot90)
def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    for _ in range(operator.index(k) % 4):
        m = np.swapaxes(np.flip(m, axes[1]), *axes)
    return m[...]


@implements(np.kron)
def kron(a: Any, b: Any) -> Any:
    rank = max(np.ndim(a), np.ndim(b))
    left, right = (expand_dims(x, range(rank - x.ndim)) for x in map(lift, (a, b)))
    odd, even = range(1, 2 * rank, 2), range(0, 2 * rank, 2)
    product = np.expand_dims(left, odd) * np.expand_dims(right, even)
    return product.reshape([p * q for p, q in zip(left.shape, right.shape, strict=True)])


@implements(np.apply_along_axis)
def apply_along_axis(func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    """As a loop, so `func1d` is traced once."""
    at = axis_of(axis, arr.ndim)
    *batch, length = (lines := np.moveaxis(arr, at, -1)).shape
    count = math.prod(batch)
    require(as_dim(count) - 1, ">=", "np.apply_along_axis needs at least one line")

    def step(nothing: Any, line: Any) -> tuple[Any, Any]:
        return nothing, as_array(func1d(line, *args, **kwargs))

    _, results = scan(step, (), lines.reshape(count, length))
    own = results.shape[1:]
    results = results.reshape((*batch, *own))
    return np.moveaxis(results, range(len(batch), results.ndim), range(at, at + len(own)))


@implements(np.lexsort)
def lexsort(keys: Any) -> Any:
    first, *others = map(lift, keys)
    order = np.argsort(first)
    for key in others:
        order = np.take_along_axis(order, np.argsort(np.take_along_axis(key, order, -1)), -1)
    return order
