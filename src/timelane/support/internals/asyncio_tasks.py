"""What waking a task needs to know of asyncio."""

import asyncio
import contextvars
import sys
from collections.abc import Callable, Generator
from types import NoneType, coroutine
from typing import Any

running_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop

current_task: Callable[[Any], asyncio.Task[Any] | None] = asyncio.current_task
if sys.version_info < (3, 12):  # There that is a Python function around this.
    current_task = asyncio.tasks._current_tasks.get  # type: ignore[attr-defined]


class StandInFuture:
    """What an asyncio task takes for a future. `resume` runs the task there and then, which spares
    the handle and the turn of the loop that a real future costs.
    """

    __slots__ = ("_loop", "_asyncio_future_blocking", "_step", "_context", "result")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._step: Any = None
        self.result: Callable[[], object] = NoneType
        """What the task calls as it resumes."""

    def resume(self) -> None:
        """Call on the loop, outside any task. Only the first call does anything."""
        step, self._step = self._step, None
        if step is not None:
            self._context.run(step, self)

    @coroutine
    def sleep(self, timeout: float | None) -> Generator[Any, None, None]:
        self._asyncio_future_blocking = True
        if timeout is None:
            yield self
            return
        timer = self._loop.call_later(timeout, self.resume)
        try:
            yield self
        finally:
            timer.cancel()

    def add_done_callback(self, step: Any, *, context: contextvars.Context) -> None:
        self._step, self._context = step, context

    def done(self) -> bool:
        return self._step is None or self.result is not NoneType

    def cancel(self, msg: object = None) -> bool:
        if self.done():
            return False

        def result() -> None:
            raise asyncio.CancelledError(*(() if msg is None else (msg,)))

        self.result = result
        self._loop.call_soon(self.resume)
        return True


async def holds() -> bool:
    loop = asyncio.get_running_loop()
    resumed, cancelled = StandInFuture(loop), StandInFuture(loop)
    loop.call_soon(resumed.resume)
    await resumed.sleep(None)
    task = current_task(running_loop())
    if task is None or task is not asyncio.current_task():
        return False
    loop.call_soon(task.cancel)
    try:
        await cancelled.sleep(10)
    except asyncio.CancelledError:
        return True
    return False
