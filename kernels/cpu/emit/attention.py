"""Flash attention: two GEMMs and an online softmax for each block of keys, which stays in cache.

Each query keeps its highest score so far, and its sums relative to that. When a block of keys
raises the highest score, the sums are scaled down to match.

Blocks begin at fixed positions, and a hidden key adds an exact zero. So a query has the same bits
in a prompt as in a decoding step, whichever segment each key is in.
"""

import numpy as np

from ....scheduler.ir import dims
from ....scheduler.ir.attention import TERM_DEFAULTS, attention_operands
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.indexing import Index, delinearize
from ....scheduler.ir.program import Op, Value
from ...codegen.arithmetic import apply, kind_of
from ...codegen.assembly import Register
from ...codegen.elements import Elements
from ...codegen.functions import exp_of_negative
from ...codegen.launch_args import SCRATCH_BYTES
from ...codegen.reductions import across
from ...codegen.sizes import round_up
from ...codegen.target import Target
from ..gemm.arguments import RUN_WORDS
from ..gemm.dispatch import MAX_HEIGHT
from ..gemm.driver import Gemm, Segment
from ..passes.attention import KEY_BLOCK, MAX_VALUE_COLUMNS, RESULT_BYTES, shared_heads
from ..passes.plan import KernelPlan
from ..passes.products import MAX_ROWS
from .batched import in_place_call, segment_of
from .kernel import Kernel, Range
from .scratch import PANEL, ROWS, SUMS

_KEY_PANEL = 48
_EXP_WIDTH = 16
"""Elements in one vectorised exp. A row of scores has room for as many past its end."""
_HIGHEST = SUMS
_TOTALS = _HIGHEST + 8 * MAX_ROWS
_RESULTS = _TOTALS + 8 * MAX_ROWS
_SCORES = _RESULTS + RESULT_BYTES
assert KEY_BLOCK % _KEY_PANEL == 0 and _SCORES % 64 == 0
assert PANEL + 2 * MAX_HEIGHT * 8 * MAX_VALUE_COLUMNS <= SUMS  # For unfinished sums.
assert _SCORES + 8 * MAX_ROWS * (KEY_BLOCK + _EXP_WIDTH) <= SCRATCH_BYTES


def _higher(best: Register, other: Register) -> Register:
    """A NaN is passed over here. It reaches the result through its own exponential."""
    return (other > best).select(other, best)


class Attention(Kernel):
    """A matrix is a head of keys. Its rows are the tokens, each with all heads that share it."""

    @classmethod
    def gemms(cls, op: Op, plan: KernelPlan, target: Target) -> list[Gemm]:
        query, keys, values, _ = attention_operands(op.operands, op.attrs)
        return [
            Gemm.in_place(query.dtype, keys[0].dtype, False, _KEY_PANEL, target),
            Gemm.in_place(query.dtype, values[0].dtype, True, plan.panel, target),
        ]

    def write_unit(self, elements: Elements, unit: Register) -> None:
        *batch, heads, tokens, width = self.op.result.shape
        self._operands = attention_operands(self.op.operands, self.op.attrs)
        self._keys = dims.total(segment.shape[-2] for segment in self._operands.keys)
        self._dtype, self._group = self.op.result.dtype, shared_heads(self.op)
        self._size, self._kind = self._dtype.itemsize, kind_of(self._dtype)
        self._width = self.target.vector_bytes // self._size
        most = elements.number(dims.minimum(width, MAX_VALUE_COLUMNS))
        self._pitch = round_up(most, self._width) * self._size
        shape = (*batch, dims.floordiv(heads, self._group))
        count = dims.product(shape)
        matrices, rows, columns = self.blocks(elements, unit, count, tokens * self._group, width)
        with elements.loop(*matrices, count) as matrix:
            *outer, key_head = delinearize(matrix, shape)
            self._attend(elements, tuple(outer), key_head * self._group, rows, columns)

    def _attend(
        self, elements: Elements, outer: Index, head: Dim, rows: Range, columns: Range
    ) -> None:
        """`head` is the first of those that share their keys."""
        code, scratch, (query, keys, values, _) = self.code, self.scratch, self._operands
        (by_keys, by_values), size = self.own_gemms, self._size
        queries, height = self.op.result.shape[-2] * self._group, rows[1] - rows[0]

        def index_of(row: Dim) -> Index:
            token, member = delinearize(row, (self.op.result.shape[-2], self._group))
            return (*outer, head + member, token)

        def segment(matrix: Value) -> Segment:
            own = dims.floordiv(head, dims.floordiv(query.shape[-3], matrix.shape[-3]))
            return segment_of(elements, matrix, (*outer, own), -2)

        score_rows, score_pitch = (scratch + ROWS).word(RUN_WORDS), size * (KEY_BLOCK + _EXP_WIDTH)
        scoring = in_place_call(scratch, height, scratch + _SCORES, score_pitch)
        mixing = in_place_call(scratch, height, scratch + _RESULTS, self._pitch)
        with elements.loop(*rows, queries) as row:
            slot = elements.number(row) - rows[0]
            scoring.rows[slot] = elements.address(query, (*index_of(row), 0))
            score_rows[slot] = scoring.sums + slot * score_pitch
            # Not -inf, so that a block in which every key is masked has exponentials of 0.
            lowest = code.constant(float(np.finfo(self._dtype).min), self._kind)
            sink = self._term(elements, "sinks", (*index_of(row), 0))
            (scratch + _HIGHEST).word(slot).store(_higher(lowest, sink))
            (scratch + _TOTALS).word(slot).store(lowest.like(0))

        group = elements.number(self._group)
        start = self._visible(elements, rows[0] // group)[0] // KEY_BLOCK * KEY_BLOCK
        stop = self._visible(elements, (rows[1] - 1) // group)[1]
        key_segments, value_segments = list(map(segment, keys)), list(map(segment, values))
        with code.when(height <= by_values.height):
            for each in (*key_segments, *value_segments):
                each.prefetch_start()
        with code.loop(start, stop.max(start + 1), KEY_BLOCK) as first, elements.nested():
            block = first, (first + KEY_BLOCK).min(stop)
            depth = code.constant(0), elements.number(query.shape[-1])
            by_keys.multiply_in_place(scoring, key_segments, depth, block)
            with elements.loop(*rows, queries) as row:
                slot = elements.number(row) - rows[0]
                origin = score_rows[slot] - first * size
                best = self._finish_scores(elements, index_of(row), origin, block)
                self._online_softmax(slot, origin, block, best, is_first=first.equals(start))
            call = mixing._replace(rows=score_rows, accumulate=first - start)
            by_values.multiply_in_place(call, value_segments, block, columns)

        with elements.loop(*rows, queries) as row:
            slot = elements.number(row) - rows[0]
            self._normalize(elements, index_of(row), slot)
            self.write_epilogue(elements, index_of(row), *columns, mixing.sums + slot * self._pitch)

    def _visible(self, elements: Elements, token: Register) -> Range:
        """The keys that causality and the window leave to a query."""
        start, stop, window = (
            token.like(0),
            elements.number(self._keys),
            self.op.attrs.get("window"),
        )
        position = token + elements.number(self._keys - self.op.result.shape[-2])
        if window is not None:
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
        code, attrs, width = self.code, self.op.attrs, self._width
        hidden = code.constant(-np.inf, self._kind, width)
        best, is_clipped = code.variable(hidden), attrs.get("causal") or "window" in attrs
        start, stop = block
        if is_clipped:
            visible = self._visible(elements, elements.number(query[-1]))
            start, stop = (end.max(block[0]).min(block[1]) for end in visible)
            with code.loop(block[0], start) as position:
                (origin + position * self._size).store(hidden.element(0))
        whole = not is_clipped and dims.divide_exactly(self._keys, width) is not None
        for key in elements.vector_loop(start, stop, self._keys, width, whole):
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
            best.set(_higher(best.get(), score))
        with code.loop(stop, round_up(block[1], _EXP_WIDTH), _EXP_WIDTH) as position:
            (origin + position * self._size).store(hidden.element(0).widen(_EXP_WIDTH))
        return across(best.get(), _higher)

    def _online_softmax(
        self, slot: Register, origin: Register, block: Range, best: Register, is_first: Register
    ) -> None:
        """Replace one query's scores by their exponentials, and bring its sums up to date."""
        code = self.code
        highest, total = ((self.scratch + place).word(slot) for place in (_HIGHEST, _TOTALS))
        before = highest.load(self._kind)
        after, sums = _higher(before, best), code.variable(before.like(0).widen(_EXP_WIDTH))
        with code.loop(*block, _EXP_WIDTH) as position:
            address = origin + position * self._size
            address.store(exponentials := self._exp(address.load(self._kind, _EXP_WIDTH) - after))
            sums.set(sums.get() + exponentials)
        with code.when(~is_first & (after > before)):
            self._scale(slot, factor := self._exp(before - after))
            total.store(total.load(self._kind) * factor)
        highest.store(after)
        total.store(total.load(self._kind) + across(sums.get(), Register.__add__))

    def _normalize(self, elements: Elements, query: Index, slot: Register) -> None:
        places = ((self.scratch + place).word(slot) for place in (_HIGHEST, _TOTALS))
        highest, total = (place.load(self._kind) for place in places)
        if "sinks" in self._operands.terms:
            total += self._exp(self._term(elements, "sinks", (*query, 0)) - highest)
        is_zero = elements.number(self._keys).equals(0)
        if (zeros_for := self.op.attrs.get("zeros_for")) is not None:
            is_zero |= total.equals(0.0) if zeros_for == "masked" else ~(total > 0.0)
        self._scale(slot, total.like(1) / total, is_zero)

    def _exp(self, x: Register) -> Register:
        return exp_of_negative(x) if x.kind == "float" else apply("exp", self._dtype, [x])

    def _scale(self, slot: Register, factor: Register, clear: Register | None = None) -> None:
        """Multiply the sums of one query, or else `clear` them."""
        sums = self.scratch + _RESULTS + slot * self._pitch
        with self.code.loop(0, self._pitch, self.target.vector_bytes) as offset:
            scaled = (sums + offset).load(self._kind, self._width) * factor
            (sums + offset).store(scaled if clear is None else clear.select(0.0, scaled))
