"""Notes what happens while a trace is open, as cheaply as it can."""

from __future__ import annotations

import bisect
import threading
from collections.abc import Callable, Sequence
from time import monotonic_ns
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ...kernels.cpu.executor.spans import RECORDINGS, SpanLog
from ...queues.device import DeviceCore
from ...queues.memory.budget import Budget
from ...queues.observers import Observer, Shapes
from ...queues.operation import Operation, Site
from ...queues.ops.execution import Execute
from ...queues.timeline.base import Point, Timeline
from ...queues.timeline.callbacks import LOCK
from ..calls.call import Call
from .batches import batch_of

MAX_EVENTS = 200_000
"""Of operations, of pieces of Python work, and of changes in memory, each."""
MAX_ERROR_LENGTH = 300


class Record:
    """One operation, inline call or signal. A moment that never came is 0."""

    __slots__ = (
        *("kind", "label", "site", "owner", "inputs", "causes", "error"),
        *("submitted", "ready", "started", "ended", "batch", "group_size"),
    )

    def __init__(self, kind: str, label: str, submitted: int) -> None:
        self.kind, self.label, self.submitted = kind, label, submitted
        self.site: Site = None
        self.owner: Record | None = None
        self.inputs: Shapes = ()
        self.causes: Sequence[Record] = ()
        self.error = ""
        self.ready = self.started = self.ended = self.batch = self.group_size = 0


class PythonWork(NamedTuple):
    thread: str
    name: str
    start: int
    end: int
    record: Record | None


class Recorder(Observer):
    def __init__(self) -> None:
        self.log = SpanLog()
        self.start = monotonic_ns()
        self.records: list[Record] = []
        self.work: list[PythonWork] = []
        self.memory: list[tuple[int, int, int]] = []
        """The moment, the budget's `id`, and its live bytes."""
        self.dropped = 0
        self._known: WeakKeyDictionary[Timeline, Record] = WeakKeyDictionary()
        self._signals: WeakKeyDictionary[Timeline, list[tuple[int, Record]]] = WeakKeyDictionary()
        self.compiled()

    def _keep(self, events: list[Any], event: object) -> bool:
        if len(events) >= MAX_EVENTS:
            self.dropped += 1
            return False
        events.append(event)
        return True

    def compiled(self) -> None:
        with LOCK:
            for recording in RECORDINGS:
                self.log.names.update(recording.dispatches)

    def submitted(self, operation: Operation) -> None:
        record = Record(operation.kind, operation.label(), monotonic_ns())
        if self._keep(self.records, record):
            record.site = operation.site
            if operation.owner is not None:
                record.owner = self._known.get(operation.owner)
            elif isinstance(operation, Call):
                record.inputs = operation.input_shapes()
            self._known[operation] = record

    def ready(self, operation: Operation) -> None:
        with LOCK:
            if (record := self._known.get(operation)) is not None:
                record.ready = monotonic_ns()
                causes = (self._cause(*point) for point in operation.wait._points)
                record.causes = [cause for cause in causes if cause is not None]
                if operation._needs_loop() is not None:
                    record.started = record.ready

    def _cause(self, timeline: Timeline, value: int) -> Record | None:
        signals = self._signals.get(timeline)
        if signals is None:
            return self._known.get(timeline)
        place = min(bisect.bisect_left(signals, value, key=_value), len(signals) - 1)
        return signals[place][1]

    def settled(self, operation: Operation) -> None:
        if (record := self._known.get(operation)) is not None:
            record.ended = monotonic_ns()
            if (error := operation._error) is not None:
                # Not `str(error)`, which may be the user's code.
                words = error.args[0] if error.args and type(error.args[0]) is str else ""
                record.error = f"{type(error).__name__}: {words[:MAX_ERROR_LENGTH]}".strip(": ")
                if isinstance(operation, Execute):
                    self.executed(operation)
            self._note_signals(operation._signals, record)

    def signalled(self, points: Sequence[Point]) -> None:
        if points:
            names = "; ".join(timeline._describe(value) for timeline, value in points[:4])
            record = Record("signal", f"signal {names}", monotonic_ns())
            record.ready = record.ended = record.submitted
            if self._keep(self.records, record):
                self._note_signals(points, record)

    def _note_signals(self, points: Sequence[Point], record: Record) -> None:
        for semaphore, value in points:
            bisect.insort(self._signals.setdefault(semaphore, []), (value, record), key=_value)

    def executed(self, operation: Execute) -> None:
        if (record := self._known.get(operation)) and (batch := batch_of(operation)):
            record.batch, record.group_size = batch
            record.started = record.batch or record.ready

    def performed(self, operation: Operation, name: str, start: int, end: int) -> None:
        record = self._known.get(operation)
        if record is not None and not 0 < record.started < start:
            record.started = start
        self._keep(self.work, PythonWork(threading.current_thread().name, name, start, end, record))

    def ran_inline(
        self, device: DeviceCore, name: str, inputs: Callable[[], Shapes], start: int, end: int
    ) -> None:
        record = Record("module", f"call of {name!r}", start)
        record.ready = record.started = start
        record.ended, record.group_size = end, 1
        if self._keep(self.records, record):
            record.inputs = inputs()

    def memory_changed(self, budget: Budget) -> None:
        self._keep(self.memory, (monotonic_ns(), id(budget), budget.live))


def _value(signal: tuple[int, Record]) -> int:
    return signal[0]
