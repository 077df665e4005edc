"""A public function of a module, with its plans."""

import operator
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from ...queues.memory.allocator import Allocator
from ...queues.pending import Pending
from ...scheduler.ir.program import Function, Program, walk
from .carrier import Carrier, Variant
from .conversion import HostInput
from .planner import MAX_PLANS, Planner
from .plans import Plan
from .signature import Signature

CARRIED = ""
"""Stands for all that a function carries, among the names of its variables."""

_layout = operator.attrgetter("__class__", "shape", "strides", "dtype")


def variables_of(function: Function) -> tuple[str, ...]:
    ops = walk(function.body)
    names = {op.attrs["name"]: None for op in ops if op.name.startswith("global.")}
    return (*names, CARRIED) if "variables" in function.attrs else tuple(names)


class Entry:
    """Safe from any thread: two that race for one plan each make their own."""

    def __init__(
        self,
        source: Function,
        program: Program,
        planners: Mapping[str, Planner],
        allocator: Allocator,
        groups: Sequence[int],
    ) -> None:
        """`program` is the scheduled one, and `groups` are those of the function's variables."""
        self.name = source.name
        self.signature = Signature(source)
        self._names = self.signature.required_names
        self.groups = groups
        function = program.functions[source.name]
        self.variables = variables_of(function)
        variants = {True: function}
        if "without_past" in function.attrs:
            variants[False] = program.functions[function.attrs["without_past"]]
        reachable = (*variants.values(), *program.of_kind("private"))
        ops = (op for each in reachable for op in walk(each.body))
        self.has_host_calls = any(op.name == "queue.host_call" for op in ops)
        self.plan = planners[source.name]
        self.carrier: Carrier | None = None
        if self.signature.optional:
            made = {key: Variant(each, planners[each.name]) for key, each in variants.items()}
            self.carrier = Carrier(self.signature, made)
        self._usable: dict[object, Plan | None] = {}
        """The layouts of required inputs that are known to need no checks, each with its plan
        unless that depends on what is carried."""
        self._optional = sorted(self.signature.optional)
        self._allocator = allocator

    def bind(self, args: Sequence[Any]) -> tuple[Sequence[Any], Plan | None, bool]:
        """Check a call's inputs. Gives them in order, the plan if their shapes are all known, and
        whether they are usable as they are. One that is carried may be left out, as None.

        If they are not usable, each has been through `Signature.accept`, or is a `Pending`.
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
            plan = self._usable[key]
        except (AttributeError, LookupError, TypeError):
            pass
        else:
            if plan is not None:
                return arranged, plan, True
            inputs = list(arranged)
            for position in self._optional:
                inputs.insert(position, None)
            return inputs, None, True
        return self._check(self.signature.arrange(args))

    def _check(self, args: Sequence[Any]) -> tuple[Sequence[Any], Plan | None, bool]:
        signature, allocator = self.signature, self._allocator
        inputs = list(args)
        shapes: list[Any] = [None] * len(args)
        are_usable = are_unchanged = True
        for position, item in enumerate(args):
            if type(item) is not Pending and (
                item is not None or position not in signature.optional
            ):
                inputs[position] = accepted = signature.accept(position, item, allocator)
                shapes[position] = accepted.shape
                are_usable = are_usable and type(accepted) is not HostInput
                are_unchanged = are_unchanged and accepted is item
        sizes = signature.measure(shapes)
        if Pending in map(type, args):
            return inputs, None, False
        plan = self.plan(sizes) if self.carrier is None else None
        if are_usable and are_unchanged and shapes.count(None) == len(self._optional):
            if len(self._usable) >= MAX_PLANS:
                self._usable = {}
            required = (item for item in args if item is not None)
            self._usable[tuple(chain.from_iterable(map(_layout, required)))] = plan
        return inputs, plan, are_usable
