"""Reductions, running totals and sorting."""

from functools import partial, wraps
from typing import Any

import numpy as np

from ...scheduler.ir import dims
from ...scheduler.ir.elementwise import BOOL_REDUCERS, identity
from ...scheduler.ir.program import BOOL, DType
from ..capture.builder import emit, refuse, require, supported
from ..capture.shaping import along, cast, iota, retype, splat, stretch
from ..capture.tracer import Tracer, as_shape, as_size, lift
from .registry import axes_of, axis_of, implements


def _reduce(
    x: Tracer, combine: str, axis: Any, keepdims: bool, dtype: DType, where: Any = True
) -> Any:
    axes = tuple(sorted(axes_of(axis, x.ndim)))
    inner = np.dtype(np.float32) if dtype == np.float16 else dtype
    if dtype == BOOL:
        combine = BOOL_REDUCERS[combine]
    terms = cast(cast(x.value, dtype), inner)
    if where is not True:
        mask = stretch(cast(lift(where).value, BOOL), terms.shape)
        terms = emit("where", [mask, terms, splat(terms.shape, identity(combine, inner), inner)])
    result = cast(emit("reduce", [terms], axes=axes, combine=combine), dtype)
    kept = [size for at, size in enumerate(result.shape) if keepdims or at not in axes]
    return Tracer(retype(result, kept))


def _total_dtype(x: Tracer, dtype: Any) -> DType:
    return supported(np.zeros(0, x.dtype).sum().dtype if dtype is None else dtype)


def _count(x: Tracer, axis: Any, keepdims: bool, where: Any) -> Any:
    if where is not True:
        return np.count_nonzero(np.broadcast_to(lift(where), x.shape), axis, keepdims=keepdims)
    return as_size(dims.product(x.value.shape[at] for at in axes_of(axis, x.ndim)))


def _total(combine: str) -> Any:
    def total(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        *,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        x = lift(a)
        result = _reduce(x, combine, axis, keepdims, _total_dtype(x, dtype), where)
        return (
            result if initial is None else getattr(np, combine)(result, result.dtype.type(initial))
        )

    return total


def _extreme(combine: str) -> Any:
    def extreme(
        a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        x = lift(a)
        if initial is None:
            if where is not True:
                raise refuse(f"the {combine} with `where=` needs `initial=` too")
            for at in axes_of(axis, x.ndim):
                require(x.value.shape[at] - 1, ">=", f"cannot take the {combine} of an empty axis")
        result = _reduce(x, combine, axis, keepdims, x.dtype, where)
        return result if initial is None else getattr(np, combine)(result, x.dtype.type(initial))

    return extreme


def _logical(combine: str) -> Any:
    def logical(a: Any, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Any:
        return _reduce(lift(a), combine, axis, keepdims, BOOL, where)

    return logical


def _position(function: Any) -> Any:
    def position(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        x: Any = lift(a)
        if axis is None:
            found = position(x.reshape(-1), 0)
            return found.reshape((1,) * x.ndim) if keepdims else found
        at, shape = axis_of(axis, x.ndim), x.value.shape
        # If there is a NaN the extreme is NaN and equals nothing, so the first NaN is found.
        hit = (x == function(x, at, keepdims=True)) | (x != x)
        positions = Tracer(along(iota(shape[at]), at, shape))
        return np.min(np.where(hit, positions, 2**62), at, keepdims=keepdims)

    return position


def _running(combine: str) -> Any:
    def running(a: Any, axis: Any = None, dtype: Any = None) -> Tracer:
        x = lift(a) if axis is not None else lift(a).reshape(-1)
        value, at = cast(x.value, _total_dtype(x, dtype)), axis_of(axis or 0, x.ndim)
        step = BOOL_REDUCERS[combine] if value.dtype == BOOL else combine
        return Tracer(emit("accumulate", [value], axis=at, combine=step))

    return running


def _running_extreme(combine: str, dtype: DType | None = None) -> Any:
    def running(array: Any, axis: Any = 0) -> Tracer:
        x = lift(array)
        value = cast(x.value, x.dtype if dtype is None else dtype)
        return Tracer(emit("accumulate", [value], axis=axis_of(axis, x.ndim), combine=combine))

    return running


def _cumulative(running: Any, neutral: int) -> Any:
    def cumulative(
        x: Any, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
    ) -> Any:
        if axis is None and x.ndim > 1:
            raise refuse("with more than one axis, this needs an `axis`")
        totals = running(np.atleast_1d(x), axis or 0, dtype)
        widths = [(int(at == axis_of(axis or 0, totals.ndim)), 0) for at in range(totals.ndim)]
        return np.pad(totals, widths, constant_values=neutral) if include_initial else totals

    return cumulative


implements(np.cumulative_sum)(_cumulative(np.cumsum, 0))
implements(np.cumulative_prod)(_cumulative(np.cumprod, 1))
implements(np.maximum.accumulate)(_running_extreme("maximum"))
implements(np.minimum.accumulate)(_running_extreme("minimum"))
implements(np.logical_or.accumulate)(_running_extreme("maximum", BOOL))
implements(np.logical_and.accumulate)(_running_extreme("minimum", BOOL))
implements(np.sum)(_total("add"))
implements(np.prod)(_total("multiply"))
implements(np.max, np.amax)(_extreme("maximum"))
implements(np.min, np.amin)(_extreme("minimum"))
implements(np.any)(_logical("maximum"))
implements(np.all)(_logical("minimum"))
implements(np.argmax)(_position(np.max))
implements(np.argmin)(_position(np.min))
implements(np.cumsum)(_running("add"))
implements(np.cumprod)(_running("multiply"))


def _mean_dtypes(x: Tracer, dtype: Any) -> tuple[DType, DType]:
    """The dtype that a mean is computed in, and that of its result."""
    result = supported(dtype or (x.dtype if x.dtype.kind == "f" else np.float64))
    return np.dtype(np.float32) if result == np.float16 else result, result


@implements(np.mean)
def mean(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Any:
    x = lift(a)
    inner, result = _mean_dtypes(x, dtype)
    count = _count(x, axis, keepdims, where)
    total = _reduce(x, "add", axis, keepdims, inner if dtype is None else result, where)
    return (total.astype(inner) / count).astype(result)


@implements(np.var)
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
    where: Any = True,
    correction: Any = None,
) -> Any:
    x = lift(a)
    inner, result = _mean_dtypes(x, dtype)
    centred = x.astype(inner) - mean(x, axis, inner, keepdims=True, where=where)
    count = _count(x, axis, keepdims, where)
    freedom = np.maximum(count - (ddof if correction is None else correction), 0).astype(inner)
    squares = np.sum(centred * centred, axis, keepdims=keepdims, where=where)
    return (squares / freedom).astype(result)


@implements(np.std)
@wraps(var, assigned=())
def std(*args: Any, **options: Any) -> Any:
    return np.sqrt(var(*args, **options))


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.sum(lift(a).astype(bool), axis, keepdims=keepdims)


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = abs(x if x.dtype.kind == "f" else x.astype(np.float64))
    of_vectors = len(axes_of(axis, x.ndim)) == 1
    if ord is None or ord == (2 if of_vectors else "fro"):
        return np.sqrt(np.sum(x * x, axis, keepdims=keepdims))
    if not of_vectors or isinstance(ord, str):
        raise refuse(f"np.linalg.norm with ord={ord!r} is supported along one axis only")
    if abs(ord) == np.inf:
        extreme = partial(np.max, initial=0) if ord > 0 else np.min
        return extreme(x, axis, keepdims=keepdims)
    terms = (x != 0).astype(x.dtype) if ord == 0 else x**ord
    total = np.sum(terms, axis, keepdims=keepdims)
    return total if ord in (0, 1) else total ** (1 / ord)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    if axis is not None:
        return norm(x, None if ord == 2 else ord, axis, keepdims)
    return norm(x.reshape(-1), ord).reshape((1,) * x.ndim * keepdims)


@implements(np.argsort)
def argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Tracer:
    """Always stable."""
    x = lift(a) if axis is not None else lift(a).reshape(-1)
    return Tracer(emit("argsort", [x.value], axis=axis_of(axis or 0, x.ndim)))


@implements(np.sort)
def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    x = lift(a) if axis is not None else lift(a).reshape(-1)
    return Tracer(emit("sort", [x.value], axis=axis_of(axis or 0, x.ndim)))


def _partitioning(order: Any) -> Any:
    """A sorted array is partitioned at every position."""

    def partition(a: Any, kth: Any, axis: Any = -1) -> Any:
        result = order(a, axis)
        size = result.value.shape[axis_of(axis or 0, result.ndim)]
        for k in as_shape(kth):
            spare = dims.minimum(size - 1 - k, size + k) * dims.minimum(result.value.tensor.size, 1)
            require(spare, ">=", "kth ", k, " is out of bounds for an axis of size ", size)
        return result

    return partition


implements(np.partition)(_partitioning(sort))
implements(np.argpartition)(_partitioning(argsort))
