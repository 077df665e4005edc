"""Has attention read its keys and values where they lie, as a decoder's KV cache must be read.

Programs join the segments of a cache, widen it from float16, repeat it for each head of queries
that shares it, and scale it. Each of those would copy all of it at every token.
"""

import numpy as np

from ...ir import dims
from ...ir.attention import attention_operands, heads_per_key
from ...ir.indexing import Index, variables, view_index
from ...ir.ops import VIEWS
from ...ir.program import Op, Program, Value
from ...ir.rewriting import Rewriter, rewrite
from .fold import scalar_of
from .prune import remove_dead

MAX_SEGMENTS = 8


def read_caches_in_place(program: Program) -> None:
    rewrite(program, lambda new, op: _in_place(new, op) if op.name == "attention" else None)
    for function in program.routines():
        remove_dead(function.body)


def _in_place(new: Rewriter, op: Op) -> Value | None:
    if "key_segments" in op.attrs:
        return None
    query, (key,), (value,), terms = attention_operands(op.operands, op.attrs)
    (keys, factor), (values, _) = _segments(new, key, True), _segments(new, value, False)
    if factor != 1:
        shape = (*query.shape[:-1], key.shape[-2])
        scale = new.make("splat", (), shape, value=np.array(factor, query.dtype))
        terms["scale"] = (
            new.make("multiply", [terms["scale"], scale]) if "scale" in terms else scale
        )
    attrs = op.attrs | {"terms": tuple(terms), "key_segments": len(keys)}
    return new.make("attention", [query, *keys, *values, *terms.values()], **attrs)


def _segments(new: Rewriter, matrix: Value, may_scale: bool) -> tuple[list[Value], float]:
    """Views of the earliest tensors that `matrix` is laid out from, and the factor left out."""
    source, index, factor = matrix, variables("i", matrix.shape), 1.0
    best = source, _axes_of(source, index, matrix), factor
    while (op := source.op) is not None:
        numbers = [scalar_of(operand) for operand in op.operands]
        if op.name in VIEWS:
            source, index = op.operands[0], view_index(op, index)
        elif op.name == "cast" and op.operands[0].dtype == np.float16 and source.dtype.kind == "f":
            source = op.operands[0]
        elif op.name == "multiply" and may_scale and source.dtype == matrix.dtype:
            position = int(numbers[1] is not None)
            if (number := numbers[position]) is None:
                break
            source, factor = op.operands[1 - position], factor * float(number)
        else:
            break
        if (axes := _axes_of(source, index, matrix)) is not None:
            best = source, axes, factor
    source, axes, factor = best
    assert axes is not None
    pieces, rank, concat = [source], len(matrix.shape), source.made_by("concat")
    if concat and concat.attrs["axis"] == axes.get(rank - 2):
        pieces = concat.operands if len(concat.operands) <= MAX_SEGMENTS else pieces
    # Only the long axes change places, so that what lies in order needs no transpose.
    long = iter(axes[axis] for axis in sorted(axes))
    order = [next(long) if axis in axes.values() else axis for axis in range(len(source.shape))]
    shapes = ([each.shape[axes[a]] if a in axes else 1 for a in range(rank)] for each in pieces)
    turned = (new.transpose(each, order) for each in pieces)
    return list(map(new.reshape, turned, shapes)), factor


def _axes_of(source: Value, index: Index, matrix: Value) -> dict[int, int] | None:
    """The axis of `source` for each long one of `matrix`, whose elements it has at `index`.

    Only the heads may be repeated, and if there is just one of those, it has no axis.
    """
    own, heads, axes = variables("i", matrix.shape), len(matrix.shape) - 3, {}
    for axis, (position, size) in enumerate(zip(index, source.shape, strict=True)):
        group = heads_per_key(matrix.shape[heads], size)
        if size == 1:
            continue
        if position in own and matrix.shape[own.index(position)] == size:
            axes[own.index(position)] = axis
        elif group is not None and position == dims.floordiv(own[heads], group) != 0:
            axes[heads] = axis
        else:
            return None
    is_whole = all(axis in axes or axis == heads or n == 1 for axis, n in enumerate(matrix.shape))
    return axes if is_whole else None
