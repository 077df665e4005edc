"""Depthwise convolutions and pools.

Vectors lie along the channels. A tile is a few neighbouring results of one line, held in registers,
so each input that is loaded serves every window of the tile that holds it. A tap that falls outside
the operand is skipped, and tiles in the interior do not even test for that.
"""

from contextlib import ExitStack

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.elementwise import identity
from ....scheduler.ir.indexing import Index, delinearize, stride_of
from ....scheduler.ir.windows import Window, windows_of
from ...codegen.arithmetic import apply, kind_of
from ...codegen.assembly import Register, Variable
from ...codegen.elements import Elements
from ...codegen.scopes import Extent
from ..passes.products import window_tile
from .kernel import Kernel, Range
from .scratch import SUMS

MAX_HELD_TAPS = 7
"""So many weights fit in registers beside a tile."""


class SlidingWindows(Kernel):
    def write_unit(self, elements: Elements, unit: Register) -> None:
        *shape, count, channels = self.op.result.shape
        lines, part, columns = self.blocks(elements, unit, dims.product(shape), count, channels)
        with elements.loop(*lines, dims.product(shape)) as line:
            self._write_line(elements, delinearize(line, shape), part, columns)

    def write_lines(self, elements: Elements, lines: Range) -> None:
        """As a stage of a block: all of some lines."""
        code, (*shape, count, channels), (_, length, depth) = (
            self.code,
            self.op.result.shape,
            self.plan.block,
        )
        with (
            code.loop(0, elements.number(count), length) as first,
            code.loop(0, elements.number(channels), depth) as left,
            elements.nested(),
            elements.loop(*lines, dims.product(shape)) as line,
        ):
            part = first, (first + length).min(elements.number(count))
            columns = left, (left + depth).min(elements.number(channels))
            self._write_line(elements, delinearize(line, shape), part, columns)

    def _write_line(self, elements: Elements, line: Index, part: Range, columns: Range) -> None:
        code, result, axis = self.code, self.op.result, windows_of(self.op)[-1]
        tile, size = window_tile(axis.windows), result.dtype.itemsize
        pitch, channels = self.plan.block[2] * size, result.shape[-1]
        extent = Extent.of(channels, self.plan.block[2])
        with code.loop(*part, tile) as first, elements.nested():
            sums = self.scratch + SUMS
            for channel in elements.covering_loop(*columns, channels, extent, size=size):
                totals = self._write_tile(elements, line, first, channel)
                place = sums + (elements.number(channel, first_only=True) - columns[0]) * size
                for number, total in enumerate(totals):
                    (place + number * pitch).store(total.get())
            with elements.loop(first, (first + tile).min(part[1]), axis.windows) as window:
                own = sums + (elements.number(window) - first) * pitch
                self.write_epilogue(elements, (*line, window), *columns, own)

    def _write_tile(
        self, elements: Elements, line: Index, first: Register, channel: Dim
    ) -> list[Variable]:
        code, dtype, (*outer, axis) = self.code, self.op.result.dtype, windows_of(self.op)
        vector = elements.vector_of(dims.symbols(channel))
        neutral = identity(self.op.attrs.get("combine", "add"), dtype).item()
        start = code.constant(neutral, kind_of(dtype), vector.vector_width if vector else 0)
        totals = [code.variable(start) for _ in range(window_tile(axis.windows))]
        held = max(n for n in range(1, MAX_HELD_TAPS + 1) if axis.length % n == 0)
        with ExitStack() as loops:
            positions, taps = [], []
            for other, window in zip(outer, line[1:], strict=True):
                taps.append(loops.enter_context(elements.loop(0, other.length, other.length)))
                position = elements.number(other.position(window, taps[-1]))
                inside = position.binary("icmp ult", elements.number(other.size))
                loops.enter_context(code.when(inside))
                loops.enter_context(elements.nested())
                positions.append(elements.bind(position, other.size))
            batch = loops.enter_context(elements.loop(0, axis.length // held, axis.length // held))
            weights: list[Register | None] = [None] * held
            if self.op.name == "conv":
                weights = [
                    elements.element(self.op.operands[1], (*taps, batch * held + n, 0, channel))
                    for n in range(held)
                ]
            origin = first * axis.step + elements.number(axis.position(0, batch * held))
            self._slide(elements, (line[0], *positions), origin, channel, weights, totals)
        return totals

    def _slide(
        self,
        elements: Elements,
        line: Index,
        origin: Register,
        channel: Dim,
        weights: list[Register | None],
        totals: list[Variable],
    ) -> None:
        """Add some taps along the last axis. The first tap of the first window is at `origin`."""
        code, source, axis = self.code, self.op.operands[0], windows_of(self.op)[-1]
        users: dict[int, list[tuple[Variable, Register | None]]] = {}
        for window, total in enumerate(totals):
            for tap, weight in enumerate(weights):
                users.setdefault(window * axis.step + tap * axis.dilation, []).append(
                    (total, weight)
                )
        size, apart = elements.number(axis.size), stride_of(source, -2)
        assert apart is not None
        step = elements.number(apart) * source.dtype.itemsize
        start = elements.address(source, (*line, 0, 0)) + origin * step

        def take(doubtful: set[int]) -> None:
            for offset in sorted(users):
                with ExitStack() as branch:
                    if offset in doubtful:
                        inside = (origin + offset).binary("icmp ult", size)
                        branch.enter_context(code.when(inside))
                    value = elements.load(start + step * offset, channel, source.dtype)
                    for total, weight in users[offset]:
                        total.set(self._combine(total.get(), value, weight))

        doubtful = _doubtful(axis, len(totals), set(users), len(weights))
        if 2 * len(doubtful) <= len(users):
            take(doubtful)
            return
        interior = (origin >= 0) & (origin < size - max(users))
        with code.when(interior):
            take(set())
        with code.when(~interior):
            take(doubtful)

    def _combine(self, total: Register, value: Register, weight: Register | None) -> Register:
        if weight is None:
            return apply(self.op.attrs["combine"], self.op.result.dtype, [total, value])
        return (
            value.intrinsic("fmuladd", weight, total) if value.is_float else value * weight + total
        )


def _doubtful(axis: Window, tile: int, offsets: set[int], held: int) -> set[int]:
    """Those `offsets` from the start of a tile that lie outside the axis for some tile."""
    size, count, before = axis.size, axis.windows, axis.before
    if not (isinstance(size, int) and isinstance(count, int) and isinstance(before, int)):
        return offsets
    last = (count - 1) // tile * tile * axis.step + (axis.length - held) * axis.dilation - before
    return {offset for offset in offsets if offset < before or last + offset >= size}
