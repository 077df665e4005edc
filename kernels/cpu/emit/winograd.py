"""3x3 convolutions by Winograd's F(2x2, 3x3): 16 products for four results, in place of 36.

A tile is a square of 2x2 results. Its 4x4 inputs become 16 sums and differences, each of which is
multiplied by a matrix of its own, and sums and differences of the products are the results.

Larger tiles would save more, but they lose precision, and let a NaN reach results whose windows do
not hold it. Here a result depends on its own window alone.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product

import numpy as np

from ....scheduler.ir import dims
from ....scheduler.ir.indexing import Index, delinearize
from ....scheduler.ir.program import Array
from ...codegen.assembly import Register
from ...codegen.elements import Elements
from ...codegen.launch_args import SCRATCH_BYTES, Argument
from ..passes.distribute import MAX_TILE_COLUMNS, MAX_TILES
from ..passes.winograd import CHANNEL_STEP, tiles_of
from .matmul import ROWS, SUMS, Matmul, each_launch
from .tiles import CACHE_LINE

MAX_CHANNELS = 128
"""How many channels are transformed at a time."""

_RESULTS = SUMS + 16 * (4 * MAX_TILES * MAX_TILE_COLUMNS + CACHE_LINE)
_INPUTS = _RESULTS + 4 * 4 * MAX_TILE_COLUMNS
assert _INPUTS + 16 * (4 * MAX_TILES * MAX_CHANNELS + CACHE_LINE) <= SCRATCH_BYTES


def _block_of(channels: int) -> int:
    return max(n for n in range(CHANNEL_STEP, MAX_CHANNELS + 1, CHANNEL_STEP) if channels % n == 0)


def transform_weight(weight: Array) -> Array:
    """The 16 matrices, with their lines in the order in which the kernel reads them."""
    block, columns = _block_of(len(weight) // 9), weight.shape[1]
    taps = weight.reshape(3, 3, -1, block, columns)
    result = np.empty((taps.shape[2], 4, 4, block, columns), np.float32)

    def spread(a: Array, b: Array, c: Array) -> list[Array]:
        return [a, (a + b + c) / 2, (a - b + c) / 2, c]

    with np.errstate(all="ignore"):
        for number, part in enumerate(result):
            for row, lines in enumerate(spread(*taps[:, :, number].astype(np.float64))):
                part[row] = spread(*lines)
    return result.reshape(-1, columns)


def _both_ways(
    rule: Callable[..., list[Register]], square: Sequence[Sequence[Register]]
) -> list[Register]:
    """`rule` along each row, and then down each column. The results are in rows."""
    columns = [rule(*column) for column in zip(*(rule(*row) for row in square), strict=True)]
    return [each for row in zip(*columns, strict=True) for each in row]


class Winograd(Matmul):
    def write_packed(
        self,
        elements_of: Callable[[Register], Elements],
        launches: Register,
        starts: Register,
        first: Register,
        stop: Register,
        column_group: Register,
    ) -> None:
        """Tiles `first` to `stop`, which may come from many launches, for one block of columns."""
        code, scratch, channels = self._code, self._scratch, self._summed[-1]
        assert isinstance(channels, int) and isinstance(self._columns, int)
        block, count = _block_of(channels), stop - first
        left = column_group * self._pitch
        right = (left + self._pitch).min(self._columns)
        # The spare line keeps the 16 planes out of each other's cache sets.
        inputs, sums = (count * (4 * size) + CACHE_LINE for size in (block, self._pitch))

        @contextmanager
        def each_tile() -> Iterator[tuple[Elements, Index, Register]]:
            shape = tiles_of(self._result.shape)
            with each_launch(launches, starts, first, stop) as (launch, low, high, place):
                elements = elements_of(launch)
                with elements.loop(low, high, dims.product(shape)) as tile:
                    yield elements, delinearize(tile, shape), elements.number(tile) + place

        with code.loop(0, count) as slot:
            (scratch + ROWS)[slot] = scratch + _INPUTS + slot * (4 * block)
        with code.loop(0, channels, block) as channel:
            with each_tile() as (elements, tile, slot):
                self._take_in(elements, tile, channel, block, (scratch + ROWS)[slot], inputs)
            with code.loop(left, right, self._width) as column, code.loop(0, 16) as plane:
                lines = column * (16 * channels) + (channel * 16 + plane * block) * self._width
                code.call(
                    self.strip.symbol,
                    "i64",
                    *(scratch + ROWS, count, plane * inputs, 1, 0),
                    *(self._arguments[Argument.PACKED] + lines * 4, block),
                    (right - column).min(self._width),
                    *(scratch + SUMS + plane * sums + (column - left) * 4, self._pitch * 4),
                    *(channel, 1),
                )
        with each_tile() as (elements, tile, slot):
            start = scratch + SUMS + slot * (4 * self._pitch)
            self._give_out(elements, tile, start, sums, left, right)

    def _take_in(
        self,
        elements: Elements,
        tile: Index,
        channel: Register,
        block: int,
        target: Register,
        plane: Register,
    ) -> None:
        def reach(axis: int) -> list[tuple[dims.Dim, int]]:
            """A window and a place in it, for each of four inputs.

            Past an odd edge the fourth feeds only a result that is dropped, so any will do.
            """
            first, side = 2 * tile[axis], self._leading[axis]
            return [(first, 0), (first, 1), (first, 2), (dims.minimum(first + 1, side - 1), 2)]

        vector_width = self._target.vector_width
        sources = [
            [elements.address(self._left, (*tile[:-2], y, x, i, j, 0)) for x, j in reach(-1)]
            for y, i in reach(-2)
        ]
        with self._code.loop(0, 4 * block, 4 * vector_width) as offset:
            square = [
                [(s + channel * 4 + offset).load("float", vector_width) for s in r] for r in sources
            ]
            mixed = _both_ways(lambda a, b, c, d: [a - c, b + c, c - b, b - d], square)
            for number, value in enumerate(mixed):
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
        code, vector_width, results = (
            self._code,
            self._target.vector_width,
            self._scratch + _RESULTS,
        )
        with code.loop(0, (right - left) * 4, 4 * vector_width) as offset:
            loaded = [(sums + plane * n + offset).load("float", vector_width) for n in range(16)]
            square = [loaded[start : start + 4] for start in range(0, 16, 4)]
            mixed = _both_ways(lambda a, b, c, d: [a + b + c, b - c - d], square)
            for (row, column), value in zip(product((0, 1), repeat=2), mixed, strict=True):
                (results + (2 * row + column) * 4 * self._pitch + offset).store(value)

        height, width = self._leading[-2:]
        top, start = (elements.number(2 * at) for at in tile[-2:])
        with (
            elements.loop(top, (top + 2).min(elements.number(height)), height) as y,
            elements.loop(start, (start + 2).min(elements.number(width)), width) as x,
        ):
            corner = (elements.number(y) - top) * 2 + elements.number(x) - start
            origin = results + (corner * self._pitch - left) * 4
            elements.sources[self._result] = lambda index: elements.load(
                origin, index[-1], self._result.dtype
            )
            self._finish_row(elements, (*tile[:-2], y, x), left, right)
