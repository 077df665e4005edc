"""Reductions, running totals, and operators that rank elements."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ....scheduler.ir.elementwise import identity
from ...capture.builder import require
from ...capture.const_eval import contents
from ...capture.shaping import piece
from ...capture.tracer import Tracer, as_dim
from ...numpy_api.registry import axes_of, axis_of
from ..node import OPERATORS, Node, along, count_up, known, operator
from ..sizes import named
from .shapes import pad_axis


def highest(x: Any, axes: Any, keepdims: bool = False) -> Any:
    return np.max(x, axes, keepdims=keepdims, initial=identity("maximum", x.dtype))


def _lowest(x: Any, axes: Any, keepdims: bool) -> Any:
    return np.min(x, axes, keepdims=keepdims, initial=identity("minimum", x.dtype))


def _log_sum_exp(x: Any, axes: Any, keepdims: bool) -> Any:
    top = highest(x * 1.0, axes, keepdims=True)
    top = np.where(np.isfinite(top), top, 0)
    total = np.log(np.sum(np.exp(x - top), axes, keepdims=keepdims))
    return total + top.reshape(total.shape)


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "Sum": np.sum,
    "Mean": np.mean,
    "Prod": np.prod,
    "Max": highest,
    "Min": _lowest,
    "L1": lambda x, axes, keepdims: np.sum(abs(x), axes, keepdims=keepdims),
    "L2": lambda x, axes, keepdims: np.sqrt(np.sum(x * x, axes, keepdims=keepdims)),
    "SumSquare": lambda x, axes, keepdims: np.sum(x * x, axes, keepdims=keepdims),
    "LogSum": lambda x, axes, keepdims: np.log(np.sum(x, axes, keepdims=keepdims)),
    "LogSumExp": _log_sum_exp,
}


def _integer_mean(x: Any, axes: Any, keepdims: bool) -> Any:
    """Truncated, and exact: the sum itself may fit no type."""
    count = math.prod(x.shape[axis] for axis in axes_of(axes, x.ndim))
    wide = x.astype(np.uint64 if x.dtype.kind == "u" else np.int64)
    whole, rest = (np.sum(each, axes, keepdims=keepdims) for each in divmod(wide, count))
    floor = whole + rest // count
    return np.where((floor < 0) & (rest % count != 0), floor + 1, floor)


def _of_integers(name: str, x: Any, axes: Any, keepdims: bool) -> Any:
    """No step on the way overflows. As in onnxruntime, a result that does not fit saturates.

    Only sums and products of 64 bits wrap round instead, as in NumPy and PyTorch.
    """
    function, limits = _REDUCTIONS[name], np.iinfo(x.dtype)
    if name == "Mean":
        return _integer_mean(x, axes, keepdims)
    is_shape = contents(x.value) is not None and known(x) is None
    if name in ("Sum", "Prod", "L1", "SumSquare") and (limits.bits == 64 or is_shape):
        return function(x, axes, keepdims=keepdims)
    if name in ("Sum", "L1"):
        return np.clip(
            function(x.astype(np.int64), axes, keepdims=keepdims), limits.min, limits.max
        )
    real = function(x.astype(np.float64), axes, keepdims=keepdims)
    if name == "Prod":  # An infinity times 0.
        real = np.where(real != real, 0, real)
    inside = np.where(real > float(limits.min), real.astype(x.dtype), limits.min)
    return np.where(real >= float(limits.max), limits.max, inside)


def _reduction(name: str) -> Callable[..., Any]:
    def reduce(node: Node, x: Any, axes: Any = None) -> Any:
        chosen = node.integers("axes", axes) or (() if node.get("noop_with_empty_axes") else None)
        keepdims = bool(node["keepdims"])
        if x.dtype.kind in "iu" and name not in ("Max", "Min"):
            return _of_integers(name, x, chosen, keepdims).astype(x.dtype)
        return _REDUCTIONS[name](x, chosen, keepdims=keepdims).astype(x.dtype)

    return reduce


def _position(function: Callable[..., Any]) -> Callable[..., Any]:
    def position(node: Node, x: Any) -> Any:
        axis, keepdims = node["axis"], bool(node["keepdims"])
        if node.get("select_last_index"):
            return x.shape[axis] - 1 - function(np.flip(x, axis), axis, keepdims=keepdims)
        return function(x, axis, keepdims=keepdims)

    return position


def _running(function: Callable[..., Any], neutral: int) -> Callable[..., Any]:
    def running(node: Node, x: Any, axis: Any) -> Any:
        (at,) = (axis_of(each, x.ndim) for each in node.integers("axis", axis) or ())
        terms = np.flip(x, at) if node["reverse"] else x
        if node["exclusive"]:
            terms = pad_axis(terms, at, 1, -1, value=neutral)
        totals = function(terms, at).astype(x.dtype)
        return np.flip(totals, at) if node["reverse"] else totals

    return running


OPERATORS.update({f"Reduce{name}": _reduction(name) for name in _REDUCTIONS})
OPERATORS.update(ArgMax=_position(np.argmax), ArgMin=_position(np.argmin))
OPERATORS.update(CumSum=_running(np.cumsum, 0), CumProd=_running(np.cumprod, 1))


@operator("TopK")
def top_k(node: Node, x: Any, k: Any = None) -> Any:
    axis = axis_of(node["axis"], x.ndim)
    count = named(as_dim(node["k"] if k is None else k), "k cannot be negative")
    size = x.value.shape[axis]
    require(size - count, ">=", "cannot take the top ", count, " of ", size, " elements")
    order: Any
    if node.get("largest", 1):
        # Sorting from the back makes the first of equals win, once the order is turned round.
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis), axis)
    else:
        order = np.argsort(x, axis)
    indices: Any = Tracer(piece(order.value, axis, 0, count))
    return [np.take_along_axis(x, indices, axis), indices]


def _softmax_axes(node: Node, x: Any) -> tuple[int, ...]:
    """Before opset 13 these operators take every axis from `axis` on as one."""
    axis = axis_of(node["axis"], x.ndim)
    return (axis,) if node.opset >= 13 else tuple(range(axis, x.ndim))


@operator("Softmax")
def softmax(node: Node, x: Any) -> Any:
    return softmax_over(x, _softmax_axes(node, x))


def softmax_over(x: Any, axes: Any) -> Any:
    powers = np.exp(x - highest(x, axes, keepdims=True))
    # As in onnxruntime. Dividing the subnormal powers of a sharp softmax is far slower.
    return powers * (1 / np.sum(powers, axes, keepdims=True))


@operator("LogSoftmax")
def log_softmax(node: Node, x: Any) -> Any:
    axes = _softmax_axes(node, x)
    shifted = x - highest(x, axes, keepdims=True)
    # The largest term is exactly 1, beside which the sum would lose the smallest.
    others = np.sum(np.where(shifted == 0, 0, np.exp(shifted)), axes, keepdims=True)
    ties = np.sum(shifted == 0, axes, x.dtype, keepdims=True) - 1
    return (shifted - np.log1p(others + ties)).astype(x.dtype)


@operator("Hardmax")
def hardmax(node: Node, x: Any) -> Any:
    axes = _softmax_axes(node, x)
    axis, size = axes[0], math.prod(x.shape[each] for each in axes)
    rows = x.reshape(*x.shape[:axis], size, *x.shape[axes[-1] + 1 :])
    places = along(count_up(size), axis, rows.ndim)
    is_best = (rows == highest(rows, axis, keepdims=True)) | (rows != rows)
    hot = places == _lowest(np.where(is_best, places, size), axis, keepdims=True)
    return hot.astype(x.dtype).reshape(x.shape)
