"""Flash attention: two GEMMs and a softmax for each block of keys, which stays in cache.

A block leaves each query a *partial result*: its sums, its highest score, and its total of
exponentials relative to that. An online softmax merges those in order. When a decoder has few
queries and many keys, a first phase makes them on all lanes, as in flash decoding.

Blocks begin at fixed positions, and a hidden key adds an exact zero. So a query has the same bits
in a prompt as in a decoding step, whichever segment each key is in.
"""

from collections.abc import Callable

import numpy as np

from ....scheduler.ir import dims
from ....scheduler.ir.attention import TERM_DEFAULTS, attention_operands
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.indexing import Index, delinearize
from ....scheduler.ir.program import Op, Value
from ...codegen.arithmetic import apply, kind_of
from ...codegen.assembly import Register
from ...codegen.elements import Elements
from ...codegen.functions import exp_of_negative, rough_exp_of_negative
from ...codegen.launch_args import SCRATCH_BYTES
from ...codegen.reductions import across, larger
from ...codegen.sizes import round_up
from ...codegen.target import Target
from ..gemm.arguments import RUN_WORDS
from ..gemm.dispatch import MAX_HEIGHT
from ..gemm.driver import Gemm, Segment, prefetch_first_lines
from ..gemm.quantized import quantized_gemm
from ..passes.attention import KEY_BLOCK, MAX_VALUE_COLUMNS, RESULT_BYTES, AttentionSizes
from ..passes.plan import KernelPlan
from ..passes.products import MAX_ROWS
from .batched import in_place_call, segment_of
from .kernel import Kernel, Range
from .quantized_attention import RECORDS, QuantizedProducts
from .scratch import PANEL, ROWS, SUMS

_KEY_PANEL = 48
_EXP_WIDTH = 16
"""Elements in one vectorised exp. A row of scores has room for as many past its end."""
_SCORES = SUMS + 2 * RESULT_BYTES
assert KEY_BLOCK % _KEY_PANEL == 0 and PANEL + 2 * MAX_HEIGHT * 8 * (MAX_VALUE_COLUMNS + 16) <= SUMS
assert _SCORES + 8 * MAX_ROWS * (KEY_BLOCK + _EXP_WIDTH) <= SCRATCH_BYTES
assert _SCORES + 4 * MAX_ROWS * (KEY_BLOCK + _EXP_WIDTH) <= RECORDS

_HIGHEST, _TOTAL = -1, -2
"""The words of a partial result in front of its sums."""


class Attention(Kernel):
    """A matrix is a head of keys. Its rows are the tokens, each with all heads that share it."""

    @classmethod
    def gemms(cls, op: Op, plan: KernelPlan, target: Target) -> list[Gemm]:
        query, keys, values, _ = attention_operands(op.operands, op.attrs)
        quantized = (
            quantized_gemm("i16", multiple, target) for multiple in (_KEY_PANEL, plan.panel)
        )
        if "quantized" in op.attrs and (gemms := [each for each in quantized if each is not None]):
            return gemms
        return [
            Gemm.in_place(query.dtype, keys[0].dtype, False, _KEY_PANEL, target),
            Gemm.in_place(query.dtype, values[0].dtype, True, plan.panel, target),
        ]

    def units(self, elements: Elements) -> Register:
        sizes = AttentionSizes.of(self.op)
        split = elements.number(sizes.split_blocks * dims.product(sizes.matrices))
        return self.is_last_phase().select(super().units(elements), split)

    def write_unit(self, elements: Elements, unit: Register) -> None:
        self._sizes = sizes = AttentionSizes.of(self.op)
        self._operands = attention_operands(self.op.operands, self.op.attrs)
        self._dtype = self.op.result.dtype
        self._size, self._kind = self._dtype.itemsize, kind_of(self._dtype)
        self._width = self.target.vector_bytes // self._size
        count, is_last = dims.product(sizes.matrices), self.is_last_phase()
        extents = count, sizes.queries, self.op.result.shape[-1]
        matrices, rows, columns = self.blocks(elements, is_last.select(unit, 0), *extents)
        # In the first phase a unit is a block of keys of one matrix.
        block, own = unit // elements.number(count), unit % elements.number(count)
        matrices = is_last.select(matrices[0], own), is_last.select(matrices[1], own + 1)
        with elements.loop(*matrices, count) as matrix:
            self._attend(elements, matrix, rows, columns, block * KEY_BLOCK)

    def _attend(
        self, elements: Elements, matrix: Dim, rows: Range, columns: Range, own_block: Register
    ) -> None:
        code, sizes, is_last = self.code, self._sizes, self.is_last_phase()
        *outer, key_head = delinearize(matrix, sizes.matrices)
        group, pitch = elements.number(sizes.group), elements.number(sizes.pitch)
        is_split = elements.number(sizes.split_blocks) > 0

        def index_of(row: Dim) -> Index:
            token, member = delinearize(row, (self.op.result.shape[-2], sizes.group))
            return (*outer, key_head * sizes.group + member, token)

        def partial_results(first: Register) -> Register:
            place = self.scratch + SUMS + first.equals(start).select(0, RESULT_BYTES)
            if self.plan.phases > 1:
                number = elements.number(matrix * sizes.split_blocks) + first // KEY_BLOCK
                saved = self.workspace(elements) + number * elements.number(sizes.queries) * pitch
                place = is_split.select(saved, place)
            return place + 16 * self._size

        start = self._visible(elements, rows[0] // group)[0] // KEY_BLOCK * KEY_BLOCK
        stop = self._visible(elements, (rows[1] - 1) // group)[1]
        results, begin = partial_results(start), is_last.select(start, own_block.max(start))
        end = is_last.select(stop.max(start + 1), stop.max(start + 1).min(own_block + 1))
        with code.loop(begin, end, KEY_BLOCK) as first, elements.nested():
            block, partial = (first, (first + KEY_BLOCK).min(stop)), partial_results(first)
            with code.when(~(is_split & is_last)), elements.nested():
                self._write_block(elements, index_of, rows, columns, block, partial, start)
            with code.when(is_last & (first > start)), code.loop(0, rows[1] - rows[0]) as slot:
                self._merge(results + slot * pitch, partial + slot * pitch, columns)
        with code.when(is_last), elements.nested(), elements.loop(*rows, sizes.queries) as row:
            sums = results + (elements.number(row) - rows[0]) * pitch
            self._normalize(elements, index_of(row), sums, columns)
            self.write_epilogue(elements, index_of(row), *columns, sums)

    def _write_block(
        self,
        elements: Elements,
        index_of: Callable[[Dim], Index],
        rows: Range,
        columns: Range,
        block: Range,
        partial: Register,
        start: Register,
    ) -> None:
        code, scratch, (query, keys, values, _) = self.code, self.scratch, self._operands
        (by_keys, by_values), height = self.own_gemms, rows[1] - rows[0]
        score_rows, pitch = (scratch + ROWS).word(RUN_WORDS), elements.number(self._sizes.pitch)
        score_pitch = self._size * (KEY_BLOCK + _EXP_WIDTH)
        scoring = in_place_call(scratch, height, scratch + _SCORES, score_pitch)
        mixing = in_place_call(scratch, height, partial, pitch)._replace(rows=score_rows)

        def segment(matrix: Value) -> Segment:
            *outer, head, _ = index_of(0)
            own = dims.floordiv(head, dims.floordiv(query.shape[-3], matrix.shape[-3]))
            return segment_of(elements, matrix, (*outer, own), -2)

        key_segments, value_segments = list(map(segment, keys)), list(map(segment, values))
        with code.when(height <= by_values.height):
            for segments in (key_segments, value_segments):
                prefetch_first_lines(segments, block[0])
        with elements.loop(*rows, self._sizes.queries) as row:
            slot = elements.number(row) - rows[0]
            scoring.rows[slot] = elements.address(query, (*index_of(row), 0))
            score_rows[slot] = scoring.sums + slot * score_pitch
        quantized = None
        if self.is_quantized:
            widths = (dims.evaluate(each.shape[-1], {}) for each in (query, self.op.result))
            quantized = QuantizedProducts(self.own_gemms, scratch, *widths)
            is_first = block[0].equals(start) | ~self.is_last_phase()
            quantized.score(scoring, key_segments[0], block, is_first)
        else:
            depth = code.constant(0), elements.number(query.shape[-1])
            by_keys.multiply_in_place(scoring, key_segments, depth, block)
        with elements.loop(*rows, self._sizes.queries) as row:
            slot = elements.number(row) - rows[0]
            origin, result = score_rows[slot] - block[0] * self._size, partial + slot * pitch
            highest = self._finish_scores(elements, index_of(row), origin, block)
            result.word(_HIGHEST).store(highest)
            result.word(_TOTAL).store(self._exponentiate(origin, block, highest))
        if quantized is not None:
            quantized.mix(mixing, value_segments[0], block)
        else:
            by_values.multiply_in_place(mixing, value_segments, block, columns)

    def _visible(self, elements: Elements, token: Register) -> Range:
        """The keys that causality and the window leave to a query."""
        start, stop = token.like(0), elements.number(self._sizes.keys)
        position = token + stop - elements.number(self.op.result.shape[-2])
        if (window := self.op.attrs.get("window")) is not None:
            start, stop = (position - (window - 1)).max(0), stop.min(position + window)
        return start, (position + 1 if self.op.attrs.get("causal") else stop).max(0)

    def _term(self, elements: Elements, name: str, index: Index) -> Register:
        if (value := self._operands.terms.get(name)) is None:
            return self.code.constant(TERM_DEFAULTS[name], "i1" if name == "mask" else self._kind)
        return elements.element(value, index)

    def _finish_scores(
        self, elements: Elements, query: Index, origin: Register, block: Range
    ) -> Register:
        """Scale and mask one query's products with a block of keys. Gives the highest score."""
        code, attrs, width, keys = self.code, self.op.attrs, self._width, self._sizes.keys
        hidden, (start, stop) = code.constant(-np.inf, self._kind), block
        # Not -inf, so that a block in which every key is masked has exponentials of 0.
        best = code.variable(code.constant(float(np.finfo(self._dtype).min), self._kind, width))
        if is_clipped := attrs.get("causal") or "window" in attrs:
            visible = self._visible(elements, elements.number(query[-1]))
            start, stop = (end.max(block[0]).min(block[1]) for end in visible)
            with code.loop(block[0], start) as position:
                (origin + position * self._size).store(hidden)
        whole = not is_clipped and dims.divide_exactly(keys, width) is not None
        for key in elements.vector_loop(start, stop, keys, width, whole):
            address = origin + elements.number(key, first_only=True) * self._size
            names = "scale", "bias", "mask", "fill"
            scale, bias, mask, fill = (self._term(elements, name, (*query, key)) for name in names)
            product = address.load(self._kind, width)
            if "softcap" in attrs:
                cap = float(attrs["softcap"])
                product = apply("tanh", self._dtype, [product * scale / cap])
                scale = product.like(cap)
            score = mask.select(product.intrinsic("fmuladd", scale, bias), fill)
            if (vector := elements.vector_of(dims.symbols(key))) and vector.mask is not None:
                score = vector.mask.select(score, hidden)
            address.store(score)
            # A NaN is passed over here. It reaches the result through its own exponential.
            best.set(larger(score, best.get()))
        with code.loop(stop, round_up(block[1], _EXP_WIDTH), _EXP_WIDTH) as position:
            (origin + position * self._size).store(hidden.widen(_EXP_WIDTH))
        return across(best.get(), larger)

    def _exponentiate(self, origin: Register, block: Range, highest: Register) -> Register:
        """Replace one query's scores by their exponentials. Gives the total of those."""
        total = self.code.variable(highest.like(0).widen(_EXP_WIDTH))
        with self.code.loop(*block, _EXP_WIDTH) as position:
            address = origin + position * self._size
            exp = rough_exp_of_negative if self.is_quantized else self._exp
            address.store(exponentials := exp(address.load(self._kind, _EXP_WIDTH) - highest))
            total.set(total.get() + exponentials)
        return across(total.get(), Register.__add__)

    def _exp(self, x: Register) -> Register:
        return exp_of_negative(x) if x.kind == "float" else apply("exp", self._dtype, [x])

    def _merge(self, result: Register, other: Register, columns: Range) -> None:
        """One step of the online softmax: the one with the lower highest score is scaled down."""
        old, new = (each.word(_HIGHEST).load(self._kind) for each in (result, other))
        factor, rises = self._exp(-(old - new).intrinsic("fabs")), new > old
        own_factor, other_factor = rises.select(factor, 1.0), rises.select(1.0, factor)

        def merge(offset: Register | int, width: int) -> None:
            own, added = ((each + offset).load(self._kind, width) for each in (result, other))
            (result + offset).store(own.intrinsic("fmuladd", own_factor, added * other_factor))

        result.word(_HIGHEST).store(larger(new, old))
        merge(8 * _TOTAL, 0)
        with self.code.loop(0, columns[1] - columns[0], self._width) as column:
            merge(column * self._size, self._width)

    def _normalize(self, elements: Elements, query: Index, sums: Register, columns: Range) -> None:
        highest, total = (sums.word(each).load(self._kind) for each in (_HIGHEST, _TOTAL))
        if "sinks" in self._operands.terms:
            sink = self._term(elements, "sinks", (*query, 0))
            total += apply("exp", self._dtype, [sink - highest])
        is_zero, factor = elements.number(self._sizes.keys).equals(0), total.like(1) / total
        if (zeros_for := self.op.attrs.get("zeros_for")) is not None:
            is_zero |= total.equals(0.0) if zeros_for == "masked" else ~(total > 0.0)
        with self.code.loop(0, columns[1] - columns[0], self._width) as column:
            address = sums + column * self._size
            address.store(is_zero.select(0.0, address.load(self._kind, self._width) * factor))
