"""Feeds a call what its instance carries, and takes the next values from its results."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ...queues.memory.allocator import Allocator, DeviceTensor, Memory
from ...scheduler.ir import dims
from ...scheduler.ir.carry import Variable, saved_name
from ...scheduler.ir.program import DType, Function, signature_symbols
from ..vm.machine import Shapes
from .carried import Carried, Layout, Move
from .conversion import HostInput
from .instance import Instance
from .planner import MAX_PLANS, Planner
from .plans import Plan
from .signature import Shape, Signature

MIN_CAPACITY = 1024
GROWTH = 4
"""A cache that is full moves to room for this many times its length, which costs only addresses."""


class Feed(NamedTuple):
    """All that follows from the shapes of a call's inputs and the layouts of what is carried."""

    plan: Plan
    moves: Sequence[Move]
    nbytes: int
    """What the moves and the appends take, beyond the plan's claim."""
    variables: Sequence[Variable]
    after: Sequence[Layout]
    """The next layouts. That of a variable which is replaced still lacks its shape."""
    fixed: tuple[tuple[Layout, ...], int] | None
    """Those and their bytes, if the plan knows the shapes of its results."""

    def carried(
        self, memories: Sequence[Memory], results: Sequence[Memory], shapes: Shapes
    ) -> Carried:
        """`memories` are those that the call was given for its variables."""
        following = [
            memory if each.result is None else results[each.result]
            for each, memory in zip(self.variables, memories, strict=True)
        ]
        return Carried(following, *(self.fixed or _filled_in(self.variables, self.after, shapes)))


def _filled_in(
    variables: Sequence[Variable], after: Sequence[Layout], shapes: Shapes
) -> tuple[tuple[Layout, ...], int]:
    layouts = tuple(
        layout
        if each.result is None or each.appended is not None
        else Layout.exact(shapes[each.result], layout.dtype, each.axis)
        for each, layout in zip(variables, after, strict=True)
    )
    return layouts, sum(layout.nbytes for layout in layouts)


class _Role(NamedTuple):
    """All that matters to a variable's next layout. Most of a decoder's have the same."""

    dtype: DType
    axis: int | None
    stays: bool
    """Whether its memory outlasts the call."""
    is_read: bool
    appended: dims.Shape | None
    """Its shape after an append."""


class _Change(NamedTuple):
    before: Layout | None
    during: Layout
    after: Layout
    must_move: bool
    nbytes: int


class Variant:
    """A scheduled function that carries. `scheduler/passes/flow/carry.py` says what it takes."""

    def __init__(self, function: Function, plan: Planner) -> None:
        self.variables = [Variable(*each) for each in function.attrs["variables"]]
        self._plan, self._symbols = plan, signature_symbols(function)
        self._first_shapes = function.attrs["first_shapes"]
        self._roles = [
            _Role(
                function.body.arguments[each.position].dtype,
                each.axis,
                each.appended is not None or each.result is None,
                each.is_read,
                each.appended,
            )
            for each in self.variables
        ]
        self._kinds = [*map(self._roles.index, self._roles)]

    def feed(
        self,
        signature: Signature,
        shapes: Sequence[Shape | None],
        held: Sequence[Layout | None],
        limit: int,
    ) -> Feed:
        """`shapes` are of the inputs that are given, and `held` is what the instance has."""
        # A first step may start again with another batch, as it only replaces what is held.
        pairs = zip(self._roles, held, strict=True)
        held = [layout if role.is_read or role.stays else None for role, layout in pairs]
        known: list[Any] = list(shapes)
        for each, layout in zip(self.variables, held, strict=True):
            if known[each.position] is None and layout is not None:
                known[each.position] = layout.shape
        sizes = self._sizes(signature, known)
        values = dict(zip(self._symbols, sizes, strict=False))

        @cache
        def change(kind: int, layout: Layout | None, shape: Shape, is_given: bool) -> _Change:
            return _change(self._roles[kind], layout, shape, is_given, values, limit)

        changes = [
            change(kind, layout, known[each.position], shapes[each.position] is not None)
            for each, kind, layout in zip(self.variables, self._kinds, held, strict=True)
        ]
        moves = [
            Move(position, each.before, each.during)
            for position, each in enumerate(changes, len(shapes))
            if each.must_move
        ]
        capacities = (each.during.capacity for each in changes if each.during.axis is not None)
        plan, after = self._plan((*sizes, *capacities)), [each.after for each in changes]
        fixed = None if plan.shapes is None else _filled_in(self.variables, after, plan.shapes)
        return Feed(plan, moves, sum(each.nbytes for each in changes), self.variables, after, fixed)

    def _sizes(self, signature: Signature, shapes: list[Shape | None]) -> tuple[int, ...]:
        """It fills in the shapes of the variables that have no value yet."""
        sizes = signature.measure(shapes)
        if None not in shapes:
            return sizes
        values = dict(zip(self._symbols, sizes, strict=False))
        for each, first in zip(self.variables, self._first_shapes, strict=True):
            if shapes[each.position] is None:
                measured = signature.shape_of(each.position, sizes)
                shapes[each.position] = tuple(
                    size if size >= 0 else max(dims.evaluate(default, values), 0)
                    for size, default in zip(measured, first, strict=True)
                )
        return signature.measure(shapes)


def _change(
    role: _Role,
    held: Layout | None,
    shape: Shape,
    is_given: bool,
    sizes: Mapping[dims.Symbol, int],
    limit: int,
) -> _Change:
    exact = Layout.exact(shape, role.dtype, role.axis)
    before = exact if is_given else held
    during = before or exact
    must_move = role.stays if is_given else before is None and (role.stays or role.is_read)
    if role.appended is not None:
        assert role.axis is not None
        shape = tuple(dims.evaluate(size, sizes) for size in role.appended)
        if shape[role.axis] > during.capacity:
            during, must_move = during._replace(capacity=_capacity(during, shape, limit)), True
    after = during._replace(shape=shape)
    nbytes = after.nbytes - (0 if must_move else during.nbytes)
    return _Change(before, during, after, must_move, nbytes)


def _capacity(layout: Layout, shape: Shape, limit: int) -> int:
    assert layout.axis is not None
    length = shape[layout.axis]
    row = math.prod(shape) // length * layout.dtype.itemsize
    return max(length, min(max(GROWTH * length, MIN_CAPACITY), limit // max(row, 1)))


class Carrier:
    """Use it in a step."""

    def __init__(self, signature: Signature, variants: Mapping[bool, Variant]) -> None:
        """`variants` are by whether there is a past."""
        self._signature, self._variants = signature, variants
        self._positions = [each.position for each in variants[True].variables]
        self._nothing = Carried([None] * len(self._positions), (), 0)
        self._feeds: dict[object, Feed] = {}

    def adds_only_memories(self, instance: Instance) -> bool:
        """Else `fill` may add a saved value or a flag, which is still to be copied."""
        return instance.carried is not None and self._signature.past_flag is None

    def fill(self, instance: Instance, inputs: list[Any]) -> Feed:
        """Turn a call's inputs, with None for those left out, into the function's arguments."""
        signature, budget = self._signature, instance.ledger.budget
        carried = instance.carried or self._nothing
        if carried is self._nothing:
            self._restore(instance, inputs)
        has_past = signature.past_flag is None or self._has_past(budget.allocator, inputs, carried)
        shapes = [None if item is None else item.shape for item in inputs]
        if (feed := self._feeds.get(key := (has_past, *shapes, carried.layouts))) is None:
            if len(self._feeds) >= MAX_PLANS:
                del self._feeds[next(iter(self._feeds))]
            held = carried.layouts or [None] * len(self._positions)
            variant = self._variants[has_past]
            feed = self._feeds[key] = variant.feed(signature, shapes, held, budget.limit)
        for position, memory in zip(self._positions, carried.memories, strict=True):
            inputs.append(memory if inputs[position] is None else inputs[position])
            inputs[position] = None
        return feed

    def _restore(self, instance: Instance, inputs: list[Any]) -> None:
        """What a module was saved with counts as given, until a call has succeeded."""
        allocator = instance.backend.allocator
        for number, position in enumerate(self._positions):
            saved = instance.initial.get(saved_name(number))
            if inputs[position] is None and saved is not None:
                inputs[position] = self._signature.accept(position, saved, allocator)

    def _has_past(self, allocator: Allocator, inputs: list[Any], carried: Carried) -> bool:
        signature, position = self._signature, self._signature.past_flag
        assert position is not None
        flag = inputs[position]
        if flag is None:
            given = (inputs[at] for at in self._positions if inputs[at] is not None)
            sizes = [math.prod(item.shape) for item in given]
            has_past = all(sizes) and (bool(sizes) or carried.nbytes > 0)
            flag = np.full(signature.shape_of(position, ()), has_past)
            inputs[position] = signature.accept(position, flag, allocator)
        elif type(flag) is DeviceTensor:
            flag = allocator.download(flag.memory, flag.shape, flag.dtype)
        elif type(flag) is HostInput:
            flag = flag.array()
        return bool(flag.any())
