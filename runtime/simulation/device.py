"""The simulated device."""

from __future__ import annotations

import random
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from ...errors import ExecutionError, InputError
from ...queues.device import CLOSED
from ...queues.loops.deadlines import Deadline
from ...queues.loops.lanes import Task
from ...queues.memory.storage import Storage
from ...queues.observers import AUDIENCE
from ...queues.operation import Operation
from ...queues.ops.allocation import Dealloca
from ...queues.ops.execution import Access, Step
from ...queues.ops.host_call import HostCall
from ...queues.timeline.callbacks import LOCK, Notice, deliver
from ..devices import Device
from .lanes import SimLanes
from .races import RaceDetector

T = TypeVar("T")

Cost = float | Mapping[str, float] | Callable[[str], float] | None


class InjectedFailure(ExecutionError):
    """A failure that `failure_rate` asked for."""


class Race(ExecutionError):
    """Two operations touch the same bytes, at least one may write them, and nothing orders them."""


class Deadlock(ExecutionError):
    """Work is waiting, and nothing is happening that could end the wait."""


class SimDevice(Device):
    """A device whose every choice comes from `seed`. Its kernels are NumPy, and it has no threads.

    `cost` is the virtual time that a workgroup or host call takes: a number; a mapping from kinds
    ("dispatch", "transfer", "fill", "update", "copy", "call") to numbers; a function of the op's
    name; or None, for random times. Each fails with probability `failure_rate`. Work that is
    blocked while the whole process is idle for `patience` real seconds fails as a deadlock.
    """

    def __init__(
        self,
        seed: int = 0,
        lanes: int = 4,
        cost: Cost = None,
        failure_rate: float = 0.0,
        *,
        memory_limit: int | None = None,
        max_pending: int = 100_000,
        patience: float = 1.0,
    ) -> None:
        if not isinstance(failure_rate, int | float) or not 0 <= failure_rate <= 1:
            raise InputError(f"failure_rate must be from 0 to 1, but got {failure_rate!r}")
        self.seed = seed
        self.problems: list[ExecutionError] = []
        """The races and deadlocks that were found. Each also fails the work that it involves."""
        self._choices = random.Random(seed)
        self._cost = _cost_function(cost, self._choices)
        self._failure_rate = failure_rate
        self._patience = patience
        self._races = RaceDetector()
        self._freeing: dict[Operation, Storage] = {}
        self._watchdog: Deadline | None = None
        self._on_deadlock: Callable[[], object] | None = None
        super().__init__("reference", lanes, memory_limit, max_pending)
        AUDIENCE.add(self._races)
        self._stop_observing = weakref.finalize(self, AUDIENCE.remove, self._races)

    @property
    def now(self) -> float:
        """The virtual clock."""
        return self._simulator.now

    def __repr__(self) -> str:
        return f"<SimDevice, seed {self.seed}, at {self.now:g}>"

    def _open_lanes(self) -> None:
        self._simulator = SimLanes(self._lane_count, self._choices, self._cost)
        self._command_lanes = self._host_lanes = self._simulator
        self._all_lanes = [self._simulator]

    def _admit(self, operation: Operation) -> None:
        super()._admit(operation)
        self._simulator.activity += 1
        self._races.track(operation)
        if isinstance(operation, Dealloca) and operation.storage is not None:
            self._freeing[operation] = operation.storage
        self._watch()

    def _forget(self, operation: Operation) -> None:
        super()._forget(operation)
        self._simulator.activity += 1
        if (storage := self._freeing.pop(operation, None)) is not None and operation._value:
            self._check(
                operation, [_touching("dealloca", Access(storage, 0, storage.nbytes, True))]
            )

    def _host_start(self, operation: HostCall, task: Task) -> None:
        def begin() -> None:
            if operation._needs_loop() is not None and (error := self._roll(operation.label())):
                operation.retire(error)
            else:
                task()

        self._simulator.put(begin, operation.priority, name=operation.label())

    def _check(self, operation: Operation, wave: Sequence[Step]) -> Race | None:
        with LOCK:
            found = self._races.check(operation, wave)
        if found is None:
            return None
        self.problems.append(race := Race(found))
        return race

    def _observe(self, operation: Operation, wave: Sequence[Step]) -> None:
        if (race := self._check(operation, wave)) is not None:
            raise race

    def _observe_view(self, operation: Operation, access: Access) -> None:
        if operation in self._operations:
            self._observe(operation, [_touching(operation.label(), access)])

    def _roll(self, name: str) -> InjectedFailure | None:
        fails = self._failure_rate and self._choices.random() < self._failure_rate
        return InjectedFailure(f"{name} was made to fail by seed {self.seed}") if fails else None

    def _perform(self, operation: Operation, name: str, run: Callable[[Any], T], item: Any) -> T:
        if (error := self._roll(name)) is not None:
            raise error
        races = self._races
        outer, races.performing = races.performing, operation
        try:
            return super()._perform(operation, name, run, item)
        finally:
            races.performing = outer

    def _shut(self, reason: str, patience: float = 0.0) -> None:
        super()._shut(reason, patience)
        self._stop_observing()

    def _watch(self) -> None:
        """Look for a deadlock in `patience` seconds."""
        if self._watchdog is None:
            device, before = weakref.ref(self), (self._simulator.activity, time.process_time())

            def look() -> None:
                if (alive := device()) is not None:
                    alive._look(*before)

            self._watchdog = Deadline(self._patience, look)

    def _look(self, activity: int, cpu_time: float) -> None:
        notices: list[Notice] = []
        with LOCK:
            self._watchdog = None
            if self._state is CLOSED or not (self._operations or self._on_deadlock):
                return
            computing = time.process_time() - cpu_time > self._patience / 10
            if computing or activity != self._simulator.activity or self._simulator.has_work:
                self._watch()
                return
            error = Deadlock(f"nothing has happened for {self._patience} s")
            if self._operations:
                error = Deadlock(f"{error}\n{self.explain()}")
            self.problems.append(error)
            for operation in list(self._operations):
                operation._fail(error, notices)
        deliver(notices, self._on_deadlock)


def _touching(name: str, access: Access) -> Step:
    return Step(name, 0, int, [access])


def _cost_function(cost: Cost, choices: random.Random) -> Callable[[str], float]:
    if cost is None:
        # A long tail, so that now and then one op outlasts a whole chain of others.
        return lambda name: choices.lognormvariate(0, 1.5)
    if isinstance(cost, Mapping):
        return lambda name: cost.get(name.partition(" ")[0], 1.0)
    if callable(cost):
        return cost
    if not isinstance(cost, int | float) or not cost >= 0:
        raise InputError(f"cost is a time from 0 up, a mapping, a function or None, not {cost!r}")
    return lambda name: cost
