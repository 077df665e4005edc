"""Quantised tensors, and products of them."""

from typing import Any

import numpy as np

from ...numpy_api.registry import axis_of
from ..contrib import contrib
from ..node import Node, dtype_of, operator, widened
from ..quantized import (
    blockwise,
    centred,
    dequantized,
    dynamic_levels,
    in_steps,
    integer_product,
    quantized,
    saturated,
    spread,
)
from ..values import Dequantized, Levels, Rounded
from .linear import conv


@contrib("QuantizeLinear", axis=1)
@operator("QuantizeLinear")
def quantize_linear(node: Node, x: Any, scale: Any, zero: Any = None) -> Any:
    axis = node.get("axis", 1)
    dtype = zero.dtype if zero is not None else dtype_of(node.get("output_dtype") or 2)
    usual = scale.dtype if node.opset >= 23 else widened(scale).dtype
    precision = dtype_of(node["precision"]) if node.get("precision") else usual
    precision = precision if precision.kind == "f" else np.float64

    def quantize(x: Any, scale: Any, zero: Any) -> Any:
        levels = in_steps(widened(x).astype(precision), spread(scale, x, axis).astype(precision))
        return saturated(levels, np.uint8(0) if zero is None else spread(zero, x, axis), dtype)

    if node.get("block_size"):
        return blockwise(quantize, x, axis, node["block_size"], scale, zero)
    return quantize(x, scale, zero)


@contrib("DequantizeLinear", axis=1)
@operator("DequantizeLinear")
def dequantize_linear(node: Node, x: Any, scale: Any, zero: Any = None) -> Any:
    axis = node.get("axis", 1)
    dtype = dtype_of(node["output_dtype"]) if node.get("output_dtype") else scale.dtype
    if node.get("block_size"):
        real = blockwise(dequantized, x, axis, node["block_size"], scale, zero)
        if x.dtype.itemsize == 1 and scale.ndim == x.ndim and real.dtype == np.float32:
            real = Dequantized(
                real, Levels(x, scale, zero, axis_of(axis, x.ndim), node["block_size"])
            )
    else:
        real = dequantized(x, scale, zero, axis)
    return Rounded(real) if dtype == np.float16 else real.astype(dtype, copy=False)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(node: Node, x: Any) -> Any:
    result = dynamic_levels(x)
    return [result.levels, result.scale, result.zero]


@operator("MatMulInteger")
def matmul_integer(node: Node, a: Any, b: Any, a_zero: Any = None, b_zero: Any = None) -> Any:
    return integer_product(a, b, a_zero, b_zero)


@operator("QLinearMatMul")
def quantized_matmul(node: Node, *inputs: Any) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    product = integer_product(a, b, a_zero, b_zero).astype(np.float32)
    factor = spread(a_scale, a, -2) * spread(b_scale, b, -1) / spread(scale, product, -2)
    return saturated(product * factor, spread(zero, product, -2), zero.dtype)


@operator("ConvInteger")
def conv_integer(
    node: Node, x: Any, weight: Any, x_zero: Any = None, weight_zero: Any = None
) -> Any:
    return conv(node, centred(x, x_zero, 1), centred(weight, weight_zero, 0))


@operator("QLinearConv")
def quantized_conv(node: Node, *inputs: Any) -> Any:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, *bias = inputs
    result = conv(
        node,
        dequantized(x, x_scale.reshape(()), x_zero),
        dequantized(weight, weight_scale, weight_zero),
        *(each.astype(np.float32) * (x_scale * weight_scale) for each in bias if each is not None),
    )
    return quantized(result, scale, zero, x)
