"""Flash attention: two GEMMs and a softmax for each block of keys, which stays in cache.

A block leaves each query a *partial result*: its sums, its highest score, and its total of
exponentials relative to that. An online softmax merges those in order. When a decoder has few
queries and many keys, a first phase makes them on all lanes, as in flash decoding. Launches that
have a block in common take it together there.

Blocks begin at fixed positions, and a hidden key adds an exact zero. So a query has the same bits
in a prompt as in a decoding step, whichever segment each key is in.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import numpy as np

from ....scheduler.ir import dims
from ....scheduler.ir.attention import TERM_DEFAULTS, attention_operands
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.indexing import Index, delinearize
from ....scheduler.ir.program import Op, Value
from ....support.internals import cached_property
from ...codegen.arithmetic import apply, kind_of
from ...codegen.assembly import Register
from ...codegen.elements import Elements
from ...codegen.functions import exp_of_negative, rough_exp_of_negative
from ...codegen.launch_args import SCRATCH_BYTES
from ...codegen.reductions import across, larger
from ...codegen.scopes import CACHE_LINE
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
from .kernel import Kernel, Range, UnitRange
from .quantized_attention import RECORDS, QuantizedProducts
from .scratch import PANEL, ROWS, SUMS
from .shared_keys import BlockReaders

_KEY_PANEL = 48
_EXP_WIDTH = 16
"""Elements in one vectorised exp. A row of scores has room for as many past its end."""
_SCORES = SUMS + 2 * RESULT_BYTES
assert KEY_BLOCK % _KEY_PANEL == 0 and PANEL + 2 * MAX_HEIGHT * 8 * (MAX_VALUE_COLUMNS + 16) <= SUMS
assert _SCORES + 8 * MAX_ROWS * (KEY_BLOCK + _EXP_WIDTH) <= SCRATCH_BYTES
assert _SCORES + 4 * MAX_ROWS * (KEY_BLOCK + _EXP_WIDTH) <= RECORDS

_HIGHEST, _TOTAL = -1, -2
"""The words of a partial result in front of its sums."""


class _Query(NamedTuple):
    """A `row` of a `matrix` of one launch, and its place among the rows of a block's GEMMs."""

    elements: Elements
    matrix: Dim
    row: Dim
    slot: Register


EachLaunch = Callable[[], AbstractContextManager[Elements]]
EachQuery = Callable[[], AbstractContextManager[_Query]]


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

    @cached_property
    def _sizes(self) -> AttentionSizes:
        return AttentionSizes.of(self.op)

    def units(self, elements: Elements) -> Register:
        """In the first phase, launches share workgroups. A column is a block of one matrix."""
        columns = elements.number(self._sizes.split_blocks * dims.product(self._sizes.matrices))
        return self.is_last_phase().select(super().units(elements), -columns)

    def write(self, workgroup: UnitRange) -> None:
        self._operands = attention_operands(self.op.operands, self.op.attrs)
        self._dtype = self.op.result.dtype
        self._size, self._kind = self._dtype.itemsize, kind_of(self._dtype)
        self._width = self.target.vector_bytes // self._size
        if self.plan.phases == 1:
            elements = self.elements(workgroup.launches[0])
            self._write_matrices(elements, workgroup, lambda: nullcontext(elements))
            return
        readers = self._list_readers(workgroup)
        with readers.each_set() as (leader, members):

            @contextmanager
            def each_launch() -> Iterator[Elements]:
                with readers.each_launch(members) as launch:
                    yield self.elements(launch)

            self._write_matrices(self.elements(leader), workgroup, each_launch)

    def _list_readers(self, workgroup: UnitRange) -> BlockReaders:
        """In the first phase, the launches that see the workgroup's block of keys."""
        code, sizes, readers = self.code, self._sizes, BlockReaders(self.scratch)
        (launches, starts, _, stop, column), slot = workgroup, code.variable(0)
        with code.when(self.is_last_phase()):
            readers.add(launches[0])
        with code.when(~self.is_last_phase()), code.repeat() as leave_if:
            number = slot.get()
            leave_if(starts[number] >= stop)
            slot.set(number + 1)
            with code.when(starts[number + 1] > starts[number]):
                elements = self.elements(launches[number])
                queries = elements.number(sizes.queries)
                first, matrix = self._own(elements, column)
                start, end = self._keys_of(elements, (queries.like(0), queries))
                most = (queries.like(RESULT_BYTES) // elements.number(sizes.pitch)).min(MAX_ROWS)
                segments = self._segments(elements, self._bound(elements, matrix))
                with code.when((start <= first) & (first < end)):
                    block = first, (first + KEY_BLOCK).min(end)
                    readers.add_reader(launches[number], queries, most, matrix, block, segments)
        return readers

    def _own(self, elements: Elements, column: Register) -> tuple[Register, Register]:
        """The first key and the matrix of a column of the first phase."""
        count = elements.number(dims.product(self._sizes.matrices))
        return column // count * KEY_BLOCK, column % count

    def _bound(self, elements: Elements, matrix: Register) -> Dim:
        return elements.bind(matrix, dims.product(self._sizes.matrices))

    def _index(self, matrix: Dim, row: Dim) -> Index:
        *outer, key_head = delinearize(matrix, self._sizes.matrices)
        token, member = delinearize(row, (self.op.result.shape[-2], self._sizes.group))
        return (*outer, key_head * self._sizes.group + member, token)

    def _segments(self, elements: Elements, matrix: Dim) -> tuple[list[Segment], list[Segment]]:
        """Those of its keys, and those of its values."""
        (query, keys, values, _), (*outer, head, _) = self._operands, self._index(matrix, 0)

        def segment(operand: Value) -> Segment:
            own = dims.floordiv(head, dims.floordiv(query.shape[-3], operand.shape[-3]))
            return segment_of(elements, operand, (*outer, own), -2)

        return list(map(segment, keys)), list(map(segment, values))

    def _keys_of(self, elements: Elements, rows: Range) -> Range:
        """From the first block that any of some queries sees, to the end of what they see."""
        group = elements.number(self._sizes.group)
        start = self._visible(elements, rows[0] // group)[0] // KEY_BLOCK * KEY_BLOCK
        return start, self._visible(elements, (rows[1] - 1) // group)[1]

    def _write_matrices(
        self, elements: Elements, workgroup: UnitRange, each_launch: EachLaunch
    ) -> None:
        sizes, is_last = self._sizes, self.is_last_phase()
        count, unit = dims.product(sizes.matrices), workgroup.first - workgroup.starts[0]
        extents = count, sizes.queries, self.op.result.shape[-1]
        matrices, rows, columns = self.blocks(elements, is_last.select(unit, 0), *extents)
        own_block, own = self._own(elements, workgroup.column)
        matrices = is_last.select(matrices[0], own), is_last.select(matrices[1], own + 1)
        with elements.loop(*matrices, count) as matrix:
            number = elements.number(matrix)

            @contextmanager
            def each_query() -> Iterator[_Query]:
                slot = self.code.variable(0)
                with each_launch() as its, its.nested():
                    stop = is_last.select(rows[1], its.number(sizes.queries))
                    its_matrix = matrix if its is elements else self._bound(its, number)
                    with its.loop(rows[0], stop, sizes.queries) as row:
                        yield _Query(its, its_matrix, row, slot.get())
                        slot.set(slot.get() + 1)

            self._attend(elements, matrix, rows, columns, own_block, each_query)

    def _attend(
        self,
        elements: Elements,
        matrix: Dim,
        rows: Range,
        columns: Range,
        own_block: Register,
        each_query: EachQuery,
    ) -> None:
        code, sizes, is_last = self.code, self._sizes, self.is_last_phase()
        pitch, (start, stop) = elements.number(sizes.pitch), self._keys_of(elements, rows)
        is_saved = is_last & (elements.number(sizes.split_blocks) > 0)

        def partial_results(first: Register) -> Register:
            place = self.scratch + SUMS + first.equals(start).select(0, RESULT_BYTES)
            if self.plan.phases > 1:
                place = is_saved.select(self._saved(elements, matrix, first), place)
            return place + 16 * self._size

        results, begin = partial_results(start), is_last.select(start, own_block)
        end = is_last.select(stop.max(start + 1), own_block + 1)
        with code.loop(begin, end, KEY_BLOCK) as first, elements.nested():
            block, partial = (first, (first + KEY_BLOCK).min(stop)), partial_results(first)
            with code.when(~is_saved), elements.nested():
                self._write_block(elements, matrix, each_query, columns, block, partial, start)
            if self.plan.phases > 1:
                with code.when(~is_last):
                    self._save(each_query, first, partial - 16 * self._size, pitch)
            with code.when(is_last & (first > start)), code.loop(0, rows[1] - rows[0]) as slot:
                self._merge(results + slot * pitch, partial + slot * pitch, columns)
        with code.when(is_last), elements.nested(), elements.loop(*rows, sizes.queries) as row:
            sums = results + (elements.number(row) - rows[0]) * pitch
            self._normalize(elements, self._index(matrix, row), sums, columns)
            self.write_epilogue(elements, self._index(matrix, row), *columns, sums)

    def _saved(self, elements: Elements, matrix: Dim, first: Register) -> Register:
        """Where the first phase leaves the partial results of the block that begins at a key."""
        sizes = self._sizes
        number = elements.number(matrix * sizes.split_blocks) + first // KEY_BLOCK
        return self.workspace(elements) + number * elements.number(sizes.queries * sizes.pitch)

    def _save(
        self, each_query: EachQuery, first: Register, partial: Register, pitch: Register
    ) -> None:
        with each_query() as (elements, matrix, row, slot):
            saved = self._saved(elements, matrix, first) + elements.number(row) * pitch
            with self.code.loop(0, pitch, CACHE_LINE) as offset:
                (saved + offset).store((partial + slot * pitch + offset).load("i8", CACHE_LINE))

    def _write_block(
        self,
        elements: Elements,
        matrix: Dim,
        each_query: EachQuery,
        columns: Range,
        block: Range,
        partial: Register,
        start: Register,
    ) -> None:
        code, scratch, query = self.code, self.scratch, self._operands.query
        (by_keys, by_values), count = self.own_gemms, code.variable(0)
        score_rows, pitch = (scratch + ROWS).word(RUN_WORDS), elements.number(self._sizes.pitch)
        score_pitch = self._size * (KEY_BLOCK + _EXP_WIDTH)
        with each_query() as (its, its_matrix, row, slot):
            (scratch + ROWS)[slot] = its.address(query, (*self._index(its_matrix, row), 0))
            score_rows[slot] = scratch + _SCORES + slot * score_pitch
            count.set(slot + 1)
        height = count.get()
        scoring = in_place_call(scratch, height, scratch + _SCORES, score_pitch)
        mixing = in_place_call(scratch, height, partial, pitch)._replace(rows=score_rows)
        key_segments, value_segments = self._segments(elements, matrix)
        with code.when(height <= by_values.height):
            for segments in (key_segments, value_segments):
                prefetch_first_lines(segments, block[0])
        quantized = None
        if self.is_quantized:
            widths = (dims.evaluate(each.shape[-1], {}) for each in (query, self.op.result))
            quantized = QuantizedProducts(self.own_gemms, scratch, *widths)
            is_first = block[0].equals(start) | ~self.is_last_phase()
            quantized.score(scoring, key_segments[0], block, is_first)
        else:
            depth = code.constant(0), elements.number(query.shape[-1])
            by_keys.multiply_in_place(scoring, key_segments, depth, block)
        with each_query() as (its, its_matrix, row, slot):
            origin, result = score_rows[slot] - block[0] * self._size, partial + slot * pitch
            highest = self._finish_scores(its, self._index(its_matrix, row), origin, block)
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
