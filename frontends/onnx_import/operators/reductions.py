"""Reductions, running totals, and operators that rank elements."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ....scheduler.ir.elementwise import identity
from ...capture.builder import require
from ...capture.shaping import piece
from ...capture.tracer import Tracer, as_dim
from ...numpy_api.registry import axis_of
from ..node import OPERATORS, Node, along, count_up, operator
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


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(node: Node, x: Any, axes: Any = None) -> Any:
        chosen = node.integers("axes", axes) or (() if node.get("noop_with_empty_axes") else None)
        return function(x, chosen, keepdims=bool(node["keepdims"])).astype(x.dtype)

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


OPERATORS.update({f"Reduce{name}": _reduction(each) for name, each in _REDUCTIONS.items()})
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
    return powers / np.sum(powers, axes, keepdims=True)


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
    hot = np.argmax(rows, axis, keepdims=True) == along(count_up(size), axis, rows.ndim)
    return hot.astype(x.dtype).reshape(x.shape)
