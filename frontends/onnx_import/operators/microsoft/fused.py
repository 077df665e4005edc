"""Activations, and products with the steps around them folded in."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ....capture.shaping import conform, piece, splat
from ....capture.tracer import Tracer, lift
from ...contrib import WINDOW, contrib
from ...convolution import convolve
from ...node import Node, NoLowering
from ...windows import Sliding
from ..elementwise import gelu, sigmoid, softplus
from ..linear import conv, gemm, product
from ..recurrent import ACTIVATIONS

_ACTIVATIONS: dict[str, Any] = ACTIVATIONS | {
    "clip": (np.clip, (-np.inf, np.inf)),
    "hardswish": (lambda x, alpha, beta: x * np.clip(alpha * x + beta, 0, 1), (1 / 6, 0.5)),
    "parametricsoftplus": (lambda x, alpha, beta: alpha * softplus(beta * x), (1, 1)),
    "selu": (
        lambda x, alpha, gamma: gamma * np.where(x > 0, x, alpha * np.expm1(x)),
        (1.6732632, 1.050701),
    ),
}


def _activated(node: Node, x: Any, given: Sequence[float]) -> Any:
    if not (name := node.get("activation")):
        return x
    if name.lower() not in _ACTIVATIONS:
        raise NoLowering(f"its activation, {name}, is not supported")
    function, defaults = _ACTIVATIONS[name.lower()]
    return function(x, *given[: len(defaults)], *defaults[len(given) :])


@contrib("Gelu")
def plain_gelu(node: Node, x: Any) -> Any:
    return gelu(x)


@contrib("BiasGelu")
def bias_gelu(node: Node, x: Any, bias: Any) -> Any:
    return gelu(x + bias)


@contrib("FastGelu")
def fast_gelu(node: Node, x: Any, bias: Any = None) -> Any:
    return gelu(x if bias is None else x + bias, approximate=True)


@contrib("QuickGelu", alpha=1.702)
def quick_gelu(node: Node, x: Any) -> Any:
    return x * sigmoid(x * node["alpha"])


_PARAMETERS = ("activation_alpha", "activation_beta", "activation_gamma")


@contrib(
    "FusedGemm",
    alpha=1.0,
    beta=1.0,
    transA=0,
    transB=0,
    activation=str,
    **dict.fromkeys(_PARAMETERS, float),
)
def fused_gemm(node: Node, a: Any, b: Any, c: Any = None) -> Any:
    given = [node[name] for name in _PARAMETERS if name in node.attributes]
    if given and _PARAMETERS[0] not in node.attributes:
        raise ValueError(f"its activation has later parameters, but no `{_PARAMETERS[0]}`")
    return _activated(node, gemm(node, a, b, c), given)


@contrib("FusedConv", group=1, activation=str, activation_params=list[float], **WINDOW)
def fused_conv(node: Node, x: Any, weight: Any, bias: Any = None, addend: Any = None) -> Any:
    result = conv(node, x, weight, bias)
    result = result if addend is None else result + addend
    return _activated(node, result, node.get("activation_params", ()))


@contrib("CausalConvWithState", "TT", ndim=1, dilation=1, channels_last=0, activation="none")
def causal_conv(node: Node, x: Any, weight: Any, bias: Any = None, past: Any = None) -> Any:
    """A depthwise convolution over the positions before each one, and those for the next call."""
    if node["ndim"] != 1 or x.ndim != 3 or node["activation"] not in ("none", "silu", "swish"):
        raise NoLowering("it has more than three axes, or an activation other than SiLU")
    if node["dilation"] < 1:
        raise ValueError("its `dilation` must be positive")

    def arranged(tensor: Any) -> Any:
        return tensor.mT if node["channels_last"] else tensor

    x, (channels, _, length) = arranged(x), weight.shape
    held = (length - 1) * node["dilation"]
    shape = *x.value.shape[:2], held
    past = splat(shape, 0, x.dtype) if past is None else arranged(lift(past)).value
    whole: Any = np.concatenate([Tracer(conform(past, shape, "its past state")), x], 2)
    axis = Sliding(whole.value.shape[2], length, dilation=node["dilation"])
    result = convolve(whole, weight, [axis], channels)
    result = result if bias is None else result + bias[:, None]
    result = result if node["activation"] == "none" else result * sigmoid(result)
    present = Tracer(piece(whole.value, 2, x.value.shape[2], held))
    return [arranged(result.astype(x.dtype)), arranged(present)]


@contrib("TransposeMatMul", alpha=1.0, transA=0, transB=0)
@contrib("FusedMatMul", alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0)
def fused_matmul(node: Node, a: Any, b: Any) -> Any:
    def arranged(x: Any, side: str) -> Any:
        x = np.moveaxis(x, 0, -2) if node.get(f"transBatch{side}") else x
        return x.mT if node[f"trans{side}"] and x.ndim > 1 else x

    result = product(arranged(a, "A"), arranged(b, "B"))
    return result if node["alpha"] == 1 else result * node["alpha"]


@contrib("CDist", metric="sqeuclidean")
def distances(node: Node, a: Any, b: Any) -> Any:
    gaps = a[:, None] - b
    squares = np.sum(gaps * gaps, -1)
    return {"sqeuclidean": squares, "euclidean": np.sqrt(squares)}[node["metric"]]
