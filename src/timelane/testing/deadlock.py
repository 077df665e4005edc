"""The deadlock detector: work is waiting, nothing is ready, and the process has gone idle.

`explore` consults it whenever its schedule is empty. A `SimDevice` on its own cannot see the
program's tasks, so there a timer does.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable
from time import process_time

from ..errors import ExecutionError, Overloaded
from ..queues.device_state import CLOSED
from ..queues.loops.timers import Timer, is_set
from ..queues.operation import DeviceState, Observer, Operation
from ..queues.timeline.critical_section import run_locked
from ..queues.timeline.explain import explain
from .standalone import StandaloneLanes

IDLE_CPU_SHARE = 0.1
"""A process that computes for more of a wait than this may yet end the wait."""


class Deadlock(ExecutionError):
    """Work is waiting, and nothing is happening that could end the wait."""


class Livelock(ExecutionError):
    """A test keeps going, but has not ended within `max_steps`."""


class DeadlockDetector:
    """Adds up the real seconds of waiting in which nothing happened, until they reach `limit`."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.idle_seconds = self._cpu_time = 0.0

    def begin_wait(self) -> None:
        self._cpu_time = process_time()

    def end_wait(self, seconds: float, excuses_computing: bool = True) -> None:
        if not excuses_computing or process_time() - self._cpu_time <= seconds * IDLE_CPU_SHARE:
            self.idle_seconds += seconds

    def note_progress(self) -> None:
        self.idle_seconds = 0.0

    @property
    def has_expired(self) -> bool:
        return self.idle_seconds >= self.limit


def describe_waits(summary: Iterable[str], device_state: DeviceState) -> str:
    """`summary`, and then what each of the device's unfinished submissions waits for."""
    pending = run_locked(
        lambda: explain((op, 1) for op in device_state.operations if op in device_state.pending)
    )
    return "\n".join([*summary, pending]).rstrip()


class DeadlockTimer(Observer):
    """Fails all the work of a device on its own, once the detector has expired."""

    def __init__(
        self, lanes: StandaloneLanes, problems: list[ExecutionError], patience: float
    ) -> None:
        self._lanes, self._problems, self._detector = lanes, problems, DeadlockDetector(patience)
        self._timer: Timer | None = None

    def submitted(self, operation: Operation) -> None:
        self._lanes.activity += 1
        self._arm(operation.device_state)

    def settled(self, operation: Operation) -> None:
        self._lanes.activity += 1

    def _arm(self, device_state: DeviceState) -> None:
        if not is_set(self._timer):
            device, activity = weakref.ref(device_state), self._lanes.activity
            self._detector.note_progress()
            self._detector.begin_wait()
            with contextlib.suppress(Overloaded):  # The next submission tries again.
                self._timer = Timer(self._detector.limit, lambda: self._check(device(), activity))

    def _check(self, device_state: DeviceState | None, activity: int) -> None:
        if device_state is None or device_state.phase is CLOSED or not device_state.operations:
            return
        detector = self._detector
        detector.end_wait(detector.limit)
        if not detector.has_expired or activity != self._lanes.activity or self._lanes.has_work:
            self._arm(device_state)
            return
        summary = f"nothing has happened for {detector.limit} s"
        self._problems.append(error := Deadlock(describe_waits([summary], device_state)))
        for operation in device_state.operations:
            operation.fail(error)
