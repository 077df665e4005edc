"""Functions that change shapes, or cut and join arrays."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ...scheduler.ir import dims
from ...scheduler.ir.indexing import reshape_groups
from ...scheduler.ir.program import Value
from ..capture import shaping
from ..capture.builder import emit, refuse, require, supported
from ..capture.shaping import cast, conform, iota, retype, stretch
from ..capture.tracer import Tracer, as_dim, as_shape, as_size, is_traced, lift
from .registry import axes_of, axis_of, implements
from .ufuncs import convert

implements(np.shape)(lambda a: lift(a).shape)
implements(np.ndim)(lambda a: lift(a).ndim)
implements(np.size)(lambda a, axis=None: lift(a).size if axis is None else lift(a).shape[axis])


def _by_columns(order: str) -> bool:
    if order not in ("C", "F"):
        raise refuse(f'a traced array has no layout for the order {order!r}; use "C" or "F"')
    return order == "F"


@implements(np.reshape)
def reshape(a: Any, shape: Any, order: str = "C") -> Any:
    if _by_columns(order):
        return transpose(reshape(transpose(a), [as_size(size) for size in as_shape(shape)[::-1]]))
    x = lift(a)
    old, result = x.value.shape, shaping.reshape(x.value, as_shape(shape))
    if any(len(merged) > 1 for merged, _ in reshape_groups(old, result.shape)):
        return x.view_or_copy(result)
    return x.view_by(lambda whole: retype(whole, result.shape), lambda _, new: retype(new, old))


@implements(np.ravel)
def ravel(a: Any, order: str = "C") -> Any:
    x = transpose(a) if _by_columns(order) else lift(a)
    return x.view_or_copy(retype(x.value, (x.value.tensor.size,)))


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Any:
    x = lift(a)
    order = axes_of(axes, x.ndim)[:: -1 if axes is None else 1]
    back = np.argsort(order).tolist()
    return x.view_by(
        lambda whole: shaping.transpose(whole, order), lambda _, new: shaping.transpose(new, back)
    )


@implements(np.swapaxes)
def swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    order = list(range(a.ndim))
    first, second = axis_of(axis1, a.ndim), axis_of(axis2, a.ndim)
    order[first], order[second] = second, first
    return transpose(a, order)


@implements(np.matrix_transpose)
def matrix_transpose(x: Any) -> Any:
    return swapaxes(x, -1, -2)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    sources, targets = axes_of(source, a.ndim), axes_of(destination, a.ndim)
    require(len(sources) - len(targets), "==", "moveaxis needs one destination for each source")
    rest = (axis for axis in range(a.ndim) if axis not in sources)
    placed = dict(zip(targets, sources, strict=True))
    return transpose(a, [placed[axis] if axis in placed else next(rest) for axis in range(a.ndim)])


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Any:
    x = lift(a)
    rank = x.ndim + (len(axis) if hasattr(axis, "__len__") else 1)
    axes, sizes = axes_of(axis, rank), iter(x.shape)
    return reshape(x, [1 if at in axes else next(sizes) for at in range(rank)])


@implements(np.squeeze)
def squeeze(a: Any, axis: Any = None) -> Any:
    x = lift(a)
    shape = x.value.shape
    if axis is None:
        axis = [at for at, size in enumerate(shape) if size == 1]
        for size in (size for size in shape if not isinstance(size, int)):
            gap = dims.maximum(size - 1, 1 - size)
            require(gap - 1, ">=", "a size that varies is 1, so say which axes to squeeze")
    axes = axes_of(axis, x.ndim)
    for at in axes:
        require(shape[at] - 1, "==", f"cannot squeeze axis {at}, of size ", shape[at])
    return reshape(x, [as_size(size) for at, size in enumerate(shape) if at not in axes])


def _at_least(rank: int) -> Any:
    def at_least(a: Any) -> Any:
        x = lift(a)
        return expand_dims(x, range(rank - x.ndim)) if x.ndim < rank else x

    return at_least


implements(np.atleast_1d)(_at_least(1))
implements(np.atleast_2d)(_at_least(2))


@implements(np.atleast_3d)
def atleast_3d(a: Any) -> Any:
    x = _at_least(2)(a)
    return x if x.ndim > 2 else x[..., None]


def checked_shape(shape: Any) -> dims.Shape:
    sizes = as_shape(shape)
    for size in sizes:
        require(size, ">=", "a size cannot be negative, but got ", size)
    return sizes


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Any:
    sizes = checked_shape(shape)
    return lift(array).view_by(lambda whole: stretch(whole, sizes), None)


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> Any:
    shape = shaping.broadcast([lift(item).value for item in args])[0].shape
    return tuple(broadcast_to(item, [as_size(size) for size in shape]) for item in args)


def full(shape: Any, value: Any, dtype: Any = None) -> Tracer:
    filling = lift(value).value if dtype is None else convert(value, supported(dtype))
    array = Tracer(stretch(filling, checked_shape(shape)))
    array.is_scalar = False
    return array


def arange(start: Any, stop: Any, step: int) -> Any:
    first, last = as_dim(start), as_dim(stop)
    count = dims.ceildiv(dims.maximum((last - first) * (1 if step > 0 else -1), 0), abs(step))
    positions = Tracer(iota(count))
    return positions if (first, step) == (0, 1) else positions * step + as_size(first)


@implements(np.full_like)
def full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Tracer:
    x = lift(a)
    return full(
        x.shape if shape is None else shape, fill_value, x.dtype if dtype is None else dtype
    )


@implements(np.zeros_like, np.empty_like)
def zeros_like(a: Any, dtype: Any = None, *, shape: Any = None) -> Tracer:
    return full_like(a, 0, dtype, shape=shape)


@implements(np.ones_like)
def ones_like(a: Any, dtype: Any = None, *, shape: Any = None) -> Tracer:
    return full_like(a, 1, dtype, shape=shape)


@implements(np.concatenate)
def concatenate(arrays: Sequence[Any], axis: Any = 0, *, dtype: Any = None) -> Any:
    pieces = [(lift(item) if axis is not None else ravel(item)).value for item in arrays]
    at = axis_of(axis or 0, len(pieces[0].shape))
    kind = supported(np.result_type(*(piece.dtype for piece in pieces)) if dtype is None else dtype)
    model = max((piece.shape for piece in pieces), key=lambda s: sum(isinstance(d, int) for d in s))
    fitted = [
        conform(
            piece, (*model[:at], *piece.shape[at : at + 1], *model[at + 1 :]), "each array to join"
        )
        for piece in pieces
    ]
    return Tracer(emit("concat", [cast(piece, kind) for piece in fitted], axis=at))


@implements(np.stack)
def stack(arrays: Sequence[Any], axis: int = 0, *, dtype: Any = None) -> Any:
    return concatenate([expand_dims(item, axis) for item in arrays], axis, dtype=dtype)


@implements(np.hstack)
def hstack(tup: Sequence[Any]) -> Any:
    pieces = [_at_least(1)(item) for item in tup]
    return concatenate(pieces, min(pieces[0].ndim - 1, 1))


@implements(np.vstack)
def vstack(tup: Sequence[Any]) -> Any:
    return concatenate([_at_least(2)(item) for item in tup])


@implements(np.dstack)
def dstack(tup: Sequence[Any]) -> Any:
    return concatenate([atleast_3d(item) for item in tup], 2)


@implements(np.block)
def block(arrays: Any) -> Any:
    def depth_of(item: Any) -> int:
        return 1 + depth_of(item[0]) if isinstance(item, list) else 0

    def join(item: Any, depth: int) -> Any:
        if depth_of(item) != depth:
            raise refuse("the lists of np.block must all be nested to one depth")
        if depth == 0:
            return np.copy(lift(item))
        parts = [join(part, depth - 1) for part in item]
        return concatenate([*map(_at_least(max(depth, *(x.ndim for x in parts))), parts)], -depth)

    return join(arrays, depth_of(arrays))


def _between(x: Any, axis: int, start: Any, stop: Any, step: int = 1) -> Any:
    return x[(*[slice(None)] * axis, slice(start, stop, step))]


def _is_count(sections: Any) -> bool:
    return isinstance(sections, int | np.integer | np.ndarray) and not np.ndim(sections)


@implements(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    x, cuts = lift(ary), indices_or_sections
    at = axis_of(axis, x.ndim)
    if _is_count(cuts):
        require(int(cuts) - 1, ">=", "the number of sections must be at least 1")
        each, extra = (
            dims.floordiv(x.value.shape[at], int(cuts)),
            dims.mod(x.value.shape[at], int(cuts)),
        )
        cuts = [as_size(n * each + dims.minimum(extra, n)) for n in range(1, cuts)]
    return [_between(x, at, start, stop) for start, stop in pairwise([None, *cuts, None])]


@implements(np.split)
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    if not _is_count(indices_or_sections) or indices_or_sections < 1:
        return array_split(ary, indices_or_sections, axis)
    x, count = lift(ary), int(indices_or_sections)
    at = axis_of(axis, x.ndim)
    size, each = x.value.shape[at], dims.floordiv(x.value.shape[at], count)
    require(size - each * count, "==", "cannot split ", size, f" elements into {count} equal parts")
    shape = [*x.shape[:at], count, as_size(each), *x.shape[at + 1 :]]
    if isinstance(size, int):
        return array_split(x, count, at)
    sections = reshape(x, shape)
    return [sections[(*[slice(None)] * at, number)] for number in range(count)]


@implements(np.unstack)
def unstack(x: Any, *, axis: int = 0) -> tuple[Any, ...]:
    return tuple(moveaxis(x, axis, 0))


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    axes = axes_of(axis, m.ndim)
    return m[(*(slice(None, None, -1 if at in axes else 1) for at in range(m.ndim)), ...)]


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    require(n, ">=", "the order of np.diff cannot be negative")
    a = lift(a)
    if n and (prepend is not None or append is not None):
        edge = list(a.shape)
        edge[axis_of(axis, a.ndim)] = 1
        parts = [lift(each) for each in (prepend, a, append) if each is not None]
        a = concatenate([x if x.ndim else full(edge, x) for x in parts], axis)
    for _ in range(n):
        at = axis_of(axis, a.ndim)
        later, earlier = _between(a, at, 1, None), _between(a, at, None, -1)
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@implements(np.tile)
def tile(A: Any, reps: Any) -> Tracer:
    counts, value = checked_shape(reps), lift(A).value
    rank = max(len(counts), len(value.shape))
    pairs = list(
        zip(
            (1,) * (rank - len(counts)) + counts,
            (1,) * (rank - len(value.shape)) + value.shape,
            strict=True,
        )
    )
    spread = retype(value, [dim for _, size in pairs for dim in (1, size)])
    wide = stretch(spread, [dim for pair in pairs for dim in pair])
    return Tracer(retype(wide, [count * size for count, size in pairs]))


@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    x = lift(a) if axis is not None else ravel(a)
    at, shape = axis_of(axis or 0, x.ndim), x.value.shape
    if not is_traced(repeats) and np.size(repeats) != 1:
        require(shape[at] - len(repeats), "==", "repeat needs one count for each element")
        return np.take(x, np.repeat(np.arange(len(repeats)), repeats), at)
    if is_traced(repeats) and as_dim(lift(repeats).size) != 1:
        counts: Any = broadcast_to(lift(repeats).astype(np.int64), as_size(shape[at]))
        require(as_dim(np.min(counts, initial=0)), ">=", "a count cannot be negative")
        places = arange(0, np.sum(counts), 1)
        return np.take(x, np.searchsorted(np.cumsum(counts), places, "right"), at)
    (count,) = checked_shape(repeats)
    before, after = shape[: at + 1], shape[at + 1 :]
    wide = stretch(retype(x.value, (*before, 1, *after)), (*before, count, *after))
    return Tracer(retype(wide, (*shape[:at], shape[at] * count, *after)))


@implements(np.column_stack)
def column_stack(tup: Sequence[Any]) -> Any:
    return concatenate([x if x.ndim > 1 else x.reshape(x.size, 1) for x in map(lift, tup)], 1)


@implements(np.append)
def append(arr: Any, values: Any, axis: Any = None) -> Any:
    return concatenate([arr, values], axis)


@implements(np.meshgrid)
def meshgrid(*xi: Any, indexing: str = "xy") -> tuple[Any, ...]:
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    vectors = [ravel(x).value for x in xi]
    shape = tuple(vectors[axis].shape[0] for axis in axes)
    return tuple(Tracer(shaping.along(v, at, shape)) for v, at in zip(vectors, axes, strict=True))


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Any:
    lengths = checked_shape(window_shape)
    axes = range(x.ndim) if axis is None else [axis_of(at, x.ndim) for at in np.ravel(axis)]
    require(len(axes) - len(lengths), "==", "a window needs one length for each axis")

    def read(value: Value) -> Value:
        for at, length in zip(axes, lengths, strict=True):
            size, rank = value.shape[at], len(value.shape) + 1
            require(size - length, ">=", "a window of ", length, " does not fit an axis of ", size)
            shape = (*value.shape[:at], size - length + 1, length, *value.shape[at + 1 :])
            value = emit("unfold", [value], shape, axis=at, step=1, dilation=1)
            value = shaping.transpose(value, [*range(at + 1), *range(at + 2, rank), at + 1])
        return value

    return lift(x).view_by(read, None)


implements(np.hsplit)(
    lambda ary, indices_or_sections: split(ary, indices_or_sections, int(ary.ndim > 1))
)
implements(np.vsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections))
implements(np.dsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, 2))
implements(np.fliplr)(lambda m: flip(m, 1))
implements(np.flipud)(lambda m: flip(m, 0))
