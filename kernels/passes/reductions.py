"""Cuts a long reduction in two: first over chunks, which lanes share, and then over their results.

The chunks depend only on the sizes of the call, so the rounding does too.
"""

from ...scheduler.ir import dims
from ...scheduler.ir.dims import Dim, floordiv, maximum, minimum
from ...scheduler.ir.indexing import is_horizontal
from ...scheduler.ir.ops import POINTWISE
from ...scheduler.ir.program import Op, Program, Value, walk
from ...scheduler.ir.rewriting import Rewriter, rewrite

CHUNK = 16384
"""About how many elements one chunk reads."""
MIN_TERMS = 16
"""A chunk has at least this many for each result, so that its results are few to write. More rows
of a wide matrix at once would be more than the CPU can fetch ahead."""
MIN_CHUNKS = 4
MIN_LENGTH = 256
MIN_ROWS = 8


def split_reductions(program: Program) -> None:
    spread: set[Value] = set()
    for function in program.routines():
        for op in reversed(list(walk(function.body))):
            passes_on = op.name in (*POINTWISE, "reshape", "transpose") and op.result in spread
            if passes_on or op.name == "broadcast":
                spread.update(op.operands)
    rewrite(program, lambda new, op: _split(new, op, spread) if op.name == "reduce" else None)


def _as_one_axis(new: Rewriter, op: Op, axes: list[int], spread: set[Value]) -> Value:
    """Neighbouring axes of what is in memory already, so that short ones fill vectors together."""
    shape = list(op.operands[0].shape)
    shape[axes[0] : axes[-1] + 1] = [dims.product(shape[axis] for axis in axes)]
    source = new.reshape(op.operands[0], shape)
    whole = new.make("reduce", [source], axes=(axes[0],), combine=op.attrs["combine"])
    assert whole.op is not None
    return new.reshape(_split(new, whole.op, spread) or whole, op.result.shape)


def _split(new: Rewriter, op: Op, spread: set[Value]) -> Value | None:
    shape, axes = op.operands[0].shape, op.attrs["axes"]
    long = [axis for axis in axes if shape[axis] != 1]
    if not long:
        return None
    adjacent = len(long) > 1 and long[-1] - long[0] == len(long) - 1
    if adjacent and op.operands[0].op is None:
        return _as_one_axis(new, op, long, spread)
    length, rows = dims.product(shape[axis] for axis in long), dims.product(shape[: long[0]])
    terms = maximum(floordiv(CHUNK, maximum(dims.product(shape[long[-1] + 1 :]), 1)), MIN_TERMS)
    if dims.nonnegative(maximum(MIN_CHUNKS * terms, MIN_LENGTH) - length):
        return None
    # As in a softmax: a row of unknown length goes through all of its passes in one kernel.
    many_rows = not isinstance(rows, int) or rows >= MIN_ROWS
    of_rows = op.result in spread and is_horizontal(op) and len(long) == 1
    if of_rows and many_rows and not isinstance(length, int):
        return None
    chunks: list[Dim] = []
    for axis in reversed(axes):
        chunks.insert(0, maximum(minimum(shape[axis], terms), 1))
        terms = maximum(floordiv(terms, chunks[0]), 1)
    partial = new.make("reduce", op.operands, **op.attrs, chunks=tuple(chunks))
    return new.make("reduce", [partial], **op.attrs, alone=True)
