"""Marks the weights that kernels read in a packed form, and puts their other operand in rows."""

from ....scheduler.ir.indexing import stride_of, under_views
from ....scheduler.ir.ops import SOURCES
from ....scheduler.ir.program import Op, Program, Value
from ....scheduler.ir.rewriting import Rewriter, rewrite
from .convolutions import is_depthwise

MAX_PACKED_DEPTH = 1 << 15
"""A deeper product is summed in pieces, by the kernel that packs as it goes."""


def pack_weights(program: Program) -> None:
    rewrite(program, _prepare)


def _prepare(new: Rewriter, op: Op) -> None:
    if op.name not in ("matmul", "conv", "pool"):
        return
    if op.name == "conv" and is_depthwise(op):
        op.operands[1] = _in_rows(new, op.operands[1])
    elif op.name == "conv" or (op.name == "matmul" and _is_weight(op.operands[1])):
        op.attrs["packed"] = True
    op.operands[0] = _in_rows(new, op.operands[0])


def _is_weight(value: Value) -> bool:
    if not value.made_by("constant") or len(value.shape) != 2 or value.tensor.size == 1:
        return False
    depth = value.shape[0]
    return isinstance(depth, int) and (depth <= MAX_PACKED_DEPTH or value.dtype.itemsize < 4)


def _in_rows(new: Rewriter, value: Value) -> Value:
    """`value`, or a copy if its last axis does not lie in memory as a run."""
    base = under_views(value)
    made_up = base.made_by(*SOURCES) or (base.made_by("constant") and base.tensor.size == 1)
    return new.make("clone", [value]) if made_up or stride_of(value, -1) != 1 else value
