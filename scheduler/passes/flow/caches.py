"""Writes `cache.write` out in plainer operations: as a new cache, or as an append to the old."""

import numpy as np

from ...ir import dims
from ...ir.dims import Dim, Shape
from ...ir.program import INDEX, Op, Program, TensorType, Value
from ...ir.rewriting import Rewriter, rewrite


def expand_cache_writes(program: Program) -> None:
    rewrite(program, lambda new, op: _new_cache(new, op) if op.name == "cache.write" else None)


def _new_cache(new: Rewriter, op: Op) -> Value:
    (past, rows, starts), axis, shape = op.operands, op.attrs["axis"], op.result.shape
    padded = new.pad(past, axis, 0, shape[axis] - past.shape[axis])
    is_old = new.make("less", [_counting(new, axis, shape), _along(new, starts, 0, shape)])
    zeros = new.make("splat", (), shape, value=np.zeros((), past.dtype))
    kept = new.make("where", [is_old, padded, zeros])
    places = new.make("add", [_counting(new, axis, rows.shape), _along(new, starts, 0, rows.shape)])
    axes = tuple(-1 if each == axis else each for each in range(len(shape)))
    return new.make("scatter", [kept, rows, places], axes=axes)


def alignment_check(op: Op) -> Op:
    """That the sizes are those of an append."""
    held, added = (each.shape[op.attrs["axis"]] for each in op.operands[:2])
    message = (
        *(f"{op.location}: the carried cache has ", held, " positions and the call adds ", added),
        *(", but its total length (that of the attention mask) is ", op.attrs["total"]),
    )
    attrs = {"value": op.attrs["total"] - held - added, "relation": "==", "message": message}
    return Op("require", attrs=attrs)


def appended_rows(new: Rewriter, op: Op) -> Value:
    """The new rows. Reading them fails unless every item of the batch starts at the cache's end."""
    (past, rows, starts), axis = op.operands, op.attrs["axis"]
    end = new.add("size", (), TensorType((), INDEX), value=past.shape[axis])
    is_shifted = new.make("not_equal", [starts, _along(new, end, 0, starts.shape)])
    # An index of 1 is outside this table, so the lookup is the check.
    table = new.make("splat", (), (1,), value=np.array(True))
    index = new.add("cast", [is_shifted], starts.tensor)
    is_aligned = new.make("gather", [table, index], axes=(-1,))
    assert is_aligned.op is not None
    is_aligned.op.location = f"{op.location}, where a carried cache takes no 0 in the mask"
    zeros = new.make("splat", (), rows.shape, value=np.zeros((), rows.dtype))
    return new.make("where", [_along(new, is_aligned, 0, rows.shape), rows, zeros])


def _along(new: Rewriter, line: Value, axis: int, shape: Shape) -> Value:
    """`line`, laid along one axis of `shape` and repeated along the others."""
    laid: list[Dim] = [1] * len(shape)
    laid[axis] = dims.product(line.shape)
    return new.make("broadcast", [new.make("reshape", [line], laid)], shape)


def _counting(new: Rewriter, axis: int, shape: Shape) -> Value:
    return _along(new, new.add("iota", (), TensorType((shape[axis],), INDEX)), axis, shape)
