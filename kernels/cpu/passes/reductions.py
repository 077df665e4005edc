"""Cuts a long reduction over few rows in two, so that lanes can share it.

Partial sums over fixed chunks also lose less precision than one running sum.
"""

from typing import Any

import numpy as np

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.elementwise import identity
from ....scheduler.ir.program import Op, Program, TensorType, Value, all_host_blocks

CHUNK = 8192
MIN_ROWS = 8
"""With at least this many rows, or a number that varies, the rows are what lanes share."""
MAX_COLUMNS = 1024


def split_reductions(program: Program) -> None:
    for block in all_host_blocks(program):
        block.ops = [new for op in block.ops for new in _split(op)]


def _split(op: Op) -> list[Op]:
    if op.name != "reduce":
        return [op]
    shape = op.operands[0].shape
    axes = [axis for axis in op.attrs["axes"] if shape[axis] != 1]
    if not axes:
        return [op]
    length, results = dims.product(shape[axis] for axis in axes), op.result.tensor.size
    rows = dims.product(shape[: axes[0]])
    if not isinstance(results, int) or not isinstance(rows, int) or not 0 < rows < MIN_ROWS:
        return [op]
    chunk = max(CHUNK * rows // max(results, 1), 64)
    if results > rows * MAX_COLUMNS or (isinstance(length, int) and length <= 4 * chunk):
        return [op]
    return _by_axis(op, axes) if len(axes) > 1 else _by_chunk(op, axes[0], chunk)


def _by_axis(op: Op, axes: list[int]) -> list[Op]:
    (source,) = op.operands
    shape = tuple(1 if axis == axes[-1] else size for axis, size in enumerate(source.shape))
    type = TensorType(shape, source.dtype)
    inner = Op("reduce", [source], [type], op.attrs | {"axes": (axes[-1],)}, location=op.location)
    op.operands = inner.results.copy()
    return [*_split(inner), *_split(op)]


def _by_chunk(op: Op, axis: int, most: int) -> list[Op]:
    (source,) = op.operands
    shape, combine = source.shape, op.attrs["combine"]
    ops: list[Op] = []

    def make(name: str, operands: list[Value], *middle: Dim, **attrs: Any) -> Value:
        type = TensorType((*shape[:axis], *middle, *shape[axis + 1 :]), source.dtype)
        ops.append(Op(name, operands, [type], attrs, location=op.location))
        return ops[-1].result

    count, chunk = dims.ceildiv(shape[axis], most), dims.minimum(shape[axis], most)
    if count * chunk != shape[axis]:
        neutral = np.asarray(identity(combine, source.dtype))
        padding = make("splat", [], count * chunk - shape[axis], value=neutral)
        source = make("concat", [source, padding], count * chunk, axis=axis)
    chunks = make("reshape", [source], count, chunk)
    partial = make("reduce", [chunks], count, 1, axes=(axis + 1,), combine=combine)
    whole = make("reduce", [partial], 1, 1, axes=(axis,), combine=combine, alone=True)
    return [*ops, Op("reshape", [whole], location=op.location).adopt(op.results)]
