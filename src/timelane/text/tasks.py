"""Runs the parts of one job at the same time, and keeps slow work off the event loop."""

import threading
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import anyio
import anyio.lowlevel
import anyio.to_thread

from .. import Cancelled
from ..support.progress import watcher

T = TypeVar("T")
R = TypeVar("R")

CHARACTERS_ON_LOOP = 400
"""Tokenising fewer takes no longer than handing them to a thread."""


class Threads:
    """A number of threads for each event loop, so that one kind of work cannot starve another."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._limiter = anyio.lowlevel.RunVar[anyio.CapacityLimiter]("timelane.text.threads")

    async def run(self, work: Callable[[], T], is_slow: bool = True) -> T:
        """Work that is not slow is done at once, on the loop."""
        if not is_slow:
            return work()
        if (limiter := self._limiter.get(None)) is None:
            self._limiter.set(limiter := anyio.CapacityLimiter(self._count))
        return await anyio.to_thread.run_sync(work, limiter=limiter)


TOKENIZING = Threads(4)
ARITHMETIC = Threads(4)
TEMPLATING = Threads(1)
"""A template holds the GIL, so more threads would only make the loop wait longer for that."""


async def load_on_thread(load: Callable[[], T]) -> T:
    """Cancelling this returns at once, and `load` stops at the next step that it reports."""
    abandoned, outer = threading.Event(), watcher.get()

    def watch(step: str) -> None:
        if abandoned.is_set():
            raise Cancelled("the task that awaited the model was cancelled")
        if outer is not None:
            outer(step)

    def work() -> T:
        watcher.set(watch)  # The thread has a copy of the context.
        return load()

    try:
        return await anyio.to_thread.run_sync(work, abandon_on_cancel=True)
    finally:
        abandoned.set()


async def concurrently(
    work: Callable[[T], Awaitable[R]], items: Sequence[T], limit: int
) -> list[R]:
    """The results in order, from `limit` tasks. The first error stops the rest, and is raised."""
    if len(items) == 1:
        return [await work(items[0])]
    results: dict[int, R] = {}
    waiting = enumerate(items)

    async def worker() -> None:
        for index, item in waiting:
            results[index] = await work(item)

    try:
        async with anyio.create_task_group() as tasks:
            for _ in range(min(limit, len(items))):
                tasks.start_soon(worker)
    except ExceptionGroup as group:
        raise group.exceptions[0] from group.exceptions[0].__cause__
    return [results[index] for index in range(len(items))]
