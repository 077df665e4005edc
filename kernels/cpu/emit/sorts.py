"""Sorts, and the first few of a sorted line.

Each element becomes a *record*: an integer in the same order, with NaN last, and for an argsort
with its position in the low half, which makes that stable. The first phase sorts blocks of records.
Each later one merges pairs of runs between the two halves of the workspace, a block at a time.
"""

import math
from collections.abc import Callable

import numpy as np

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.indexing import Index, delinearize
from ....support.internals import cached_property
from ...codegen.arithmetic import any_true, cast, kind_of
from ...codegen.assembly import Register
from ...codegen.elements import Elements
from ...codegen.launch_args import SCRATCH_BYTES
from ..passes.ordering import SORT_BLOCK, SORT_SLACK, record_bytes
from .kernel import Kernel, Range
from .merging import Merger
from .scratch import ADDRESSES, SUMS

MIN_CANDIDATES = 32
"""When few are kept, at least this many that may be among them are gathered between two sorts."""

_RECORDS = SUMS
_SPARE = _RECORDS + 16 * SORT_BLOCK + SORT_SLACK
_ABRIDGED = _SPARE + 16 * SORT_BLOCK + SORT_SLACK
_ABRIDGED_SPARE = _ABRIDGED + 8 * SORT_BLOCK + SORT_SLACK
assert _ABRIDGED_SPARE + 8 * SORT_BLOCK + SORT_SLACK <= SCRATCH_BYTES
_SLOT_BITS = (SORT_BLOCK - 1).bit_length()

Line = Callable[[Dim], Index]
"""From a position along the axis to the index of that element."""


class Sort(Kernel):
    @cached_property
    def _length(self) -> Dim:
        length: Dim = self.op.operands[0].shape[self.op.attrs["axis"]]
        return length

    @cached_property
    def _keep(self) -> Dim:
        keep: Dim = self.op.result.shape[self.op.attrs["axis"]]
        return keep

    @cached_property
    def _others(self) -> dims.Shape:
        shape, axis = self.op.result.shape, self.op.attrs["axis"]
        return (*shape[:axis], *shape[axis + 1 :])

    @cached_property
    def _merger(self) -> Merger:
        return self._merger_of(record_bytes(self.op))

    def _merger_of(self, size: int) -> Merger:
        longest = self._length if isinstance(self._length, int) else None
        return Merger(self.code, size, self.target, longest)

    def _merges(self, elements: Elements) -> tuple[Register, Register, Register]:
        """The length of a run in this phase, the pairs in a line, and the workgroups for each."""
        run = self.code.constant(SORT_BLOCK) << (self.phase().max(1) - 1)
        length, keep = elements.number(self._length), elements.number(self._keep)
        pairs = (run < length).select((length + run * 2 - 1) // (run * 2), 0)
        return run, pairs, (keep.min(run * 2) + (SORT_BLOCK - 1)) // SORT_BLOCK

    def units(self, elements: Elements) -> Register:
        _, pairs, parts = self._merges(elements)
        merging = elements.number(dims.product(self._others)) * pairs * parts
        units = self.phase().equals(0).select(super().units(elements), merging)
        return (elements.number(self._keep) > 0).select(units, 0)

    def write_unit(self, elements: Elements, unit: Register) -> None:
        code, count = self.code, dims.product(self._others)
        with code.when(self.phase().equals(0)), elements.nested():
            lines, block = self.blocks(elements, unit, count, self._length)
            with elements.loop(*lines, count) as line:
                self._sort_block(elements, line, block)
        if self.plan.phases > 1:
            with code.when(self.phase() > 0), elements.nested():
                self._merge_part(elements, unit)

    def _line(self, line: Dim) -> Line:
        at, axis = delinearize(line, self._others), self.op.attrs["axis"]
        return lambda position: (*at[:axis], position, *at[axis:])

    def _half(self, elements: Elements, line: Dim, phase: Register) -> Register:
        """Where `phase` leaves the records of `line`."""
        line_bytes = self.plan.workgroups[1] * SORT_BLOCK * self._merger.size
        number = (phase & 1) * elements.number(dims.product(self._others)) + elements.number(line)
        return self.workspace(elements) + number * elements.number(line_bytes)

    def _sort_block(self, elements: Elements, line: Dim, block: Range) -> None:
        code, merger = self.code, self._merger
        records = self._gather(elements, self._line(line), block)
        count = (block[1] - block[0]).min(elements.number(self._keep))
        alone = elements.number(self._length) <= SORT_BLOCK
        with code.when(alone), elements.nested():
            self._write_out(elements, self._line(line), records, count.like(0), count)
        if self.plan.phases > 1:
            with code.when(~alone):
                target = self._half(elements, line, self.phase()) + block[0] * merger.size
                with code.loop(0, count * merger.size, merger.width * merger.size) as offset:
                    (target + offset).store((records + offset).load(merger.kind, merger.width))

    def _gather(self, elements: Elements, line: Line, block: Range) -> Register:
        """The address of the sorted records of a block, or at least of those that are kept."""
        code, merger, keep = self.code, self._merger, elements.number(self._keep)
        size, width = merger.size, min(merger.width, self.target.vector_width)
        records, spare = (
            code.variable(self.scratch + _RECORDS),
            code.variable(self.scratch + _SPARE),
        )
        filled, bar = code.variable(0), code.variable(merger.highest)
        whole = dims.divide_exactly(self._length, width) is not None
        for position in elements.vector_loop(*block, self._length, width, whole):
            record = self._encode(elements, line, position).widen(width)
            if "keep" not in self.op.attrs:
                offset = elements.number(position, first_only=True) - block[0]
                (records.get() + offset * size).store(record)
                continue
            vector, hits = elements.vector_of(dims.symbols(position)), record <= bar.get()
            if vector is not None and vector.mask is not None:
                hits &= vector.mask
            with code.when(any_true(hits)):
                (self.scratch + ADDRESSES).store(record)
                with code.each_bit(hits.bits()) as bit:
                    hit = (self.scratch + ADDRESSES + bit * size).load(merger.kind)
                    (records.get() + filled.get() * size).store(hit)
                    filled.set(filled.get() + 1)
                with code.when(filled.get() >= (keep * 2).max(MIN_CANDIDATES)):
                    best = merger.sort(records.get(), spare.get(), filled.get())
                    spare.set(records.get() + spare.get() - best)
                    records.set(best)
                    filled.set(keep)
                    bar.set((best + (keep - 1) * size).load(merger.kind))
        if "keep" in self.op.attrs:
            return merger.sort(records.get(), spare.get(), filled.get())
        sort = self._sort_abridged if size == 16 else merger.sort
        return sort(records.get(), spare.get(), block[1] - block[0])

    def _sort_abridged(self, records: Register, spare: Register, count: Register) -> Register:
        """Records of 128 bits are slow to merge, so sort their leading 50 that differ instead.

        Only if that leaves some out of order are they sorted whole.
        """
        code, abridged = self.code, self.scratch + _ABRIDGED
        low, high = code.variable(records[1]), code.variable(records[1])
        with code.loop(0, count) as slot:
            low.set(low.get().min(key := records[slot * 2 + 1]))
            high.set(high.get().max(key))
        unused = code.call("llvm.ctlz.i64", "i64", high.get() - low.get(), code.constant(0, "i1"))
        with code.loop(0, count) as slot:
            key = (records[slot * 2 + 1] - low.get()) << unused.min(63)
            abridged[slot] = ((key & -(1 << _SLOT_BITS)) | slot) ^ -(2**63)
        order = self._merger_of(8).sort(abridged, self.scratch + _ABRIDGED_SPARE, count)
        last, is_sorted = code.variable(low.get()), code.variable(code.constant(1, "i1"))
        with code.loop(0, count) as slot:
            source = records + (order[slot] & ((1 << _SLOT_BITS) - 1)) * 16
            (spare + slot * 16).store(source.load("i64", 2))
            is_sorted.set(is_sorted.get() & (last.get() <= source[1]))
            last.set(source[1])
        result = code.variable(spare)
        with code.when(~is_sorted.get()):
            result.set(self._merger.sort(records, spare, count))
        return result.get()

    def _merge_part(self, elements: Elements, unit: Register) -> None:
        code, merger, phase = self.code, self._merger, self.phase()
        (run, pairs, parts), size = self._merges(elements), merger.size
        length, keep = elements.number(self._length), elements.number(self._keep)
        line = elements.bind(unit // (pairs * parts), dims.product(self._others))
        start, skip = unit // parts % pairs * run * 2, unit % parts * SORT_BLOCK
        source = self._half(elements, line, phase - 1)
        firsts = start, (start + run).min(length)
        runs = [(source + first * size, (length - first).min(run).min(keep)) for first in firsts]
        count = ((runs[0][1] + runs[1][1]).min(keep) - skip).min(SORT_BLOCK)
        with code.when(count > 0), elements.nested():
            last, target = (
                pairs.equals(1),
                self._half(elements, line, phase) + (start + skip) * size,
            )
            merger.merge(runs, skip, count, last.select(self.scratch + _RECORDS, target))
            with code.when(last), elements.nested():
                self._write_out(elements, self._line(line), self.scratch + _RECORDS, skip, count)

    def _write_out(
        self, elements: Elements, line: Line, records: Register, first: Register, count: Register
    ) -> None:
        merger = self._merger
        width = min(merger.width, self.target.vector_width)
        whole = dims.divide_exactly(self._keep, width) is not None
        for position in elements.vector_loop(first, first + count, self._keep, width, whole):
            offset = elements.number(position, first_only=True) - first
            record = (records + offset * merger.size).load(merger.kind, width)
            elements.write(self.store, line(position), self._decode(record))

    def _key_bits(self) -> int:
        return 8 * max(self.op.operands[0].dtype.itemsize, 4)

    def _encode(self, elements: Elements, line: Line, position: Dim) -> Register:
        (source,), bits = self.op.operands, self._key_bits()
        dtype, value = source.dtype, elements.element(source, line(position))
        if dtype.kind == "f":
            value = cast(value, dtype, np.dtype(f"f{bits // 8}"))
            if self.op.name == "argsort":
                value += 0.0  # The two zeros are equal.
            value = value.differs(value).select(math.nan, value)
            key = _flip_negative(value.convert("bitcast", f"i{bits}"))
        else:
            key = cast(value, dtype, np.dtype(f"i{bits // 8}")) ^ self._bias()
        if self.op.name == "argsort":
            kind, index = self._merger.kind, elements.number(position)
            key = (key.convert("zext", kind) << bits) | index.convert("zext", kind)
        return ~key if self.op.attrs.get("descending") else key

    def _bias(self) -> int:
        """What moves unsigned keys, whose top bit may be set, to the range of signed ones."""
        dtype = self.op.operands[0].dtype
        return 1 << (self._key_bits() - 1) if dtype.kind == "u" else 0

    def _decode(self, record: Register) -> Register:
        dtype, bits = self.op.result.dtype, self._key_bits()
        record = ~record if self.op.attrs.get("descending") else record
        if self.op.name == "argsort":
            return record.convert("trunc", f"i{bits}").convert("zext", "i64")
        if dtype.kind != "f":
            return cast(record ^ self._bias(), np.dtype(f"i{bits // 8}"), dtype)
        wide = np.dtype(f"f{bits // 8}")
        return cast(_flip_negative(record).convert("bitcast", kind_of(wide)), wide, dtype)


def _flip_negative(bits: Register) -> Register:
    """Between the bits of a float and an integer that has the same order, either way."""
    return (bits < 0).select(bits ^ (2 ** (int(bits.kind[1:]) - 1) - 1), bits)
