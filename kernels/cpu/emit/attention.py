"""Attention over blocks of keys, so that its scores stay in cache however many keys there are.

Each query keeps the highest score so far, and its sums relative to that. When a block of keys
raises the highest score, the sums are scaled down to match.
"""

import numpy as np

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim, Shape
from ....scheduler.ir.indexing import Index, delinearize, find
from ....scheduler.ir.program import Function
from ...codegen.assembly import Register
from ...codegen.elements import Elements
from ...codegen.functions import exp_of_negative
from ...codegen.launch_args import SCRATCH_BYTES
from ...codegen.reductions import across
from ...codegen.target import Target
from ..passes.plan import Plan
from ..passes.products import KEY_BLOCK, MAX_ROWS, MAX_VALUE_COLUMNS, attention_axes
from .batched import Product, list_rows
from .few_queries import FEW_QUERIES, KEYS_AHEAD, Rows, lies_in_rows, write_mixing, write_scores
from .kernel import Kernel, Range, give_row
from .scratch import ROWS, RUN_WORDS, SUMS
from .tiles import Strip, strip_for

_POWERS = 16
"""So many are worked out side by side. A row of scores has room for as many past its end."""
_SCORE_PITCH = 4 * (KEY_BLOCK + _POWERS)
_SCORES = SUMS
_HIGHEST = _SCORES + MAX_ROWS * _SCORE_PITCH
_TOTALS = _HIGHEST + 4 * MAX_ROWS
_RESULTS = _TOTALS + 4 * MAX_ROWS
assert _RESULTS % 64 == 0 and _RESULTS + 4 * MAX_ROWS * MAX_VALUE_COLUMNS <= SCRATCH_BYTES


def _higher(best: Register, other: Register) -> Register:
    """A NaN is passed over here. It reaches the result through its own power."""
    return (other > best).select(other, best)


class Attention(Kernel):
    @classmethod
    def strips(cls, executable: Function, target: Target) -> list[Strip]:
        """For the keys, and for the values."""
        panels = 48, Plan.of(executable).panel
        return [strip_for(panel, np.dtype(np.float32), target) for panel in panels]

    def epilogue_block(self) -> Dim:
        return self.op.result.shape[-1]

    def write_unit(self, elements: Elements, unit: Register) -> None:
        batch, queries = attention_axes(self.body, self.op)
        count = dims.product(batch)
        matrices, rows = self.blocks(elements, unit, count, dims.product(queries))
        with elements.loop(*matrices, count) as matrix:
            self._attend(elements, delinearize(matrix, batch), queries, rows)

    def _attend(self, elements: Elements, outer: Index, axes: Shape, rows: Range) -> None:
        """`rows` count the queries along `axes`, which all have the same keys and values."""
        code, scratch, (scores, values) = self.code, self.scratch, self.op.operands
        for_keys, for_values = self.strips(self.executable, self.target)
        product, queries, keys = find(self.body, "matmul"), dims.product(axes), scores.shape[-1]
        batch = (*outer, *[0] * (len(axes) - 1))

        def query(row: Dim) -> Index:
            return (*outer, *delinearize(row, axes))

        zero, columns = code.constant(0), elements.number(values.shape[-1])
        height, pitch = rows[1] - rows[0], self._result_pitch()
        results, width = scratch + _RESULTS, self.target.vector_width
        query_rows, score_rows = scratch + ROWS, (scratch + ROWS).word(RUN_WORDS)
        if product is not None:
            left = product.operands[0]
            list_rows(query_rows, rows, elements, lambda r: elements.address(left, (*query(r), 0)))
        with code.loop(0, height) as slot:
            score_rows[slot] = scratch + _SCORES + slot * _SCORE_PITCH
            # Not -inf, so that a block in which every key is masked has powers of 0.
            lowest = code.constant(float(np.finfo(np.float32).min), "float")
            (scratch + _HIGHEST + slot * 4).store(lowest)
            (scratch + _TOTALS + slot * 4).store(lowest.like(0))

        is_few, in_place = code.constant(0, "i1"), self._in_place(elements, batch, queries)
        if in_place is not None:
            is_few = height <= FEW_QUERIES
            with code.when(is_few):
                for each in in_place:
                    each.fetch(zero, KEYS_AHEAD)

        with code.loop(0, elements.number(keys), KEY_BLOCK) as first, elements.nested():
            block = first, (first + KEY_BLOCK).min(elements.number(keys))
            if in_place is not None:
                with code.when(is_few):
                    write_scores(in_place[0], block, query_rows, score_rows, height, width)
            if product is not None:
                right, sums = product.operands[1], scratch + _SCORES
                scoring = Product(right, batch, for_keys, query_rows, height, sums, _SCORE_PITCH)
                with code.when(~is_few), elements.nested():
                    scoring.write(elements, (zero, elements.number(right.shape[-2])), block, 0)
            with elements.loop(*rows, queries) as row:
                self._soften(elements, query(row), elements.number(row) - rows[0], block)
            if in_place is not None:
                with code.when(is_few):
                    write_mixing(in_place[1], block, score_rows, results, pitch, height, width)
            with code.when(~is_few), elements.nested():
                mixing = Product(values, batch, for_values, score_rows, height, results, pitch)
                mixing.write(elements, block, (zero, columns), resume=first)

        with elements.loop(*rows, queries) as row:
            slot = elements.number(row) - rows[0]
            total = (scratch + _TOTALS + slot * 4).load("float")
            empty = elements.number(keys).equals(0)
            if self.op.attrs.get("nan_as_zero"):
                empty |= ~(total > 0.0)
            self._scale(slot, total.like(1) / total, empty)
            self.write_epilogue(elements, query(row), zero, columns, results + slot * pitch)

    def _in_place(self, elements: Elements, batch: Index, queries: Dim) -> list[Rows] | None:
        """The keys and the values, if there may be so few queries that they are not packed."""
        product, width = find(self.body, "matmul"), self.target.vector_width
        if product is None or dims.nonnegative(queries - FEW_QUERIES - 1):
            return None
        matrices = (product.operands[1], -1), (self.op.operands[1], -2)
        if not all(lies_in_rows(matrix, axis, width) for matrix, axis in matrices):
            return None
        return [Rows.of(elements, matrix, batch, axis) for matrix, axis in matrices]

    def _result_pitch(self) -> int:
        return 4 * 16 * dims.evaluate(dims.ceildiv(self.op.result.shape[-1], 16), {})

    def _scale(self, slot: Register, factor: Register, clear: Register | None = None) -> None:
        """Multiply the sums of one query, or else `clear` them."""
        pitch, width = self._result_pitch(), self.target.vector_width
        columns = dims.evaluate(self.op.result.shape[-1], {})
        for offset in range(0, 4 * columns, 4 * width):
            address = self.scratch + _RESULTS + slot * pitch + offset
            scaled = address.load("float", width) * factor
            address.store(scaled if clear is None else clear.select(0.0, scaled))

    def _soften(self, elements: Elements, row: Index, slot: Register, block: Range) -> None:
        """Replace one query's products with a block of keys by the powers of its scores."""
        code, scores, width = self.code, self.op.operands[0], self.target.vector_width
        origin = self.scratch + _SCORES + slot * _SCORE_PITCH - block[0] * 4
        highest, total = (self.scratch + place + slot * 4 for place in (_HIGHEST, _TOTALS))
        if (product := find(self.body, "matmul")) is not None:
            give_row(elements, product.result, origin)
        keys, before = scores.shape[-1], highest.load("float")
        guard = (elements.pin(),) if keys == 1 else ()
        best = code.variable(before.widen(width))
        whole = dims.divide_exactly(keys, width) is not None
        for key in elements.vector_loop(*block, keys, width, whole):
            score = elements.element(scores, (*row, key), guard).widen(width)
            vector = elements.vector_of(dims.symbols(key))
            if vector is not None and vector.mask is not None:
                score = vector.mask.select(score, -np.inf)
            (origin + elements.number(key, first_only=True) * 4).store(score)
            best.set(_higher(best.get(), score))
        after = across(best.get(), _higher)
        powers = code.variable(before.like(0).widen(_POWERS))
        (origin + block[1] * 4).store(powers.get().like(-np.inf))
        with code.loop(*block, _POWERS) as position:
            address = origin + position * 4
            address.store(power := exp_of_negative(address.load("float", _POWERS) - after))
            powers.set(powers.get() + power)
        with code.when((block[0] > 0) & (after > before)):
            factor = exp_of_negative(before - after)
            self._scale(slot, factor)
            total.store(total.load("float") * factor)
        highest.store(after)
        total.store(total.load("float") + across(powers.get(), Register.__add__))
