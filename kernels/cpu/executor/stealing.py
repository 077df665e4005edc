"""How lanes share a wave: each takes workgroups from a range of its own, and then steals.

Neighbouring workgroups read neighbouring memory, which one lane has then fetched ahead, and its
claims stay in its own cache. A claim that succeeds keeps the wave open, so the lane may then read
all of the group's words.
"""

from ...codegen.assembly import Register, Variable
from .groups import Group
from .tables import LINE_WORDS

ENDED = -1
"""The `GENERATION` of a group that has no more waves."""


def _range(group: Register, number: Register) -> Register:
    """A word with its end, shifted up by 32 bits, plus its next workgroup. Then its start."""
    return group.word(number * LINE_WORDS + Group.RANGES)


def _has_more(bounds: Register) -> Register:
    return (bounds & 0xFFFFFFFF) < (bounds >> 32)


def publish(group: Register, total: Register, shares: Register) -> None:
    """Open a wave. The caller holds one count of `UNFINISHED`, so that it cannot end meanwhile."""
    group[Group.UNFINISHED] = total + 1
    with group.code.loop(0, shares) as number:
        low, high = total * number // shares, total * (number + 1) // shares
        _range(group, number)[1] = low
        _range(group, number).store_shared(high << 32 | low)
    group.word(Group.SHARES).store_shared(shares)
    group.word(Group.GENERATION).update_shared("add", 1)


def has_workgroups(group: Register) -> Register:
    """Whether any of its wave's are still to be claimed."""
    code, found = group.code, group.code.variable(group.code.constant(0, "i1"))
    group.word(Group.GENERATION).load_shared()  # That orders what follows after `publish`.
    with code.loop(0, group.word(Group.SHARES).load_shared()) as number:
        found.set(found.get() | _has_more(_range(group, number).load_shared()))
    return found.get()


def claim(group: Register, cursor: Variable) -> Register:
    """A workgroup from the range at `cursor` or a later one, or -1.

    Every other sweep takes a range from its end, and so begins with the weights that are in cache.
    """
    code, shares = group.code, group.word(Group.SHARES).load_shared()
    chosen, last = code.variable(-1), cursor.get() + shares
    with code.repeat() as leave_if:
        leave_if(cursor.get() >= last)
        own = _range(group, cursor.get() % shares)
        with code.when(_has_more(own.load_shared())):
            bounds = own.update_shared("add", 1)
            with code.when(_has_more(bounds)):
                taken, is_forward = bounds & 0xFFFFFFFF, (group[Group.SWEEP] & 1).equals(0)
                chosen.set(is_forward.select(taken, own[1] + (bounds >> 32) - 1 - taken))
        leave_if(chosen.get() >= 0)
        cursor.set(cursor.get() + 1)
    return chosen.get()
