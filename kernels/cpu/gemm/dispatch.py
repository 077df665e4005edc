"""The machine code of one GEMM: a microkernel for each shape of tile, and the choice among them."""

import re
from dataclasses import astuple, dataclass
from itertools import product

from ...codegen.assembly import Code, Operand, Register
from ...codegen.scopes import CACHE_LINE
from ...codegen.sizes import ceildiv
from ...codegen.target import Target
from . import amx
from .arguments import GemmCall
from .inner_loop import InnerLoop, TileShape
from .microkernels import Microkernel
from .panels import STREAM_DISTANCE, Decoded, Int8Blocks, Panel, RowMajor, Scaled
from .quantizer import QuantizeCall, RowQuantizer

MAX_HEIGHT = 8
"""Each row of a tile needs a register for its address."""
SPARSE = 4
"""From this many tiles on, each issues this many times fewer prefetches."""
THIN_ROWS = 2
"""So few rows by a narrow panel have too few sums to hide the latency of adding to them."""
LONE_PANELS = 4
"""One row takes up to so many panels of a row-major operand at once, and two rows half as many."""

_ALWAYS_PASSED = ("rows", "skip", "runs", "panel", "depth", "sums", "pitch", "accumulate")


@dataclass(frozen=True)
class GemmLibrary:
    """All kernels of a process with the same microkernel and panel share one."""

    microkernel: Microkernel
    panel: Panel
    target: Target

    @property
    def symbol(self) -> str:
        parts = self.microkernel.name, type(self.panel).__name__, *astuple(self.panel)
        return re.sub(r"\W", "", "_".join(map(str, ("gemm", *parts))))

    @property
    def exports(self) -> tuple[str, ...]:
        """One for quantised floats comes with the code that makes its rows."""
        return (self.symbol, f"{self.symbol}_rows")[: 1 + isinstance(self.panel, Scaled)]

    @property
    def imports(self) -> list["GemmLibrary"]:
        """The one for a packed copy of its panel, if it makes one."""
        panel = self.panel
        if not isinstance(panel, Decoded) or isinstance(panel, Int8Blocks):
            return []
        packed = Panel(panel.dtype, panel.vectors, panel.vector_width)
        return [GemmLibrary(self.microkernel, packed, self.target)]

    @property
    def height(self) -> int:
        """The most rows of a tile."""
        kernel, rows = self.microkernel, self.target.tile[0]
        if not self.target.is_arm:  # There each row holds a register, however few the vectors.
            free = self.target.registers - kernel.temporaries
            rows = min(free // self.panel.vectors - kernel.layout.steps_at_once, MAX_HEIGHT)
        return self.panel.most_rows(self.target, rows)

    @property
    def takes_two_panels(self) -> bool:
        """Whether it does, for up to `THIN_ROWS` rows."""
        is_narrow = self.panel.dtype.kind == "f" and self.panel.step_bytes <= CACHE_LINE
        return is_narrow and type(self.panel) is Panel

    def call(self, call: GemmCall) -> None:
        call.rows.code.call(self.symbol, "i64", *call)

    def quantize(self, call: QuantizeCall) -> Register:
        return call.rows.code.call(self.exports[1], "i64", *call)

    def write(self, target: Target) -> str:
        assert target == self.target
        code = Code()
        with code.function(self.symbol, len(GemmCall._fields)) as parameters:
            call = GemmCall(*parameters)
            if self.microkernel.is_amx:
                amx.write_tiles(self.microkernel.name, call, self.panel)
            elif isinstance(self.panel, Decoded):
                self._write_decoding(call, self.panel)
            else:
                self._write_packed(call)
        if isinstance(panel := self.panel, Scaled):
            with code.function(self.exports[1], len(QuantizeCall._fields)) as parameters:
                RowQuantizer(QuantizeCall(*parameters), panel, target).write()
        return code.text()

    def _run_tile(self, shape: TileShape, call: GemmCall, first: Register | int = 0) -> None:
        """Call a microkernel, on the rows from the `first` on."""
        code, name = call.rows.code, "microkernel_{}x{}_{}".format(*shape)
        fields = (*_ALWAYS_PASSED, *self.panel.arguments)
        if not code.defines(name):
            with code.function(name, len(fields), inline=False) as parameters:
                given = dict(zip(fields, parameters, strict=True))
                columns = shape.vectors * self.panel.vector_width
                own = GemmCall(height=code.constant(shape.rows), columns=columns, **given)
                InnerLoop(self.microkernel, self.panel, self.target, shape, own).write()
        sums = call.sums + code.match(first)[0] * call.pitch
        call = call._replace(rows=call.rows.word(first), sums=sums)
        code.call(name, "i64", *(getattr(call, field) for field in fields))

    def _write_decoding(self, call: GemmCall, panel: Decoded) -> None:
        code, columns = call.rows.code, call.rows.code.match(call.columns)[0]
        shapes = [TileShape(rows, panel.vectors) for rows in range(1, self.height + 1)]
        is_row_major = isinstance(panel, RowMajor)
        for rows, vectors, _ in shapes:
            for count in range(1, max(LONE_PANELS // rows, 1) + 1) if is_row_major else (1,):
                # Such a tile must not read past the end of a row.
                fits = columns.equals(count * panel.width) if is_row_major else columns > 0
                with code.when(call.height.equals(rows) & fits):
                    self._run_tile(TileShape(rows, count * vectors), call)
                    code.give(0)
        for packed in self.imports:
            panel.pack(call)
            packed.call(call._replace(panel=code.match(call.spare)[0]))
        if not self.imports:
            self._write_even_tiles(call, shapes, panel.vectors, 1)

    def _write_packed(self, call: GemmCall) -> None:
        code, count, height, full = call.rows.code, call.height, self.height, self.panel.vectors
        columns, end, span, stored = code.match(call.columns, call.end, call.span, call.ahead)
        needed, is_cached = ceildiv(columns, self.panel.vector_width), end.equals(0)
        for rows in range(1, THIN_ROWS + 1) if self.takes_two_panels else ():
            with code.when(count.equals(rows) & (needed > full)):
                soon = (stored + span.min(STREAM_DISTANCE)).min(end - span - call.apart)
                ahead, pace = is_cached.select(call.panel, soon), span.min(CACHE_LINE)
                self._run_tile(TileShape(rows, 2 * full), call._replace(ahead=ahead, span=pace))
                code.give(0)
        # Whole tiles of a weight that is in cache, such as the one row of a recurrent step.
        for rows in (1, 2, height):
            fits = (count % rows).equals(0) if rows == height else count.equals(rows)
            with code.when(is_cached & needed.equals(full) & fits):
                with code.loop(0, count, rows) as first:
                    self._run_tile(TileShape(rows, full, 0), call, first)
                code.give(0)
        least = full if self.microkernel.in_groups else 1  # Each such shape is slow to compile.
        sizes, needed = product(range(1, height + 1), range(least, full + 1)), needed.max(least)
        shapes = [TileShape(*each) for each in sizes]
        shapes += [TileShape(rows, full, SPARSE) for rows in (height - 1, height)]
        tiles = ceildiv(count, height).max(1)
        is_sparse = (tiles >= SPARSE) & needed.equals(full) & (count // tiles >= height - 1)
        following = stored + tiles.equals(1).select(span.min(STREAM_DISTANCE), span)
        call = call._replace(ahead=is_cached.select(call.panel, following.min(end - span)))
        self._write_even_tiles(call, shapes, needed, is_sparse.select(SPARSE, 1))

    def _write_even_tiles(
        self, call: GemmCall, shapes: list[TileShape], vectors: Operand, spacing: Operand
    ) -> None:
        """6 + 6 rows are faster than 8 + 4. Each tile prefetches its share of the `span`."""
        code, count = call.rows.code, call.height
        tiles, span = ceildiv(count, self.height).max(1), code.match(call.span)[0]
        least, extra = count // tiles, count % tiles
        read = (code.match(call.runs)[0] * call.depth * self.panel.step_bytes).max(1)
        share, pace = span // tiles, span * spacing * CACHE_LINE // (tiles * read)
        with code.loop(0, tiles) as tile:
            rows = least + (tile < extra).convert("zext", "i64")
            chosen, first = (rows * 8 + vectors) * 8 + spacing, tile * least + tile.min(extra)
            own = call._replace(ahead=tile * share + call.ahead, span=pace)
            for shape in shapes:
                with code.when(chosen.equals((shape.rows * 8 + shape.vectors) * 8 + shape.spacing)):
                    self._run_tile(shape, own, first)
