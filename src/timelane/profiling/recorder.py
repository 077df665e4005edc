"""Notes what happens while a trace is open, as cheaply as it can."""

from __future__ import annotations

import bisect
import threading
from collections.abc import Mapping, Sequence
from time import perf_counter_ns
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..kernels.backend import Workgroup
from ..queues.memory.budget import Budget
from ..queues.operation import Observer, Operation
from ..queues.timeline.base import Point, Timeline
from ..queues.timeline.sites import Site
from ..runtime.calls.call import Call
from ..runtime.devices import open_workgroup_logs
from ..support.progress import PipelineMeters

MAX_EVENTS = 200_000
"""Of operations, pieces of Python work, items of stages, and changes in memory, each."""
MAX_ERROR_LENGTH = 300


class Record:
    """One operation or signal. A moment that never came is 0."""

    __slots__ = (
        *("kind", "label", "site", "owner", "inputs", "causes", "error"),
        *("submitted", "ready", "granted", "started", "ended", "batch", "group_size"),
    )

    def __init__(self, kind: str, label: str, submitted: int) -> None:
        self.kind, self.label, self.submitted = kind, label, submitted
        self.site: Site = None
        self.owner: Record | None = None
        self.inputs: Sequence[tuple[str, object]] = ()
        self.causes: Sequence[Record] = ()
        self.error = ""
        self.ready = self.granted = self.started = self.ended = self.batch = self.group_size = 0


class PythonWork(NamedTuple):
    thread: str
    name: str
    start: int
    end: int
    record: Record | None


class StageWork(NamedTuple):
    pipeline: int
    stage: str
    start: int
    end: int
    error: str


class Recorder(Observer):
    def __init__(self) -> None:
        self.logs = open_workgroup_logs()
        self.start = perf_counter_ns()
        self.records: list[Record] = []
        self.work: list[PythonWork] = []
        self.memory: list[tuple[int, int, int]] = []
        """The moment, the budget's `id`, and its live bytes."""
        self.stage_work: list[StageWork] = []
        self.pipelines: dict[PipelineMeters, int] = {}
        """Each with its number, from 1."""
        self.dropped = 0
        self._known: WeakKeyDictionary[Timeline, Record] = WeakKeyDictionary()
        self._signals: WeakKeyDictionary[Timeline, list[tuple[int, Record]]] = WeakKeyDictionary()

    def _keep(self, events: list[Any], event: object) -> bool:
        if len(events) >= MAX_EVENTS:
            self.dropped += 1
            return False
        events.append(event)
        return True

    def compiled(self, names: Mapping[int, tuple[str, str]]) -> None:
        for log in self.logs:
            log.names.update(names)

    def close_logs(self) -> list[Workgroup]:
        return [workgroup for log in self.logs for workgroup in log.close()]

    def submitted(self, operation: Operation) -> None:
        record = Record(operation.kind, operation.label(), perf_counter_ns())
        if self._keep(self.records, record):
            record.site = operation.site
            if operation.owner is not None:
                record.owner = self._known.get(operation.owner)
            elif isinstance(operation, Call):
                record.inputs = operation.input_shapes()
            self._known[operation] = record

    def ready(self, operation: Operation) -> None:
        if (record := self._known.get(operation)) is not None:
            record.ready = perf_counter_ns()
            causes = (self._cause(*point) for point in operation.wait)
            record.causes = [cause for cause in causes if cause is not None]
            if operation.needs_loop() is not None:
                record.started = record.ready

    def granted(self, operation: Operation) -> None:
        if (record := self._known.get(operation)) is not None:
            record.granted = perf_counter_ns()

    def _cause(self, timeline: Timeline, value: int) -> Record | None:
        signals = self._signals.get(timeline)
        if signals is None:
            return self._known.get(timeline)
        place = min(bisect.bisect_left(signals, value, key=_value), len(signals) - 1)
        return signals[place][1]

    def settled(self, operation: Operation) -> None:
        if (record := self._known.get(operation)) is not None:
            record.ended = perf_counter_ns()
            record.error = _describe(operation.error)
            if operation.batch is not None:
                record.batch, record.group_size = operation.batch
                record.started = record.batch or record.granted or record.ready
            self._note_signals(operation.signals, record)

    def signalled(self, points: Sequence[Point]) -> None:
        if points:
            names = "; ".join(timeline.describe(value) for timeline, value in points[:4])
            record = Record("signal", f"signal {names}", perf_counter_ns())
            record.ready = record.ended = record.submitted
            if self._keep(self.records, record):
                self._note_signals(points, record)

    def _note_signals(self, points: Sequence[Point], record: Record) -> None:
        for semaphore, value in points:
            bisect.insort(self._signals.setdefault(semaphore, []), (value, record), key=_value)

    def performed(self, operation: Operation, name: str, start: int, end: int) -> None:
        if operation.needs_loop() is not None:
            return
        record = self._known.get(operation)
        if record is not None and not 0 < record.started < start:
            record.started = start
        self._keep(self.work, PythonWork(threading.current_thread().name, name, start, end, record))

    def memory_changed(self, budget: Budget) -> None:
        self._keep(self.memory, (perf_counter_ns(), id(budget), budget.live))

    def stage_worked(
        self, meters: PipelineMeters, stage: str, start: int, end: int, error: BaseException | None
    ) -> None:
        number = self.pipelines.get(meters, len(self.pipelines) + 1)
        work = StageWork(number, stage, max(start, self.start), end, _describe(error))
        if self._keep(self.stage_work, work):
            self.pipelines[meters] = number


def _describe(error: BaseException | None) -> str:
    if error is None:
        return ""
    # Not `str(error)`, which may be the user's code.
    words = error.args[0] if error.args and type(error.args[0]) is str else ""
    return f"{type(error).__name__}: {words[:MAX_ERROR_LENGTH]}".strip(": ")


def _value(signal: tuple[int, Record]) -> int:
    return signal[0]
