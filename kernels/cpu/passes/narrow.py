"""Multiplies in 8 or 16 bits where an int32 matmul has a weight, and both sides provably fit.

Sums are still taken in 32 bits, which wrap alike in any order, so no result changes.
"""

import numpy as np

from ....scheduler.ir.ops import VIEWS
from ....scheduler.ir.program import (
    DTYPES,
    Op,
    Program,
    TensorType,
    Value,
    all_host_blocks,
)
from ....scheduler.ir.rewriting import rewrite
from .int8 import as_int8_gemm

NARROW = DTYPES["i16"]
LIMIT = 2**15 - 1


def narrow_matmuls(program: Program) -> None:
    rewrite(program, lambda new, op: as_int8_gemm(new, op) if op.name == "matmul" else None)
    for block in all_host_blocks(program):
        ops: list[Op] = []
        narrowed: dict[Value, Value] = {}
        for op in block.ops:
            if op.name == "matmul" and _can_narrow(*op.operands):
                for operand in (each for each in op.operands if each not in narrowed):
                    ops.append(_narrow(operand, op.location))
                    narrowed[operand] = ops[-1].result
                op.operands = [narrowed[operand] for operand in op.operands]
            ops.append(op)
        block.ops = ops


def _can_narrow(left: Value, right: Value) -> bool:
    depth = left.shape[-1]
    paired = isinstance(depth, int) and depth > 0 and depth % 2 == 0
    weight = right.made_by("constant") is not None and len(right.shape) == 2
    fits = left.dtype == np.int32 and weight and max(_magnitude(left), _magnitude(right)) <= LIMIT
    return paired and fits and left.made_by("constant") is None


def _narrow(value: Value, location: str) -> Op:
    type = TensorType(value.shape, NARROW)
    if (constant := value.made_by("constant")) is None:
        return Op("cast", [value], [type], location=location)
    attrs = {"value": constant.attrs["value"].astype(NARROW)}
    return Op("constant", (), [type], attrs, location=location)


def _magnitude(value: Value, depth: int = 16) -> float:
    """A bound on the absolute value of every element."""
    op = value.op
    if value.dtype.itemsize == 1:
        return 255
    if op is None or depth == 0 or value.dtype.kind != "i":
        return np.inf
    if op.name in ("constant", "splat"):
        array = op.attrs["value"]
        return max(int(array.max(initial=0)), -int(array.min(initial=0)))
    if op.name in ("add", "subtract"):
        return sum(_magnitude(operand, depth // 2) for operand in op.operands)
    if op.name in (*VIEWS, "cast", "clone", "concat"):
        rest = depth - 1 if len(op.operands) == 1 else depth // 2
        return max(_magnitude(operand, rest) for operand in op.operands)
    return np.inf
