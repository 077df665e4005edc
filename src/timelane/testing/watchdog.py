"""Finds the deadlocks of a `SimDevice` that is used without `explore`, by waiting."""

import contextlib
import time
import weakref

from ..errors import ExecutionError, Overloaded
from ..queues.device_state import CLOSED
from ..queues.loops.timers import Timer, is_set
from ..queues.operation import DeviceState, Observer, Operation
from ..queues.timeline.explain import explain
from .lanes import SimLanes
from .simulator import Deadlock


class Watchdog(Observer):
    def __init__(
        self,
        device_state: DeviceState,
        lanes: SimLanes,
        problems: list[ExecutionError],
        patience: float,
    ) -> None:
        self._device_state = weakref.ref(device_state)
        self._lanes, self._problems, self._patience = lanes, problems, patience
        self._timer: Timer | None = None

    def submitted(self, operation: Operation) -> None:
        self._lanes.activity += 1
        self._arm()

    def settled(self, operation: Operation) -> None:
        self._lanes.activity += 1

    def _arm(self) -> None:
        """Look for a deadlock in `patience` seconds."""
        if not is_set(self._timer):
            watchdog, before = weakref.ref(self), (self._lanes.activity, time.process_time())

            def look() -> None:
                if (alive := watchdog()) is not None:
                    alive.look(*before)

            with contextlib.suppress(Overloaded):  # The next submission tries again.
                self._timer = Timer(self._patience, look)

    def look(self, activity: int, cpu_time: float) -> None:
        device_state = self._device_state()
        if device_state is None or device_state.phase is CLOSED or not device_state.operations:
            return
        computing = time.process_time() - cpu_time > self._patience / 10
        if computing or activity != self._lanes.activity or self._lanes.has_work:
            self._arm()
            return
        text = explain(
            (each, 1) for each in device_state.operations if each in device_state.pending
        )
        error = Deadlock(f"nothing has happened for {self._patience} s\n{text}".rstrip())
        self._problems.append(error)
        for operation in device_state.operations:
            operation.fail(error)
