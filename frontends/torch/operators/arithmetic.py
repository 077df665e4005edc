"""Arithmetic whose translation overflows, rounds otherwise, or is wrong at 0 or for a NaN."""

import math
from typing import Any

import numpy as np

from ...capture.tracer import Tracer, lift
from ...numpy_api.arranging import arange
from ...numpy_api.control import scan
from ...onnx_import.node import count_up, widened
from ...onnx_import.operators.elementwise import divide, divisor, softplus
from ...onnx_import.values import Rounded
from .table import aten, dtype_or, size_of

aten("atan2")(np.arctan2)
aten("logaddexp")(np.logaddexp)
aten("logaddexp2")(lambda x, y: np.logaddexp(x * math.log(2), y * math.log(2)) / math.log(2))
aten("log_sigmoid")(lambda x: -softplus(-x))
aten("sign")(lambda x: x if x.dtype == bool else np.where(x != x, 0, np.sign(x)))
aten("heaviside")(lambda x, values: np.where(x == 0, values, (x > 0).astype(x.dtype)))


def _promoted(x: Any, y: Any) -> tuple[Any, Any]:
    """By PyTorch's rules: a number, or a tensor of no axes, yields to one of its kind."""
    x, y = (lift(each) for each in (x, y))

    def precedence(each: Any) -> tuple[bool, bool, bool, bool]:
        return each.dtype.kind == "f", each.dtype != bool, each.ndim > 0, not each.weak

    first, second = sorted((x, y), key=precedence, reverse=True)
    dtype = np.result_type(x.dtype, y.dtype) if precedence(x) == precedence(y) else first.dtype
    dtype = np.float32 if first.weak and first.dtype.kind == "f" and not second.weak else dtype
    return x.astype(dtype), y.astype(dtype)


@aten("floor_divide", "floor_divide.Scalar")
def floor_divide(x: Any, y: Any) -> Any:
    """This is not the floor of the rounded quotient: 2 // 0.1 is 19."""
    x, y = _promoted(x, y)
    return x // divisor(y)


@aten("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor")
def remainder(x: Any, y: Any) -> Any:
    x, y = _promoted(x, y)
    return x % divisor(y)


@aten("div.Tensor_mode", "div.Scalar_mode")
def divide_rounding(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return floor_divide(x, y)
    x, y = _promoted(x, y)
    if rounding_mode == "trunc":
        return np.trunc(x / y) if x.dtype.kind == "f" else divide(x, y)
    return x / y if x.dtype.kind == "f" else x.astype(np.float32) / y.astype(np.float32)


@aten("xlogy.Tensor")
def x_log_y(x: Any, y: Any) -> Any:
    x, y = (each if each.dtype.kind == "f" else each.astype(np.float32) for each in _promoted(x, y))
    return np.where((x == 0) & (y == y), 0, x * np.log(y))


@aten("isclose")
def is_close(
    x: Any, y: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Any:
    return np.isclose(x, y, rtol, atol) | ((x != x) & (y != y) & equal_nan)


@aten("logcumsumexp")
def log_cumulative_sum_exp(x: Any, dim: int) -> Any:
    """One shift for the whole axis would lose the terms before a large one."""
    if not x.ndim:
        return x

    def step(total: Any, row: Any) -> tuple[Any, Any]:
        total = np.logaddexp(total, row)
        return total, total

    rows = np.moveaxis(x, dim, 0)
    return np.moveaxis(scan(step, np.full_like(x, -np.inf, shape=rows.shape[1:]), rows)[1], 0, dim)


@aten("mean.dim", "mean", widens=False)
def mean(x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    wanted = dtype_or(dtype, x.dtype)
    terms = widened(x).astype(np.float32 if wanted == np.float16 else wanted)
    axes = (dim,) if isinstance(dim, int) else tuple(dim) if dim else None
    result = np.mean(terms, axes, keepdims=keepdim) if x.ndim else terms
    return Rounded(result) if wanted == np.float16 else result


@aten("arange.start", "arange.start_step", widens=False)
def count(start: Any, end: Any, step: Any = 1, dtype: Any = None, **placement: Any) -> Any:
    """PyTorch works out the length, and each element, in float64."""
    start, end, step = (x.reshape(()) if isinstance(x, Tracer) else x for x in (start, end, step))
    is_whole = all(x.dtype.kind in "iu" for x in map(lift, (start, end, step)))
    wanted = dtype_or(dtype, np.int64 if is_whole else np.float32)
    if is_whole and isinstance(step, int):
        return lift(arange(size_of(start), size_of(end), step)).astype(wanted)
    start, end, step = (lift(x).astype(np.float64) for x in (start, end, step))
    length = np.maximum(np.ceil((end - start) / step), 0).astype(np.uint64)
    return (start + count_up(length) * step).astype(wanted)
