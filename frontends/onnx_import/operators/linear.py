"""Matrix products and convolutions."""

from dataclasses import replace
from typing import Any

import numpy as np

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ...numpy_api.quantized import can_multiply
from ..blocks import from_levels
from ..convolution import convolve, convolve_transposed
from ..node import Node, along, operator, widened
from ..quantized import byte_operands, centred, real_product, unsigned
from ..values import Dequantized
from ..windows import channels_first, channels_last, halves, per_axis, slidings
from .shapes import pad_axis

MIN_BYTE_CHANNELS = 16
"""A quantised convolution of fewer, or in groups, has a small weight and is faster in float32."""


def product(a: Any, b: Any, transposed: bool = False) -> Any:
    """`a @ b`, or `a @ b.T`. If both were bytes and `b` is a weight, the bytes are multiplied."""
    if isinstance(b, Dequantized) and b.ndim == 2:
        if (pair := byte_operands(a, b, 0 if transposed else 1)) is not None:
            left, right = pair
            return real_product(
                left, replace(right, levels=right.levels.T) if transposed else right
            )
        fits = can_multiply(a, *(b.shape[::-1] if transposed else b.shape))
        if fits and (weight := from_levels(b.source, transposed)) is not None:
            return weight.product(a)
    return a @ (b.T if transposed else b)


@operator("MatMul")
def matmul(node: Node, a: Any, b: Any) -> Any:
    return product(a, b)


@operator("Einsum")
def einsum(node: Node, *operands: Any) -> Any:
    return np.einsum(node["equation"], *operands)


@operator("Gemm")
def gemm(node: Node, a: Any, b: Any, c: Any = None) -> Any:
    if node.opset < 29 and max(a.ndim, b.ndim) > 2:
        raise ValueError("it takes matrices")
    result = product(a.mT if node["transA"] and a.ndim > 1 else a, b, node["transB"])
    result = _times(result, node["alpha"])
    if c is not None and node["beta"] != 0:
        result = result + np.broadcast_to(_times(c, node["beta"]), result.shape)
    return result.astype(a.dtype)


def _times(x: Any, factor: float) -> Any:
    """Integers go through floats only if the factor has a fraction."""
    if factor == 1:
        return x
    if x.dtype.kind in "iu" and factor.is_integer() and abs(factor) < 2**63:
        return x * np.int64(factor).astype(x.dtype)
    return x * factor


def _check_window(node: Node, weight: Any) -> None:
    if node.get("kernel_shape") and all(isinstance(size, int) for size in weight.shape[2:]):
        node.expect("kernel_shape", list(weight.shape[2:]))
    if any(node.get("pads", ())) and node["auto_pad"] not in ("NOTSET", ""):
        raise ValueError("it has both `pads` and `auto_pad`")


def _with_bias(x: Any, bias: Any) -> Any:
    return x if bias is None else x + np.broadcast_to(along(bias, 1, x.ndim), x.shape)


@operator("Conv")
def conv(node: Node, x: Any, weight: Any, bias: Any = None) -> Any:
    _check_window(node, weight)
    axes = slidings(node, x.value.shape[2:], weight.value.shape[2:])
    pair, depth = byte_operands(x, weight, 0), weight.shape[1]
    if pair is not None and node["group"] == 1 and depth % 4 == 0 and depth >= MIN_BYTE_CHANNELS:
        left, right = pair
        sums = convolve(
            centred(*unsigned(left.levels, left.zero)), centred(right.levels, right.zero), axes, 1
        )
        factor = widened(left.scale).reshape(()) * along(widened(right.scale), 1, x.ndim)
        result = sums.astype(np.float32) * factor
    else:
        result = convolve(x, weight, axes, node["group"])
    return _with_bias(result, bias).astype(x.dtype)


@operator("ConvTranspose")
def conv_transpose(node: Node, x: Any, weight: Any, bias: Any = None) -> Any:
    _check_window(node, weight)
    rank, mode = x.ndim - 2, node["auto_pad"]
    steps, dilations = (per_axis(node, name, rank, 1, 1) for name in ("strides", "dilations"))
    pads, extras = (
        per_axis(node, "pads", 2 * rank, 0, 0),
        per_axis(node, "output_padding", rank, 0, 0),
    )
    result = channels_last(convolve_transposed(x, weight, steps, dilations, node["group"]))
    for axis, (size, length) in enumerate(zip(x.value.shape[2:], weight.shape[2:], strict=True)):
        whole = (size - 1) * steps[axis] + (length - 1) * dilations[axis] + 1 + extras[axis]
        before: Dim = 0 if mode == "VALID" else pads[axis]
        wanted = whole if mode == "VALID" else whole - before - pads[rank + axis]
        if node.get("output_shape") or mode.startswith("SAME"):
            wanted = (
                node["output_shape"][axis - rank]
                if node.get("output_shape")
                else size * steps[axis]
            )
            before, _ = halves(dims.maximum(whole - wanted, 0), mode == "SAME_UPPER")
        after = before + wanted - result.value.shape[1 + axis]
        result = pad_axis(result, 1 + axis, -before, after)
    return _with_bias(channels_first(result), bias).astype(x.dtype)
