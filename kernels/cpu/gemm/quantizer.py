"""Writes the code that quantises one block of some rows of float32, as `quantization` says.

A quantised row is its k steps, any sum of cross terms, and then its scale, which is NaN if the row
is not finite.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from ....scheduler.ir.program import BFLOAT16
from ...codegen.arithmetic import any_true
from ...codegen.assembly import Operand, Register
from ...codegen.reductions import across, larger
from ...codegen.target import Target
from ...codegen.vectors import load_strided, transpose_within
from ..quantization import (
    BIAS,
    CROSSED_PEAK,
    GROUP_ROW_NORM,
    GROUP_STEPS,
    INT8,
    MAX_DEPTH,
    ROTATION,
    ROW_NORM,
)
from .arguments import RUN_WORDS
from .instructions import pair_sums, reinterpret
from .panels import Scaled

_TOGETHER = 4
"""So many rows share their loops and their square root."""
_PITCH = 4 * (MAX_DEPTH + 16)
SPARE_BYTES = 2 * _TOGETHER * _PITCH
LEAST_SQUARES, _BOOST = 1e-30, 2.0**80
"""A row whose squares would underflow or overflow is first multiplied or divided by the boost."""
_ROUNDER = 1.5 * 2**23
"""A small number plus this has the nearest integer in its low bits."""


class QuantizeCall(NamedTuple):
    rows: Register
    height: Register
    """These two, `runs` and `skip` are as in a `GemmCall`."""
    factors: Register
    """The address of what each element is first multiplied by. Whole vectors are read."""
    results: Register
    """A table with the address of each quantised row. Up to 56 bytes after its scale are spoilt."""
    spare: Register
    length: Operand = 0
    """The elements of each run."""
    depth: Operand = 0
    """Those of a quantised row, which zeros fill."""
    runs: Operand = 1
    skip: Operand = 0
    results_skip: Operand = 0
    norm: Operand = ROW_NORM
    """The limit for a row of int16."""


class RowQuantizer:
    """Its function gives 0 if all the rows are finite."""

    def __init__(self, call: QuantizeCall, panel: Scaled, target: Target) -> None:
        self._call, self._dtype, self._in_groups = call, panel.dtype, panel.in_groups
        self._code, self._width = call.rows.code, target.vector_width
        self._is_crossed, self._target = panel.is_crossed, target
        self._count = (target.vector_bytes if panel.is_crossed else 32) // panel.dtype.itemsize
        """How many elements are rounded at once."""
        self._depth = self._code.match(call.depth)[0]

    def write(self) -> None:
        code, call = self._code, self._call
        any_special = code.variable(code.constant(0, "i1", _TOGETHER))
        inverses, scales = (code.variable(code.constant(0, "float", _TOGETHER)) for _ in range(2))
        # Rows are rounded one turn late, so that nothing waits for their square roots.
        with code.loop(0, call.height + _TOGETHER, _TOGETHER) as top:
            earlier = inverses.get(), scales.get()
            with code.when(top < call.height):
                parts, shrink = self._in_range(self._gather(self._take_turn(top)))
                squares = each_combined(parts, Register.__add__)
                units, is_finite = self._units(squares, parts), squares < math.inf
                any_special.set(any_special.get() | ~is_finite)
                inverses.set((squares > LEAST_SQUARES).select(units.like(1) / units, 0.0))
                scales.set(is_finite.select(units * shrink, math.nan))
            with code.when(top > 0):
                self._round(self._take_turn(top - _TOGETHER), *earlier)
        code.give(any_special.get().bits())

    def _take_turn(self, top: Register) -> list[Register]:
        """Some rows from the `top` on, and room for them. The last stands in for those missing."""
        room = self._call.spare + (top & _TOGETHER) * _PITCH
        self._floats = [room + number * _PITCH for number in range(_TOGETHER)]
        return [(top + number).min(self._call.height - 1) for number in range(_TOGETHER)]

    def _gather(self, rows: list[Register]) -> list[Register]:
        """Copy the runs of some rows, times their factors. Gives each one's squares, in parts."""
        code, call, width = self._code, self._call, self._width
        length, zero = code.match(call.length)[0], code.constant(0, "float", width)
        totals = [code.variable(zero) for _ in rows]

        def take(k: Register, mask: Register | None) -> None:
            offset = before + k * 4
            factors = (call.factors + offset).load("float", width)
            for source, floats, total in zip(sources, self._floats, totals, strict=True):
                value = load_strided(source + k * 4, 1, zero, mask) * factors
                (floats + offset).store(value)
                total.set(value.intrinsic("fmuladd", value, total.get()))

        with code.loop(0, call.runs) as run:
            sources = [call.rows[run * RUN_WORDS + row] + call.skip for row in rows]
            before = run * length * 4
            with code.loop(0, whole := length & -width, width) as k:
                take(k, None)
            with code.when(whole < length):
                take(whole, self._first(length - whole))
        with code.loop(length * call.runs, self._depth, width) as k:
            for floats in self._floats:
                (floats + k * 4).store(zero)
        return [total.get() for total in totals]

    def _first(self, count: Register) -> Register:
        return self._code.iota(self._width, "i32") < count.convert("trunc", "i32")

    def _in_range(self, parts: list[Register]) -> tuple[list[Register], Register]:
        """The squares once tiny and huge rows have been rescaled, and what undoes that."""
        code, width = self._code, self._width
        is_extreme, shrink = rescaling(each_combined(parts, Register.__add__))
        totals = [code.variable(each) for each in parts]
        with code.when(any_true(is_extreme)):
            boosts = shrink.like(1) / shrink
            sums = [code.variable(code.constant(0, "float", width)) for _ in self._floats]
            with code.loop(0, self._depth, width) as k:
                for number, (floats, total) in enumerate(zip(self._floats, sums, strict=True)):
                    value = (floats + k * 4).load("float", width) * boosts.element(number)
                    (floats + k * 4).store(value := self._first(self._depth - k).select(value, 0.0))
                    total.set(value.intrinsic("fmuladd", value, total.get()))
            for number, (total, rescaled) in enumerate(zip(totals, sums, strict=True)):
                total.set(is_extreme.element(number).select(rescaled.get(), total.get()))
        return [total.get() for total in totals], shrink

    def _units(self, squares: Register, parts: list[Register]) -> Register:
        """For each row, the least value of 1 that keeps it within its limits."""
        if self._dtype != INT8:
            norm = self._code.match(self._call.norm)[0].convert("sitofp", "float")
            if self._is_crossed:  # No element is larger than the norm of its part.
                ratio = norm * (1 / CROSSED_PEAK)
                squares = larger(each_combined(parts, larger) * (ratio * ratio), squares)
            return squares.intrinsic("sqrt") * (norm.like(1) / norm)
        units = self._code.variable(squares)
        with self._code.loop(0, _TOGETHER) as number:
            unit = self._rotate(self._floats[0] + number * _PITCH)
            units.set(self._code.iota(_TOGETHER).equals(number).select(unit, units.get()))
        return units.get()

    def _rotate(self, floats: Register) -> Register:
        """Gives the unit of the rotated row."""
        code, width = self._code, self._width
        peaks, groups = (code.variable(code.constant(0, "float", width)) for _ in range(2))
        with code.loop(0, self._depth, ROTATION) as first:
            places = [floats + (first + k) * 4 for k in range(0, ROTATION, width)]
            vectors = _hadamard([place.load("float", width) for place in places])
            for place, vector in zip(places, vectors, strict=True):
                place.store(vector)
            peaks.set(larger(reduce(larger, (v.intrinsic("fabs") for v in vectors)), peaks.get()))
            count = 4 * GROUP_STEPS // width
            for start in range(0, len(vectors), count) if self._in_groups else ():
                groups.set(larger(_group_squares(vectors[start : start + count]), groups.get()))
        unit = across(peaks.get(), larger) * (1 / 127)
        if not self._in_groups:
            return unit
        return larger(unit, across(groups.get(), larger).intrinsic("sqrt") * (1 / GROUP_ROW_NORM))

    def _round(self, rows: list[Register], inverses: Register, scales: Register) -> None:
        code, size, count = self._code, self._dtype.itemsize, self._count
        results = [self._call.results[row] + self._call.results_skip for row in rows]
        spread = [inverses.shuffle(inverses, [number] * count) for number in range(_TOGETHER)]
        crossed = [code.variable(code.constant(0, "i32", count // 2)) for _ in rows]
        with code.loop(0, self._depth, count) as k:
            for floats, inverse, result, terms in zip(
                self._floats, spread, results, crossed, strict=True
            ):
                values = (floats + k * 4).load("float", count)
                if self._dtype == BFLOAT16:
                    bits = ((values * inverse).convert("bitcast", "i32") + 0x8000) >> 16
                else:
                    bits = nearest(values, inverse, BIAS * (size == 1))
                (result + k * size).store(narrow := bits.convert("trunc", f"i{8 * size}"))
                if self._is_crossed:
                    is_inside = self._first((self._depth - k) >> 1)
                    steps = is_inside.select(reinterpret(narrow, "i32"), 0)
                    terms.set(terms.get() + cross_terms(steps, self._target))
        ends = [result + self._depth * size for result in results]
        if self._is_crossed:
            sums = each_combined([terms.get() for terms in crossed], Register.__add__)
            for number, end in enumerate(ends):
                end.store(sums.element(number))
        for number, end in enumerate(ends):
            (end + 4 * self._is_crossed).store(scales.element(number))


def rescaling(squares: Register) -> tuple[Register, Register]:
    """Whether elements with this sum of squares are tiny or huge, and what to divide them by."""
    is_tiny = squares < LEAST_SQUARES
    is_extreme = is_tiny | (squares > 1 / LEAST_SQUARES)
    return is_extreme, is_extreme.select(is_tiny.select(squares.like(1 / _BOOST), _BOOST), 1.0)


def nearest(values: Register, inverse: Register, bias: int = 0) -> Register:
    """Words whose low bits are the integers nearest to `values * inverse + bias`."""
    return values.intrinsic("fmuladd", inverse, _ROUNDER + bias).convert("bitcast", "i32")


def cross_terms(steps: Register, target: Target) -> Register:
    """Parts of the sum of each even k step times the next."""
    later = reinterpret(steps, "i64").binary("lshr", 32)
    return pair_sums(target, steps, reinterpret(later, "i32"))


def each_combined(
    vectors: list[Register], combine: Callable[[Register, Register], Register]
) -> Register:
    """One element for each vector. All are combined in the same order."""
    while (half := vectors[0].vector_width // 2) >= _TOGETHER:
        halves = range(half), range(half, 2 * half)
        vectors = [combine(*(v.shuffle(v, each) for each in halves)) for v in vectors]
    a, b, c, d = transpose_within(vectors)
    return combine(combine(a, b), combine(c, d))


def _partners(vector: Register, apart: int) -> Register:
    return vector.shuffle(vector, [n ^ apart for n in range(vector.vector_width)])


def _hadamard(vectors: list[Register]) -> list[Register]:
    width = vectors[0].vector_width
    one, minus_one = vectors[0].like(1), vectors[0].like(-1)
    for apart in (1 << bit for bit in range(width.bit_length() - 1)):
        signs = one.shuffle(minus_one, [width if n & apart else 0 for n in range(width)])
        vectors = [v.intrinsic("fmuladd", signs, _partners(v, apart)) for v in vectors]
    for apart in (1 << bit for bit in range(len(vectors).bit_length() - 1)):
        vectors = [
            vectors[n ^ apart] - v if n & apart else v + vectors[n ^ apart]
            for n, v in enumerate(vectors)
        ]
    return vectors


def _group_squares(vectors: list[Register]) -> Register:
    """For the elements of one group of k steps, the sum of squares of each one's half."""
    total = reduce(lambda s, v: v.intrinsic("fmuladd", v, s), vectors, vectors[0].like(0))
    for apart in (1, 4, 8):
        total = total + _partners(total, apart) if apart < total.vector_width else total
    return total
