"""Makes the plans of one scheduled function."""

from collections.abc import Callable
from functools import lru_cache

from ...kernels.backend import Backend
from ...scheduler.ir import dims
from ...scheduler.ir.program import Function, Program, signature_symbols
from ..vm.footprint import footprint
from .plans import Interpretation, Plan, Routine
from .replay import replay_of
from .wiring import Wiring

MAX_PLANS = 256
"""For how many sets of sizes one function keeps a plan."""

Planner = Callable[[tuple[int, ...]], Plan]
"""Takes the value of each size in a function's signature. It is safe from any thread."""


def planner(
    program: Program, function: Function, routine: Routine, backend: Backend, wiring: Wiring
) -> Planner:
    arguments = [value.tensor for value in function.body.arguments if value.is_tensor]

    @lru_cache(MAX_PLANS)
    def plan(sizes: tuple[int, ...]) -> Plan:
        if (replay := replay_of(backend, routine, sizes, wiring)) is not None:
            return replay
        values = dict(zip(signature_symbols(function), sizes, strict=True))
        nbytes = [dims.evaluate(each.nbytes, values) for each in arguments]
        return Interpretation(routine, sizes, nbytes, wiring, footprint(program, function, sizes))

    return plan
