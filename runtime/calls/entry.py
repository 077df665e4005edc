"""A public function of a module, with its plans."""

import math
import operator
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from ...kernels.backend import Backend
from ...queues.pending import Pending
from ...scheduler.ir.program import Function, Program, walk
from ..vm.footprint import footprint
from ..vm.translate import Frames
from .conversion import HostInput
from .plans import Interpretation, Plan, rehearse
from .signature import Signature

MAX_PLANS = 256
"""For how many sets of shapes one function keeps a plan."""

_layout = operator.attrgetter("__class__", "shape", "strides", "dtype")


def variables_of(function: Function) -> tuple[str, ...]:
    ops = walk(function.body)
    return tuple({op.attrs["name"]: None for op in ops if op.name.startswith("global.")})


class Entry:
    """Safe from any thread: two that race for one plan each make their own."""

    def __init__(
        self,
        source: Function,
        program: Program,
        routine: Callable[..., Frames],
        backend: Backend,
        groups: Sequence[int],
    ) -> None:
        """`program` is the scheduled one, and `groups` are those of the function's variables."""
        self.name = source.name
        self.signature = Signature(source)
        self._names = self.signature.input_names
        self.groups = groups
        function = program.functions[source.name]
        self.variables = variables_of(function)
        reachable = (function, *program.of_kind("private"))
        ops = (op for each in reachable for op in walk(each.body))
        self.has_host_calls = any(op.name == "queue.host_call" for op in ops)
        self.plans: dict[object, Plan] = {}
        """By the sizes of a call, and by the layouts of arrays that are known to need no checks."""
        self._program, self._routine, self._backend = program, routine, backend

    def bind(self, args: Sequence[Any]) -> tuple[Sequence[Any], Plan | None]:
        """Check a call's inputs. Gives them in order, with the plan if they are usable as they are.

        Without a plan, each has been through `Signature.accept`, or is a `Pending`.
        """
        arranged = args
        key: tuple[object, ...] = ()
        try:
            if type(given := args[0]) is dict and len(args) == 1 and len(given) == len(self._names):
                arranged = [*map(given.get, self._names)]
            for item in arranged:
                key += _layout(item)
            return arranged, self.plans[key]
        except (AttributeError, LookupError, TypeError):
            pass
        return self._check(self.signature.arrange(args))

    def _check(self, args: Sequence[Any]) -> tuple[Sequence[Any], Plan | None]:
        signature, allocator = self.signature, self._backend.allocator
        inputs: list[Any] = []
        shapes: list[Any] = []
        are_usable = are_unchanged = True
        for position, item in enumerate(args):
            if type(item) is Pending:
                inputs.append(item)
                shapes.append(None)
                are_usable = False
            else:
                inputs.append(accepted := signature.accept(position, item, allocator))
                shapes.append(accepted.shape)
                are_usable = are_usable and type(accepted) is not HostInput
                are_unchanged = are_unchanged and accepted is item
        sizes = signature.measure(shapes)
        if not are_usable:
            return inputs, None
        plan = self.plan(sizes, shapes)
        if are_unchanged:
            self.plans[tuple(chain.from_iterable(map(_layout, args)))] = plan
        return inputs, plan

    def plan(self, sizes: tuple[int, ...], shapes: Sequence[Any]) -> Plan:
        """`shapes` are those of the inputs, which `sizes` have been measured from."""
        if len(self.plans) >= 2 * MAX_PLANS:
            self.plans = {}
        if (plan := self.plans.get((None, sizes))) is None:
            signature = self.signature
            plan = rehearse(
                self._backend, self._routine, len(shapes), sizes, signature.output_dtypes
            )
            if plan is None:
                claim = footprint(self._program, self._program.functions[self.name], sizes)
                pairs = zip(shapes, signature.argument_dtypes, strict=True)
                nbytes = [math.prod(shape) * dtype.itemsize for shape, dtype in pairs]
                plan = Interpretation(self._routine, sizes, nbytes, claim)
            self.plans[None, sizes] = plan
        return plan
