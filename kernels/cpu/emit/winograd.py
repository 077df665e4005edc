"""3x3 convolutions by Winograd's F(2x2, 3x3): 16 products for four results, in place of 36.

A tile is a square of 2x2 results. Its 4x4 inputs become 16 sums and differences, each of which is
multiplied by a matrix of its own, and sums and differences of the products are the results.

Larger tiles would save more, but they lose precision, and let a NaN reach results whose windows do
not hold it. Here a result depends on its own window alone.

Differences turn an infinity into NaN, and sums of huge inputs may overflow. So a result that is not
finite is worked out again as a plain sum.
"""

import math
from itertools import product

from ....scheduler.ir.dims import Shape
from ....scheduler.ir.indexing import Index
from ....scheduler.ir.program import Op
from ...codegen.arithmetic import any_true
from ...codegen.assembly import Register
from ...codegen.elements import Elements
from ...codegen.launch_args import SCRATCH_BYTES, Argument
from ...codegen.libraries import LibrarySource
from ...codegen.scopes import CACHE_LINE
from ...codegen.target import Target
from ..gemm.arguments import GemmCall
from ..gemm.quantized import QuantizedProduct
from ..gemm.tile_quantizer import TileCall, both_ways, input_transform
from ..packing import MAX_WINOGRAD_CHANNELS, winograd_block
from ..passes.plan import KernelPlan
from ..passes.products import MAX_TILE_COLUMNS, MAX_TILES
from ..passes.winograd import tiles_of
from ..quantization import FACTORS_PITCH
from .packed import EachLaunch, Packed
from .scratch import ADDRESSES, PANEL, ROWS, SUMS

_RESULTS = SUMS + 16 * (4 * MAX_TILES * MAX_TILE_COLUMNS + CACHE_LINE)
_INPUTS = _RESULTS + 4 * 4 * MAX_TILE_COLUMNS
_ROOM = 16 * (4 * MAX_TILES * MAX_WINOGRAD_CHANNELS + CACHE_LINE)
assert _INPUTS + _ROOM <= SCRATCH_BYTES


def _is_special(value: Register) -> Register:
    return ~(value.intrinsic("fabs") < math.inf)


class Winograd(Packed):
    """A row of the products is a tile."""

    @classmethod
    def helpers(cls, op: Op, plan: KernelPlan, target: Target) -> list[LibrarySource]:
        quantized = QuantizedProduct.of(op, plan.panel, target)
        return [quantized.tiles.source] if quantized else []

    def row_shape(self) -> Shape:
        return tiles_of(self.op.result.shape)

    def write_block(
        self, each_launch: EachLaunch, count: Register, left: Register, right: Register
    ) -> None:
        code, scratch, channels = self.code, self.scratch, self.weight_shape[-2]
        block, pitch = winograd_block(channels), 4 * self.plan.block[1]
        row_bytes = 4 * block if self.quantized is None else self.quantized.blocks.record_bytes
        # The spare line keeps the 16 planes out of each other's cache sets.
        inputs, sums = (count * size + CACHE_LINE for size in (row_bytes, pitch))
        # If all its channels fit, a tile's inputs serve the next block of columns too.
        all_fit = inputs * (16 * channels // block) <= _ROOM
        with code.loop(0, channels, block) as channel:
            first = scratch + _INPUTS + all_fit.select(channel // block * 16 * inputs, 0)
            with code.loop(0, count) as slot:
                (scratch + ROWS)[slot] = first + slot * row_bytes
            with (
                code.when(~(all_fit & self._is_repeat)),
                self.each_row(each_launch) as (elements, tile, slot),
            ):
                self._take_in(elements, tile, channel, block, (scratch + ROWS)[slot], inputs)
            width = self.own_gemms[0].panel.width
            with code.loop(left, right, width) as column, code.loop(0, 16) as plane:
                call = self.gemm_call(count, accumulate=channel)._replace(skip=plane * inputs)
                call = call._replace(sums=call.sums + plane * sums + (column - left) * 4)
                self._multiply_plane(call, channel // block * 16 + plane, column, right)
        with self.each_row(each_launch) as (elements, tile, slot):
            self._give_out(elements, tile, scratch + SUMS + slot * pitch, sums, left, right)

    def _multiply_plane(
        self, call: GemmCall, number: Register, column: Register, right: Register
    ) -> None:
        if self.quantized is not None:
            self.quantized.multiply_block(call, number, column, right)
            return
        (gemm,), channels = self.own_gemms, self.weight_shape[-2]
        block, width = winograd_block(channels), gemm.panel.width
        panel = call.panel + (column * (16 * channels) + number * block * width) * 4
        columns = (right - column).min(width)
        gemm.multiply_piece(call._replace(panel=panel, depth=block, columns=columns))

    def _take_in(
        self,
        elements: Elements,
        tile: Index,
        channel: Register,
        block: int,
        target: Register,
        plane: Register,
    ) -> None:
        batch, y, x = tile
        corner, zeros = (batch, 2 * y, 2 * x), self.arguments[Argument.ZEROS]
        sources = [
            self.pixel(elements, corner, place, zeros) + channel * 4
            for place in product(range(4), repeat=2)
        ]
        if self.quantized is not None:
            table = self.scratch + ADDRESSES
            for number, source in enumerate(sources):
                table[number] = source
            factors = self.arguments[Argument.PACKED] + channel // block * (16 * 4 * FACTORS_PITCH)
            self.quantized.tiles.call(TileCall(table, factors, target, plane, self.scratch + PANEL))
            return
        vector_width = self.target.vector_width
        with self.code.loop(0, 4 * block, 4 * vector_width) as offset:
            loaded = [(source + offset).load("float", vector_width) for source in sources]
            for number, value in enumerate(both_ways(input_transform, loaded)):
                (target + plane * number + offset).store(value)

    def _give_out(
        self,
        elements: Elements,
        tile: Index,
        sums: Register,
        plane: Register,
        left: Register,
        right: Register,
    ) -> None:
        code, vector_width = self.code, self.target.vector_width
        results, pitch = self.scratch + _RESULTS, 4 * self.plan.block[1]
        checksum = code.variable(code.constant(0, "float", vector_width))
        with code.loop(0, (right - left) * 4, 4 * vector_width) as offset:
            loaded = [(sums + plane * n + offset).load("float", vector_width) for n in range(16)]
            mixed = both_ways(lambda a, b, c, d: [a + b + c, b - c - d], loaded)
            for (row, column), value in zip(product((0, 1), repeat=2), mixed, strict=True):
                (results + (2 * row + column) * pitch + offset).store(value)
            checksum.set(checksum.get() + ((mixed[0] + mixed[1]) + (mixed[2] + mixed[3])))
        is_suspect = any_true(_is_special(checksum.get()))

        height, width = self.op.result.shape[1:3]
        top, start = (elements.number(2 * at) for at in tile[1:])
        with (
            elements.loop(top, (top + 2).min(elements.number(height)), height) as y,
            elements.loop(start, (start + 2).min(elements.number(width)), width) as x,
        ):
            corner = (elements.number(y) - top) * 2 + elements.number(x) - start
            pixel, own = (tile[0], y, x), results + corner * pitch
            with code.when(is_suspect), elements.nested():
                self.mend_pixel(elements, pixel, own, (left, right), _is_special)
            self.write_epilogue(elements, pixel, left, right, own)
