"""Writes a microkernel: the loop over k for a tile of one shape."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

from ...codegen.arithmetic import kind_of
from ...codegen.assembly import Register
from ...codegen.scopes import CACHE_LINE
from ...codegen.sizes import ceildiv
from ...codegen.target import Target
from ..quantization import GROUP_STEPS
from .accumulators import Left, Totals
from .arguments import RUN_WORDS, GemmCall
from .instructions import less_bias, pair_sums
from .microkernels import Microkernel
from .panels import Decoded, Int8Blocks, KSteps, Panel, Scaled


class TileShape(NamedTuple):
    rows: int
    vectors: int
    """A tile that is wider than its panel takes the next one too."""
    spacing: int = 1
    """It prefetches one cache line for each so many that it reads, or for 0, none."""


class InnerLoop:
    def __init__(
        self, kernel: Microkernel, panel: Panel, target: Target, shape: TileShape, call: GemmCall
    ) -> None:
        assert kernel.multiply_add is not None
        self._kernel, self._panel, self._target, self._shape = kernel, panel, target, shape
        self._call, self._code = call, call.rows.code
        self._layout = kernel.layout(target, kernel.multiply_add, shape.rows, shape.vectors)
        self._kind = kind_of(panel.element)
        self._cells = list(product(range(shape.rows), range(shape.vectors)))

    def write(self) -> None:
        if isinstance(self._panel, Int8Blocks):
            self._write_scaled(self._panel)
            return
        code, call, panel = self._code, self._call, self._panel
        zero = code.constant(0, self._kind, panel.vector_width)
        totals = {cell: code.variable(zero) for cell in self._layout.cells()}
        if "partial" in panel.arguments:
            with code.when((earlier := code.match(call.partial)[0]).differs(0)):
                for cell, total in totals.items():
                    total.set(self._load(earlier, cell))
        self._cursor, depth = code.variable(call.ahead), code.match(call.depth)[0]
        if self._kernel.in_groups:
            self._write_results(self._sum_in_groups(depth))
            return
        with code.loop(0, call.runs) as run:
            rows = self._rows(call.rows.word(run * RUN_WORDS))
            start = call.panel + run * panel.nbytes(depth)
            for k, steps, right in self._k_steps(start, depth):
                values = {cell: total.get() for cell, total in totals.items()}
                left = self._left(rows, k, self._kind, self._kernel.is_biased)
                self._layout.add(values, left, right, steps)
                for cell, total in totals.items():
                    total.set(values[cell])
        self._write_results(self._layout.by_row({c: total.get() for c, total in totals.items()}))

    def _sum_in_groups(self, depth: Register) -> Totals:
        """Registers hold sums of int16, which may wrap on the way. Those of int32 are spilled."""
        code, call, width = self._code, self._call, self._panel.vector_width
        spilled = code.words(len(self._cells) * width // 2 + CACHE_LINE // 8)
        spilled = (spilled + (CACHE_LINE - 1)) & -CACHE_LINE
        places = {cell: spilled + number * 4 * width for number, cell in enumerate(self._cells)}
        for place in places.values():
            place.store(code.constant(0, "i32", width))
        rows = self._rows(call.rows)
        for k, steps, right in self._k_steps(call.panel, depth):
            if steps[0] == 0:
                first = call.panel + (depth + k // GROUP_STEPS) * self._panel.step_bytes
                halves = {c: (first + c[1] * 4 * width).load("i32", width) for c in self._cells}
            self._layout.add(halves, self._left(rows, k, "i32", is_biased=False), right, steps)
            for cell, place in places.items() if steps.stop == GROUP_STEPS else ():
                place.store(place.load("i32", width) + pair_sums(self._target, halves[cell]))
        return {cell: place.load("i32", width) for cell, place in places.items()}

    def _write_results(self, totals: Totals) -> None:
        code, call = self._code, self._call
        if isinstance(panel := self._panel, Scaled):
            rows = self._rows(call.rows)
            for (row, column), total in totals.items():
                if self._layout.is_crossed((row, column)):
                    total -= panel.cross_terms(rows[row], call, column)
                totals[row, column] = panel.dequantized(total, rows[row], call, column)
        results = {cell: code.variable(total) for cell, total in totals.items()}
        with code.when(code.match(call.accumulate)[0].differs(0)):
            for cell, result in results.items():
                new = result.get()
                result.set(new + self._place(call.sums, cell).load(new.kind, new.vector_width))
        for cell, result in results.items():
            self._place(call.sums, cell).store(result.get())

    def _write_scaled(self, panel: Int8Blocks) -> None:
        """The registers hold the integers. The floats change once a block, and stay in memory."""
        code, call = self._code, self._call
        zero = code.constant(0, "i32", panel.vector_width)
        with code.when(code.match(call.accumulate)[0].equals(0)):
            for cell in self._cells:
                self._place(call.sums, cell).store(zero)
        rows = self._rows(call.rows)
        for skip, steps, right, add_scaled in panel.blocks(call, self._kernel, self._target):
            records = [row + skip for row in rows]
            left = self._left(records, code.constant(0), "i32", is_biased=False)
            totals: Totals = dict.fromkeys(self._layout.cells(), zero)
            for first in steps[:: (count := self._layout.steps_at_once)]:
                self._layout.add(totals, left, right, range(first, first + count))
            for (row, column), total in self._layout.by_row(totals).items():
                sums = add_scaled(records[row], column, total, self._load(call.sums, (row, column)))
                self._place(call.sums, (row, column)).store(sums)

    def _rows(self, table: Register) -> list[Register]:
        return [table[row] + self._call.skip for row in range(self._shape.rows)]

    def _place(self, sums: Register, cell: tuple[int, int]) -> Register:
        size = self._panel.vector_width * self._panel.element.itemsize
        return sums + self._call.pitch * cell[0] + cell[1] * size

    def _load(self, sums: Register, cell: tuple[int, int]) -> Register:
        return self._place(sums, cell).load(self._kind, self._panel.vector_width)

    def _element(self, kind: str, start: Register, position: Register, offset: int) -> Register:
        base = self._code.emit("ptr", 0, f"getelementptr {kind}, {start.pointer()}, {position}")
        return self._code.emit("ptr", 0, f"getelementptr {kind}, {base}, i64 {offset}")

    def _left(self, rows: list[Register], k: Register, kind: str, is_biased: bool) -> Left:
        def left(row: int, step: int, count: int) -> Register:
            loaded = self._element(kind, rows[row], k, step).load(kind, count)
            return less_bias(loaded) if is_biased else loaded

        return left

    def _k_steps(self, start: Register, depth: Register) -> Iterator[KSteps]:
        code, panel, (_, vectors, spacing) = self._code, self._panel, self._shape
        if isinstance(panel, Decoded):
            yield from panel.decode(self._call._replace(panel=start), depth, is_lone=True)
            return
        # Counting costs instructions that a core shared with another thread cannot spare. But where
        # a step takes several instructions for each sum, LLVM would spill sums between two.
        least = GROUP_STEPS if self._kernel.in_groups else self._layout.step_multiple
        is_unrolled = vectors >= panel.vectors and self._kernel.temporaries == 1
        unroll = max(8 if spacing > 1 else 4, least) if is_unrolled else least
        in_register = self._target.vector_bytes // panel.element.itemsize
        together = min(self._layout.steps_at_once, in_register, unroll)
        lines = ceildiv(unroll * panel.step_bytes, CACHE_LINE * spacing) if spacing else 0
        offsets = (0, self._call.apart) if vectors > panel.vectors else (0,)
        starts, whole = [start + offset for offset in offsets], depth - depth % unroll

        def right(k: Register, step: int, column: int) -> Register:
            number, column = divmod(column, panel.vectors)
            offset = step * panel.width + column * panel.vector_width
            place = self._element(self._kind, starts[number], k * panel.width, offset)
            return place.load(self._kind, panel.vector_width)

        with code.loop(0, whole, unroll) as k:
            for step in range(0, unroll, together):
                for _ in range((step + together) * lines // unroll - step * lines // unroll):
                    for offset in offsets:
                        (self._cursor.get() + offset).prefetch()
                    self._cursor.set(self._cursor.get() + self._call.span)
                yield KSteps(k, range(step, step + together), partial(right, k))
        if unroll > least:
            with code.loop(whole, depth, least) as k:
                yield KSteps(k, range(least), partial(right, k))
