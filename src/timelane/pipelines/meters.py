"""Counts what each stage does, and how its time is spent. Use it under the lock."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from time import perf_counter_ns

from ..support.progress import PipelineStats, StageStats, pipeline_observers


class Meter:
    __slots__ = (
        *("name", "workers", "items", "outputs", "errors", "retries", "_all"),
        *("_load", "_is_blocked", "_since", "_busy", "_blocked"),
    )

    def __init__(self, every: Meters, name: str, workers: int) -> None:
        self.name, self.workers = name, workers
        self.items = self.outputs = self.errors = self.retries = 0
        self._all = every
        self._since = every.start
        self._load = self._busy = self._blocked = 0.0
        self._is_blocked = False

    def note(self, load: float, is_blocked: bool) -> None:
        """From now on, that share of the workers is busy, and the rest are blocked or starved."""
        if load != self._load or is_blocked != self._is_blocked:
            now = self._all.clock()
            seconds = now - self._since
            self._busy += seconds * self._load
            if self._is_blocked:
                self._blocked += seconds * (1 - self._load)
            self._since, self._load, self._is_blocked = now, load, is_blocked

    def count(self, start: int, outputs: int, error: BaseException | None, items: int = 1) -> None:
        """Work on an item, which began at `start` by `time.perf_counter_ns`, has just ended."""
        self.items += items
        self.outputs += outputs
        if error is not None:
            self.errors += 1
        for observer in pipeline_observers:
            observer.stage_worked(self._all, self.name, start, perf_counter_ns(), error)

    def read(self, now: float) -> StageStats:
        seconds = now - self._since
        busy = self._busy + seconds * self._load
        blocked = self._blocked + seconds * (1 - self._load) * self._is_blocked
        starved = max(now - self._all.start - busy - blocked, 0.0)
        counts = self.items, self.outputs, self.errors, self.retries
        return StageStats(self.name, self.workers, *counts, busy, starved, blocked)


class Meters:
    """Those of one run. They hold no item, so they may outlive it."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.start = clock()
        self.source, self.consumer = Meter(self, "source", 1), Meter(self, "consumer", 1)
        self.skipped = self.done = 0
        """Source items that an earlier run did, and that this one has."""
        self._stages: list[Meter] = []
        self._final: PipelineStats | None = None

    def add(self, name: str, workers: int) -> Meter:
        """The meter of the next stage. A name that is taken gets the stage's number added."""
        if any(name == each.name for each in (self.source, self.consumer, *self._stages)):
            name = f"{name} #{len(self._stages) + 1}"
        self._stages.append(meter := Meter(self, name, workers))
        return meter

    def freeze(self) -> None:
        self._final = self.read()

    def read(self) -> PipelineStats:
        if self._final is not None:
            return self._final
        now = self.clock()
        every = [each.read(now) for each in (self.source, *self._stages, self.consumer)]
        busiest = max(range(len(every)), key=lambda place: every[place].busy)
        every[busiest] = replace(every[busiest], bottleneck=True)
        source, *stages, consumer = every
        return PipelineStats(tuple(stages), source, consumer, now - self.start, self.skipped)
