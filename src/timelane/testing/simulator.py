"""What watches a simulated device: it injects failures, and finds races."""

import weakref
from collections.abc import Callable

from ..errors import ExecutionError
from ..queues.device_state import CLOSED
from ..queues.memory.storage import Storage
from ..queues.operation import Access, DeviceState, Observer, Operation
from ..queues.ops.allocation import Dealloca
from ..queues.timeline.base import Points
from ..queues.timeline.counter import signal_observers
from ..queues.timeline.critical_section import from_finalizer, requires_lock, run_locked
from .races import RaceDetector, Wave


class InjectedFailure(ExecutionError):
    """A failure that `failure_rate` asked for."""


class Race(ExecutionError):
    """Two operations touch the same bytes, at least one may write them, and nothing orders them."""


class Deadlock(ExecutionError):
    """Work is waiting, and nothing is happening that could end the wait."""


class Livelock(ExecutionError):
    """A test keeps going, but has not ended within `max_steps`."""


class Simulator(Observer):
    def __init__(self, seed: int, failure_rate: float, strikes: Callable[[float], bool]) -> None:
        """`strikes` says whether a fault with a given rate does so this time."""
        self.problems: list[ExecutionError] = []
        self.failure_rate = failure_rate
        self._seed, self._strikes = seed, strikes
        self._races = RaceDetector()
        self._freeing: dict[Operation, Storage] = {}

    @requires_lock
    def attach(self, device_state: DeviceState) -> None:
        self._device_state = weakref.ref(device_state)
        device_state.observers.append(self)
        signalled = weakref.WeakMethod(self._signalled)

        def observe(points: Points) -> None:
            if (method := signalled()) is not None:
                method(points)

        signal_observers[observe] = None
        weakref.finalize(self, from_finalizer, lambda: signal_observers.pop(observe, None))

    def _signalled(self, points: Points) -> None:
        if (device_state := self._device_state()) is not None and device_state.phase is not CLOSED:
            self._races.signalled(points)

    def submitted(self, operation: Operation) -> None:
        self._races.track(operation)
        if isinstance(operation, Dealloca) and operation.storage is not None:
            self._freeing[operation] = operation.storage

    def ready(self, operation: Operation) -> None:
        self._races.ready(operation)

    def settled(self, operation: Operation) -> None:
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
        self._races.performing.stack += (operation,)
        if (error := run_locked(self.roll, name)) is not None:
            raise error

    def performed(self, operation: Operation, name: str, start: int, end: int) -> None:
        self._races.performing.stack = self._races.performing.stack[:-1]

    def roll(self, name: str) -> InjectedFailure | None:
        fails = self.failure_rate and self._strikes(self.failure_rate)
        return InjectedFailure(f"{name} was made to fail by seed {self._seed}") if fails else None
