"""Makes the plans of one scheduled function."""

from collections.abc import Callable
from functools import lru_cache, partial

from ...kernels.backend import Backend
from ...scheduler.ir import dims
from ...scheduler.ir.program import Function, Program, signature_symbols
from ..vm.footprint import footprint
from ..vm.translate import Frames
from .plans import Interpretation, Plan, rehearse

MAX_PLANS = 256
"""For how many sets of sizes one function keeps a plan."""

Planner = Callable[[tuple[int, ...]], Plan]
"""Takes the value of each size in a function's signature. It is safe from any thread."""


def planner(
    program: Program, function: Function, routine: Callable[..., Frames], backend: Backend
) -> Planner:
    return lru_cache(MAX_PLANS)(partial(_plan, program, function, routine, backend))


def _plan(
    program: Program,
    function: Function,
    routine: Callable[..., Frames],
    backend: Backend,
    sizes: tuple[int, ...],
) -> Plan:
    arguments = [value for value in function.body.arguments if value.is_tensor]
    dtypes = [value.dtype for value in function.body.ops[-1].operands if value.is_tensor]
    owned = function.attrs.get("owned", ())
    if (replay := rehearse(backend, routine, len(arguments), sizes, dtypes, owned)) is not None:
        return replay
    values = dict(zip(signature_symbols(function), sizes, strict=True))
    nbytes = [dims.evaluate(value.tensor.nbytes, values) for value in arguments]
    return Interpretation(routine, sizes, nbytes, footprint(program, function, sizes))
