"""Marks the products that a lower precision makes faster, with the fewest bits that they may have.

What a kernel then takes depends on its CPU. An operation that would gain nothing stays exact.
"""

import math

import numpy as np

from ....scheduler.ir.program import Op, Program, walk
from ..quantization import DepthBlocks
from .products import weight_shape
from .winograd import suits_winograd

BITS = {"high": 16, "medium": 16, "low": 8}
LEAST = {16: (32, 24), 8: (192, 96)}
"""The depth and the columns from which quantising a row costs less than it saves."""
MOST_PADDING = 1.25
"""A product in int8 may grow by this factor as its blocks are filled with zeros."""


def mark_precision(program: Program) -> None:
    if (bits := BITS.get(program.precision)) is None:
        return
    for op in (op for function in program.routines() for op in walk(function.body)):
        if op.name in ("matmul", "conv") and op.attrs.get("packed"):
            if gaining := [each for each in LEAST if each >= bits and _gains(op, each)]:
                op.attrs["narrowest"] = min(gaining)


def gaining_bits(op: Op) -> list[int]:
    """The sizes of integer that `op` may be quantised to, the best first."""
    return [bits for bits in sorted(LEAST) if bits >= op.attrs.get("narrowest", 32)]


def _gains(op: Op, bits: int) -> bool:
    if op.result.dtype != np.float32 or op.attrs.get("groups", 1) > 1:
        return False
    if op.name == "conv" and suits_winograd(op):
        return bits == 16  # Its transforms would magnify the error of int8 too much.
    *lengths, channels, columns = weight_shape(op)
    taps, (least_depth, least_columns) = math.prod(lengths), LEAST[bits]
    if taps * channels < least_depth or columns < least_columns:
        return False
    blocks = DepthBlocks.of(taps, channels, bits)
    return bits == 16 or blocks.total * blocks.depth <= MOST_PADDING * taps * channels
