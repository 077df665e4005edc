"""Quantised GEMMs and convolutions: uint8 by a weight of int8. The sums are exact.

Without VNNI or `sdot`, the fastest instruction sums two products in 16 bits. It saturates unless
the two unsigned bytes add up to at most 256. Real activations lie near their zero point, so once
they are shifted down, nearly all pairs do. The rows are therefore copied with the few other pairs
cut back, and what was cut off is listed and multiplied apart. If the list grows long, the rows are
instead multiplied twice: up to 128, and then the rest.

After a ReLU most bytes are smaller still, and even four add up to at most 256. Two k steps then
share the widening to 32 bits, which saves a quarter of the multiplications. That is tried first
where the zero point is known to be low.
"""

import math
from typing import NamedTuple

from ....scheduler.ir.indexing import delinearize, under_views
from ....scheduler.ir.program import Op
from ....scheduler.ir.windows import has_one_tap
from ...codegen.arithmetic import any_true
from ...codegen.assembly import Register, Variable
from ...codegen.elements import Elements
from ...codegen.launch_args import PASSING_BYTES, Argument
from ...codegen.scopes import CACHE_LINE
from ...codegen.sizes import ceildiv
from ...codegen.target import Target
from ..gemm.driver import Gemm
from ..gemm.instructions import pair_sums, pmaddubsw, reinterpret
from ..gemm.microkernels import microkernels_for
from ..passes.plan import KernelPlan
from ..passes.products import INT8_ROWS_BYTES, weight_shape
from ..quantization import BIAS
from .packed import EachLaunch, Packed
from .scratch import PANEL, PASSING, ROWS

CENTRE = 80
"""Where a higher zero point is shifted to. What is then below 0 is listed too."""
RARE = 8
"""With more than one word in this many listed, it is faster to multiply twice."""

RARE_IF_DOUBLED = 20
LOW_ZERO = 16

_DOUBLED, _LISTED, _LOW, _HIGH = range(4)
"""The kinds of attempt, in the order in which they are made. The last two go together."""
_LIST = PASSING + PASSING_BYTES
_ENTRY_BYTES = 16
"""The place of the word among the rows, the word, and its sign."""
assert INT8_ROWS_BYTES <= PASSING_BYTES  # What AMX reads past the last row is within `_LIST`.


class _Attempt(NamedTuple):
    """One pass over the rows. `found` counts its entries, which stop once they exceed `room`."""

    kind: Register
    found: Variable
    room: Register

    def cutting(self, zero: Register) -> "_Cutting":
        lists, shift = self.kind <= _LISTED, _shift_for(zero)
        shift = lists.select(shift, self.kind.equals(_LOW).select(shift.like(0), 128))
        limit = lists.select(zero.code.constant(256, "i16"), 0)
        room = lists.select(self.room, -1)
        return _Cutting(shift, limit, self.found, room, self.kind.equals(_DOUBLED))


class _Cutting(NamedTuple):
    """How an attempt copies the rows of one launch: less `shift`, with pairs up to `limit`."""

    shift: Register
    limit: Register
    found: Variable
    room: Register
    is_doubled: Register
    """Whether the limit is for each pair together with the one in the next or the last k step."""


class Int8Gemm(Packed):
    @classmethod
    def gemms(cls, op: Op, plan: KernelPlan, target: Target) -> list[Gemm]:
        """The usual one, and perhaps one for the doubled attempt."""
        usual = Gemm.by_weight(op, plan.panel, target)
        zero = under_views(op.operands[3]).made_by("splat")
        if not usual.microkernel.saturates or zero is None or zero.attrs["value"] > LOW_ZERO:
            return [usual]
        doubled = microkernels_for("u6*i8", target, weight_shape(op)[-2] // 4)
        return [usual, *(Gemm(each, usual.panel, target) for each in doubled)]

    @property
    def _depth(self) -> int:
        return math.prod(self.weight_shape[:-1])

    @property
    def _row_pitch(self) -> int:
        """An odd number of lines keeps the rows of a tile out of each other's cache sets."""
        return (ceildiv(self._depth, CACHE_LINE) | 1) * CACHE_LINE

    def write_block(
        self, each_launch: EachLaunch, count: Register, left: Register, right: Register
    ) -> None:
        code, (gemm, *doubled) = self.code, self.own_gemms
        steps, is_direct = gemm.k_steps(self._depth), not gemm.microkernel.saturates
        attempt = code.variable(_DOUBLED if doubled else _LISTED)
        if is_direct:
            if not gemm.microkernel.is_amx and (
                len(self.weight_shape) == 2 or has_one_tap(self.op)
            ):
                self.list_rows(each_launch, code.constant(0), 1)
            else:
                self._copy_rows(each_launch, None)
            gemm.multiply_weight(self.gemm_call(count, accumulate=0), (left, right), steps)
        else:
            with code.repeat() as leave_if:
                is_doubled = attempt.get().equals(_DOUBLED)
                found = code.variable(0)
                room = count * steps // is_doubled.select(RARE_IF_DOUBLED, RARE)
                self._copy_rows(each_launch, _Attempt(attempt.get(), found, room))
                fits = found.get() <= room
                with code.when(fits):
                    call = self.gemm_call(count, attempt.get().equals(_HIGH).convert("zext", "i64"))
                    for each in self.own_gemms:
                        with code.when(~is_doubled if each is gemm else is_doubled):
                            each.multiply_weight(call, (left, right), steps)
                    self._add_listed(found.get(), left, right)
                leave_if(fits & attempt.get().differs(_LOW))
                attempt.set(attempt.get() + 1)
        is_shifted = (attempt.get() <= _LISTED) & code.constant(not is_direct, "i1")
        with self.each_row(each_launch) as (elements, row, place):
            sums, zero = self.sums_of(place), self._zero(elements)
            rest = (zero - is_shifted.select(_shift_for(zero), 0)).convert("zext", "i32")
            if gemm.microkernel.is_biased:
                rest -= BIAS
            with code.when(rest.differs(0)), elements.nested():
                self._take_off(elements, rest, sums - left * 4, left, right)
            self.write_epilogue(elements, row, left, right, sums)

    def epilogue_registers(self) -> int:
        """Quantising again is a long chain of steps, each of which waits for the one before."""
        return self.target.vector_bytes // 8

    def _zero(self, elements: Elements) -> Register:
        return elements.element(self.op.operands[3], ())

    def _take_off(
        self, elements: Elements, zero: Register, origin: Register, left: Register, right: Register
    ) -> None:
        """Take the products of the zero point off a row of sums, whose column 0 is at `origin`."""
        columns, count = self.weight_shape[-1], self.target.vector_width
        for column in elements.vector_loop(left, right, columns, count, columns % count == 0):
            place = origin + elements.number(column, first_only=True) * 4
            place.store(
                place.load("i32", count) - zero * elements.element(self.op.operands[2], (column,))
            )

    def _copy_rows(self, each_launch: EachLaunch, attempt: _Attempt | None) -> None:
        """Put the taps of each row one after another, and list the rows."""
        code, (*lengths, channels, _) = self.code, self.weight_shape
        taps, padding = math.prod(lengths), self.scratch + PANEL
        with each_launch() as (elements, low, high, origin):
            zero = self._zero(elements)
            cutting = None if attempt is None else attempt.cutting(zero)
            if lengths:
                with code.loop(0, channels, CACHE_LINE) as offset:
                    (padding + offset).store(zero.widen(CACHE_LINE))
            with elements.each_index(low, high, self.row_shape()) as (row, number):
                start = (number + origin) * self._row_pitch
                (self.scratch + ROWS)[number + origin] = self.scratch + PASSING + start
                with elements.loop(0, taps, taps) as tap:
                    source = self.pixel(elements, row, delinearize(tap, lengths), padding)
                    self._copy_run(source, start + elements.number(tap) * channels, cutting)

    def _copy_run(self, source: Register, start: Register, cutting: _Cutting | None) -> None:
        channels, size, done = self.weight_shape[-2], self.target.vector_bytes, 0
        while done < channels:
            if (stop := channels - (channels - done) % size) > done:
                with self.code.loop(done, stop, size) as k:
                    given = (source + k).load("i8", size)
                    kept = given if cutting is None else self._cut(given, start + k, cutting)
                    (self.scratch + PASSING + start + k).store(kept)
            done, size = stop, size // 2

    def _cut(self, given: Register, place: Register, cutting: _Cutting) -> Register:
        """The bytes shifted down, with no pair above the limit. Lists what that leaves out."""
        code, (shift, limit, found, room, is_doubled) = self.code, cutting
        shifted, cap = given.intrinsic("usub.sat", shift), shift.like(128)
        pairs = reinterpret(shifted, "i16")
        sums = (pairs & 255) + pairs.binary("lshr", 8)
        if len(self.own_gemms) > 1:
            partners = sums.shuffle(sums, [n ^ 2 for n in range(sums.vector_width)])
            sums += partners & is_doubled.convert("sext", "i16")
            cap = is_doubled.select(64, cap)
        capped = reinterpret(shifted.intrinsic("umin", cap), "i16")
        kept = reinterpret((sums > limit).select(capped, pairs), "i8")
        changed = reinterpret(kept + shift, "i32").differs(reinterpret(given, "i32"))
        with code.when(any_true(changed)), code.when(found.get() <= room):
            spill = code.words(CACHE_LINE // 8)
            above = shifted - kept
            rests = (1, above), (-1, shift.intrinsic("usub.sat", given))
            if len(self.own_gemms) > 1:  # Nothing is shifted, but too much may be above 64.
                rests = (1, above.intrinsic("umin", 128)), (1, above.intrinsic("usub.sat", 128))
            for sign, rest in rests:
                spill.store(rest)
                with code.each_bit(reinterpret(rest, "i32").differs(0).bits()) as word:
                    entry = self.scratch + _LIST + found.get() * _ENTRY_BYTES
                    entry[0] = place + word * 4
                    (entry + 8).store((spill + word * 4).load("i32"))
                    (entry + 12).store(code.constant(sign & 0xFFFF, "i32") * 0x10001)
                    found.set(found.get() + 1)
        return kept

    def _add_listed(self, count: Register, left: Register, right: Register) -> None:
        code, panel, steps = self.code, self.own_gemms[0].panel, self._depth // 4
        width = panel.vector_width
        with code.loop(0, count) as number:
            entry = self.scratch + _LIST + number * _ENTRY_BYTES
            row, k = entry[0] // self._row_pitch, entry[0] % self._row_pitch // 4
            word, signs = ((entry + at).load("i32").widen(width) for at in (8, 12))
            sums = self.sums_of(row)
            first = self.arguments[Argument.PACKED] + panel.nbytes(left // panel.width * steps + k)
            with code.loop(0, ceildiv(right - left, panel.width)) as later:
                for offset in range(0, panel.step_bytes, 4 * width):
                    place = sums + later * panel.step_bytes + offset
                    weights = (first + later * panel.nbytes(steps) + offset).load("i32", width)
                    halves = pmaddubsw(self.target, word, weights, word.like(0))
                    place.store(place.load("i32", width) + pair_sums(self.target, halves, signs))


def _shift_for(zero: Register) -> Register:
    return zero.intrinsic("usub.sat", CENTRE).intrinsic("umin", 128)
