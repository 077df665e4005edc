"""Operators that read or write elements by position."""

from typing import Any

import numpy as np

from ....scheduler.ir.elementwise import identity
from ...capture.tracer import Tracer, lift
from ...numpy_api.arranging import full
from ...numpy_api.registry import axis_of
from ...onnx_import.node import along, not_negative
from ...onnx_import.operators.indexing import element_key
from .table import aten

_COMBINERS: dict[str, np.ufunc] = {
    **dict.fromkeys(("sum", "add", "mean"), np.add),
    **dict.fromkeys(("prod", "multiply"), np.multiply),
    "amax": np.maximum,
    "amin": np.minimum,
}


@aten("embedding", widens=False)
def embedding(weight: Any, indices: Any, *for_gradients: Any, **more: Any) -> Any:
    return np.take(weight, not_negative(indices), 0)


@aten("scatter_reduce.two", "scatter.reduce", "scatter.value_reduce")
@aten("scatter.src")
def scatter(
    x: Any, dim: int, index: Any, src: Any, reduce: str | None = None, include_self: bool = True
) -> Any:
    """`src` may be larger than `index`, or a number."""
    if index.value.tensor.size == 0:
        return x
    result: Any = Tracer(x.reshape(x.shape or 1).value)
    index, src = not_negative(index.reshape(index.shape or 1)), lift(src).astype(x.dtype)
    key, updates = element_key(index, dim), src[tuple(map(slice, index.shape[: src.ndim]))]
    if reduce is None:
        result[key] = updates
        return result.reshape(x.shape)
    combine = _COMBINERS[reduce]
    if not include_self:
        result[key] = identity(combine.__name__, x.dtype)
    combine.at(result, key, updates)
    if reduce == "mean":
        counts: Any = full(result.shape, int(include_self), np.int64)
        np.add.at(counts, key, 1)
        counts = np.maximum(counts, 1)
        result = result / counts.astype(x.dtype) if x.dtype.kind == "f" else result // counts
    return result.astype(x.dtype).reshape(x.shape)


@aten("scatter_add")
def scatter_add(x: Any, dim: int, index: Any, src: Any) -> Any:
    return scatter(x, dim, index, src, "sum")


@aten("index_reduce")
def index_reduce(
    x: Any, dim: int, index: Any, source: Any, reduce: str, include_self: bool = True
) -> Any:
    rank = max(x.ndim, 1)
    indices = np.broadcast_to(along(index, axis_of(dim, rank), rank), source.shape or (1,))
    return scatter(x, dim, indices, source, reduce, include_self)
