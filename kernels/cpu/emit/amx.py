"""Products of bytes in the tile registers of Intel's AMX.

One instruction multiplies up to 16 rows of 64 bytes by 16 lines of a strip. Two tiles of rows by
two strips fill the eight registers: four of sums, and two for each operand.
"""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from ...codegen.assembly import Code, Operand, Register
from ...codegen.scopes import CACHE_LINE
from ...codegen.target import Target
from ..packing import InStrips, Packing
from .tiles import Strip

SIDE = 16
"""A tile register has up to this many rows, each of this many 32-bit words."""

_SUMS = {cell: number for number, cell in enumerate(product(range(2), range(2)))}
_LEFT, _RIGHT = (4, 5), (6, 7)
_CONFIG_WIDTHS, _CONFIG_HEIGHTS = 16, 48


class MultiplyBlock(NamedTuple):
    """The arguments of an `AmxStrip`'s `multiply`.

    It takes an even number of equal tiles, and so may go past `height` by less than a row for each.
    It reads each row up to a whole cache line, and writes the sums of whole strips.
    """

    rows: Register
    height: Register
    row_pitch: Operand
    strips: Register
    lines: Operand
    """Those of each strip, a multiple of `SIDE`."""
    columns: Register
    sums: Register
    pitch: Operand
    end: Operand
    """If not 0, the end of a weight that has to be fetched from memory."""


@dataclass(frozen=True)
class AmxStrip(Strip):
    """One vector wide, and padded with lines of zeros to whole tiles."""

    @property
    def lines_together(self) -> int:
        return SIDE

    @property
    def packing(self) -> Packing:
        return InStrips(self.dtype, self.width, is_paired=False, lines_together=SIDE)

    def write(self, target: Target) -> str:
        code = Code()
        with code.function(self.symbol, len(MultiplyBlock._fields)) as parameters:
            _write_multiply(code, *parameters)
        return code.text()


def _write_multiply(code: Code, *parameters: Register) -> None:
    rows, height, row_pitch, strips, lines, columns, sums, pitch, end = parameters
    pairs = ((height + (2 * SIDE - 1)) // (2 * SIDE)).max(1)
    tall = ((height + pairs * 2 - 1) // (pairs * 2)).max(1)
    strip_bytes, last = lines * CACHE_LINE, (columns - 1) // SIDE
    # The pairs of tiles share out the fetching of the next two strips.
    fetched = end.equals(0).select(0, (pairs + (2 * SIDE - 1)) // pairs * CACHE_LINE)
    _configure(code, tall)
    with code.loop(0, last + 1, 2) as column:
        # A last strip without a partner takes itself.
        numbers = column, (column + 1).min(last)
        rights = [strips + number * strip_bytes for number in numbers]
        cursor = code.variable(rights[1] + strip_bytes)
        with code.loop(0, pairs) as pair:
            tops = pair * 2 * tall, (pair * 2 + 1) * tall
            for register in _SUMS.values():
                _instruction(code, "tilezero", [register])
            with code.loop(0, lines, SIDE) as line:
                for (row, side), register in _SUMS.items():
                    if side == 0:
                        left = rows + tops[row] * row_pitch + line * 4
                        _instruction(code, "tileloadd64", [_LEFT[row]], left.pointer(), row_pitch)
                    if row == 0:
                        right = (rights[side] + line * CACHE_LINE).pointer()
                        _instruction(code, "tileloadd64", [_RIGHT[side]], right, CACHE_LINE)
                    _instruction(code, "tdpbusd", [register, _LEFT[row], _RIGHT[side]])
                with code.loop(cursor.get(), (cursor.get() + fetched).min(end), CACHE_LINE) as at:
                    at.prefetch()
                cursor.set(cursor.get() + fetched)
            for (row, side), register in _SUMS.items():
                place = sums + tops[row] * pitch + numbers[side] * CACHE_LINE
                _instruction(code, "tilestored64", [register], place.pointer(), pitch)
    # Until they are released, the system saves the registers whenever it switches threads.
    _instruction(code, "tilerelease", [])


def _configure(code: Code, tall: Register) -> None:
    """Give the tiles of sums and of rows the height `tall`. The first byte picks the palette."""
    config = code.words(CACHE_LINE // 8)
    config.store(code.constant(0, "i8", CACHE_LINE))
    config.store(code.constant(1, "i8"))
    (config + _CONFIG_WIDTHS).store(code.constant(CACHE_LINE, "i16", 8))
    (config + _CONFIG_HEIGHTS).store(tall.convert("trunc", "i8").widen(8))
    for register in _RIGHT:
        (config + (_CONFIG_HEIGHTS + register)).store(code.constant(SIDE, "i8"))
    _instruction(code, "ldtilecfg", [], config.pointer())


def _instruction(code: Code, name: str, registers: list[int], *others: Operand) -> None:
    code.call(f"llvm.x86.{name}", "void", *(code.constant(n, "i8") for n in registers), *others)
