"""The progress display of a pipeline."""

from collections.abc import Iterable
from datetime import timedelta

from rich import progress
from rich.console import Console, RenderableType
from rich.text import Text

from ..queues.timeline.critical_section import run_locked
from .meters import Meters


class _Rate(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        seconds, done = task.finished_time or task.elapsed, task.fields["done"]
        return Text(f"{done / seconds:,.1f}/s" if seconds else "", "progress.data.speed")


class _TimeLeft(progress.ProgressColumn):
    """Goes by this run's own rate, as items that a checkpoint skips take next to no time."""

    def render(self, task: progress.Task) -> Text:
        seconds, done = task.finished_time or task.elapsed, task.fields["done"]
        if not (seconds and done and task.remaining is not None):
            return Text("-:--:--", "progress.remaining")
        left = timedelta(seconds=round(max(task.remaining, 0) * seconds / done))
        return Text(str(left), "progress.remaining")


class Display(progress.Progress):
    """A bar of the source's items, above the table of stages, on standard error.

    It reads the meters when it redraws, so an item costs nothing.
    """

    def __init__(self, label: str, total: int | None, meters: Meters) -> None:
        self._meters = meters
        super().__init__(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            _Rate(),
            progress.TimeElapsedColumn(),
            *([] if total is None else [_TimeLeft()]),
            console=Console(stderr=True),
            redirect_stdout=Console().is_terminal,
        )
        self.add_task(label, total=total, done=0)

    def get_renderables(self) -> Iterable[RenderableType]:
        meters = self._meters
        for task in self.task_ids:
            self.update(task, completed=meters.skipped + meters.done, done=meters.done)
        yield from super().get_renderables()
        yield Text(str(run_locked(meters.read)), no_wrap=True, overflow="ellipsis")
