"""Says where in its region's memory each tensor lies."""

from collections.abc import Callable, Collection

from ...ir import dims
from ...ir.dims import Dim
from ...ir.offloaded import Origins, carries_of, possible_regions
from ...ir.program import BYTE, CONTROL, LOOPS, Block, Op, TensorType, Value, inputs_of
from .layout import Lifetime, lay_out
from .waves import members

Place = tuple[Value, Dim]
"""A tensor, and an offset in bytes."""


class Places:
    """To the block around it, all that a branch or loop needs inside is one more temporary."""

    def __init__(self, origins: Origins, name: Callable[[Dim], Dim]) -> None:
        """`name` gives a size a symbol."""
        self.spares: dict[Value, tuple[Value, Value]] = {}
        """By the argument of each loop variable that is not written in place: its second buffer,
        and one more argument, for the buffer that a step fills."""
        self._origins, self._name = origins, name
        self._within: dict[Value, Place] = {}
        self._either: dict[Value, list[Value]] = {}
        """The buffers that the last value of such a variable may be in."""

    def __getitem__(self, value: Value) -> Place:
        offset: Dim = 0
        while (value := self._origins[value]) in self._within:
            value, more = self._within[value]
            offset = offset + more
        return value, offset

    def put(self, value: Value, outer: Value) -> None:
        self._within[value] = outer, 0

    def gather(self, block: Block, placed: Collection[Value]) -> Value | None:
        """Lay out what `block` makes, other than `placed`, in a new tensor of bytes."""
        spans: dict[Value, list[int]] = {}
        steps = (op for op in block.ops if op.name in ("dispatch", "wave", "yield", *CONTROL))
        for number, step in enumerate(steps):
            for op in members(step) or [step]:
                made = self._control(op) if op.name in CONTROL else self._fresh(op)
                spans.update((value, [number, number]) for value in made if value not in placed)
                for origin in map(self._origins.__getitem__, inputs_of(op)):
                    for value in self._either.get(origin, [origin]):
                        if value in spans:
                            spans[value][1] = number
        if not spans:
            return None
        lifetimes = [Lifetime(value.tensor.nbytes, *span) for value, span in spans.items()]
        offsets, nbytes = lay_out(lifetimes, self._name)
        slab = Value(TensorType((nbytes,), BYTE))
        self._within.update((value, (slab, at)) for value, at in zip(spans, offsets, strict=True))
        return slab

    def _fresh(self, op: Op) -> list[Value]:
        return [result for result in op.results if self._origins[result] is result]

    def _control(self, op: Op) -> list[Value]:
        """Place what passes in and out of the regions of `op`. Gives the memory that it needs."""
        made = self._loop(op) if op.name in LOOPS else self._branch(op)
        slabs: dict[Value, Dim] = {}
        for region, possible in possible_regions(op):
            if (slab := self.gather(region, self._within)) is not None:
                slabs[slab] = self._name(possible * self._name(slab.tensor.nbytes))
        if slabs:
            sizes = list(slabs.values())
            made.append(Value(TensorType((self._name(dims.maximum(sizes[0], sizes[-1])),), BYTE)))
            for slab in slabs:
                self.put(slab, made[-1])
        return made

    def _branch(self, op: Op) -> list[Value]:
        made = self._fresh(op)
        for arm in op.regions:
            for result, yielded in zip(op.results, arm.ops[-1].operands, strict=True):
                if result in made:
                    self.put(self._origins[yielded], result)
        return made

    def _loop(self, op: Op) -> list[Value]:
        made = []
        for carry in carries_of(op):
            if self._origins.is_in_place(carry):
                self.put(carry.argument, carry.first)
                continue
            spare, filled = Value(carry.argument.type), Value(carry.argument.type)
            self.spares[carry.argument] = spare, filled
            self.put(self._origins[carry.following], filled)
            self._either[carry.result] = [self._origins[carry.first], spare]
            made.append(spare)
        return made
