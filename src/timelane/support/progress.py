"""How long work tells of itself: the steps of compiling, and the stages of a pipeline."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

watcher: ContextVar[Callable[[str], None] | None] = ContextVar("timelane_watcher", default=None)
"""Is told of each step of compiling. It may raise, which abandons the work."""

SCHEDULING = "scheduling"
"""The first step after a model has been read and checked."""
PYTHON_FALLBACKS = "no native kernels for"
"""How the last step begins, if some of a model's nodes will run in Python."""


def report(step: str) -> None:
    if (watch := watcher.get()) is not None:
        watch(step)


@dataclass(frozen=True)
class StageStats:
    """What one stage of a pipeline has done.

    The three times are seconds, averaged over its workers, and add up to the time of the run.
    """

    name: str
    workers: int
    items: int
    """Those that it has finished with, whether or not they failed."""
    outputs: int
    """Those that it has passed on, not counting errors."""
    errors: int
    retries: int
    busy: float
    starved: float
    """Waiting for earlier stages to give it an item."""
    blocked: float
    """Waiting for later stages to make room, or to finish."""
    bottleneck: bool = False


@dataclass(frozen=True)
class PipelineStats(Sequence[StageStats]):
    """A sequence with a record for each stage. It prints as a table."""

    stages: tuple[StageStats, ...]
    source: StageStats
    consumer: StageStats
    seconds: float
    skipped: int
    """The source items that the checkpoint had as done."""

    def __len__(self) -> int:
        return len(self.stages)

    def __getitem__(self, index: Any) -> Any:
        return self.stages[index]

    @property
    def rows(self) -> tuple[StageStats, ...]:
        """The stages, between the source and the consumer."""
        return self.source, *self.stages, self.consumer

    @property
    def bottleneck(self) -> str:
        """The name of the busiest stage, which may also be "source" or "consumer"."""
        return next(row.name for row in self.rows if row.bottleneck)

    def __str__(self) -> str:
        table = [("stage", "items", "errors", "busy", "starved", "blocked")]
        for row in self.rows:
            busy, starved, blocked = (
                f"{seconds / (self.seconds or 1):.0%}"
                for seconds in (row.busy, row.starved, row.blocked)
            )
            table.append((row.name, f"{row.items:,}", f"{row.errors:,}", busy, starved, blocked))
        first, *others = (max(map(len, column)) for column in zip(*table, strict=True))
        lines = [
            "  ".join([name.ljust(first), *map(str.rjust, figures, others)])
            for name, *figures in table
        ]
        marks = ["", *("  <- bottleneck" if row.bottleneck else "" for row in self.rows)]
        return "\n".join(map(str.__add__, lines, marks))


class PipelineMeters(Protocol):
    def read(self) -> PipelineStats:
        """Call under the lock."""


class PipelineObserver(Protocol):
    def stage_worked(
        self, meters: PipelineMeters, stage: str, start: int, end: int, error: BaseException | None
    ) -> None:
        """Under the lock: a stage has finished with an item. Times are `time.perf_counter_ns`."""


pipeline_observers: dict[PipelineObserver, None] = {}
"""How traces see pipelines. Use it under the lock."""
