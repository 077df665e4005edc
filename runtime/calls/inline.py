"""Runs a small call at once, on the caller's thread, without making queue operations for it.

It is for a function that has no state, host call or control flow, and so no effects. What the VM
does for such a function depends only on the shapes of its inputs, so it is followed once for each
set of shapes, and the plan that it leaves is kept. With no effects, this can give up at any point,
and leave the call, or the report of its error, to the queue.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...kernels.codegen.launch_args import SMALL_BYTES, Binding
from ...queues.device import OPEN
from ...queues.fence import REACHED, Fence
from ...queues.timeline.callbacks import LOCK
from ...scheduler.ir.program import Array, DType
from ..devices import Device
from .compiled import Entry

MAX_PLANS = 256
"""For how many sets of shapes one function keeps a plan."""

Run = Callable[[list[Array]], bool]


class LightCommands(Protocol):
    def prepare(self, sizes: Sequence[int], bindings: Sequence[Binding]) -> Run | None: ...


class _Plan(NamedTuple):
    run: Run
    """Takes the inputs followed by the outputs."""
    outputs: list[tuple[tuple[int, ...], DType]]
    nbytes: int


class _Declined(Exception):
    pass


class _Planner:
    """What VM code is given in place of a call. Every fence is reached, and nothing is run."""

    imported = REACHED

    def __init__(self) -> None:
        self.nbytes = 0
        self.submissions: list[tuple[LightCommands, Sequence[int], Sequence[object]]] = []

    def alloca(self, nbytes: Sequence[int], pooled: Sequence[bool], wait: Fence) -> list[Any]:
        made = []
        for size in nbytes:
            made.append(Binding(None, self.nbytes))
            self.nbytes += -(-max(size, 1) // 64) * 64
        if self.nbytes > SMALL_BYTES:
            raise _Declined
        return [*made, REACHED]

    def execute(
        self, commands: LightCommands, sizes: Sequence[int], bound: Sequence[object], *rest: object
    ) -> Fence:
        self.submissions.append((commands, sizes, bound))
        return REACHED

    def dealloca(self, *ignored: object) -> Fence:
        return REACHED

    join = dealloca


def _plan(entry: Entry, arrays: Sequence[Array]) -> _Plan | None:
    matched, planner = entry.signature.match(arrays), _Planner()
    if matched is None:
        return None
    inputs = [Binding(number, 0) for number in range(len(arrays))]
    try:
        entry.routine(planner, *inputs, *matched[len(arrays) :]).send(None)
    except StopIteration as stop:
        results, shapes = stop.value
    except _Declined:
        return None
    # Each result gets an array of its own in place of its part of the scratch memory.
    places = {result: Binding(len(arrays) + number, 0) for number, result in enumerate(results)}
    own = all(type(result) is Binding and result.array is None for result in results)
    if len(planner.submissions) != 1 or not own or len(places) != len(results):
        return None
    ((commands, sizes, bound),) = planner.submissions
    bindings = [places.get(each, each) for each in bound if type(each) is Binding]
    run = commands.prepare(sizes, bindings) if len(bindings) == len(bound) else None
    outputs = list(zip(shapes, entry.signature.output_dtypes, strict=True))
    return run and _Plan(run, outputs, planner.nbytes)


def run_inline(entry: Entry, device: Device, args: Sequence[Any]) -> Any:
    """The result of the call, or None if it has to be queued."""
    if not args or type(args[0]) is not np.ndarray:
        args = entry.signature.arrange(args)
    key: tuple[object, ...] = ()
    for item in args:
        if type(item) is not np.ndarray:
            return None
        key += (item.shape, item.strides, item.dtype)
    try:
        plan = entry.plans[key]
    except KeyError:
        if len(entry.plans) >= MAX_PLANS:
            entry.plans.clear()
        plan = entry.plans[key] = _plan(entry, args)
    if plan is None:
        return None

    run, outputs, nbytes = plan
    arrays = [*args]
    for shape, dtype in outputs:
        arrays.append(np.empty(shape, dtype))
    if not run(arrays):
        return None
    budget = device._budget
    with LOCK:
        used = budget.live + nbytes
        if device._state is not OPEN or device._unsettled >= device._max_pending:
            return None
        if used > budget.peak:
            if used > budget.limit:
                return None
            budget.peak = used
        device._submissions += 1
    return arrays[-1] if len(outputs) == 1 else entry.signature.pack(arrays[len(args) :])
