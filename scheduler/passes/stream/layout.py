"""Lays out the temporaries of one region in one slab, for sizes that are not known yet."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...ir import dims
from ...ir.dims import Dim

ALIGNMENT = 64
MAX_PLACED = 64
"""Only this many of the largest slots look for a gap. The rest are stacked on top."""
TYPICAL_SIZES = (2, 24, 400)
"""Candidate layouts are made, and judged, with every unknown size set to each of these."""


class Lifetime(NamedTuple):
    nbytes: Dim
    first: int
    last: int
    """The first and last wave that use it."""


@dataclass(eq=False)
class _Slot:
    """Temporaries of one size that take turns at one place."""

    nbytes: Dim
    waves: int = 0
    typical: list[int] = field(default_factory=list)


def lay_out(lifetimes: Sequence[Lifetime], name: Callable[[Dim], Dim]) -> tuple[list[Dim], Dim]:
    """The offset of each temporary, and the size of the slab. `name` gives a size a symbol.

    Only the order of the slots is chosen for typical sizes. Each offset is then the highest end of
    the slots below it that are live at the same time, which is right for every size.
    """
    owners = _share_slots(lifetimes)
    slots = list(dict.fromkeys(owners))
    for slot in slots:
        names = dims.symbols(slot.nbytes)
        slot.typical = [dims.evaluate(slot.nbytes, dict.fromkeys(names, n)) for n in TYPICAL_SIZES]
    slots.sort(key=lambda slot: -slot.typical[1])
    placed, stacked = slots[:MAX_PLACED], slots[MAX_PLACED:]
    cases = range(len(TYPICAL_SIZES))
    orders = [_first_fit(placed, case) for case in cases]
    heights = [[max(_height(order, case), 1) for case in cases] for order in orders]
    best = [min(column) for column in zip(*heights, strict=True)]
    order = orders[min(cases, key=lambda at: max(heights[at][c] / best[c] for c in cases))]

    offsets: dict[_Slot, Dim] = {}
    for slot in order:
        ends = [offsets[below] + below.nbytes for below in offsets if below.waves & slot.waves]
        offsets[slot] = _highest(ends, name)
    top = _highest([offsets[slot] + slot.nbytes for slot in order], name)
    for slot in stacked:
        offsets[slot], top = top, top + slot.nbytes
        if len(dims.terms(top)) > 8:
            top = name(top)
    return [offsets[slot] for slot in owners], top


def _share_slots(lifetimes: Sequence[Lifetime]) -> list[_Slot]:
    """Reusing the lowest free slot of a size leaves the higher ones free for longest."""
    slots: list[_Slot] = []
    free: dict[Dim, list[int]] = {}
    busy: list[tuple[int, int]] = []
    owners: dict[int, _Slot] = {}
    for position, (nbytes, first, last) in sorted(enumerate(lifetimes), key=lambda e: e[1].first):
        while busy and busy[0][0] < first:
            number = heapq.heappop(busy)[1]
            heapq.heappush(free.setdefault(slots[number].nbytes, []), number)
        nbytes = dims.ceildiv(nbytes, ALIGNMENT) * ALIGNMENT
        if free.get(nbytes):
            number = heapq.heappop(free[nbytes])
        else:
            number = len(slots)
            slots.append(_Slot(nbytes))
        heapq.heappush(busy, (last, number))
        slots[number].waves |= (2 << last) - (1 << first)
        owners[position] = slots[number]
    return [owners[position] for position in range(len(lifetimes))]


def _first_fit(slots: list[_Slot], case: int) -> list[_Slot]:
    """The slots from the bottom up, after putting each, largest first, in the lowest gap."""
    offsets: dict[_Slot, int] = {}
    for slot in sorted(slots, key=lambda slot: -slot.typical[case]):
        offset = 0
        for other in sorted((o for o in offsets if o.waves & slot.waves), key=offsets.__getitem__):
            if offsets[other] >= offset + slot.typical[case]:
                break
            offset = max(offset, offsets[other] + other.typical[case])
        offsets[slot] = offset
    return sorted(offsets, key=offsets.__getitem__)


def _height(order: list[_Slot], case: int) -> int:
    ends: dict[_Slot, int] = {}
    for slot in order:
        floor = max((end for below, end in ends.items() if below.waves & slot.waves), default=0)
        ends[slot] = floor + slot.typical[case]
    return max(ends.values(), default=0)


def _highest(ends: list[Dim], name: Callable[[Dim], Dim]) -> Dim:
    kept: list[Dim] = []
    for end in reversed(ends):
        if not any(dims.covers(other, end) for other in kept):
            kept = [*(other for other in kept if not dims.covers(end, other)), end]
    result = kept[0] if kept else 0
    for end in kept[1:]:
        result = name(dims.maximum(result, end))
    return result
