"""A public function of a module, with its plans."""

import operator
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

from ...kernels.backend import Backend
from ...queues.pending import Pending
from ...scheduler.ir.program import Array, Function, Program, walk
from .carrier import Carrier, Known, Variant
from .conversion import HostInput
from .planner import MAX_PLANS, planner
from .plans import Plan, Routine
from .signature import Signature
from .wiring import Wiring

CARRIED = ""
"""Stands for all that a function carries, among the names of its variables."""

_layout = operator.attrgetter("__class__", "shape", "strides", "dtype")


def variables_of(function: Function) -> tuple[str, ...]:
    ops = walk(function.body)
    names = {op.attrs["name"]: None for op in ops if op.name.startswith("global.")}
    return (*names, CARRIED) if "variables" in function.attrs else tuple(names)


def variable_count(program: Program, state: Mapping[str, Array]) -> int:
    """How many memories a store has: one for each `tl.State` and carried input, but for caches."""
    carried = (len(each.attrs.get("variables", ())) for each in program.of_kind("public"))
    return len(state) + max(carried)


class Binding:
    """Inputs of certain shapes, with their plan unless that depends on what is carried."""

    __slots__ = ("plan", "stateless_plan")

    def __init__(self, plan: Plan | None, has_state: bool) -> None:
        self.plan, self.stateless_plan = plan, None if has_state else plan


class Unstaged(list[Any]):
    """An item for each input: None, a `Pending`, or what `Signature.accept` gave."""


Bound = tuple[Sequence[Any], Binding | None, Plan | None]


class Entry:
    """Safe from any thread: two that race for one plan each make their own."""

    def __init__(
        self,
        source: Function,
        program: Program,
        routines: Mapping[str, Routine],
        backend: Backend,
        state: Mapping[str, Array],
        groups: Sequence[int],
    ) -> None:
        """`program` is the scheduled one, `state` has the first value of each `tl.State` in it, and
        `groups` are those of the function's variables.
        """
        self.name = source.name
        self.signature = signature = Signature(source)
        self.groups = groups
        self.is_remote = not backend.allocator.shares_host_memory
        function = program.functions[source.name]
        variants = {True: function}
        if "without_past" in function.attrs:
            variants[False] = program.functions[function.attrs["without_past"]]
        reachable = (*variants.values(), *program.of_kind("private"))
        ops = [op for each in reachable for op in walk(each.body)]
        self.has_host_calls = any(op.name == "queue.host_call" for op in ops)

        numbers = {name: number for number, name in enumerate(state)}
        stored = {op.attrs["name"] for op in ops if op.name == "global.store"} & numbers.keys()
        self.stored = {numbers[name]: state[name].nbytes for name in sorted(stored)}
        """The variables that it sets or writes, by their number in a store, with their sizes."""
        consumed = (name for each in variants.values() for name in each.attrs.get("consumes", ()))
        self.consumed = {numbers[name] for name in consumed}
        """Those whose memory it writes or gives away."""

        count = variable_count(program, state) if groups else 0
        planners = {}
        for key, each in variants.items():
            wiring = Wiring(each, signature, state, count)
            planners[key] = planner(program, each, routines[each.name], backend, wiring)
        self._plan = planners[True]
        self.carrier: Carrier | None = None
        self.own = [*self.stored]
        """All of the variables that it may replace."""
        if signature.optional:
            made = {key: Variant(each, signature, planners[key]) for key, each in variants.items()}
            self.carrier = Carrier(signature, made, backend.allocator, len(state))
            self.own = [*self.stored, *self.carrier.own]
        self.binding = lru_cache(MAX_PLANS)(self._binding)
        self._usable: dict[object, Binding] = {}
        """By the layouts of required inputs that are known to need no checks."""
        self._allocator = backend.allocator
        self._names = signature.required_names

    def _binding(self, shapes: Known) -> Binding:
        sizes = self.signature.measure(shapes)
        return Binding(self._plan(sizes) if self.carrier is None else None, bool(self.groups))

    def bind(self, args: Sequence[Any]) -> Bound:
        """Check a call's inputs. Gives the required ones if they are usable as they are, and else
        `Unstaged`; their binding, if all shapes are known; and the plan, if they alone decide it.
        """
        arranged: Any = args
        key: tuple[object, ...] = ()
        try:
            if type(given := args[0]) is dict and len(args) == 1 and len(given) == len(self._names):
                arranged = []
                for name in self._names:
                    arranged.append(given[name])
            for item in arranged:
                key += _layout(item)
            binding = self._usable[key]
            return arranged, binding, binding.stateless_plan
        except (AttributeError, LookupError, TypeError):
            pass
        return self._check(args)

    def _check(self, args: Sequence[Any]) -> Bound:
        signature, allocator = self.signature, self._allocator
        inputs = Unstaged(args := signature.arrange(args))
        shapes: list[Any] = [None] * len(args)
        are_usable = are_unchanged = True
        for position, item in enumerate(args):
            is_optional = position in signature.optional
            if type(item) is not Pending and (item is not None or not is_optional):
                inputs[position] = accepted = signature.accept(position, item, allocator)
                shapes[position] = accepted.shape
                are_usable = are_usable and type(accepted) is not HostInput and not is_optional
                are_unchanged = are_unchanged and accepted is item
        if Pending in map(type, args):
            signature.measure(shapes)
            return inputs, None, None
        binding = self.binding(tuple(shapes))
        if not are_usable:
            return inputs, binding, binding.stateless_plan
        required = [item for item in inputs if item is not None]
        if are_unchanged:
            if len(self._usable) >= MAX_PLANS:
                self._usable.clear()
            self._usable[tuple(chain.from_iterable(map(_layout, required)))] = binding
        return required, binding, binding.stateless_plan
