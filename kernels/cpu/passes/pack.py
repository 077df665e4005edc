"""Marks the weights that kernels read in a packed form, and puts other operands in rows.

A large weight of float32 whose every element is exact in 16 bits is stored so. That is true of a
float16 or bfloat16 model, and of any float32 export of one.
"""

import sys

import numpy as np

from ....errors import CompileError
from ....scheduler.ir import dims
from ....scheduler.ir.attention import attention_operands
from ....scheduler.ir.indexing import stride_of, under_views
from ....scheduler.ir.ops import SOURCES
from ....scheduler.ir.program import BFLOAT16, Array, Op, Program, Value
from ....scheduler.ir.rewriting import Rewriter, rewrite
from ....scheduler.ir.trees import check_trees
from ....scheduler.passes.flow.prune import remove_dead
from ....support.parameter_files import is_parameter
from .convolutions import is_depthwise
from .products import RESIDENT_BYTES
from .winograd import suits_winograd

MAX_PACKED_DEPTH = 1 << 15
"""A deeper product is summed in pieces, by the kernel that packs as it goes."""
_READ_ROWS = ("matmul", "block_matmul", "int8_gemm", "quantize_rows", "conv", "pool", "descend")


def pack_weights(program: Program) -> None:
    halves = _NarrowedWeights()
    rewrite(program, lambda new, op: _prepare(new, op, halves))
    for function in program.routines():
        remove_dead(function.body)


def _prepare(new: Rewriter, op: Op, halves: "_NarrowedWeights") -> None:
    if op.name == "attention":
        matrices = attention_operands(op.operands, op.attrs).matrices
        op.operands[: len(matrices)] = [_in_rows(new, matrix) for matrix in matrices]
    if op.name not in _READ_ROWS:
        return
    if op.attrs.get("planar"):  # Its kernel copies what it reads, however that lies.
        return
    if op.name == "descend":
        check_trees(op)
    elif op.name == "int8_gemm":
        op.attrs["packed"] = True
    elif op.name == "block_matmul":
        if not all(v.made_by("constant") and v.tensor.size != 1 for v in op.operands[1:]):
            raise CompileError(f"{op.location}: a matrix in blocks must be a weight")
        op.attrs["packed"] = True
        op.operands[2] = halves.narrowed(new, op.operands[2])
    elif op.name == "conv" and is_depthwise(op):
        op.operands[1] = _in_rows(new, op.operands[1])
    elif op.name == "conv" or (op.name == "matmul" and _is_weight(op.operands[1])):
        op.attrs["packed"] = True
        weight = op.operands[1]
        is_large = dims.nonnegative(weight.tensor.nbytes - RESIDENT_BYTES - 1)
        if is_large and not (op.name == "conv" and suits_winograd(op)):
            op.operands[1] = halves.narrowed(new, weight)
    elif op.name == "matmul":
        op.operands[1] = _in_rows(new, op.operands[1], axes=(-1, -2))
    op.operands[0] = _in_rows(new, op.operands[0])


class _NarrowedWeights:
    """Makes each narrow form once, however many products use the weight."""

    def __init__(self) -> None:
        self._made: dict[int, tuple[Array, Array | None]] = {}

    def narrowed(self, new: Rewriter, weight: Value) -> Value:
        if weight.op is None or weight.dtype != np.float32:
            return weight
        array = weight.op.attrs["value"]
        if is_parameter(array):
            return weight
        if id(array) not in self._made:
            self._made[id(array)] = array, _in_16_bits(array)
        _, narrow = self._made[id(array)]
        return weight if narrow is None else new.constant(narrow)


def _in_16_bits(weight: Array) -> Array | None:
    """Its first line is tried first, as that rules out nearly all weights."""
    parts = weight[..., None].view(np.uint16)
    low, high = np.moveaxis(parts if sys.byteorder == "little" else parts[..., ::-1], -1, 0)
    if not (low[0].any() or low.any()):
        narrow: Array = high.view(BFLOAT16)
        return narrow
    with np.errstate(all="ignore"):
        if (weight[0].astype(np.float16) != weight[0]).any():
            return None
        narrow = weight.astype(np.float16)
        return narrow if (narrow == weight).all() else None


def _is_weight(value: Value) -> bool:
    if not value.made_by("constant") or len(value.shape) != 2 or value.tensor.size == 1:
        return False
    depth = value.shape[0]
    return isinstance(depth, int) and (depth <= MAX_PACKED_DEPTH or value.dtype.itemsize < 4)


def _in_rows(new: Rewriter, value: Value, axes: tuple[int, ...] = (-1,)) -> Value:
    """`value`, or a copy if none of `axes` lies in memory as a run."""
    base = under_views(value)
    made_up = base.made_by(*SOURCES) or (base.made_by("constant") and base.tensor.size == 1)
    has_runs = any(stride_of(value, axis) == 1 for axis in axes)
    return new.make("clone", [value]) if made_up or not has_runs else value
