"""What watches a simulated device: it injects failures, and finds races and deadlocks."""

import contextlib
import random
import time
import weakref
from collections.abc import Callable

from ...errors import ExecutionError, Overloaded
from ...queues.ledger import CLOSED
from ...queues.loops.timers import Timer, is_set
from ...queues.memory.storage import Storage
from ...queues.operation import Access, DeviceLedger, Observer, Operation
from ...queues.ops.allocation import Dealloca
from ...queues.timeline.base import Points
from ...queues.timeline.counter import signal_observers
from ...queues.timeline.explain import explain
from ...queues.timeline.steps import from_finalizer, step
from .lanes import SimLanes
from .races import RaceDetector, Wave


class InjectedFailure(ExecutionError):
    """A failure that `failure_rate` asked for."""


class Race(ExecutionError):
    """Two operations touch the same bytes, at least one may write them, and nothing orders them."""


class Deadlock(ExecutionError):
    """Work is waiting, and nothing is happening that could end the wait."""


class Simulator(Observer):
    def __init__(
        self,
        seed: int,
        choices: random.Random,
        lanes: SimLanes,
        failure_rate: float,
        patience: float,
    ) -> None:
        self.problems: list[ExecutionError] = []
        self.failure_rate = failure_rate
        self._seed, self._choices, self._lanes, self._patience = seed, choices, lanes, patience
        self._races = RaceDetector()
        self._freeing: dict[Operation, Storage] = {}
        self._performing: list[Operation | None] = []
        self._watchdog: Timer | None = None
        self._on_deadlock: Callable[[], object] | None = None

    def attach(self, ledger: DeviceLedger) -> None:
        """Call in a step."""
        self._ledger = weakref.ref(ledger)
        ledger.observers.append(self)
        signalled = weakref.WeakMethod(self._signalled)

        def observe(points: Points) -> None:
            if (method := signalled()) is not None:
                method(points)

        signal_observers[observe] = None
        weakref.finalize(self, from_finalizer, lambda: signal_observers.pop(observe, None))

    def _signalled(self, points: Points) -> None:
        if (ledger := self._ledger()) is not None and ledger.phase is not CLOSED:
            self._races.signalled(points)

    def submitted(self, operation: Operation) -> None:
        self._lanes.activity += 1
        self._races.track(operation)
        if isinstance(operation, Dealloca) and operation.storage is not None:
            self._freeing[operation] = operation.storage
        self._arm()

    def ready(self, operation: Operation) -> None:
        self._races.ready(operation)

    def settled(self, operation: Operation) -> None:
        self._lanes.activity += 1
        if (storage := self._freeing.pop(operation, None)) is not None and operation.value:
            self._check(operation, [("dealloca", [Access(storage, 0, storage.nbytes, True)])])
        self._races.settled(operation)

    def touching(self, operation: Operation, wave: Wave) -> None:
        if (race := self._check(operation, wave)) is not None:
            raise race

    def _check(self, operation: Operation, wave: Wave) -> Race | None:
        if (found := self._races.check(operation, wave)) is None:
            return None
        self.problems.append(race := Race(found))
        return race

    def performing(self, operation: Operation, name: str) -> None:
        self._performing.append(self._races.performing)
        self._races.performing = operation
        if (error := step(self.roll, name)) is not None:
            raise error

    def performed(self, operation: Operation, name: str, start: int, end: int) -> None:
        self._races.performing = self._performing.pop() if self._performing else None

    def roll(self, name: str) -> InjectedFailure | None:
        fails = self.failure_rate and self._choices.random() < self.failure_rate
        return InjectedFailure(f"{name} was made to fail by seed {self._seed}") if fails else None

    def watch(self, on_deadlock: Callable[[], object] | None) -> None:
        """Have `on_deadlock` called if nothing happens, even with no work pending. In a step."""
        self._on_deadlock = on_deadlock
        self._arm()

    def _arm(self) -> None:
        """Look for a deadlock in `patience` seconds."""
        if not is_set(self._watchdog):
            simulator, before = weakref.ref(self), (self._lanes.activity, time.process_time())

            def look() -> None:
                if (alive := simulator()) is not None:
                    alive.look(*before)

            with contextlib.suppress(Overloaded):  # The next submission tries again.
                self._watchdog = Timer(self._patience, look)

    def look(self, activity: int, cpu_time: float) -> None:
        ledger = self._ledger()
        if ledger is None or ledger.phase is CLOSED or not (ledger.operations or self._on_deadlock):
            return
        computing = time.process_time() - cpu_time > self._patience / 10
        if computing or activity != self._lanes.activity or self._lanes.has_work:
            self._arm()
            return
        text = explain((each, 1) for each in ledger.operations if each in ledger.pending)
        error = Deadlock(f"nothing has happened for {self._patience} s\n{text}".rstrip())
        self.problems.append(error)
        for operation in ledger.operations:
            operation.fail(error)
        if self._on_deadlock is not None:
            self._on_deadlock()
