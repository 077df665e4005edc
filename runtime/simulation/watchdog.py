"""Finds the deadlocks of a `SimDevice` that is used without `explore`, by waiting."""

import contextlib
import time
import weakref

from ...errors import ExecutionError, Overloaded
from ...queues.ledger import CLOSED
from ...queues.loops.timers import Timer, is_set
from ...queues.operation import DeviceLedger, Observer, Operation
from ...queues.timeline.explain import explain
from .lanes import SimLanes
from .simulator import Deadlock


class Watchdog(Observer):
    def __init__(
        self, ledger: DeviceLedger, lanes: SimLanes, problems: list[ExecutionError], patience: float
    ) -> None:
        self._ledger = weakref.ref(ledger)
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
        ledger = self._ledger()
        if ledger is None or ledger.phase is CLOSED or not ledger.operations:
            return
        computing = time.process_time() - cpu_time > self._patience / 10
        if computing or activity != self._lanes.activity or self._lanes.has_work:
            self._arm()
            return
        text = explain((each, 1) for each in ledger.operations if each in ledger.pending)
        error = Deadlock(f"nothing has happened for {self._patience} s\n{text}".rstrip())
        self._problems.append(error)
        for operation in ledger.operations:
            operation.fail(error)
