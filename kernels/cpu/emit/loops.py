"""Kernels that loop over rows and columns: fused elementwise code and reductions.

Vectors lie along the rows. Where a row, or what a reduction takes of one, is too short to fill a
vector, each element of a vector has a row of its own.
"""

from collections.abc import Iterable, Iterator, Mapping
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
)
from ....scheduler.ir.ops import VIEWS
from ....scheduler.ir.program import Block, Op, Value
from ...codegen.assembly import Register
from ...codegen.elements import Elements, always
from ...codegen.reductions import Total
from ...codegen.scopes import Extent, Guard, LineSlice
from ..passes.loops import COLUMN_STEP, LONG_ROW
from .kernel import Kernel, Range

FEW_COLUMNS = 4
SHORT_REDUCTION = 12
"""A row of up to this many elements is short, if it is reduced."""
MAX_UNROLLED_OPS = 24
MAX_SEGMENTS = 32

_NEVER: Guard = (-1,)


class _ConcatRange(NamedTuple):
    """Positions for which each of some concats takes the same one of its pieces."""

    start: Dim
    length: Dim
    pieces: dict[Op, int]


class Loops(Kernel):
    def units(self, elements: Elements) -> Register:
        needed = self.is_last_phase() | (elements.number(self.plan.workgroups[-1]) > 1)
        return needed.select(super().units(elements), 0)

    def write_unit(self, elements: Elements, unit: Register) -> None:
        shape, split = self.store.operands[1].shape, self.plan.split
        elements.streams = True
        rows, part = self.blocks(elements, unit, *map(dims.product, (shape[:split], shape[split:])))
        self.write_part(elements, rows, part, self.plan.block[1])

    def write_rows(self, elements: Elements, top: Register, bottom: Register) -> None:
        """As a stage of a chain: every column of some rows."""
        columns = dims.product(self.store.operands[1].shape[self.plan.split :])
        self.write_part(elements, (top, bottom), (top.like(0), elements.number(columns)), columns)

    def write_part(self, elements: Elements, rows: Range, part: Range, block: Dim) -> None:
        """The columns in `part`, which are a `block` of them."""
        uses, shape = _Uses(self.body, self.plan.split), self.store.operands[1].shape
        for down in elements.cases(uses.goes_down):
            if down:
                self._write_down(elements, uses, rows, part, block)
                continue
            with elements.each_index(*rows, shape[: self.plan.split]) as (row, number):
                stash = uses.stash and _Stash(elements, self.store, *uses.stash)
                for phase, (op, at) in enumerate(uses.per_row):
                    if self.plan.phases == 1:
                        elements.element(op.result, uses.instantiate(at, row))
                    else:
                        index = uses.instantiate(at, row)
                        self._reduce_in_phase(elements, op, index, number, part, phase)
                with self.code.when(self.is_last_phase()), elements.nested():
                    self._write_row(elements, uses, stash, row, part, block)

    def _reduce_in_phase(
        self, elements: Elements, op: Op, index: Index, row: Register, part: Range, own: int
    ) -> None:
        """Of a long row, its `own` phase saves a result for each part, and later ones add those."""
        code, dtype, place = self.code, op.result.dtype, row * (self.plan.phases - 1) + own
        count = elements.number(self.plan.workgroups[1])
        saved, total = (
            self.workspace(elements).word(place * count),
            Total(code, op.attrs["combine"], dtype, 0),
        )
        with elements.loop(
            0, ((count > 1) & (self.phase() > own)).select(count, 0), None
        ) as earlier:
            total.add(elements.load(saved, earlier, dtype))
        with code.when(count.equals(1) | self.phase().equals(own)), elements.nested():
            elements.parts[op] = part
            total.add(elements.element(op.result, index, (elements.pin(),)))
            with code.when(count > 1), elements.nested():
                elements.store(saved, elements.bind(part[0] // LONG_ROW), dtype, total.get())
        elements.sources[op.result] = always(total.get())

    def _write_down(
        self, elements: Elements, uses: "_Uses", rows: Range, part: Range, block: Dim
    ) -> None:
        """With vectors that lie down the columns."""
        split, space, columns = self.plan.split, self.store.operands[1], uses.columns
        unrolled = dims.nonnegative(dims.minimum(block, FEW_COLUMNS) - columns)
        is_light = sum(op.name not in VIEWS for op in self.body.ops) <= MAX_UNROLLED_OPS
        with elements.each_line(*rows, space.shape[:split]) as line:
            for row in self._rows_of(elements, uses, line):
                for op, at in uses.per_row:
                    elements.element(op.result, uses.instantiate(at, row))
                if isinstance(columns, int) and unrolled and is_light:
                    ends = (delinearize(column, space.shape[split:]) for column in range(columns))
                    elements.write_together(self.store, [(*row, *end) for end in ends])
                    continue
                with elements.loop(*part, columns) as column:
                    index = (*row, *delinearize(column, space.shape[split:]))
                    elements.write(self.store, index, elements.element(space, index))

    def _rows_of(self, elements: Elements, uses: "_Uses", line: LineSlice) -> Iterator[Index]:
        """A vector of them at a time."""
        for segment in _segments(uses.concats_down, line.size):
            elements.pieces = segment.pieces
            start, length = elements.number(segment.start), elements.number(segment.length)
            part = (line.start - start).max(0), (line.stop - start).min(length)
            extent = Extent(1, Extent.of(segment.length).most, 1)
            for position in elements.covering_loop(*part, segment.length, extent):
                yield line.at(segment.start + position)

    def _write_row(
        self,
        elements: Elements,
        uses: "_Uses",
        stash: "_Stash | None",
        row: Index,
        part: Range,
        block: Dim,
    ) -> None:
        split, space, columns = self.plan.split, self.store.operands[1], uses.columns
        run = dims.product(space.shape[split + 1 :])
        for segment in _segments(uses.concats_along, columns, run):
            elements.pieces = segment.pieces
            start, length = elements.number(segment.start), elements.number(segment.length)
            first, stop = (part[0] - start).max(0), (part[1] - start).min(length)
            if dims.nonnegative(block - columns):
                first, stop, extent = start.like(0), length, Extent.of(segment.length)
            elif segment.pieces or uses.reduces_along:
                extent = Extent(1, Extent.of(segment.length).most, 1)
            else:
                extent = Extent.of(columns, block, COLUMN_STEP)
            for column in self._columns(elements, uses, (first, stop), segment.length, extent):
                index = (*row, *delinearize(segment.start + column, space.shape[split:]))
                if stash:
                    stash.only = index
                elements.write(self.store, index, elements.element(space, index))

    def _columns(
        self, elements: Elements, uses: "_Uses", part: Range, length: Dim, extent: Extent
    ) -> Iterable[Dim]:
        width, (first, stop) = elements.vector_width, part
        for vectorised in elements.cases(_NEVER if length == 1 else uses.goes_along):
            if not vectorised:
                yield from elements.vector_loop(first, stop, length, 0)
            elif uses.stash or self.store.name == "store.scatter":
                whole = extent.multiple % width == 0
                yield from elements.vector_loop(first, stop, length, width, whole)
            elif uses.registers > 1 and extent.most is None:
                rest = stop - (stop - first).max(0) % (width * uses.registers)
                yield from elements.vector_loop(first, rest, length, width * uses.registers, True)
                yield from elements.covering_loop(rest, stop, length, Extent(1, None, 1))
            else:
                yield from elements.covering_loop(first, stop, length, extent, uses.registers)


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
        self.columns = dims.product(space.shape[split:])
        self.reduces_along = any(map(is_horizontal, self.per_element))
        # Several registers of sums hide each other's latency, and read whole cache lines.
        widest = max(value.dtype.itemsize for op in body.ops for value in op.operands)
        self.registers = 4 if self.per_element and not self.reduces_along else max(4 // widest, 1)

        # A reduction along memory wants the vectors for itself, unless it is short.
        short = tuple(SHORT_REDUCTION - _line_length(op) for op, _ in uses if is_horizontal(op))
        self.goes_along: Guard = short if self.reduces_along else ()
        """When vectors may lie along the rows."""
        self.goes_down: Guard = (*short, (SHORT_REDUCTION if short else FEW_COLUMNS) - self.columns)
        """When they should lie down the columns instead."""
        if self.reduces_along and any("chunks" in op.attrs for op in self.per_element):
            self.goes_along = _NEVER
        down = last_long_axis(space.shape[:split])
        in_chunks = any(down in op.attrs["axes"] and "chunks" in op.attrs for op, _ in uses)
        plain = store.name == "store" and len(short) == len(uses) and self.columns != 0
        needless = self.reduces_along and self.goes_along != _NEVER
        if down is None or in_chunks or needless or not plain:
            self.goes_down = _NEVER

        self.concats_along = _concats(body, needed, index[split]) if inner else {}
        self.concats_down = {} if down is None or uses else _concats(body, needed, index[down])

        self.stash: tuple[Op, Value] | None = None
        if (
            store.name == "store"
            and store.operands[0].type == space.type
            and not self.concats_along
        ):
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


def _concats(
    body: Block, needed: Mapping[Value, list[Index]], position: Dim
) -> dict[Op, list[Dim]]:
    """Those that lie along the axis of `position`, with where each piece ends on that."""
    found = {}
    for op in (op for op in body.ops if op.name == "concat"):
        (at, *others), axis = needed[op.result], op.attrs["axis"]
        end = position - at[axis]
        if not others and not any(name.name.startswith("#") for name in dims.symbols(end)):
            found[op] = [end := end + piece.shape[axis] for piece in op.operands]
    return found


def _segments(concats: dict[Op, list[Dim]], length: Dim, run: Dim = 1) -> list[_ConcatRange]:
    """Each gets a loop of its own, which needs no masks to keep within the pieces.

    One position along a concat's axis is a `run` of the `length` positions that the loops take.
    """
    concats = {op: [end * run for end in ends] for op, ends in concats.items()}
    fixed = {
        op: [dims.evaluate(end, {}) for end in ends]
        for op, ends in concats.items()
        if all(isinstance(end, int) for end in ends)
    }
    if fixed and isinstance(length, int):
        cuts = {0, length, *(n for ends in fixed.values() for n in ends if 0 < n < length)}
        if len(cuts) <= MAX_SEGMENTS + 1:
            return [
                _ConcatRange(
                    start,
                    stop - start,
                    {op: sum(n <= start for n in ends[:-1]) for op, ends in fixed.items()},
                )
                for start, stop in pairwise(sorted(cuts))
            ]
    for op, ends in reversed(concats.items()):
        if ends[-1] == length == op.result.shape[op.attrs["axis"]] * run:
            spans = enumerate(pairwise([0, *ends]))
            return [_ConcatRange(start, stop - start, {op: n}) for n, (start, stop) in spans]
    return [_ConcatRange(0, length, {})]


def _line_length(reduction: Op) -> Dim:
    shape = reduction.operands[0].shape
    return shape[last_long_axis(shape) or 0]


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
