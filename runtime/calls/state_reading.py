"""Reads a module's state, in its turn among the calls."""

from collections.abc import Sequence

import numpy as np

from ...errors import Cancelled, DeviceClosed
from ...queues.loops.waiting import block_until_settled
from ...queues.operation import Operation
from ...queues.timeline.sites import caller_site
from ...queues.timeline.steps import step
from ...scheduler.ir.carry import saved_name
from ...scheduler.ir.program import Array
from .carried import read
from .instance import Instance
from .ordering import PlaceInLine


def read_state(instance: Instance, groups: Sequence[int]) -> dict[str, Array]:
    """The value of each variable that the calls so far leave. Blocks until they are over."""
    reading = _Reading(instance, groups)
    try:
        step(reading.submit)
        block_until_settled(reading.fence.points, None, "await asyncio.to_thread(...)")
    except BaseException:
        step(reading.fail, Cancelled("the reading of the state was interrupted"))
        raise
    state: dict[str, Array] = reading.outcome()
    return state


class _Reading(Operation):
    __slots__ = ("_instance", "_groups", "_place")

    kind = "reading of state"

    def __init__(self, instance: Instance, groups: Sequence[int]) -> None:
        super().__init__(instance.ledger, caller_site())
        self._instance, self._groups = instance, groups

    def admit(self) -> None:
        """It is not refused by a device that is full or closed."""
        if self._instance.drained is not None:
            raise DeviceClosed("the module is closed")
        self._place = PlaceInLine(self._instance, self, self._groups)
        self.wait = self._place.earlier

    def linger(self) -> None:
        self._instance.calls[self] = None
        self._place.take()

    def proceed(self) -> bool:
        instance = self._instance
        instance.version += 1
        self.result = dict(instance.initial)
        for name, memory in tuple(instance.memories.items()):
            like = instance.initial[name]
            value = instance.backend.allocator.download(memory, like.shape, like.dtype)
            self.result[name] = np.array(value)
        if (carried := instance.carried) is not None:
            for number, pair in enumerate(zip(carried.memories, carried.layouts, strict=True)):
                self.result[saved_name(number)] = read(instance.backend.allocator, *pair)
        return True

    def wind_down(self) -> bool:
        self._place.leave()
        self._instance.forget(self)
        return True
