"""Weights in blocks of a few bits, and operators that take or give bytes."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from .....scheduler.ir.encodings import BITS, BLOCKS, fields_of
from .....scheduler.ir.program import Array
from ....capture.tracer import lift
from ....numpy_api.quantized import BlockWeight, can_multiply
from ....numpy_api.registry import axis_of
from ...contrib import WINDOW, contrib
from ...node import OPERATORS, Node, NoLowering, padded, weights_of
from ...quantized import (
    blockwise,
    dequantized,
    dynamic_levels,
    quantized,
    real_product,
    scaled,
    take_levels,
    unpacked,
)
from ...values import Levels, Rounded
from ...windows import channels_first, channels_last
from ..elementwise import leaky_relu, sigmoid
from ..quantization import quantized_conv
from ..recurrent import lstm
from ..reductions import softmax

IN_BYTES = 4
"""The `accuracy_level` at which a model asks for its activations to be rounded to int8."""
_NORMAL_FLOAT4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_FLOAT4 = [sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)]


@contrib("MatMulNBits", K=int, N=int, bits=4, block_size=int, accuracy_level=0, weight_prepacked=0)
def matmul_n_bits(
    node: Node,
    x: Any,
    packed: Any,
    scales: Any,
    zeros: Any = None,
    groups: Any = None,
    bias: Any = None,
) -> Any:
    depth, width, bits, block = (node[name] for name in ("K", "N", "bits", "block_size"))
    if node["weight_prepacked"]:
        raise NoLowering("its weights are packed for a GPU")
    if packed.size == 0:  # An adapter that is switched off.
        result = np.zeros_like(x, shape=(*x.shape[:-1], width))
        return result if bias is None else result + bias
    blocks = -(-depth // block)
    suits = groups is None and bits in BITS and block in BLOCKS and can_multiply(x, depth, width)
    if suits and (arrays := weights_of(packed, scales, zeros)) is not None:
        result = _block_weight(node, blocks, *arrays).product(x, node["accuracy_level"] == IN_BYTES)
        return result if bias is None else result + bias
    levels = unpacked(packed.reshape(width, blocks * block * bits // 8), bits)
    scales = scales.reshape(width, blocks)
    if zeros is None:
        zeros = lift(np.uint8(2 ** (bits - 1)))
    elif zeros.dtype == np.uint8:
        zeros = unpacked(zeros.reshape(width, -1), bits)[:, :blocks]
    else:
        zeros = zeros.reshape(width, blocks)
    if groups is None:
        weight = blockwise(dequantized, levels, 1, block, scales, zeros)[:, :depth]
    else:
        own = (each[:, groups[:depth]] if each.ndim else each for each in (scales, zeros))
        weight = dequantized(levels[:, :depth], *own)
    return x @ weight.T if bias is None else x @ weight.T + bias


def _block_weight(node: Node, blocks: int, packed: Array, scales: Array, zeros: Any) -> BlockWeight:
    width, bits = node["N"], node["bits"]
    shape = width, blocks, node["block_size"] * bits // 8
    if zeros is not None and zeros.dtype == np.uint8:
        zeros = fields_of(zeros.reshape(width, -1), bits)[:, :blocks]
    elif zeros is not None:
        zeros = zeros.reshape(width, blocks)
    # An array that is left as it is, is saved once even if an embedding shares it.
    levels = packed if packed.shape == shape else packed.reshape(shape)
    return BlockWeight(node["K"], bits, levels, scales.reshape(width, blocks), zeros)


@contrib("MatMulBnb4", K=int, N=int, block_size=int, quant_type=int, transB=1, training_mode=0)
def matmul_bitsandbytes(node: Node, x: Any, packed: Any, scales: Any) -> Any:
    depth, width = node["K"], node["N"]
    table = lift(np.array([_FLOAT4, _NORMAL_FLOAT4][node["quant_type"]], np.float32))
    codes = unpacked(packed.reshape(-1, 1), 4)[:, ::-1].reshape(-1)[: depth * width]
    weight = blockwise(operator.mul, table[codes], 0, node["block_size"], scales.reshape(-1))
    weight = weight.reshape(width, depth)
    return x @ (weight.T if node["transB"] else weight)


@contrib("GatherBlockQuantized", bits=4, block_size=128, gather_axis=0, quantize_axis=1)
def gather_block_quantized(
    node: Node, table: Any, indices: Any, scales: Any, zeros: Any = None
) -> Any:
    """Only the rows that are looked up are unpacked. One that is out of range gives zeros."""
    bits, dtype = node["bits"], scales.dtype
    along, across = (axis_of(node[f"{name}_axis"], table.ndim) for name in ("gather", "quantize"))
    block, size = node["block_size"] or table.shape[across], table.shape[along]
    inside = (indices >= -size) & (indices < size)
    indices = np.where(inside, np.where(indices < 0, indices + size, indices), 0)
    levels = take_levels(table, indices, along)
    places = indices // block if along == across else indices
    scales, zeros = (
        None if each is None else np.take(each, places, along, mode="clip")
        for each in (scales, zeros)
    )
    if table.dtype == np.uint8:
        levels = unpacked(levels, bits)
        if zeros is None:
            zeros = lift(np.uint8(2 ** (bits - 1)))
        else:
            zeros = unpacked(zeros, bits)[..., : scales.shape[-1]]

    if along == across:
        rows = scaled(levels, scales, zeros)
    else:
        axis = across if across < along else across + indices.ndim - 1
        rows = blockwise(scaled, levels, axis, block, scales, zeros)
    rows = np.where(inside.reshape(*inside.shape, *[1] * (table.ndim - 1 - along)), rows, 0)
    return Rounded(rows) if dtype == np.float16 else rows


@contrib("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    node: Node, x: Any, weight: Any, scale: Any, zero: Any = None, bias: Any = None
) -> Any:
    result = real_product(dynamic_levels(x), Levels(weight, scale, zero))
    return result if bias is None else result + bias


@contrib("MatMulIntegerToFloat")
def matmul_integer_to_float(
    node: Node,
    a: Any,
    b: Any,
    a_scale: Any,
    b_scale: Any,
    a_zero: Any = None,
    b_zero: Any = None,
    bias: Any = None,
) -> Any:
    # The optimiser puts here whatever two factors it found after the product, in either order.
    one = lift(np.float32(1))
    result = real_product(Levels(a, one, a_zero), Levels(b, one, b_zero)) * (a_scale * b_scale)
    return result if bias is None else result + bias


@contrib("QGemm", alpha=1.0, transA=0, transB=0)
def quantized_gemm(node: Node, *inputs: Any) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = padded(inputs, 9)
    left = Levels(a.T if node["transA"] else a, a_scale * node["alpha"], a_zero)
    result = real_product(left, Levels(b.T if node["transB"] else b, b_scale, b_zero), bias)
    return result if scale is None else quantized(result, scale, zero, a)


@contrib(
    "DynamicQuantizeLSTM",
    "TTT",
    hidden_size=int,
    direction="forward",
    input_forget=0,
    clip=float,
    activations=list[str],
    activation_alpha=list[float],
    activation_beta=list[float],
)
def dynamic_quantize_lstm(node: Node, x: Any, *inputs: Any) -> Any:
    """The activations stay in float32, which is at least as exact as the bytes that it allows."""
    weight, recurrence, *rest, weight_scale, weight_zero, own_scale, own_zero = inputs

    def real(levels: Any, scale: Any, zero: Any) -> Any:
        scale, zero = (each.reshape(levels.shape[0], 1, -1) for each in (scale, zero))
        return dequantized(levels, scale, zero).mT

    weights = real(weight, weight_scale, weight_zero), real(recurrence, own_scale, own_zero)
    return lstm(node, x, *weights, *rest)


def _on_reals(name: str, count: int, compute: Callable[..., Any], **attributes: Any) -> None:
    """Declare an operator that dequantises `count` inputs, computes, and quantises the result."""

    @contrib(name, **attributes)
    def lower(node: Node, *inputs: Any) -> Any:
        *given, scale, zero = padded(inputs, 3 * count + 2)
        reals = [dequantized(*given[3 * n : 3 * n + 3]) for n in range(count)]
        return quantized(compute(node, *reals), scale, zero, inputs[0])


def _in_any_layout(lower: Callable[..., Any]) -> Callable[..., Any]:
    def laid_out(node: Node, x: Any, *rest: Any) -> Any:
        if not node.get("channels_last", 1):
            return lower(node, x, *rest)
        return channels_last(lower(node, channels_first(x), *rest))

    return laid_out


def _standard(name: str) -> Callable[..., Any]:
    return _in_any_layout(lambda node, x: OPERATORS[name](node, x))


_on_reals("QLinearAdd", 2, lambda node, a, b: a + b)
_on_reals("QLinearMul", 2, lambda node, a, b: a * b)
_on_reals("QLinearSigmoid", 1, lambda node, x: sigmoid(x))
_on_reals("QLinearLeakyRelu", 1, leaky_relu, alpha=0.01)
_on_reals(
    "QLinearSoftmax",
    1,
    lambda node, x: softmax(replace(node, opset=node["opset"]), x),
    axis=-1,
    opset=int,
)
_on_reals("QLinearGlobalAveragePool", 1, _standard("GlobalAveragePool"), channels_last=0)
_on_reals(
    "QLinearAveragePool",
    1,
    _standard("AveragePool"),
    channels_last=0,
    ceil_mode=0,
    count_include_pad=0,
    **WINDOW,
)
contrib("QLinearConv", channels_last=0, group=1, **WINDOW)(_in_any_layout(quantized_conv))
contrib("NhwcMaxPool", ceil_mode=0, **WINDOW)(_standard("MaxPool"))


@contrib("QLinearConcat", axis=int)
def quantized_concat(node: Node, scale: Any, zero: Any, *inputs: Any) -> Any:
    reals = [dequantized(*inputs[at : at + 3]) for at in range(0, len(inputs), 3)]
    return quantized(np.concatenate(reals, node["axis"]), scale, zero, inputs[0])


@contrib("QLinearWhere")
def quantized_where(node: Node, condition: Any, *inputs: Any) -> Any:
    chosen = np.where(condition, dequantized(*inputs[:3]), dequantized(*inputs[3:6]))
    return quantized(chosen, inputs[6], inputs[7], inputs[0])
