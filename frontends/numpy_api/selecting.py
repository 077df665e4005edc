"""Functions that pick elements by position."""

import operator
from typing import Any

import numpy as np

from ...scheduler.ir import dims
from ...scheduler.ir.dims import Dim
from ...scheduler.ir.program import INDEX
from ..capture.builder import emit, refuse, require
from ..capture.const_eval import host_count
from ..capture.shaping import along, broadcast, iota, piece, stretch
from ..capture.tracer import Size, Tracer, as_dim, as_size, lift
from .arranging import checked_shape, concatenate, full, moveaxis, ravel
from .checks import checked
from .registry import axis_of, implements
from .subscripts import as_indices
from .ufuncs import promoted


def _count_up(length: Dim) -> Any:
    return Tracer(iota(length))


@implements(np.take)
def take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Any:
    x = lift(a) if axis is not None else ravel(a)
    at = axis_of(axis or 0, x.ndim)
    if mode == "raise" and isinstance(indices, int | np.integer):
        return Tracer(x[(*[slice(None)] * at, indices)].value)
    given = lift(indices)
    is_unchecked = mode != "raise" and given.dtype.kind == "u"
    chosen: Any = given.astype(INDEX) if is_unchecked else Tracer(as_indices(given.value))
    if mode not in ("raise", "wrap", "clip"):
        raise refuse(f"np.take has no mode {mode!r}")
    if mode != "raise":
        chosen = chosen % x.shape[at] if mode == "wrap" else np.clip(chosen, 0, x.shape[at] - 1)
    return x[(*[slice(None)] * at, chosen)]


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Tracer:
    table = (lift(arr) if axis is not None else ravel(arr)).value
    chosen = as_indices(lift(indices).value)
    at = axis_of(axis or 0, len(table.shape))
    require(
        len(table.shape) - len(chosen.shape), "==", "the indices need as many axes as the array"
    )
    outline = emit("splat", (), (*table.shape[:at], 1, *table.shape[at + 1 :]), value=np.array(0))
    chosen = broadcast([chosen, outline])[0]
    table = stretch(table, (*chosen.shape[:at], table.shape[at], *chosen.shape[at + 1 :]))
    axes = tuple(-1 if axis == at else axis for axis in range(len(table.shape)))
    return Tracer(emit("gather", [table, chosen], axes=axes))


@implements(np.flatnonzero)
def flatnonzero(a: Any) -> Any:
    """The length of the result depends on the data, so a call waits for it."""
    is_zero = ~ravel(a).astype(bool)
    count = host_count(np.sum(~is_zero).value)
    return Tracer(piece(lift(np.argsort(is_zero)).value, 0, 0, count))


@implements(np.nonzero)
def nonzero(a: Any) -> tuple[Any, ...]:
    flat, found = flatnonzero(a), []
    for size in reversed(lift(a).shape[1:]):
        flat, rest = divmod(flat, size)
        found.append(rest)
    return (flat, *reversed(found))


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    a = lift(a)
    if axis is None:
        return roll(ravel(a), shift, 0).reshape(a.shape)
    shifts = list(shift) if isinstance(shift, list | tuple) or lift(shift).ndim else [shift]
    axes = [axis_of(at, a.ndim) for at in np.ravel(axis)]
    if 1 not in (len(shifts), len(axes)) and len(shifts) != len(axes):
        raise refuse("np.roll needs one shift for each axis")
    for number in range(max(len(shifts), len(axes))):
        a = _roll_along(a, shifts[number % len(shifts)], axes[number % len(axes)])
    return a


def _roll_along(x: Any, shift: Any, axis: int) -> Any:
    size = x.value.shape[axis]
    if isinstance(shift, Size) or (isinstance(shift, int | np.integer) and abs(int(shift)) < 2**62):
        moved = dims.maximum(dims.minimum(dims.mod(as_dim(shift), size), size), 0)
        pieces = piece(x.value, axis, size - moved, moved), piece(x.value, axis, 0, size - moved)
        return concatenate(list(map(Tracer, pieces)), axis)
    # So that the difference cannot overflow.
    steps = np.remainder(lift(shift).astype(INDEX), x.shape[axis])
    return take(x, _count_up(size) - steps, axis, mode="wrap")


@implements(np.diagonal)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    x, offset = moveaxis(a, (axis1, axis2), (-2, -1)), operator.index(offset)
    rows, columns = x.value.shape[-2:]
    top, left = max(-offset, 0), max(offset, 0)
    steps = _count_up(dims.maximum(dims.minimum(rows - top, columns - left), 0))
    return x.view_by(lambda whole: Tracer(whole)[..., steps + top, steps + left].value, None)


@implements(np.trace)
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    return np.sum(diagonal(a, offset, axis1, axis2), -1)


def _triangle(keep: Any) -> Any:
    def triangle(m: Any, k: Any = 0) -> Any:
        x = lift(m)
        shape = (x.value.shape * 2)[-2:]
        row, column = (Tracer(along(iota(shape[axis]), axis, shape)) for axis in (0, 1))
        return np.where(keep(column - row, k), x, np.zeros((), x.dtype))

    return triangle


implements(np.tril)(_triangle(np.less_equal))
implements(np.triu)(_triangle(np.greater_equal))


def _pairs(given: Any, rank: int) -> Any:
    """`given` as a (before, after) pair for each axis."""

    def rows(item: Any) -> list[Any]:
        listed = isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim)
        return list(item) if listed else [item]

    nested = any(isinstance(item, list | tuple | np.ndarray) for item in rows(given))
    table = [rows(item) for item in rows(given)] if nested else [rows(given)]
    if len(table) not in (1, rank) or any(len(row) not in (1, 2) for row in table):
        raise refuse(f"{given!r} does not give a before and an after for each of {rank} axes")
    return [(row[0], row[-1]) for row in table] * (rank if len(table) == 1 else 1)


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    x: Any = Tracer(lift(array).value)
    fillings = _pairs(constant_values, x.ndim)
    for axis, widths in enumerate(_pairs(pad_width, x.ndim)):
        before, after = checked_shape(widths)
        if before == after == 0:
            continue
        if mode == "constant":
            sides = [
                full((*x.shape[:axis], as_size(width), *x.shape[axis + 1 :]), filling, x.dtype)
                for width, filling in zip((before, after), fillings[axis], strict=True)
            ]
            x = concatenate([sides[0], x, sides[1]], axis)
            continue
        if mode not in ("reflect", "symmetric", "edge", "wrap"):
            raise refuse(f"np.pad with mode {mode!r} is not supported on traced values")
        ends = _count_up(before) - as_size(before), _count_up(after) + x.shape[axis]
        first, last = (_beyond(x, axis, positions, mode) for positions in ends)
        x = concatenate([first, x, last], axis)
    return x


def _beyond(x: Any, axis: int, positions: Any, mode: str) -> Any:
    """What padding puts at `positions`, which are outside the axis."""
    if mode in ("reflect", "symmetric"):
        period = 2 * x.shape[axis] - (2 if mode == "reflect" else 0)
        positions = positions % period
        positions = np.minimum(positions, period - positions - (mode == "symmetric"))
    return take(x, positions, axis, mode="wrap" if mode == "wrap" else "clip")


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    require(len(condlist) - len(choicelist), "==", "select needs one choice for each condition")
    result: Any = full(np.shape(default), default, promoted([*choicelist, default]))
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = np.where(condition, choice, result)
    return result


@implements(np.choose)
def choose(a: Any, choices: Any) -> Any:
    numbers, options = lift(a), list(choices)
    if numbers.dtype.kind == "f":
        raise refuse(f"np.choose takes integers or booleans, but got {numbers.dtype}")
    last = options.pop()
    result = select([np.equal(numbers, number) for number in range(len(options))], options, last)
    is_outside = np.less(numbers, 0) | np.greater(numbers, len(options))
    return checked(result, is_outside, "a choice is out of range")


@implements(np.diag)
def diag(v: Any, k: int = 0) -> Any:
    k = operator.index(k)
    if v.ndim not in (1, 2):
        raise refuse(f"np.diag takes a vector or a matrix, but got {v!r}")
    if v.ndim == 2:
        return diagonal(v, k)
    result, steps = full([v.shape[0] + abs(k)] * 2, 0, v.dtype), _count_up(v.value.shape[0])
    result[steps + max(-k, 0), steps + max(k, 0)] = v
    return result


@implements(np.diagflat)
def diagflat(v: Any, k: int = 0) -> Any:
    return diag(ravel(v), k)


@implements(np.argwhere)
def argwhere(a: Any) -> Any:
    return np.stack(nonzero(a), 1)[:, : a.ndim]
