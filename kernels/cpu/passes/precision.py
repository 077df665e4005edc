"""Marks the products that a lower precision makes faster, with the fewest bits that they may have.

What a kernel then takes depends on its CPU. An operation that would gain nothing stays exact.
"""

import math
from collections.abc import Iterator

import numpy as np

from ....scheduler.ir import dims
from ....scheduler.ir.attention import attention_operands
from ....scheduler.ir.program import Op, Program, walk
from ..quantization import DepthBlocks
from .products import weight_shape
from .winograd import suits_winograd

COSTS = {16: (20, 10, 1000), 8: (48, 48, 0)}
"""What quantising adds for each element of a row, for each result and for each row, in units of
what one multiplication saves over the next wider type."""
MOST_PADDING = 1.25
"""A product may grow by this factor as its blocks are filled with zeros."""
MAX_DEPTH = 1 << 15
HEAD_WIDTHS, MAX_HEAD_WIDTH = 96, 256
"""Attention gains if a key and a value together have at least the first."""
LEAST_QUERIES = 32


def allow_int8(program: Program) -> None:
    """Before some convolutions become matmuls. int8 can cost their networks a fifth of a result."""
    for op in _ops(program) if program.precision == "low" else ():
        if op.name == "matmul" and op.result.dtype == np.float32:
            op.attrs["narrowest"] = 8


def mark_precision(program: Program) -> None:
    if program.precision == "highest":
        return
    # A stream's bits must not depend on how it is cut, and its steps would gain nothing.
    has_state = program.globals or any("variables" in each.attrs for each in program.routines())
    for op in _ops(program):
        bits = op.attrs.pop("narrowest", 16)
        if op.name in ("matmul", "conv") and op.attrs.get("packed"):
            if gaining := [each for each in COSTS if each >= bits and _gains(op, each)]:
                op.attrs["narrowest"] = min(gaining)
        elif op.name == "attention" and not has_state and _attention_gains(op):
            op.attrs["narrowest"] = 16


def gaining_bits(op: Op) -> list[int]:
    """The sizes of integer that `op` may be quantised to, the best first."""
    return [bits for bits in sorted(COSTS) if bits >= op.attrs.get("narrowest", 32)]


def _ops(program: Program) -> Iterator[Op]:
    return (op for function in program.routines() for op in walk(function.body))


def _gains(op: Op, bits: int) -> bool:
    if op.result.dtype != np.float32 or op.attrs.get("groups", 1) > 1:
        return False
    if op.name == "conv" and suits_winograd(op):
        return True
    *lengths, channels, columns = weight_shape(op)
    taps, (per_element, per_result, per_row) = math.prod(lengths), COSTS[bits]
    depth = taps * channels
    if depth * columns <= depth * per_element + columns * per_result + per_row or depth > MAX_DEPTH:
        return False
    blocks = DepthBlocks.of(taps, channels, bits)
    return blocks.total * blocks.depth <= MOST_PADDING * depth


def _attention_gains(op: Op) -> bool:
    """Keys and values are quantised in each call, so there must be many queries to share that."""
    query, (key, *older), (value, *_), _ = attention_operands(op.operands, op.attrs)
    tokens, widths = query.shape[-2], (key.shape[-1], value.shape[-1])
    if older or {each.dtype for each in (query, key, value)} != {np.dtype(np.float32)}:
        return False
    if not all(isinstance(width, int) and 0 < width <= MAX_HEAD_WIDTH for width in widths):
        return False
    is_many = tokens >= LEAST_QUERIES if isinstance(tokens, int) else tokens == key.shape[-2]
    return is_many and dims.nonnegative(dims.total(widths) - HEAD_WIDTHS)
