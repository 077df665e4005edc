"""Kernels that loop over rows and columns: fused elementwise code, reductions and transposes."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import NamedTuple

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.indexing import (
    Index,
    delinearize,
    is_horizontal,
    last_long_axis,
    linearize,
    symbols_in,
    trace_indices,
    variables,
    window_index,
)
from ....scheduler.ir.program import Block, Op, Value
from ...codegen.assembly import Register
from ...codegen.elements import Elements, Source
from ...codegen.scopes import Extent
from ..passes.loops import COLUMN_STEP, MAX_TRANSPOSED, TRANSPOSE_COLUMNS, transposed_bindings
from .kernel import Kernel
from .scratch import STRIP, SUMS
from .transposes import Span, copy_transposed

FEW_COLUMNS = 3
"""Up to this many go one by one, which is faster than a mostly empty vector."""
MAX_UNROLLED_OPS = 24
MAX_SEGMENTS = 32

_STAGED_BYTES = 16 * 8 * TRANSPOSE_COLUMNS
assert STRIP + MAX_TRANSPOSED * _STAGED_BYTES <= SUMS


class _Segment(NamedTuple):
    """Columns for which each of some concats takes the same one of its pieces."""

    start: Dim
    length: Dim
    pieces: dict[Op, int]


class Loops(Kernel):
    def write_unit(self, elements: Elements, unit: Register) -> None:
        shape, split = self.store.operands[1].shape, self.plan.split
        elements.streams = True
        rows, part = self.blocks(elements, unit, *map(dims.product, (shape[:split], shape[split:])))
        self._write(elements, *rows, part, self.plan.block[1])

    def write_rows(self, elements: Elements, top: Register, bottom: Register) -> None:
        """As a stage of a chain: every column of some rows."""
        columns = dims.product(self.store.operands[1].shape[self.plan.split :])
        self._write(elements, top, bottom, (top.like(0), elements.number(columns)), columns)

    def _write(
        self,
        elements: Elements,
        top: Register,
        bottom: Register,
        part: tuple[Register, Register],
        block: Dim,
    ) -> None:
        """The columns in `part`, which are a `block` of them."""
        split, space = self.plan.split, self.store.operands[1]
        uses, columns = _Uses(self.body, split), dims.product(space.shape[split:])
        one_block = dims.nonnegative(block - columns)
        with elements.each_index(top, bottom, space.shape[:split]) as (row, _):
            stash = uses.stash and _Stash(elements, self.store, *uses.stash)
            for op, at in uses.per_row:
                elements.element(op.result, uses.instantiate(at, row))
            for segment in uses.segments(columns):
                elements.pieces = segment.pieces
                start, length = elements.number(segment.start), elements.number(segment.length)
                first, stop = (part[0] - start).max(0), (part[1] - start).min(length)
                if one_block:
                    first, stop, extent = start.like(0), length, Extent.of(segment.length)
                elif segment.pieces:
                    extent = Extent(1, Extent.of(segment.length).most, 1)
                else:
                    extent = Extent.of(columns, block, COLUMN_STEP)
                for column in self._columns(elements, uses, first, stop, segment, extent):
                    index = (*row, *delinearize(segment.start + column, space.shape[split:]))
                    if stash:
                        stash.only = index
                    elements.write(self.store, index, elements.element(space, index))

    def _columns(
        self,
        elements: Elements,
        uses: "_Uses",
        first: Register,
        stop: Register,
        segment: _Segment,
        extent: Extent,
    ) -> Iterable[Dim]:
        length, width = segment.length, elements.vector_width
        few = isinstance(length, int) and length <= FEW_COLUMNS
        unrolled = few and extent.least == length and len(self.body.ops) <= MAX_UNROLLED_OPS
        if unrolled and not segment.pieces and not uses.stash:
            return range(extent.least)
        if few or not uses.vectorises:
            return elements.vector_loop(first, stop, length, 0)
        if uses.stash or self.store.name == "store.scatter":
            return elements.vector_loop(first, stop, length, width, extent.multiple % width == 0)
        # Several registers of sums hide each other's latency, and read whole cache lines.
        return elements.covering_loop(first, stop, length, extent, 4 if uses.per_element else 1)


class _Uses:
    """How the reductions and concats of an executable relate to its loops."""

    def __init__(self, body: Block, split: int) -> None:
        store = body.ops[-1]
        space = store.operands[1]
        self._index = index = variables("i", space.shape)
        inner = symbols_in(index[split:])
        needed = trace_indices(body, store.operands[1:], index)
        uses = [(op, at) for op in body.ops if op.name == "reduce" for at in needed[op.result]]
        self.per_row = [(op, at) for op, at in uses if not inner & symbols_in(at)]
        self.per_element = [op for op, at in uses if inner & symbols_in(at)]
        # A reduction along memory wants the vectors for itself.
        self.vectorises = not any(map(is_horizontal, self.per_element))
        if store.name == "store.scatter" and split not in store.attrs["axes"]:
            self.vectorises = False

        self._concats: dict[Op, list[Dim]] = {}
        """Those that lie along the columns, with the column at which each piece ends."""
        for op in (op for op in body.ops if op.name == "concat" and inner):
            (at, *others), axis = needed[op.result], op.attrs["axis"]
            end = index[split] - at[axis]
            if not others and not any(name.name.startswith("#") for name in dims.symbols(end)):
                self._concats[op] = [end := end + piece.shape[axis] for piece in op.operands]

        self.stash: tuple[Op, Value] | None = None
        if store.name == "store" and store.operands[0].type == space.type and not self._concats:
            for op, at in self.per_row:
                (source,) = op.operands
                fits = source.type == space.type and op.attrs["axes"] == (split,)
                reused = index in needed[source] and at[:split] == index[:split]
                if fits and reused and source.op is not None and source.op.name != "load":
                    self.stash = (op, source)

    def instantiate(self, at: Index, row: Index) -> Index:
        """`at`, which is in terms of this object's own variables, for one row."""
        pairs = zip(self._index, row, strict=False)
        values = {name: new for old, new in pairs for name in dims.symbols(old)}
        return tuple(dims.substitute(dim, values) for dim in at)

    def segments(self, columns: Dim) -> list[_Segment]:
        """Each gets a loop of its own, which needs no masks to keep within the pieces."""
        fixed = {
            op: [dims.evaluate(end, {}) for end in ends]
            for op, ends in self._concats.items()
            if all(isinstance(end, int) for end in ends)
        }
        if fixed and isinstance(columns, int):
            cuts = {0, columns, *(n for ends in fixed.values() for n in ends if 0 < n < columns)}
            if len(cuts) <= MAX_SEGMENTS + 1:
                return [
                    _Segment(
                        start,
                        stop - start,
                        {op: sum(n <= start for n in ends[:-1]) for op, ends in fixed.items()},
                    )
                    for start, stop in pairwise(sorted(cuts))
                ]
        for op, ends in reversed(self._concats.items()):
            if ends[-1] == columns == op.result.shape[op.attrs["axis"]]:
                spans = enumerate(pairwise([0, *ends]))
                return [_Segment(start, stop - start, {op: n}) for n, (start, stop) in spans]
        return [_Segment(0, columns, {})]


class _Stash:
    """Parks what a reduction takes in, in the row of the output, for the last pass to read back."""

    def __init__(self, elements: Elements, store: Op, reduction: Op, value: Value) -> None:
        self.only: Index | None = None
        """The element that is about to be overwritten. No other is safe to read."""
        self._elements, self._value = elements, value
        self._base = elements.bases[store.operands[0]]
        elements.on_reduce[reduction] = self._park
        elements.sources[value] = self._fetch

    def _park(self, index: Index, element: Register) -> None:
        value = self._value
        self._elements.store(self._base, linearize(index, value.shape), value.dtype, element)

    def _fetch(self, index: Index) -> Register | None:
        if index != self.only:
            return None
        value = self._value
        return self._elements.load(self._base, linearize(index, value.shape), value.dtype)


class Transpose(Kernel):
    """Before each few rows, it copies what they read of the transposed operands into rows."""

    def write_unit(self, elements: Elements, unit: Register) -> None:
        code, space, split = self.code, self.store.operands[1], self.plan.split
        shape, side = space.shape, self.target.vector_width
        axis, columns = last_long_axis(shape[:split]) or 0, dims.product(shape[split:])
        count = dims.product(shape[:axis])
        sheets, rows, part = self.blocks(elements, unit, count, shape[axis], columns)
        with (
            elements.loop(*sheets, count) as sheet,
            code.loop(*rows, side) as top,
            elements.nested(),
        ):

            def index_of(row: Dim, column: Dim) -> Index:
                outer = (*delinearize(sheet, shape[:axis]), *delinearize(row, shape[axis:split]))
                return (*outer, *delinearize(column, shape[split:]))

            some, across = Span(top, (top + side).min(rows[1]), shape[axis]), Span(*part, columns)
            staged = {}
            for number, binding in enumerate(transposed_bindings(self.body, split)):
                staged[binding] = self.scratch + STRIP + number * _STAGED_BYTES
                self._stage(elements, binding, index_of, some, across, staged[binding])
            with elements.loop(*some) as row:
                later = dims.minimum(row + side, shape[axis] - 1), elements.bind(part[0], columns)
                target = window_index(self.store, index_of(*later))
                elements.prefetch(self.store.operands[0], target, TRANSPOSE_COLUMNS)
                before = (elements.number(row) - top) * TRANSPOSE_COLUMNS - part[0]
                extent = Extent.of(columns, TRANSPOSE_COLUMNS)
                for column in elements.covering_loop(*across, extent):
                    for binding, start in staged.items():
                        dtype = binding.dtype
                        value = elements.load(start + before * dtype.itemsize, column, dtype)
                        elements.sources[binding] = _always(value)
                    index = index_of(row, column)
                    elements.write(self.store, index, elements.element(space, index))

    def _stage(
        self,
        elements: Elements,
        binding: Value,
        index_of: Callable[[Dim, Dim], Index],
        rows: Span,
        columns: Span,
        start: Register,
    ) -> None:
        space, size = self.store.operands[1], binding.dtype.itemsize

        def read(row: Dim, column: Dim) -> Register:
            (at,) = trace_indices(self.body, [space], index_of(row, column))[binding]
            elements.prefetch(binding, (*at[:-1], at[-1] + 2 * self.target.vector_width), 1)
            value = elements.element(binding, at)
            return value.convert("zext", "i8") if value.kind == "i1" else value

        def place(row: Register, column: Register) -> Register:
            return start + ((row - rows.start) * TRANSPOSE_COLUMNS + column - columns.start) * size

        side = min(self.target.vector_width, self.target.vector_bytes // size)
        copy_transposed(elements, read, rows, columns, side, place)


def _always(value: Register) -> Source:
    return lambda index: value
