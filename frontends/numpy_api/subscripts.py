"""Reading and writing `x[...]`: slices are views, and integer arrays gather and scatter."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...scheduler.ir import dims
from ...scheduler.ir.dims import Dim
from ...scheduler.ir.elementwise import BOOL_REDUCERS, REDUCERS
from ...scheduler.ir.program import BOOL, INDEX, Value
from ..capture.builder import emit, no_contents, refuse, require
from ..capture.shaping import broadcast, cast, conform, retype, span, splat, stretch
from ..capture.traced import HANDLERS
from ..capture.tracer import Size, Tracer, as_dim, is_traced, lift
from .checks import narrowed
from .registry import implements
from .ufuncs import convert, promoted


def as_indices(value: Value) -> Value:
    if value.dtype.kind == "f" and value.tensor.size != 0:
        raise refuse(f"indices must be integers or booleans, but got {value.dtype}")
    if value.dtype == np.uint64:  # So that a huge one is out of range, and not negative.
        value = emit("minimum", [value, splat(value.shape, 2**63 - 1, value.dtype)])
    return cast(value, INDEX)


def _is_integer(item: Any) -> bool:
    return isinstance(item, int | np.integer | Size) and not isinstance(item, bool)


def _expand(x: Tracer, key: Any) -> tuple[list[Any], bool]:
    """A slice, integer, None or index array for each axis, and whether `...` parts two indices."""
    items: list[Any] = []
    masks: list[tuple[int, Value]] = []
    for item in key if isinstance(key, tuple) else (key,):
        if item is None or item is ... or isinstance(item, slice) or _is_integer(item):
            items.append(item)
        elif (index := lift(item)).dtype != BOOL:
            items.append(Tracer(as_indices(index.value)))
        elif not index.ndim:
            raise refuse(
                "a single boolean is not supported as an index; use `np.where` or `tl.cond`"
            )
        else:
            masks.append((len(items), index.value))
            positions = HANDLERS[np.nonzero](index) if is_traced(item) else np.nonzero(item)
            items += map(lift, positions)
    dots = [at for at, item in enumerate(items) if item is ...] or [len(items)]
    spare = x.ndim - sum(item is not None and item is not ... for item in items)
    if len(dots) > 1 or spare < 0:
        raise refuse(f"too many indices, or more than one `...`, for an array of {x.ndim} axes")
    for at, mask in masks:
        axis = sum(item is not None and item is not ... for item in items[:at]) + spare * (
            at > dots[0]
        )
        conform(mask, x.value.shape[axis : axis + len(mask.shape)], "a boolean index")
    sides = items[: dots[0]], items[dots[0] + 1 :]
    parted = all(any(isinstance(i, Tracer) or _is_integer(i) for i in side) for side in sides)
    return [*sides[0], *[slice(None)] * spare, *sides[1]], parted


@dataclass
class _Window:
    """The part of a subscript that is a view."""

    attrs: dict[str, Any]
    cut: list[Dim]
    shape: list[Dim]
    """`cut`, with the new axes that None adds."""

    def read(self, whole: Value) -> Value:
        return retype(emit("slice", [whole], self.cut, **self.attrs), self.shape)

    def write(self, whole: Value, part: Value) -> Value:
        return emit("update", [whole, retype(part, self.cut)], **self.attrs)


def _window(x: Tracer, items: list[Any]) -> _Window:
    starts, steps, dropped, cut = [], [], [], []
    shape: list[Dim] = []
    sizes = iter(enumerate(x.value.shape))
    for item in items:
        if item is None:
            shape.append(1)
            continue
        axis, size = next(sizes)
        step: Dim = 1
        if _is_integer(item):
            given = as_dim(item)
            start = given + size * dims.minimum(dims.maximum(-given, 0), 1)
            problem = ["index ", given, f" is out of range for axis {axis}, of size ", size]
            require(start, ">=", *problem)
            require(size - 1 - start, ">=", *problem)
            dropped.append(axis)
        else:
            item = item if isinstance(item, slice) else slice(None)
            step = 1 if item.step is None else as_dim(item.step)
            if not isinstance(step, int) or not step:
                raise refuse("the step of a slice must be a fixed number other than 0")
            first, last = (None if end is None else as_dim(end) for end in (item.start, item.stop))
            start, length = span(size, first, last, step)
            cut.append(length)
            shape.append(length)
            step = 1 if length in (0, 1) else max(min(step, 2**40), -(2**40))
        starts.append(start)
        steps.append(step)
    attrs = {"starts": tuple(starts), "steps": tuple(steps)}
    return _Window(attrs | ({"dropped": tuple(dropped)} if dropped else {}), cut, shape)


def _lookup(
    shape: list[Dim], items: list[Any], parted: bool
) -> tuple[list[Value], tuple[int, ...]]:
    """The index operands and `axes` of a gather from, or a scatter into, a window of `shape`."""
    # To NumPy, an integer beside an array is an index array too, when it decides where axes go.
    advanced = [
        at for at, item in enumerate(items) if isinstance(item, Tracer) or _is_integer(item)
    ]
    together = not parted and advanced[-1] - advanced[0] == len(advanced) - 1
    first = advanced[0] if together else 0
    kept = [item for item in items if not _is_integer(item)]
    indices = broadcast([item.value for item in kept if isinstance(item, Tracer)])
    rest = [size for size, item in zip(shape, kept, strict=True) if not isinstance(item, Tracer)]
    middle, after = indices[0].shape, rest[first:]
    full = (*rest[:first], *middle, *after)
    positions = iter([*range(first), *range(first + len(middle), len(full))])
    axes = tuple(-1 if isinstance(item, Tracer) else next(positions) for item in kept)
    return [stretch(retype(index, (*middle, *[1] * len(after))), full) for index in indices], axes


@implements(operator.getitem)
def getitem(x: Tracer, key: Any) -> Tracer:
    has_dots = any(item is ... for item in (key if isinstance(key, tuple) else (key,)))
    items, parted = _expand(x, key)
    window = _window(x, items)
    if any(isinstance(item, Tracer) for item in items):
        indices, axes = _lookup(window.shape, items, parted)
        found = emit("gather", [window.read(x.value), *indices], axes=axes)
        # Untraced, a loop counter is a Python int, and indexing with that gives a view.
        by_number = all(item.ndim == 0 for item in items if isinstance(item, Tracer))
        result = x.view_or_copy(found, key) if by_number and found.shape else Tracer(found)
    elif window.shape or has_dots:
        result = x.view_by(window.read, window.write)
    else:
        result = Tracer(emit("clone", [window.read(x.value)]))
    result.is_scalar = not has_dots
    return result


def _fit(value: Value, shape: Any) -> Value:
    extra = max(len(value.shape) - len(shape), 0)
    return stretch(
        retype(value, value.shape[extra:]) if set(value.shape[:extra]) == {1} else value, shape
    )


@implements(operator.setitem)
def setitem(x: Tracer, key: Any, item: Any, combine: str | None = None) -> None:
    value = convert(item, x.dtype)
    if combine is None:
        x.take_back(key, item)
    if combine is None and isinstance(key, Tracer) and key.dtype == BOOL and not value.shape:
        mask = conform(key.value, x.value.shape[: key.ndim], "a boolean index")
        wide = retype(mask, (*mask.shape, *[1] * (x.ndim - key.ndim)))
        x.assign(emit("where", broadcast([wide, value, x.value])))
        return
    items, parted = _expand(x, key)
    window = _window(x, items)
    if any(isinstance(item, Tracer) for item in items):
        indices, axes = _lookup(window.shape, items, parted)
        operands = [window.read(x.value), _fit(value, indices[0].shape), *indices]
        part = emit("scatter", operands, axes=axes, **({"combine": combine} if combine else {}))
    else:
        part = _fit(value, window.shape)
        part = emit(combine, [window.read(x.value), part]) if combine else part
    x.assign(window.write(x.value, part))


@implements("at")
def ufunc_at(ufunc: np.ufunc, x: Any, key: Any, item: Any = None) -> None:
    if ufunc is np.subtract:
        return ufunc_at(np.add, x, key, -lift(item).astype(promoted([x, item])))
    if ufunc.__name__ not in REDUCERS:
        raise refuse("`at` works with add, subtract, multiply, maximum and minimum")
    if not isinstance(x, Tracer):
        raise no_contents("`at` works on a traced array, not a plain one; make it with `tl.full`")
    combine, wide = ufunc.__name__, promoted([x, item])
    # NumPy works in the wider dtype, and casts back after each element.
    if wide.kind != x.dtype.kind and (wide.kind == "f" or x.dtype == BOOL):
        raise refuse(f"`at` would go through {wide} to update {x.dtype}; use `.astype`")
    if x.dtype.kind in "iu" and ufunc in (np.maximum, np.minimum):
        item = narrowed(lift(item), x.dtype, "a value for `at`")
    setitem(x, key, item, BOOL_REDUCERS[combine] if x.dtype == BOOL else combine)
