"""Convolutions and pools whose vectors lie along the lines of an image.

A workgroup copies what it reads into padded planes: one for each channel, and with a stride, for
each phase of it. Each tap then is one offset into those. So the windows are a flat run of
positions, whatever the image's width, in which those over the padding are thrown away.
"""

from collections.abc import Callable
from typing import NamedTuple

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.elementwise import identity
from ....scheduler.ir.indexing import Index, delinearize
from ....scheduler.ir.windows import Window
from ....support.internals import cached_property
from ...codegen.arithmetic import kind_of
from ...codegen.assembly import Register
from ...codegen.elements import Elements
from ...codegen.launch_args import SCRATCH_BYTES
from ...codegen.reductions import Total
from ...codegen.scopes import Extent
from ...codegen.sizes import even_block
from ..passes.planes import MAX_POSITIONS, MAX_TERMS, STAGED_BYTES, Planes, halo, phases
from .kernel import Kernel, Range
from .scratch import ADDRESSES, ROWS, SUMS

MAX_VECTORS = 4
_OVERRUN = 64 * MAX_VECTORS
"""The last tile may go this many bytes past the last position."""

_OFFSETS = ROWS
_PITCH = 8 * MAX_POSITIONS + _OVERRUN + 64
_PLANES = SUMS + 8 * _PITCH
assert (
    _OFFSETS + 8 * MAX_TERMS <= ADDRESSES and _PLANES + STAGED_BYTES + 2 * _OVERRUN <= SCRATCH_BYTES
)


class _Patch(NamedTuple):
    """The windows of one workgroup, and the size in bytes of a line of a plane and of a plane."""

    lines: Range
    columns: Range
    pitch: Register
    area: Register


class _Tile(NamedTuple):
    """So many `vectors` of results, `offset` bytes into a run that is written from `sums` on."""

    terms: int
    start_of: Callable[[Register], Register]
    """The address at which a term's run starts."""
    offset: Register
    vectors: int
    sums: Register


class Planar(Kernel):
    @cached_property
    def _planes(self) -> Planes:
        return Planes.of(self.op)

    @cached_property
    def _vector_width(self) -> int:
        return self.target.vector_bytes // self._planes.itemsize

    def epilogue_block(self) -> Dim:
        block: Dim = self.plan.block[2]
        return block

    def write_unit(self, elements: Elements, unit: Register) -> None:
        down, along, groups, _, features, size, _ = self._planes
        batch = self.op.result.shape[0]
        pairs, lines, columns, some = self.blocks(
            elements, unit, batch * groups, down.windows, along.windows, features
        )
        pitch = (columns[1] - columns[0] + halo(along)) * size
        patch = _Patch(lines, columns, pitch, (lines[1] - lines[0] + halo(down)) * pitch)
        self._pad(patch)
        self._list_offsets(elements, patch)
        with elements.loop(*pairs, batch * groups) as pair:
            image, group = delinearize(pair, (batch, groups))
            self._copy_in(elements, patch, image, group)
            if self._planes.is_separable:
                self._pool_lines(elements, patch)
            self._write_features(elements, patch, image, group, some)

    def _index(self, image: Dim, line: Dim, *others: Dim) -> Index:
        return (image, line, *others) if len(self.op.result.shape) == 4 else (image, *others)

    def _pad(self, patch: _Patch) -> None:
        """Every group leaves the same elements as padding, so this is done once."""
        dtype, start = self.op.result.dtype, self.scratch + _PLANES
        neutral = identity(self.op.attrs.get("combine", "add"), dtype).item()
        filling = self.code.constant(neutral, kind_of(dtype), self._vector_width)
        end = start + patch.area * self._planes.copies + _OVERRUN
        with self.code.loop(start, end, self.target.vector_bytes) as address:
            address.store(filling)

    def _plane(self, patch: _Patch, channel: Register, row: Register, column: Register) -> Register:
        """The address of the plane for a `channel`, and a phase of the rows and of the columns."""
        down, along = self._planes[:2]
        number = (channel * phases(down) + row) * phases(along) + column
        return self.scratch + _PLANES + number * patch.area

    def _list_offsets(self, elements: Elements, patch: _Patch) -> None:
        down, along, _, depth, _, size, _ = planes = self._planes
        with elements.loop(0, planes.terms, planes.terms) as term:
            taps = delinearize(term, (down.length, along.length, depth))
            y, x, channel = map(elements.number, taps)
            y, x = y * down.dilation, x * along.dilation
            plane = self._plane(patch, channel, y % down.step, x % along.step)
            offset = y // down.step * patch.pitch + x // along.step * size
            (self.scratch + _OFFSETS)[elements.number(term)] = plane + offset

    def _pooled(self, patch: _Patch) -> Register:
        """The address of the plane that `_pool_lines` makes."""
        return self.scratch + _PLANES + _OVERRUN + patch.area * self._planes.copies

    def _pool_lines(self, elements: Elements, patch: _Patch) -> None:
        """Combine the taps of a window's first line, for every line of the planes."""
        along, step = self._planes.along, MAX_VECTORS * self.target.vector_bytes
        used = patch.area - halo(along) * self._planes.itemsize
        with self.code.loop(0, used, step) as offset, elements.nested():
            tile = _Tile(along.length, self._listed, offset, MAX_VECTORS, self._pooled(patch))
            self._write_tile(elements, tile, [0])

    def _listed(self, term: Register) -> Register:
        return (self.scratch + _OFFSETS)[term]

    def _inside(self, elements: Elements, axis: Window, windows: Range, phase: Dim) -> Range:
        """Of the windows whose first taps a plane holds, those for which it is not padding."""
        first, last = (
            dims.ceildiv(end - phase, axis.step) for end in (axis.before, axis.before + axis.size)
        )
        stop = windows[1] + halo(axis)
        return windows[0].max(elements.number(first)), stop.min(elements.number(last))

    def _copy_in(self, elements: Elements, patch: _Patch, image: Dim, group: Dim) -> None:
        down, along, _, depth, _, size, _ = self._planes
        source, unknown = self.op.operands[0], Extent(1, None, 1)
        elements.streams = True
        with (
            elements.loop(0, depth, depth) as channel,
            elements.loop(0, phases(down), phases(down)) as row_phase,
            elements.loop(0, phases(along), phases(along)) as phase,
        ):
            plane = self._plane(patch, *map(elements.number, (channel, row_phase, phase)))
            columns = self._inside(elements, along, patch.columns, phase)
            with elements.loop(*self._inside(elements, down, patch.lines, row_phase), None) as line:
                start = plane + (elements.number(line) - patch.lines[0]) * patch.pitch
                start -= patch.columns[0] * size
                for column in elements.covering_loop(
                    *columns, along.windows + halo(along), unknown
                ):
                    y, x = down.position(line, 0) + row_phase, along.position(column, 0) + phase
                    value = elements.element(
                        source, self._index(image, y, x, group * depth + channel)
                    )
                    elements.store(start, column, source.dtype, value)
        elements.streams = False

    def _write_features(
        self, elements: Elements, patch: _Patch, image: Dim, group: Dim, some: Range
    ) -> None:
        code, (down, along, _, _, features, size, _) = self.code, self._planes
        rows, vectors = self.target.tile
        height = even_block(self.plan.block[3], rows)
        vectors = min(rows * vectors // height, MAX_VECTORS)
        used = (patch.lines[1] - patch.lines[0]) * patch.pitch - halo(along) * size

        def pooled_line(tap: Register) -> Register:
            return self._pooled(patch) + tap * down.dilation * patch.pitch

        with code.loop(*some, height) as wanted, elements.nested():
            first = wanted.min(features - height)  # The last tile overlaps the one before it.
            feature = group * features + elements.bind(first, features)
            with (
                code.loop(0, used, vectors * self.target.vector_bytes) as offset,
                elements.nested(),
            ):
                tile = _Tile(self._planes.terms, self._listed, offset, vectors, self.scratch + SUMS)
                if self._planes.is_separable:
                    tile = tile._replace(terms=down.length, start_of=pooled_line)
                self._write_tile(elements, tile, [feature + n for n in range(height)])
            with (
                elements.loop(wanted, (wanted + height).min(some[1]), features) as own,
                elements.loop(*patch.lines, down.windows) as line,
            ):
                sums = self.scratch + SUMS + (elements.number(own) - first) * _PITCH
                sums += (elements.number(line) - patch.lines[0]) * patch.pitch
                row = self._index(image, line, group * features + own)
                self.write_epilogue(elements, row, *patch.columns, sums, axis=-2)

    def _write_tile(self, elements: Elements, tile: _Tile, features: list[Dim]) -> None:
        code, dtype, (terms, start_of, offset, vectors, sums) = (
            self.code,
            self.op.result.dtype,
            tile,
        )
        combine, width = self.op.attrs.get("combine", "add"), self._vector_width
        places = [offset + n * self.target.vector_bytes for n in range(vectors)]
        totals = [[Total(code, combine, dtype, width) for _ in places] for _ in features]
        with elements.loop(0, terms, terms) as term:
            start = start_of(elements.number(term)) + offset
            values = [
                (start + n * self.target.vector_bytes).load(kind_of(dtype), width)
                for n in range(vectors)
            ]
            for feature, row in zip(features, totals, strict=True):
                factor = None
                for weight in self.op.operands[1:]:
                    at = (*delinearize(term, weight.shape[:-1]), feature)
                    factor = elements.element(weight, at).widen(width)
                for total, value in zip(row, values, strict=True):
                    total.add(value) if factor is None else total.add_product(value, factor)
        for number, row in enumerate(totals):
            for place, total in zip(places, row, strict=True):
                (sums + number * _PITCH + place).store(total.get())
