"""Arithmetic on quantised tensors, which the standard's operators and onnxruntime's share.

A weight enters the program in its stored form, so a saved module is as small as its model.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...scheduler.ir.encodings import packed_fields
from ...scheduler.ir.ops import CONTRACTIONS, POINTWISE, VIEWS
from ...scheduler.ir.program import Value
from ..capture.tracer import lift
from ..numpy_api.registry import axis_of
from .node import NoLowering, along, count_up, known, weights_of, widened
from .values import Dequantized, Levels


def spread(parameter: Any, x: Any, axis: int) -> Any:
    """A scale or a zero point, shaped to broadcast against `x`."""
    if parameter.value.tensor.size == 1:
        return parameter.reshape(())
    return along(parameter, axis_of(axis, x.ndim), x.ndim) if parameter.ndim == 1 else parameter


def centred(x: Any, zero: Any, axis: int = 0) -> Any:
    dtype = np.float32 if x.dtype.kind == "f" else np.int32
    wide = x.astype(dtype)
    return wide if zero is None else wide - spread(zero, x, axis).astype(dtype)


def saturated(levels: Any, zero: Any, dtype: Any) -> Any:
    limits, rounded = np.iinfo(dtype), np.rint(widened(levels))
    if (fixed := known(lift(zero))) is None or fixed.any():
        rounded = rounded + zero.astype(rounded.dtype)
    return np.clip(rounded, limits.min, limits.max).astype(dtype)


def in_steps(x: Any, scale: Any) -> Any:
    """`x / scale`. Between quantised layers it is a product, as in onnxruntime's fused operators.

    There a division would cost as much as a small convolution, and `x` is inexact anyway.
    """
    fixed = None if scale.dtype == np.float16 else known(scale)  # Its inverse is too coarse.
    is_usual = fixed is not None and bool(((abs(fixed) > 1e-30) & (abs(fixed) < 1e30)).all())
    return x * (1 / scale) if is_usual and _comes_from_levels(x.value) else x / scale


def _comes_from_levels(value: Value, depth: int = 12) -> bool:
    op = value.made_by(*POINTWISE, *VIEWS, *CONTRACTIONS)
    if op is None or not depth:
        return False
    if op.name == "cast" and op.operands[0].dtype.kind in "iu":
        return True
    return _comes_from_levels(op.operands[0], depth - 1)


def quantized(x: Any, scale: Any, zero: Any, like: Any) -> Any:
    """With one scale. Where there is no zero point, the dtype is that of `like`."""
    zero = like.dtype.type(0) if zero is None else zero.reshape(())
    return saturated(in_steps(x, scale.reshape(())), zero, zero.dtype)


def dequantized(x: Any, scale: Any, zero: Any, axis: int = 0) -> Any:
    factor = widened(spread(scale, x, axis))
    offset = None if zero is None else spread(zero, x, axis)
    if x.dtype.itemsize > 2:
        return (x if offset is None else x - offset).astype(factor.dtype) * factor
    real = x.astype(factor.dtype)
    real = (real if offset is None else real - offset.astype(factor.dtype)) * factor
    if x.dtype.itemsize > 1 or scale.ndim > 1 or (offset is not None and offset.ndim > factor.ndim):
        return real
    return Dequantized(real, Levels(x, scale, zero, axis_of(axis, x.ndim) if factor.ndim else None))


def dynamic_levels(x: Any) -> Levels:
    """`x` in unsigned bytes that just span its values and 0."""
    low, high = np.min(x, initial=0), np.max(x, initial=0)
    scale = np.where(high == low, 1, (high - low) / 255)
    zero = saturated(-low / scale, np.uint8(0), np.uint8)
    return Levels(saturated(x / scale, zero, np.uint8), scale, zero)


def blockwise(apply: Callable[..., Any], x: Any, axis: int, block: int, *parameters: Any) -> Any:
    """`apply(x, *parameters)`, where a parameter has one element for each `block` along `axis`."""
    at = axis_of(axis, x.ndim)
    size, before, after = x.shape[at], x.shape[:at], x.shape[at + 1 :]
    if block < 1:
        raise ValueError("its block_size must be positive")

    def part(first: Any, count: Any, length: Any) -> Any:
        lead = (slice(None),) * at
        elements = x[(*lead, slice(first * block, first * block + count * length))]
        own = [
            each
            if each is None or each.value.tensor.size == 1
            else each[(*lead, slice(first, first + count), None)]
            for each in parameters
        ]
        result = apply(elements.reshape(*before, count, length, *after), *own)
        return result.reshape(*before, count * length, *after)

    if isinstance(size, int):
        block = min(block, max(size, 1))
        whole, rest = divmod(size, block)
        parts = [part(0, whole, block), *([part(whole, 1, rest)] if rest else [])]
        return np.concatenate(parts, at)
    return apply(
        x, *(p if p is None else np.take(p, count_up(size) // block, at) for p in parameters)
    )


def unpacked(packed: Any, bits: int) -> Any:
    """The fields of each byte along the last axis, lowest first."""
    if bits not in (2, 4, 8):
        raise NoLowering(f"its weights have {bits} bits, and not 2, 4 or 8")
    if packed.dtype != np.uint8:
        raise ValueError(f"its packed weights are {packed.dtype}")
    if bits == 8:
        return packed
    fields = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(fields, -1).reshape(*packed.shape[:-1], packed.shape[-1] * len(fields))


def take_levels(table: Any, indices: Any, axis: int) -> Any:
    """`np.take`. A table of 4 bits is read as int8, and is kept two to a byte again here."""
    stored = table.value.made_by("constant")
    if stored and table.dtype == np.int8 and axis < table.ndim - 1 and table.shape[-1] % 2 == 0:
        levels = stored.attrs["value"]
        if (low := int(levels.min(initial=0))) + 16 > levels.max(initial=0):
            pairs = lift(packed_fields((levels - low).view(np.uint8), 4))
            return unpacked(np.take(pairs, indices, axis), 4).astype(np.int8) + low
    return np.take(table, indices, axis)


def take_dequantized(source: Levels, indices: Any, axis: int) -> Any:
    """Dequantise only what is looked up, so that a table stays narrow."""
    table, across, block = source.levels, source.axis, source.block
    levels, parameters = take_levels(table, indices, axis), (source.scale, source.zero)
    if across is None:
        return dequantized(levels, *parameters)
    if block and across == axis:
        indices = np.where(indices < 0, indices + table.shape[axis], indices) // block

    def taken(parameter: Any) -> Any:
        if not block:
            parameter = np.broadcast_to(spread(parameter, table, across), table.shape)
        return np.take(parameter, indices, axis)

    own = [None if each is None else taken(each) for each in parameters]
    if block and across != axis:
        return blockwise(scaled, levels, across + (across > axis) * (indices.ndim - 1), block, *own)
    return scaled(levels, *own)


def scaled(levels: Any, scales: Any, zeros: Any) -> Any:
    """For parameters that broadcast against the levels as they are."""
    wide = levels.astype(np.float32)
    return (wide if zeros is None else wide - zeros.astype(np.float32)) * widened(scales)


def transposed_levels(source: Levels, axes: Sequence[int]) -> Levels:
    scale, zero = (
        each.transpose(axes) if source.block and each is not None else each
        for each in (source.scale, source.zero)
    )
    axis = None if source.axis is None else list(axes).index(source.axis)
    return Levels(source.levels.transpose(axes), scale, zero, axis, source.block)


def unsigned(x: Any, zero: Any) -> tuple[Any, Any]:
    """The same levels from 0 up. The CPU multiplies unsigned bytes by signed ones."""
    if x.dtype != np.int8:
        return x, zero
    return x.astype(np.uint8) ^ 128, lift(np.uint8(0) if zero is None else zero).astype(
        np.uint8
    ) ^ 128


def integer_product(a: Any, b: Any, a_zero: Any, b_zero: Any) -> Any:
    return centred(*unsigned(a, a_zero), -2) @ centred(b, b_zero, -1)


def real_product(a: Levels, b: Levels, bias: Any = None) -> Any:
    """`a` has one scale or one for each row, and `b` one or one for each column."""
    b_zero = b.zero if b.zero is None or b.levels.ndim > 2 else b.zero.reshape(-1)
    sums = integer_product(a.levels, b.levels, a.zero, b_zero)
    sums = sums if bias is None else sums + bias
    factor = widened(spread(a.scale, a.levels, -2)) * widened(spread(b.scale, b.levels, -1))
    return sums.astype(np.float32) * factor


def byte_operands(x: Any, weight: Any, axis: int) -> tuple[Levels, Levels] | None:
    """The bytes behind both, if the scales can wait until after a product that keeps `axis`."""
    if not (isinstance(x, Dequantized) and isinstance(weight, Dequantized)):
        return None
    fits = x.source.axis is None and weight.source.axis in (None, axis)
    fits = fits and not weight.source.block
    constant = weights_of(weight.source.levels) is not None
    return (x.source, weight.source) if fits and constant else None
