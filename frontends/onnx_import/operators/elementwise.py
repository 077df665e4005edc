"""Arithmetic, logic, casts and activations."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from ....scheduler.ir import dims
from ...capture.builder import refuse, require
from ...capture.const_eval import contents
from ...numpy_api.ufuncs import pointwise
from ..node import OPERATORS, Node, checked, dtype_of, known, operator, weights_of
from ..values import Rounded, Text


def sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def erf(x: Any) -> Any:
    return pointwise("erf", x if x.dtype.kind == "f" else x * 1.0).astype(x.dtype)


def softplus(x: Any) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


def divisor(y: Any) -> Any:
    """`y`, with a check that no integer in it is 0."""
    problem = "an integer is divided by 0"
    if y.dtype.kind == "f" or ((stored := weights_of(y)) is not None and stored[0].all()):
        return y
    if (sizes := contents(y.value)) is None or known(y) is not None:
        return checked(y, y == 0, problem)
    for size in sizes.flat:  # What is made of sizes must stay known as such.
        require(dims.maximum(size, -size) - 1, ">=", problem)
    return y


def divide(x: Any, y: Any) -> Any:
    """Integers are truncated."""
    if x.dtype.kind == "f":
        return x / y
    y = divisor(y)
    return (x - np.fmod(x, y)) // y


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
    "Div": divide,
    "Neg": np.negative,
    "Round": np.rint,
    "GreaterOrEqual": np.greater_equal,
    "LessOrEqual": np.less_equal,
    "Where": np.where,
    "Identity": lambda x: x,
    "Max": lambda *inputs: functools.reduce(np.maximum, inputs),
    "Min": lambda *inputs: functools.reduce(np.minimum, inputs),
    "Sum": lambda *inputs: functools.reduce(np.add, inputs),
    "Mean": lambda *inputs: functools.reduce(np.add, inputs) / len(inputs),
    "Erf": erf,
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
    if y.dtype.kind == "f":
        return np.power(x, y.astype(x.dtype) if x.dtype.kind == "f" else y).astype(x.dtype)
    if x.dtype.kind != "f":  # NumPy would take uint64 with a signed type through floats.
        return np.power(x, y.astype(np.int64) if y.dtype == np.uint64 else y).astype(x.dtype)
    result = np.power(x, y.astype(x.dtype))
    if (exponent := known(y)) is not None and (abs(exponent) < 2**24).all():
        return result
    # A large odd exponent is even as a float.
    return np.where(y % 2 == 1, np.copysign(result, x), result)


@operator("Mod")
def mod(node: Node, x: Any, y: Any) -> Any:
    return (np.fmod if node["fmod"] else np.remainder)(x, divisor(y))


@operator("BitShift")
def bit_shift(node: Node, x: Any, y: Any) -> Any:
    return {"LEFT": np.left_shift, "RIGHT": np.right_shift}[node["direction"]](x, y)


@operator("IsInf")
def is_inf(node: Node, x: Any) -> Any:
    above, below = bool(node["detect_positive"]), bool(node["detect_negative"])
    return ((x == np.inf) & above) | ((x == -np.inf) & below)


@operator("Cast", "CastLike")
def cast(node: Node, x: Any, like: Any = None) -> Any:
    if isinstance(x, Text):
        if not isinstance(like, Text) and node.get("to") != onnx.TensorProto.STRING:
            raise refuse("strings cannot be parsed in a model: pass numbers instead")
        return x
    dtype = dtype_of(node["to"]) if like is None else like.dtype
    if x.dtype == dtype:
        return x
    source = x.wide if isinstance(x, Rounded) and not x.by_cast else x
    return Rounded(source, by_cast=True) if dtype == np.float16 else source.astype(dtype)


def gelu(x: Any, approximate: bool = False) -> Any:
    if approximate:
        return x * 0.5 * (1 + np.tanh(x * (x * x * 0.035677408136300125 + 0.7978845608028654)))
    return x * 0.5 * (1 + erf(x * 0.5**0.5))


@operator("Clip")
def clip(node: Node, x: Any, low: Any = None, high: Any = None) -> Any:
    return np.clip(x, node.get("min", low), node.get("max", high))


@operator("LeakyRelu")
def leaky_relu(node: Node, x: Any) -> Any:
    return np.where(x < 0, x * node["alpha"], x)
