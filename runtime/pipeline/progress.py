"""The progress bar of a pipeline."""

from collections.abc import Callable, Iterable

from rich import progress
from rich.console import Console, RenderableType
from rich.text import Text


class _Rate(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        seconds = task.finished_time or task.elapsed
        return Text(f"{task.completed / seconds:,.1f}/s" if seconds else "", "progress.data.speed")


class Bar(progress.Progress):
    """Draws on standard error. It looks at `count` when it redraws, so an item costs nothing."""

    def __init__(self, label: str, total: int | None, count: Callable[[], int]) -> None:
        self._count = count
        super().__init__(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            _Rate(),
            progress.TimeElapsedColumn(),
            *([] if total is None else [progress.TimeRemainingColumn()]),
            console=Console(stderr=True),
            redirect_stdout=Console().is_terminal,
        )
        self.add_task(label, total=total)

    def get_renderables(self) -> Iterable[RenderableType]:
        for task in self.task_ids:
            self.update(task, completed=self._count())
        return super().get_renderables()
