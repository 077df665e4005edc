"""The quantised and 16-bit formats of a matmul's operands, and what they mean in NumPy.

A matrix *in blocks* is given by columns, as quantised values (columns, blocks, bytes of a block).
Each byte holds fields of `bits` bits, lowest first. An element is `(value - zero) * scale`, with a
scale and perhaps a zero point for each block; without those, it is the middle value.

A *quantised row* is a record for each block: the block's elements as int8, and then their scale
and their sum as float32.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .program import BFLOAT16, BYTE, DTYPES, Array, DType, TensorType, Value

BITS = (2, 4, 8)
BLOCKS = (256, 128, 64, 32, 16)
MAX_ROW_BLOCK = 32
"""The products of so many int8 and values of 4 bits can be summed in 16 bits."""
RECORD_TAIL = 8
"""The bytes of a record after its elements."""
SMALLEST_PEAK = 1e-30
"""A block with no larger element is rounded to zeros, as the inverse of its scale may overflow."""

HALVES = (BFLOAT16, DTYPES["f16"])


def widened(weight: Array) -> Array:
    """A weight of floats, as float32."""
    if weight.dtype == BFLOAT16:
        return (weight.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return weight.astype(np.float32, copy=False)


def stored_half(value: Value) -> Value | None:
    """The constant of 16 bits, if `value` is one that is widened to float32."""
    op = value.made_by("cast", "from_bfloat16")
    if op is None or value.dtype != np.float32 or not op.operands[0].made_by("constant"):
        return None
    (source,) = op.operands
    return source if op.name == "from_bfloat16" or source.dtype == np.float16 else None


def fields_of(packed: Array, bits: int) -> Array:
    """The fields of the bytes along the last axis, as a byte each."""
    count = 8 // bits
    wide = packed.astype(f"<u{count}", order="C")  # NumPy is slow along short axes.
    spread = wide & (2**bits - 1)
    for number in range(1, count):
        spread |= (wide << number * (8 - bits)) & ((2**bits - 1) << 8 * number)
    fields: Array = spread.view(BYTE)
    return fields


def packed_fields(fields: Array, bits: int) -> Array:
    """The inverse of `fields_of`."""
    count, packed = 8 // bits, fields[..., :: 8 // bits].copy()
    for number in range(1, count):
        packed |= fields[..., number::count] << (number * bits)
    return packed


def row_block(block: int) -> int:
    """The size of the blocks of a quantised row, to go with a matrix in blocks of this size."""
    return min(block, MAX_ROW_BLOCK)


def _record(block: int) -> DType:
    return np.dtype([("elements", np.int8, block), ("scale", np.float32), ("sum", np.float32)])


def run_quantize_rows(arrays: Sequence[Array], attrs: Mapping[str, Any], result: TensorType) -> Any:
    blocks = arrays[0].reshape(-1, attrs["block"])
    peaks = np.abs(blocks).max(-1)
    records = np.empty(len(blocks), _record(attrs["block"]))
    inverses = np.where(peaks > SMALLEST_PEAK, 127 / peaks, 0)
    records["elements"] = np.rint(blocks * inverses[:, None])
    records["scale"] = np.where(np.isfinite(peaks), peaks / 127, np.nan)
    records["sum"] = records["elements"].sum(-1)
    shape: Any = result.shape
    return records.view(BYTE).reshape(shape)


def run_block_matmul(arrays: Sequence[Array], attrs: Mapping[str, Any], result: TensorType) -> Any:
    (left, packed, scales, *zeros), bits = arrays, attrs["bits"]
    values = fields_of(packed, bits).astype(np.float32)
    values -= zeros[0][..., None] if zeros else 2 ** (bits - 1)
    matrix = (values * widened(scales)[..., None]).reshape(len(values), -1).T
    if left.dtype == BYTE:
        records = np.ascontiguousarray(left).view(_record(row_block(values.shape[-1])))
        real = records["elements"] * records["scale"][..., None]
        left = real.reshape(*left.shape[:-1], len(matrix))
    return left @ matrix
