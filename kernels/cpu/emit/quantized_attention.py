"""Attention's two products in int16, for one block of keys.

Each query, key and value is quantised alone, and a value's scale moves into the weights that mix
it. So a query's bits depend neither on other queries nor on keys that are hidden from it.
"""

import math

import numpy as np

from ...codegen.assembly import Register
from ...codegen.launch_args import SCRATCH_BYTES
from ...codegen.sizes import round_up
from ..gemm.arguments import RUN_WORDS, GemmCall
from ..gemm.driver import Gemm, Range, Segment
from ..gemm.instructions import pair_sums
from ..gemm.panels import ColumnMajor, Scaled
from ..gemm.quantizer import SPARE_BYTES, QuantizeCall
from ..passes.attention import KEY_BLOCK
from ..passes.precision import MAX_HEAD_WIDTH
from ..passes.products import MAX_ROWS
from ..quantization import ROW_NORM
from .scratch import ADDRESSES, PANEL, ROWS

_VALUE_NORM, _WEIGHTS_NORM = 8192, 16350
assert (_VALUE_NORM + 1) * math.sqrt(KEY_BLOCK) * (_WEIGHTS_NORM + 8) < 2**31
_PITCH = 2 * MAX_HEAD_WIDTH + 64
RECORDS = SCRATCH_BYTES - (MAX_ROWS + KEY_BLOCK) * _PITCH
"""The quantised queries, and then the keys or the values."""


class QuantizedProducts:
    def __init__(self, gemms: list[Gemm], scratch: Register, depth: int, columns: int) -> None:
        self._by_keys, self._by_values = gemms
        self._code, self._scratch, self._depth, self._columns = (
            scratch.code,
            scratch,
            depth,
            columns,
        )
        panel = self._by_keys.panel
        assert isinstance(panel, Scaled)
        self._is_crossed = panel.is_crossed
        tables = ((scratch + ROWS).word(number * RUN_WORDS) for number in range(2, 5))
        self._queries, self._sources, self._lines = tables
        self._factors, self._panel = scratch + ADDRESSES, scratch + PANEL + SPARE_BYTES

    def score(self, call: GemmCall, keys: Segment, block: Range, is_first: Register) -> None:
        """The queries are quantised for the first of their blocks."""
        code, gemm, steps = self._code, self._by_keys, round_up(self._depth, 4) // 2
        with code.loop(0, MAX_HEAD_WIDTH, 16) as k:
            (self._factors + k * 4).store(code.constant(1, "float", 16))
        with code.when(is_first):
            self._list_records(self._queries, call.height, 0)
            self._quantize(call.rows, call.height, self._queries, self._depth, ROW_NORM)
        count = self._quantize_lines(keys, block, self._depth, ROW_NORM)
        word, panel = np.dtype(np.int32), gemm.panel
        by_columns = ColumnMajor(word, panel.vectors, panel.vector_width, word)
        call = call._replace(rows=self._queries, panel=self._panel, depth=steps)
        with code.loop(0, count, panel.width) as key:
            # Cross terms and scales are further k steps, in a row as in a panel.
            lines, depth = self._lines.word(key), steps + self._is_crossed + 1
            by_columns.pack(call._replace(panel=lines, depth=depth, spare=self._panel))
            columns = (count - key).min(panel.width)
            gemm.multiply_piece(call._replace(sums=call.sums + key * 4, columns=columns))

    def mix(self, call: GemmCall, values: Segment, block: Range) -> None:
        """The rows of `call` are the exponentials, which are quantised where they lie."""
        code, gemm, panel = self._code, self._by_values, self._by_values.panel
        count = self._quantize_lines(values, block, self._columns, _VALUE_NORM)
        with code.loop(0, count) as key:
            scale = self._lines[key] + (2 * round_up(self._columns, 4) + 4 * self._is_crossed)
            (self._factors + key * 4).store(scale.load("float"))
        (self._factors + count * 4).store(code.constant(0, "float", 16))
        self._quantize(call.rows, call.height, call.rows, count, _WEIGHTS_NORM)
        with code.loop(count, count + 3) as key:  # Their weights are 0, but their size matters.
            self._lines[key] = self._lines[0]
        steps = round_up(count, 4) // 2
        with code.loop(0, self._columns, panel.width) as column:
            self._pack_values(column, steps)
            own = call._replace(panel=self._panel, depth=steps, sums=call.sums + column * 4)
            gemm.multiply_piece(own._replace(columns=(-column + self._columns).min(panel.width)))

    def _pack_values(self, column: Register, steps: Register) -> None:
        code, panel, width = self._code, self._by_values.panel, self._by_values.panel.vector_width

        def words(step: Register, at: int) -> Register:
            pair = (self._lines[step * 2 + n] + (column + at) * 2 for n in range(2))
            low, high = (each.load("i16", width).convert("zext", "i32") for each in pair)
            (self._panel + step * panel.step_bytes + at * 4).store(both := low | high << 16)
            return both

        zero = code.constant(0, "i32", width)
        crossed = {at: code.variable(zero) for at in range(0, panel.width, width)}
        with code.loop(0, steps, 2) as step:
            for at, terms in crossed.items():
                pair = words(step, at), words(step + 1, at)
                terms.set(terms.get() + pair_sums(self._by_values.target, *pair))
        end = self._panel + steps * panel.step_bytes
        for at, terms in crossed.items() if self._is_crossed else ():
            (end + at * 4).store(terms.get())
        (end + self._is_crossed * panel.step_bytes).store(code.constant(1, "float", panel.width))

    def _list_records(self, table: Register, count: Register | int, first: int) -> None:
        pitch = round_up(2 * max(self._depth, self._columns) + 16, 64) | 64
        with self._code.loop(0, count) as number:
            table[number] = self._scratch + (RECORDS + first * _PITCH) + number * pitch

    def _quantize_lines(self, matrix: Segment, block: Range, length: int, norm: int) -> Register:
        """Those of a block of keys or values. Gives their number."""
        count = block[1] - block[0]
        self._list_records(self._lines, round_up(count, self._by_keys.panel.width), MAX_ROWS)
        with self._code.loop(0, count) as number:
            self._sources[number] = matrix.first + (block[0] + number) * matrix.pitch
        self._quantize(self._sources, count, self._lines, length, norm)
        return count

    def _quantize(
        self, rows: Register, count: Register, results: Register, length: Register | int, norm: int
    ) -> None:
        call = QuantizeCall(rows, count, self._factors, results, self._scratch + PANEL)
        depth = round_up(self._code.match(length)[0], 4)
        self._by_keys.quantize(call._replace(length=length, depth=depth, norm=norm))
