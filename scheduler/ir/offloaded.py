"""Branches and loops that the device runs by itself, and the memory that passes through them."""

from collections.abc import Iterator
from typing import NamedTuple

from .dims import Dim
from .program import CONTROL, LOOPS, Block, Op, Value, carried, storage_of


def is_offloaded(op: Op) -> bool:
    """Whether `op` is such a branch or loop. Its condition is then a tensor, not an index."""
    return op.name in CONTROL and bool(op.attrs.get("device"))


def vm_blocks(block: Block) -> Iterator[Block]:
    """`block` and those of the branches and loops in it that the VM runs, innermost first."""
    for op in block.ops:
        if op.name in CONTROL and not is_offloaded(op):
            for region in op.regions:
                yield from vm_blocks(region)
    yield block


def possible_regions(op: Op) -> list[tuple[Block, Dim]]:
    """Each region, with a size that is 0 if the sizes of a call rule out its work, and else 1.

    The other sizes in a region that is ruled out can be anything.
    """
    return list(zip(op.regions, op.attrs.get("possible", [1] * len(op.regions)), strict=True))


class Carry(NamedTuple):
    """One variable of a loop."""

    first: Value
    argument: Value
    following: Value
    result: Value


def carries_of(loop: Op) -> list[Carry]:
    (body,) = loop.regions
    first, following = (carried(loop, each.operands) for each in (loop, body.ops[-1]))
    return list(map(Carry, first, body.arguments, following, loop.results))


class Origins:
    """Follows memory through operations that write in place."""

    def __init__(self) -> None:
        self._origins: dict[Value, Value] = {}

    def __getitem__(self, value: Value) -> Value:
        """The value that first had the memory which `value` has."""
        storage = storage_of(value)
        return self._origins.get(storage, storage)

    def is_in_place(self, carry: Carry) -> bool:
        return self[carry.following] is carry.argument

    def follow(self, block: Block) -> None:
        for op in block.ops:
            for region in op.regions:
                self.follow(region)
            self.note(op)

    def note(self, op: Op) -> None:
        """Take in `op`, after all that comes before it and all that is in its regions."""
        pairs: list[tuple[Value, Value]] = []
        if op.name == "dispatch":
            slots = zip(op.results, op.attrs["tied"], strict=True)
            pairs = [(result, op.operands[slot]) for result, slot in slots if slot >= 0]
        elif op.name in LOOPS:
            pairs = [(each.result, each.first) for each in carries_of(op) if self.is_in_place(each)]
        elif op.name in ("if", "wave"):
            choices = zip(op.results, *(each.ops[-1].operands for each in op.regions), strict=True)
            pairs = [(r, given[0]) for r, *given in choices if self[given[0]] is self[given[-1]]]
        self._origins.update((result, self[source]) for result, source in pairs)
