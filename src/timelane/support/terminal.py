"""Shows on a terminal what long work is doing."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

from .progress import watcher

_in_use = threading.Lock()


@contextlib.contextmanager
def showing(step: str, after: float = 0) -> Iterator[None]:
    """If the block lasts beyond `after` seconds, show the time so far and each reported step.

    It shows nothing unless standard error is a terminal that no other such block is using.
    """
    outer, started = watcher.get(), time.monotonic()
    with contextlib.ExitStack() as stack:
        show: Callable[[str], None] | None = None

        def watch(step: str) -> None:
            nonlocal show
            if outer is not None:
                outer(step)
            if show is None and time.monotonic() - started >= after and _in_use.acquire(False):
                stack.callback(_in_use.release)
                show = stack.enter_context(_spinner(step, started))
            if show is not None:
                show(step)

        if sys.stderr is not None and sys.stderr.isatty():
            stack.callback(watcher.reset, watcher.set(watch))
            watch(step)
        yield


@contextlib.contextmanager
def _spinner(first: str, started: float) -> Iterator[Callable[[str], None]]:
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    progress = Progress(
        *(SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = progress.add_task(first)
    progress.tasks[0].start_time = started
    with progress:
        yield lambda step: progress.update(task, description=step)
