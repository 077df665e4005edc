"""The microkernel for the tile registers of Intel's AMX.

One instruction multiplies up to 16 rows of 64 bytes by 16 k steps of a panel. Two tiles of rows by
two panels fill the eight registers: four of sums, and two for each operand.
"""

from itertools import product

from ...codegen.assembly import Code, Operand, Register
from ...codegen.scopes import CACHE_LINE
from ...codegen.sizes import ceildiv
from .arguments import GemmCall
from .panels import Panel, Scaled

SIDE = 16
"""A tile register has up to this many rows, each of this many 32-bit words."""

_SUMS = {cell: number for number, cell in enumerate(product(range(2), range(2)))}
_LEFT, _RIGHT = (4, 5), (6, 7)
_CONFIG_WIDTHS, _CONFIG_HEIGHTS = 16, 48


def write_tiles(instruction: str, call: GemmCall, panel: Panel) -> None:
    """One call takes any number of panels, each one vector wide, and all of their k steps.

    The rows must be evenly spaced, and are read up to a whole cache line. It takes an even number
    of equal tiles, and so may go past `height` by less than a row for each. The runs of a
    `Scaled` panel are its blocks, which are `apart` bytes apart in a row.
    """
    code, rows, height = call.rows.code, call.rows[0], call.height
    steps, columns, end, pitch = code.match(call.depth, call.columns, call.end, call.pitch)
    row_pitch = call.rows[(height - 1).min(1)] - rows
    pairs = ceildiv(height, 2 * SIDE).max(1)
    tall = ceildiv(height, pairs * 2).max(1)
    piece_bytes = panel.nbytes(steps)
    panel_bytes, last = piece_bytes * call.runs, (columns - 1) // SIDE
    # The pairs of tiles share out the prefetching of the next two panels.
    fetched = end.equals(0).select(0, ceildiv(pairs.like(2 * SIDE), pairs) * CACHE_LINE)
    _configure(code, tall)
    with code.loop(0, last + 1, 2) as column:
        # A last panel without a partner takes itself.
        numbers = column, (column + 1).min(last)
        rights = [call.panel + number * panel_bytes for number in numbers]
        cursor = code.variable(rights[1] + panel_bytes)
        with code.loop(0, pairs) as pair, code.loop(0, call.runs) as run:
            pieces = [right + run * piece_bytes for right in rights]
            tops = pair * 2 * tall, (pair * 2 + 1) * tall
            for register in _SUMS.values():
                _instruction(code, "tilezero", [register])
            with code.loop(0, steps, SIDE) as k:
                for (row, side), register in _SUMS.items():
                    if side == 0:
                        left = rows + run * call.apart + tops[row] * row_pitch + k * 4
                        _instruction(code, "tileloadd64", [_LEFT[row]], left.pointer(), row_pitch)
                    if row == 0:
                        right = (pieces[side] + k * CACHE_LINE).pointer()
                        _instruction(code, "tileloadd64", [_RIGHT[side]], right, CACHE_LINE)
                    _instruction(code, instruction, [register, _LEFT[row], _RIGHT[side]])
                with code.loop(cursor.get(), (cursor.get() + fetched).min(end), CACHE_LINE) as at:
                    at.prefetch()
                cursor.set(cursor.get() + fetched)
            for (row, side), register in _SUMS.items():
                place = call.sums + tops[row] * pitch + numbers[side] * CACHE_LINE
                if not isinstance(panel, Scaled):
                    _instruction(code, "tilestored64", [register], place.pointer(), pitch)
                    continue
                spare = code.match(call.spare)[0] + register * SIDE * CACHE_LINE
                _instruction(code, "tilestored64", [register], spare.pointer(), CACHE_LINE)
            if isinstance(panel, Scaled):
                own = call._replace(skip=run * call.apart, accumulate=run)
                for side, piece in enumerate(pieces):
                    with code.when(column + side <= last):
                        sums = call.sums + numbers[side] * CACHE_LINE
                        _add_scaled(panel, own._replace(panel=piece, sums=sums), side, tops, tall)
    # Until they are released, the system saves the registers whenever it switches threads.
    _instruction(code, "tilerelease", [])


def _add_scaled(
    panel: Scaled, call: GemmCall, side: int, tops: tuple[Register, Register], tall: Register
) -> None:
    """From the two tiles of sums of one side, in the spare room, to C."""
    code = call.rows.code
    for number, top in enumerate(tops):
        tile = code.match(call.spare)[0] + _SUMS[number, side] * SIDE * CACHE_LINE
        with code.loop(top, (top + tall).min(call.height)) as row:
            total = (tile + (row - top) * CACHE_LINE).load("i32", SIDE)
            new = panel.dequantized(total, call.rows[row] + call.skip, call, 0)
            place, adds = call.sums + row * call.pitch, code.match(call.accumulate)[0].differs(0)
            place.store(adds.select(new + place.load("float", SIDE), new))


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
