"""Writes the code that makes the 16 rows of int16 that Winograd's rule multiplies for one tile.

The tile's 4x4 pixels are rounded at one scale, and their sums and differences are then taken in
int16. That is exact, and half the work of taking them in float32. Each row is a sum of four pixels,
so its norm is at most twice the root of their squares.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from ...codegen.assembly import Code, Register
from ...codegen.libraries import LibrarySource
from ...codegen.reductions import across, larger
from ...codegen.target import Target
from ..quantization import CROSSED_PEAK, ROW_NORM
from .quantizer import LEAST_SQUARES, cross_terms, each_combined, nearest, rescaling

Rule = Callable[..., list[Register]]


def both_ways(rule: Rule, values: Sequence[Register]) -> list[Register]:
    """`rule` along each row of a 4x4 square, and then down each column. All are in rows."""
    rows = (rule(*values[start : start + 4]) for start in range(0, 16, 4))
    columns = [rule(*column) for column in zip(*rows, strict=True)]
    return [each for row in zip(*columns, strict=True) for each in row]


def input_transform(a: Register, b: Register, c: Register, d: Register) -> list[Register]:
    return [a - c, b + c, c - b, b - d]


def _largest_pair(a: Register, b: Register, c: Register, d: Register) -> list[Register]:
    """Of the sums of squares that `input_transform` mixes. As unsigned bits, NaN is the largest."""
    bits = (each.convert("bitcast", "i32") for each in (a + c, b + c, b + d))
    return [reduce(lambda x, y: x.intrinsic("umax", y), bits).convert("bitcast", "float")]


class TileCall(NamedTuple):
    pixels: Register
    """A table with the address of the first channel of each."""
    factors: Register
    results: Register
    apart: Register
    """The bytes from one quantised row to the next."""
    spare: Register


class TileQuantizer(NamedTuple):
    channels: int
    is_crossed: bool

    @property
    def symbol(self) -> str:
        return f"tile_quantizer_{self.channels}_{self.is_crossed:d}"

    @property
    def source(self) -> LibrarySource:
        return LibrarySource(self.symbol, self._write, (self.symbol,))

    def call(self, call: TileCall) -> None:
        call.pixels.code.call(self.symbol, "i64", *call)

    def _write(self, target: Target) -> str:
        code = Code()
        with code.function(self.symbol, len(TileCall._fields)) as parameters:
            call = TileCall(*parameters)
            parts, shrink = self._in_range(call, self._gather(call, target.vector_width))
            squares = across(parts, Register.__add__)
            is_finite, is_zero = squares < math.inf, squares <= LEAST_SQUARES
            if self.is_crossed:
                squares = larger(across(parts, larger) * (ROW_NORM / CROSSED_PEAK) ** 2, squares)
            unit = squares.intrinsic("sqrt") * (2 / ROW_NORM)
            inverse = is_zero.select(0.0, unit.like(1) / unit)
            self._round(call, inverse, is_finite.select(unit * shrink, math.nan), target)
        return code.text()

    def _floats(self, call: TileCall, pixel: int) -> Register:
        return call.spare + pixel * 4 * self.channels

    def _gather(self, call: TileCall, width: int) -> Register:
        """Copy the pixels, times their factors. Gives a bound on any four's squares, in parts."""
        code, squares = call.pixels.code, []
        for top in (0, 8):  # Registers may hold no more sums at once.
            pixels = range(top, top + 8)
            totals = [code.variable(code.constant(0, "float", width)) for _ in pixels]
            sources = [call.pixels[pixel] for pixel in pixels]
            with code.loop(0, 4 * self.channels, 4 * width) as offset:
                factors = (call.factors + offset).load("float", width)
                for pixel, source, total in zip(pixels, sources, totals, strict=True):
                    value = (source + offset).load("float", width) * factors
                    (self._floats(call, pixel) + offset).store(value)
                    total.set(value.intrinsic("fmuladd", value, total.get()))
            squares += [total.get() for total in totals]
        return both_ways(_largest_pair, squares)[0]

    def _in_range(self, call: TileCall, parts: Register) -> tuple[Register, Register]:
        """The squares once a tiny or huge tile has been rescaled, and what undoes that."""
        code, total = parts.code, parts.code.variable(parts)
        is_extreme, shrink = rescaling(across(parts, Register.__add__))
        with code.when(is_extreme):
            total.set(parts.like(0))
            with code.loop(call.spare, self._floats(call, 16), 4 * parts.vector_width) as place:
                value = place.load("float", parts.vector_width) * (shrink.like(1) / shrink)
                place.store(value)
                total.set(value.intrinsic("fmuladd", value, total.get()))
        return total.get(), shrink

    def _round(self, call: TileCall, inverse: Register, scale: Register, target: Target) -> None:
        code, count = call.pixels.code, math.gcd(self.channels, target.vector_bytes // 2)
        rows = [call.results + call.apart * number for number in range(16)]
        crossed = [code.variable(code.constant(0, "i32", count // 2)) for _ in rows]
        with code.loop(0, self.channels, count) as k:
            floats = ((self._floats(call, n) + k * 4).load("float", count) for n in range(16))
            pixels = [
                nearest(each, inverse.widen(count)).convert("trunc", "i16") for each in floats
            ]
            mixed = both_ways(input_transform, pixels)
            for row, value, terms in zip(rows, mixed, crossed, strict=True):
                (row + k * 2).store(value)
                if self.is_crossed:
                    terms.set(terms.get() + cross_terms(value, target))
        for top in range(0, 16, 4) if self.is_crossed else ():
            sums = each_combined([each.get() for each in crossed[top : top + 4]], Register.__add__)
            for number in range(4):
                (rows[top + number] + 2 * self.channels).store(sums.element(number))
        for row in rows:
            (row + 2 * self.channels + 4 * self.is_crossed).store(scale)
