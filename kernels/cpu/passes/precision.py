"""Marks the products that a lower precision makes faster, with the types that they may take.

A kernel takes the first that its CPU is fast at. An operation that would gain nothing stays exact.
"""

import math

import numpy as np

from ....scheduler.ir import dims
from ....scheduler.ir.attention import attention_operands
from ....scheduler.ir.program import Op, Program
from ..quantization import NARROW_TYPES, DepthBlocks
from .products import weight_shape
from .winograd import suits_winograd

TYPES = {"high": ("i16",), "medium": ("bf16", "i16"), "low": ("bf16", "i16")}
COSTS = {"i16": (20, 10, 1000), "bf16": (20, 20, 1000), "i8": (48, 48, 0)}
"""What quantising adds for each element of a row, for each result and for each row, in units of
what one multiplication saves over the next wider type."""
MOST_PADDING = 1.25
"""A product may grow by this factor as its blocks are filled with zeros."""
MAX_DEPTH = 1 << 15
MAX_GATE = 1 << 18
"""Up to so many weights, a product of an image's one pooled pixel stays exact. It takes little
time, and as a squeeze-and-excitation gate, it would give every pixel the same error."""
HEAD_WIDTHS, MAX_HEAD_WIDTH = 96, 256
"""Attention gains if a key and a value together have at least the first."""
LEAST_QUERIES = 32


def allow_int8(program: Program) -> None:
    """Before some convolutions become matmuls. int8 can cost their networks a fifth of a result."""
    for op in program.routine_ops() if program.precision == "low" else ():
        if op.name == "matmul" and op.result.dtype == np.float32:
            op.attrs["quantized"] = ("i8",)


def mark_precision(program: Program) -> None:
    if program.precision == "highest":
        return
    # A stream's bits must not depend on how it is cut, and its steps would gain nothing.
    has_state = program.globals or any("variables" in each.attrs for each in program.routines())
    for op in program.routine_ops():
        allowed = (*op.attrs.pop("quantized", ()), *TYPES[program.precision])
        is_packed = op.name in ("matmul", "conv") and op.attrs.get("packed")
        if (is_packed or op.name == "conv") and op.result.dtype == np.float32:
            op.attrs["rough"] = True  # Even where the sums stay exact, their activation gains.
        if is_packed:
            if gaining := tuple(name for name in allowed if _gains(op, name)):
                op.attrs["quantized"] = gaining
        elif op.name == "attention" and not has_state and _attention_gains(op):
            op.attrs["quantized"] = ("i16",)


def _gains(op: Op, name: str) -> bool:
    if op.result.dtype != np.float32 or op.attrs.get("groups", 1) > 1:
        return False
    if op.name == "conv" and suits_winograd(op):
        return name == "i16"  # Its transforms would magnify the error of the others.
    *lengths, channels, columns = weight_shape(op)
    taps, (per_element, per_result, per_row) = math.prod(lengths), COSTS[name]
    depth = taps * channels
    if depth * columns <= depth * per_element + columns * per_result + per_row or depth > MAX_DEPTH:
        return False
    if op.result.shape[1:-1] == (1, 1) and depth * columns <= MAX_GATE:
        return False
    blocks = DepthBlocks.of(taps, channels, NARROW_TYPES[name])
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
