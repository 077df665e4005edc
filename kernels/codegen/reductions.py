"""The loops of a reduction.

A long sum of float32 goes in blocks, whose sums are added in float64. Its error then does not grow
with its length, and its order depends on its own shape alone.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from ...scheduler.ir import dims
from ...scheduler.ir.dims import Dim
from ...scheduler.ir.elementwise import identity
from ...scheduler.ir.indexing import (
    Index,
    is_horizontal,
    last_long_axis,
    reduced_lengths,
    through_views,
    variables,
)
from ...scheduler.ir.program import DType, Op, Value
from .arithmetic import any_true, apply, kind_of
from .assembly import Code, Register
from .scopes import Scopes, Vector

FEW_TERMS = 4
"""A row of up to this many goes one by one, which is faster than a mostly empty vector."""
BLOCK_STEPS = 128
"""The most additions in a row that one float32 takes."""
SIDE_BY_SIDE = 4
"""A row of unknown length goes so many registers at a time while it can, to hide their latency."""
SEARCH_WIDTH = 32


class Total:
    """A running sum, product or extreme, of scalars or of each element of vectors."""

    def __init__(self, code: Code, combine: str, dtype: DType, vector_width: int) -> None:
        self._combine, self._dtype = combine, dtype
        self.neutral = code.constant(identity(combine, dtype).item(), kind_of(dtype), vector_width)
        # Products of float32 near 1 round mostly one way, so their errors would add up.
        is_widened = combine == "multiply" and dtype == np.float32
        self._kind = "double" if is_widened else self.neutral.kind
        self._total = code.variable(self.neutral.convert("fpext", self._kind))
        # Apart from the search for a NaN, an extreme is one instruction that waits for little.
        self._apart = dtype.kind == "f" and combine in ("maximum", "minimum")
        self._bits = f"i{8 * dtype.itemsize}"
        self._spoilt = code.variable(code.constant(0, self._bits, vector_width))
        """All ones where a NaN has been seen."""

    def add(self, value: Register) -> None:
        best, value = value.code.match(self._total.get(), value.convert("fpext", self._kind))
        if self._apart:
            better = value > best if self._combine == "maximum" else value < best
            self._total.set(better.select(value, best))
            self._spoilt.set(self._spoilt.get() | value.differs(value).convert("sext", self._bits))
        else:
            self._total.set(apply(self._combine, self._dtype, [best, value]))

    def add_product(self, left: Register, right: Register) -> None:
        """For a sum."""
        total = self._total.get()
        self._total.set(
            left.intrinsic("fmuladd", right, total) if left.is_float else left * right + total
        )

    def get(self) -> Register:
        result = self._total.get().convert("fptrunc", self.neutral.kind)
        return self._spoilt.get().differs(0).select(math.nan, result) if self._apart else result


Combine = Callable[[Register, Register], Register]


def _folded(vector: Register, vector_width: int, combine: Combine) -> Register:
    while vector.vector_width > vector_width:
        half = vector.vector_width // 2
        vector = combine(*(vector.shuffle(vector, range(at, at + half)) for at in (0, half)))
    return vector


def larger(first: Register, second: Register) -> Register:
    """One compare and select, which gives `second` if either is NaN."""
    return (first > second).select(first, second)


def across(vector: Register, combine: Combine) -> Register:
    """All elements of `vector` combined, in pairs."""
    return _folded(vector, 1, combine).element(0)


def write_reduction(
    scopes: Scopes, op: Op, index: Index, outer: Vector | None, term: Callable[[Index], Register]
) -> Register:
    """The element of `op` at `index`, which is a vector if there is an `outer` loop over those."""
    along = last_long_axis(op.operands[0].shape) if outer is None and is_horizontal(op) else None
    if along is None:
        return _write_loops(scopes, op, index, term, None, outer.vector_width if outer else 0)
    length = reduced_lengths(op)[along]
    width = _width_for(length, scopes.vector_width * 4 // min(op.result.dtype.itemsize, 4))
    few = isinstance(length, int) and length <= FEW_TERMS
    return _write_loops(scopes, op, index, term, *((None, 0) if few else (along, width)))


def sought_by(op: Op) -> Value | None:
    """The condition, if `op` gives the first position along a long row where one holds, as the
    second half of an argmax does.
    """
    where, (axis, *others) = op.operands[0].made_by("where"), op.attrs["axes"] or (0,)
    if where is None or others or op.attrs["combine"] != "minimum" or not is_horizontal(op):
        return None
    index = variables("i", where.result.shape)
    (positions, at), (otherwise, _) = (through_views(each, index) for each in where.operands[1:])
    splat = otherwise.made_by("splat")
    counts_up = positions.made_by("iota") is not None and at == (index[axis],)
    is_long = not dims.nonnegative(2 * SEARCH_WIDTH - reduced_lengths(op)[axis])
    is_last_resort = splat is not None and splat.attrs["value"].item() >= 2**62
    return where.operands[0] if counts_up and is_long and is_last_resort else None


@contextmanager
def skipping_to_first(
    scopes: Scopes, op: Op, index: Index, holds: Callable[[Index], Register]
) -> Iterator[None]:
    """In this block `op` takes in only the first stretch of its row in which something `holds`."""
    code, (axis,), earlier = scopes.code, op.attrs["axes"], dict(scopes.parts)
    start, stop = _range(scopes, op, index, axis)
    cursor = code.variable(start)
    with code.repeat() as leave_if, scopes.nested():
        first = cursor.get()
        leave_if(first + SEARCH_WIDTH > stop)
        position = scopes.bind(first, op.operands[0].shape[axis], Vector(SEARCH_WIDTH, None))
        leave_if(any_true(holds((*index[:axis], position, *index[axis + 1 :]))))
        cursor.set(first + SEARCH_WIDTH)
    scopes.parts[op] = cursor.get(), (cursor.get() + SEARCH_WIDTH).min(stop)
    yield
    scopes.parts = earlier


def _write_loops(
    scopes: Scopes,
    op: Op,
    index: Index,
    term: Callable[[Index], Register],
    along: int | None,
    width: int,
) -> Register:
    """The totals are vectors of `width`, which lie along the axis `along` or else an outer loop."""
    code, combine, dtype, shape = (
        scopes.code,
        op.attrs["combine"],
        op.result.dtype,
        op.operands[0].shape,
    )
    lengths = {axis: n for axis, n in reduced_lengths(op).items() if shape[axis] != 1}
    steps = {axis: dims.ceildiv(n, width) if axis == along else n for axis, n in lengths.items()}
    cut = _cut(steps) if combine == "add" and dtype == np.float32 else None
    blocks = code.variable(code.constant(0, "double", width))
    total, at = Total(code, combine, dtype, width), list(index)

    def pair(*two: Register) -> Register:
        return apply(combine, dtype, two)

    def end_block(block: Total) -> None:
        blocks.set(blocks.get() + block.get().convert("fpext", "double"))

    with ExitStack() as loops:
        ranges = {axis: _range(scopes, op, index, axis) for axis in lengths}
        for axis, (start, stop) in ranges.items():
            if cut is not None and axis == cut[0]:
                size = cut[1] * (width if axis == along else 1)
                start = loops.enter_context(code.loop(start, stop, size))
                loops.enter_context(scopes.nested())
                stop, total = (start + size).min(stop), Total(code, combine, dtype, width)
                loops.callback(end_block, total)
            if axis != along:
                at[axis] = loops.enter_context(scopes.loop(start, stop, shape[axis]))
                continue
            if not isinstance(lengths[axis], int) and combine != "multiply":
                wide = SIDE_BY_SIDE * width
                first, start = start, stop - (stop - start).max(0) % wide
                with code.when(first < start), scopes.nested():
                    several = Total(code, combine, dtype, wide)
                    for position in scopes.vector_loop(first, start, shape[axis], wide, True):
                        at[axis] = position
                        several.add(term(tuple(at)))
                    total.add(_folded(several.get(), width, pair))
            sizes = shape[axis], lengths[axis]
            whole = all(dims.divide_exactly(size, width) is not None for size in sizes)
            for position in scopes.vector_loop(start, stop, shape[axis], width, whole):
                at[axis] = position
                value, vector = term(tuple(at)), scopes.vector_of(dims.symbols(at[axis]))
                mask = None if vector is None else vector.mask
                total.add(value if mask is None else mask.select(value, total.neutral))
        if along is None:
            total.add(term(tuple(at)))
    result = total.get() if cut is None else blocks.get().convert("fptrunc", "float")
    return result if along is None else across(result, pair)


def _width_for(length: Dim, vector_width: int) -> int:
    """Two registers hide more of each other's latency. A short row gets no more than it fills."""
    if not isinstance(length, int):
        return vector_width
    if length >= 16 * vector_width and vector_width < 64:
        return 2 * vector_width
    return min(vector_width, 1 << max(length - 1, 1).bit_length())


def _cut(steps: dict[int, Dim]) -> tuple[int, int] | None:
    """The axis along which a sum is cut into blocks, if one is needed, and the steps in a block."""
    room = BLOCK_STEPS
    for axis, count in reversed(steps.items()):
        if not isinstance(count, int) or count > room:
            return axis, room
        room //= max(count, 1)
    return None


def _range(scopes: Scopes, op: Op, index: Index, axis: int) -> tuple[Register, Register]:
    if op in scopes.parts:
        return scopes.parts[op]
    length, size = reduced_lengths(op)[axis], scopes.number(op.operands[0].shape[axis])
    start = scopes.number(index[axis] * length)
    return start, (start + scopes.number(length)).min(size)
