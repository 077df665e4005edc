"""NumPy's rules for shapes, on IR values whose sizes may be symbolic."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...scheduler.ir import dims
from ...scheduler.ir.dims import Dim, Shape, maximum, minimum
from ...scheduler.ir.program import BFLOAT16, Array, DType, Value
from ...support.parameter_files import is_parameter
from .builder import current, emit, name_size, refuse, require, show

MAX_COMPLEXITY = 16


def _short(size: Dim) -> Dim:
    """Slicing and broadcasting repeat a size, so unnamed it would grow exponentially with depth."""
    return name_size(size) if dims.complexity(size) > MAX_COMPLEXITY else size


def constant(array: Any) -> Value:
    """An array of ml_dtypes' bfloat16 counts as float32."""
    array = np.asarray(array)
    is_float = array.dtype.kind == "f"
    if is_bfloat16 := array.dtype.kind == "V" and array.dtype.name == "bfloat16":
        array = array.view(BFLOAT16)
    # Integers often decide sizes, and passes look at their range.
    if (is_float or is_bfloat16) and is_parameter(array) and array.size and array.dtype.isnative:
        value = parameter(array)
    else:
        value = emit("constant", value=current().snapshot(array))
    return emit("from_bfloat16", [value]) if is_bfloat16 else value


def parameter(array: Array) -> Value:
    if array.size > 1:
        return emit("constant", value=array)
    # A constant of one element would become part of a kernel's code.
    twice = emit("constant", value=np.broadcast_to(array.reshape(1), 2))
    return retype(piece(twice, 0, 0, 1), array.shape)


def splat(shape: Sequence[Dim], number: Any, dtype: DType) -> Value:
    return emit("splat", (), shape, value=np.array(number, dtype))


def iota(length: Dim) -> Value:
    return emit("iota", (), (length,))


def cast(value: Value, dtype: DType) -> Value:
    return value if value.dtype == dtype else emit("cast", [value], (), dtype)


def retype(value: Value, shape: Sequence[Dim]) -> Value:
    """A reshape that is known, or has been required, to keep the number of elements."""
    return value if value.shape == tuple(shape) else emit("reshape", [value], shape)


def reshape(value: Value, shape: Sequence[Dim]) -> Value:
    """A size of -1 takes what the others leave."""
    sizes, size = list(shape), value.tensor.size
    problem = ["cannot reshape ", *show(value.shape), " to ", *show(shape)]
    if sizes.count(-1) > 1:
        raise refuse("only one size of a reshape can be -1")
    for dim in sizes:
        require(0 if dim == -1 else dim, ">=", *problem)
    if -1 in sizes:
        others = dims.product(dim for dim in sizes if dim != -1)
        exact = dims.divide_exactly(size, others)
        if exact is None:
            require(others - 1, ">=", *problem)
        sizes[sizes.index(-1)] = dims.floordiv(size, others) if exact is None else exact
    require(size - dims.product(sizes), "==", *problem)
    return retype(value, sizes)


def conform(value: Value, shape: Sequence[Dim], what: str) -> Value:
    """`value`, which must turn out to have exactly `shape`."""
    problem = [f"{what} must have shape ", *show(shape), ", but has ", *show(value.shape)]
    require(len(shape) - len(value.shape), "==", *problem)
    for have, want in zip(value.shape, shape, strict=True):
        require(have - want, "==", *problem)
    # The sizes are equal, which only a broadcast can express without moving between axes.
    return value if value.shape == tuple(shape) else emit("broadcast", [value], shape)


def transpose(value: Value, axes: Sequence[int]) -> Value:
    return emit("transpose", [value], axes=tuple(axes))


def _common(left: Dim, right: Dim) -> Dim:
    if left == 1 or (isinstance(right, int) and right != 1) or dims.one_together(left, right):
        return right
    if right in (1, left) or isinstance(left, int) or dims.one_together(right, left):
        return left
    # Whichever is not 1. That is the larger, unless the other is 0.
    return _short(maximum(left, right) * minimum(minimum(left, right), 1))


def broadcast(values: Sequence[Value], keep: int = 0) -> list[Value]:
    """`values`, stretched to one shape but for their last `keep` axes."""
    shapes = [value.shape[: len(value.shape) - keep] for value in values]
    common: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(common) - len(shape)):
            common[axis] = _common(common[axis], size)
    listed = [part for value in values for part in (" and ", *show(value.shape))][1:]
    problem = ["cannot broadcast shapes ", *listed, " together"]
    return [
        stretch(value, (*common, *value.shape[len(shape) :]), problem)
        for value, shape in zip(values, shapes, strict=True)
    ]


def stretch(value: Value, shape: Sequence[Dim], problem: Sequence[str | Dim] = ()) -> Value:
    if value.shape == tuple(shape):
        return value
    problem = problem or ["cannot broadcast shape ", *show(value.shape), " to ", *show(shape)]
    require(len(shape) - len(value.shape), ">=", *problem)
    value = retype(value, (1,) * (len(shape) - len(value.shape)) + value.shape)
    for have, want in zip(value.shape, shape, strict=True):
        require((have - 1) * (have - want), "==", *problem)
    return value if value.shape == tuple(shape) else emit("broadcast", [value], shape)


def along(value: Value, axis: int, shape: Shape) -> Value:
    """A vector, laid along one axis of `shape` and repeated along the others."""
    return stretch(retype(value, [size if a == axis else 1 for a, size in enumerate(shape)]), shape)


def span(size: Dim, start: Dim | None, stop: Dim | None, step: int) -> tuple[Dim, Dim]:
    """The first position and the length of a Python slice of `size` elements."""
    if start is None and stop is None and step == 1:
        return 0, size
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def counted(end: Dim | None, default: Dim) -> Dim:
        """From the front, and perhaps outside the axis."""
        if end is None:
            return default
        if isinstance(end, int) and abs(end) >= 2**62:
            return high if end > 0 else low
        return end + size * minimum(maximum(-end, 0), 1)

    first = counted(start, low if step > 0 else high)
    last = counted(stop, high if step > 0 else low)
    # With only the clamps that can matter, `x[1:]` and `x[:-1]` get lengths that look alike.
    lower, upper = (first, last) if step > 0 else (last, first)
    reach = maximum(minimum(upper, high) - maximum(lower, low), 0)
    return minimum(maximum(first, low), high), _short(dims.ceildiv(reach, abs(step)))


def piece(value: Value, axis: int, start: Dim, length: Dim, step: int = 1) -> Value:
    """A slice along one axis, which the caller has kept within bounds."""
    rank = len(value.shape)
    shape = (*value.shape[:axis], length, *value.shape[axis + 1 :])
    starts = tuple(start if a == axis else 0 for a in range(rank))
    steps = tuple(step if a == axis else 1 for a in range(rank))
    return emit("slice", [value], shape, starts=starts, steps=steps)
