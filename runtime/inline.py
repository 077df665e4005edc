"""Runs a small call at once, on the caller's thread, without making queue operations for it.

It is for a function that has no state, host call or control flow, and so no effects. That lets
this give up at any point, and leave the call, or the report of its error, to the queue.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..queues.callbacks import LOCK
from ..queues.device import OPEN
from ..queues.fence import REACHED, Fence
from ..scheduler.ir import BYTE, Array
from .compiled import Entry
from .devices import Device, Recorded

MAX_BYTES = 256 << 10


class _Declined(Exception):
    pass


class _Immediate:
    """What VM code is given in place of a call. A tensor is an array, and every fence
    is reached.
    """

    __slots__ = ("nbytes",)

    nbytes: int
    imported = REACHED

    def alloca(self, nbytes: Sequence[int], pooled: Sequence[bool], wait: Fence) -> list[Any]:
        self.nbytes += sum(nbytes)
        if self.nbytes > MAX_BYTES:
            raise _Declined
        made: list[Any] = []
        for size in nbytes:
            made.append(np.empty(size, BYTE))
        made.append(REACHED)
        return made

    def execute(
        self, commands: Recorded, sizes: Sequence[int], arrays: Sequence[Array], *rest: object
    ) -> Fence:
        if not commands.run_now(sizes, arrays):
            raise _Declined
        return REACHED

    def dealloca(self, *ignored: object) -> Fence:
        return REACHED

    join = dealloca


def run_inline(entry: Entry, device: Device, args: Sequence[Any]) -> Any:
    """The result of the call, or None if it has to be queued."""
    signature, call = entry.signature, _Immediate()
    inputs = signature.match(args)
    if inputs is None:
        return None
    call.nbytes = 0
    try:
        entry.routine(call, *inputs).send(None)
    except StopIteration as stop:
        arrays, shapes = stop.value
    except _Declined:
        return None
    budget = device._budget
    with LOCK:
        used = budget.live + call.nbytes
        if device._state is not OPEN or device._unsettled >= device._max_pending:
            return None
        if used > budget.peak:
            if used > budget.limit:
                return None
            budget.peak = used
        device._submissions += 1
    if len(arrays) == 1:
        return np.ndarray(shapes[0], signature.output_dtypes[0], arrays[0])
    parts = zip(shapes, signature.output_dtypes, arrays, strict=True)
    return signature.pack([np.ndarray(*part) for part in parts])
