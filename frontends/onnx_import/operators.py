"""ONNX operators as NumPy code."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import helper

from ...scheduler import dims
from ..knowledge import contents
from ..numpy_api.arranging import full
from ..numpy_api.ufuncs import pointwise
from ..trace import refuse
from ..tracer import as_shape, as_size, lift


@dataclass(frozen=True)
class Node:
    opset: int
    attributes: dict[str, Any]
    outputs: int

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def integers(self, name: str, operand: Any) -> list[int] | None:
        """What was the attribute `name` in early opsets, and is an input in later ones."""
        if operand is None:
            return self.get(name)  # type: ignore[no-any-return]
        known = contents(operand.value)
        if known is None or known.dtype == object:
            raise refuse(f"its `{name}` must be a constant")
        return list(known.ravel().tolist())


OPERATORS: dict[str, Callable[..., Any]] = {}


def operator(function: Callable[..., Any]) -> Callable[..., Any]:
    """Register `reduce_mean` as ReduceMean."""
    OPERATORS[function.__name__.title().replace("_", "")] = function
    return function


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, *inputs: function(*inputs)


def _variadic(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, *inputs: functools.reduce(function, inputs)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(node: Node, x: Any, axes: Any = None) -> Any:
        chosen = node.integers("axes", axes) or (() if node.get("noop_with_empty_axes") else None)
        return function(x, chosen, keepdims=bool(node.get("keepdims", 1))).astype(x.dtype)

    return reduce


OPERATORS.update(
    {
        name: _plain(getattr(np, name.lower()))
        for name in ("Sqrt", "Exp", "Log", "Tanh", "Abs", "Where")
    },
    Add=_plain(np.add),
    Sub=_plain(np.subtract),
    Mul=_plain(np.multiply),
    Neg=_plain(np.negative),
    MatMul=_plain(np.matmul),
    Equal=_plain(np.equal),
    Identity=_plain(lambda x: x),
    Relu=_plain(lambda x: np.maximum(x, 0)),
    Erf=_plain(functools.partial(pointwise, "erf")),
    Pow=_plain(
        lambda x, y: np.power(x, y.astype(x.dtype) if x.dtype.kind == "f" else y).astype(x.dtype)
    ),
    Max=_variadic(np.maximum),
    Min=_variadic(np.minimum),
    ReduceMean=_reduction(np.mean),
    ReduceSum=_reduction(np.sum),
)


@operator
def div(node: Node, x: Any, y: Any) -> Any:
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


@operator
def constant(node: Node) -> Any:
    ((name, value),) = node.attributes.items()
    return (
        value if name == "value" else np.array(value, np.float32 if "float" in name else np.int64)
    )


@operator
def constant_of_shape(node: Node, shape: Any) -> Any:
    return full(shape, node.get("value", np.float32(0)).reshape(()))


@operator
def cast(node: Node, x: Any) -> Any:
    return x.astype(helper.tensor_dtype_to_np_dtype(node.get("to")))


@operator
def shape(node: Node, x: Any) -> Any:
    sizes = x.shape[node.get("start") : node.get("end")]
    return lift(list(sizes) if sizes else np.zeros(0, np.int64))


@operator
def gather(node: Node, x: Any, indices: Any) -> Any:
    return np.take(x, indices, node.get("axis", 0))


@operator
def concat(node: Node, *pieces: Any) -> Any:
    return np.concatenate(pieces, node.get("axis"))


@operator
def unsqueeze(node: Node, x: Any, axes: Any = None) -> Any:
    return np.expand_dims(x, node.integers("axes", axes) or ())


@operator
def squeeze(node: Node, x: Any, axes: Any = None) -> Any:
    chosen = node.integers("axes", axes)
    return np.squeeze(x, None if chosen is None else tuple(chosen))


@operator
def transpose(node: Node, x: Any) -> Any:
    return np.transpose(x, node.get("perm"))


@operator
def reshape(node: Node, x: Any, shape: Any) -> Any:
    sizes = list(as_shape(shape))
    if not node.get("allowzero"):
        for axis, (size, old) in enumerate(zip(sizes, x.value.shape, strict=False)):
            sizes[axis] = old if size == 0 else size
    return x.reshape([as_size(size) for size in sizes])


@operator
def expand(node: Node, x: Any, shape: Any) -> Any:
    return np.broadcast_arrays(x, full(shape, False))[0]


@operator
def slice_(
    node: Node, x: Any, starts: Any = None, ends: Any = None, axes: Any = None, steps: Any = None
) -> Any:
    firsts, lasts = (
        node.get(name) if given is None else as_shape(given)
        for name, given in (("starts", starts), ("ends", ends))
    )
    chosen = node.integers("axes", axes) or range(len(firsts))
    strides = node.integers("steps", steps) or [1] * len(firsts)
    key = [slice(None)] * x.ndim
    for axis, first, last, step in zip(chosen, firsts, lasts, strides, strict=True):
        if step < 0 and not dims.nonnegative(first):  # ONNX clamps to 0 where Python gives nothing.
            first = dims.maximum(first, -dims.maximum(x.value.shape[axis], 1))
        key[axis] = slice(as_size(first), as_size(last), step)
    return x[tuple(key)]


@operator
def softmax(node: Node, x: Any) -> Any:
    axis = node.get("axis", -1 if node.opset >= 13 else 1)
    # Before opset 13 it is over every axis from `axis` on.
    axes = axis if node.opset >= 13 else tuple(range(x.ndim)[axis:])
    powers = np.exp(x - np.max(x, axes, keepdims=True, initial=-np.inf))
    return powers / np.sum(powers, axes, keepdims=True)
