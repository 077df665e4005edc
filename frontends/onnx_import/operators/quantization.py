"""Quantised tensors, and products of them."""

from typing import Any

import numpy as np

from ...numpy_api.registry import axis_of
from ..node import Node, along, count_up, dtype_of, operator, widened
from .linear import conv


def _spread(parameter: Any, x: Any, axis: int, block: int = 0) -> Any:
    """A scale or a zero point, shaped to broadcast against `x`."""
    if parameter.value.tensor.size == 1:
        return parameter.reshape(())
    at = axis_of(axis, x.ndim)
    if block:
        return np.take(parameter, count_up(x.shape[at]) // block, at)
    return along(parameter, at, x.ndim) if parameter.ndim == 1 else parameter


def _centred(x: Any, zero: Any, axis: int, block: int = 0) -> Any:
    dtype = x.dtype if x.dtype.kind == "f" else np.int32
    wide = x.astype(dtype)
    return wide if zero is None else wide - _spread(zero, x, axis, block).astype(dtype)


def _saturated(levels: Any, zero: Any, dtype: Any) -> Any:
    limits, rounded = np.iinfo(dtype), np.rint(widened(levels))
    return np.clip(rounded + zero.astype(rounded.dtype), limits.min, limits.max).astype(dtype)


@operator("QuantizeLinear")
def quantize_linear(node: Node, x: Any, scale: Any, zero: Any = None) -> Any:
    layout = node.get("axis", 1), node.get("block_size", 0)
    dtype = zero.dtype if zero is not None else dtype_of(node.get("output_dtype") or 2)
    precision = dtype_of(node["precision"]) if node.get("precision") else scale.dtype
    precision = precision if precision.kind == "f" else np.float64
    levels = x.astype(precision) / _spread(scale, x, *layout).astype(precision)
    return _saturated(levels, np.uint8(0) if zero is None else _spread(zero, x, *layout), dtype)


@operator("DequantizeLinear")
def dequantize_linear(node: Node, x: Any, scale: Any, zero: Any = None) -> Any:
    layout = node.get("axis", 1), node.get("block_size", 0)
    dtype = dtype_of(node["output_dtype"]) if node.get("output_dtype") else scale.dtype
    factor = widened(_spread(scale, x, *layout))
    return (_centred(x, zero, *layout).astype(factor.dtype) * factor).astype(dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(node: Node, x: Any) -> Any:
    low, high = np.min(x, initial=0), np.max(x, initial=0)
    scale = np.where(high == low, 1, (high - low) / 255)
    zero = _saturated(-low / scale, np.uint8(0), np.uint8)
    return [_saturated(x / scale, zero, np.uint8), scale, zero]


@operator("MatMulInteger")
def matmul_integer(node: Node, a: Any, b: Any, a_zero: Any = None, b_zero: Any = None) -> Any:
    return _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)


@operator("QLinearMatMul")
def quantized_matmul(node: Node, *inputs: Any) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = map(widened, inputs)
    product = matmul_integer(node, a, b, a_zero, b_zero).astype(np.float32)
    factor = _spread(a_scale, a, -2) * _spread(b_scale, b, -1) / _spread(scale, product, -2)
    return _saturated(product * factor, _spread(zero, product, -2), zero.dtype)


@operator("ConvInteger")
def conv_integer(
    node: Node, x: Any, weight: Any, x_zero: Any = None, weight_zero: Any = None, bias: Any = None
) -> Any:
    return conv(node, _centred(x, x_zero, 1), _centred(weight, weight_zero, 0), bias)


@operator("QLinearConv")
def quantized_conv(node: Node, *inputs: Any) -> Any:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, *bias = inputs
    sums = conv_integer(node, x, weight, x_zero, weight_zero, *bias).astype(np.float32)
    factor = x_scale.reshape(()) * _spread(weight_scale, sums, 1) / scale.reshape(())
    return _saturated(sums * factor, zero.reshape(()), zero.dtype)
