"""Arithmetic, logic, casts and activations."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ...numpy_api.arranging import full
from ...numpy_api.ufuncs import pointwise
from ..node import OPERATORS, Node, NoLowering, dtype_of, known, operator, widened


def sigmoid(x: Any) -> Any:
    return (1 / (1 + np.exp(-widened(x)))).astype(x.dtype)


def softplus(x: Any) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


_SAME_NAME = "Abs Ceil Cos Cosh Equal Exp Expm1 Floor Greater IsNaN Less Log Log1p Reciprocal"
_PLAIN: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name.lower()) for name in _SAME_NAME.split()},
    **{name: getattr(np, name.lower()) for name in ("Sign", "Sin", "Sinh", "Sqrt", "Tan", "Tanh")},
    **{f"A{name}": getattr(np, f"arc{name}") for name in ("cos", "sin", "tan")},
    **{f"A{name}h": getattr(np, f"arc{name}h") for name in ("cos", "sin", "tan")},
    **dict.fromkeys(("And", "BitwiseAnd"), np.bitwise_and),
    **dict.fromkeys(("Or", "BitwiseOr"), np.bitwise_or),
    **dict.fromkeys(("Xor", "BitwiseXor"), np.bitwise_xor),
    **dict.fromkeys(("Not", "BitwiseNot"), np.invert),
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": lambda x, y: x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y,
    "Neg": np.negative,
    "Round": np.rint,
    "GreaterOrEqual": np.greater_equal,
    "LessOrEqual": np.less_equal,
    "Where": np.where,
    "Identity": lambda x: x,
    "CastLike": lambda x, like: x.astype(like.dtype),
    "Max": lambda *inputs: functools.reduce(np.maximum, inputs),
    "Min": lambda *inputs: functools.reduce(np.minimum, inputs),
    "Sum": lambda *inputs: functools.reduce(np.add, inputs),
    "Mean": lambda *inputs: functools.reduce(np.add, inputs) / len(inputs),
    "Erf": lambda x: pointwise("erf", x if x.dtype.kind == "f" else x * 1.0).astype(x.dtype),
    "Relu": lambda x: np.maximum(x, 0),
    "PRelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "Sigmoid": sigmoid,
    "Softplus": softplus,
}


def _without_attributes(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, *inputs: function(*inputs)


OPERATORS.update({name: _without_attributes(function) for name, function in _PLAIN.items()})


@operator("Pow")
def power(node: Node, x: Any, y: Any) -> Any:
    base = widened(x)
    return np.power(base, y.astype(base.dtype) if x.dtype.kind == "f" else y).astype(x.dtype)


@operator("Mod")
def mod(node: Node, x: Any, y: Any) -> Any:
    return np.fmod(x, y) if node["fmod"] else x % y


@operator("BitShift")
def bit_shift(node: Node, x: Any, y: Any) -> Any:
    return {"LEFT": np.left_shift, "RIGHT": np.right_shift}[node["direction"]](x, y)


@operator("IsInf")
def is_inf(node: Node, x: Any) -> Any:
    above, below = bool(node["detect_positive"]), bool(node["detect_negative"])
    return ((x == np.inf) & above) | ((x == -np.inf) & below)


@operator("Cast")
def cast(node: Node, x: Any) -> Any:
    return x.astype(dtype_of(node["to"]))


@operator("Clip")
def clip(node: Node, x: Any, low: Any = None, high: Any = None) -> Any:
    return np.clip(x, node.get("min", low), node.get("max", high))


@operator("LeakyRelu")
def leaky_relu(node: Node, x: Any) -> Any:
    return np.where(x < 0, x * node["alpha"], x)


@operator("Dropout")
def dropout(node: Node, x: Any, ratio: Any = None, training: Any = None) -> Any:
    switches = (known(each) for each in (ratio, training) if each is not None)
    if training is not None and all(each is None or each.any() for each in switches):
        raise NoLowering("it may be in training mode")
    return [x, full(x.shape, True, bool if node.opset >= 10 else x.dtype)]
