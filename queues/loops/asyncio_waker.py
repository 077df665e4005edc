"""The waker of an asyncio or uvloop loop."""

import asyncio
import contextvars
import math
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from ...errors import Cancelled
from ...support.internals.asyncio_tasks import StandInFuture, current_task, running_loop
from ..timeline.critical_section import Action
from .wakers import Outcome, Sleeper, Waker


class _Sleeper(StandInFuture):
    __slots__ = ("waker",)

    waker: Waker

    def wake(self, error: BaseException | None = None) -> None:
        self.waker.post(self._resume_if_open)

    def _resume_if_open(self) -> None:
        if not self.waker.closed:
            self.resume()


class _Turn:
    """Yields None once, as `asyncio.sleep(0)` does, but runs no Python code to do so."""

    __slots__ = ()
    __await__ = (None,).__iter__


class AsyncioWaker(Waker):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self._loop = loop
        self._postponed: set[asyncio.Task[Any]] = set()

    def call_soon(self, action: Action) -> None:
        if running_loop() is self._loop:
            self._loop.call_soon(action)
        else:
            self._loop.call_soon_threadsafe(action)

    def is_running(self) -> bool:
        return self._loop.is_running()

    def has_ended(self) -> bool:
        return self._loop.is_closed()

    def sleeper(self) -> Sleeper:
        sleeper = _Sleeper(self._loop)
        sleeper.waker = self
        return sleeper

    checkpoint: Any = _Turn

    def postpone_cancellation(self, error: BaseException) -> bool:
        task = current_task(self._loop)
        if task is None or not isinstance(error, asyncio.CancelledError):
            return False

        def cancel_again() -> None:
            # A timeout whose block has been left has taken its request back.
            if task.cancelling() and task.cancel(*message):
                task.uncancel()

        message = error.args[:1]
        # One of anyio's scopes repeats its own cancellation for as long as it applies.
        anyio = sys.modules.get("anyio")
        if anyio is None or anyio.current_effective_deadline() > -math.inf:
            self._loop.call_soon(cancel_again)
        self._postponed.add(task)
        task.add_done_callback(self._postponed.discard)
        return True

    def is_cancellation_due(self) -> bool:
        if not self._postponed or (task := current_task(self._loop)) not in self._postponed:
            return False
        self._postponed.discard(task)
        task.remove_done_callback(self._postponed.discard)
        return bool(task.cancelling())

    async def pause_until(self, is_over: Callable[[], bool], interval: float) -> None:
        cancelled = None
        while not is_over():
            try:
                await asyncio.sleep(interval)
            except asyncio.CancelledError as error:
                cancelled = error
        if cancelled is not None:
            raise cancelled

    def task_name(self) -> str:
        task = current_task(self._loop)
        return "" if task is None else task.get_name()

    def spawn(
        self, start: Callable[[], Awaitable[Any]], context: contextvars.Context, done: Outcome
    ) -> Action:
        async def run() -> tuple[Any, BaseException | None]:
            try:
                return await start(), None
            except (asyncio.CancelledError, GeneratorExit):
                raise
            except BaseException as error:
                return None, error

        def report(task: asyncio.Task[tuple[Any, BaseException | None]]) -> None:
            if task.cancelled():
                done(None, Cancelled("the task of an async host call was cancelled"))
            elif (error := task.exception()) is not None:
                done(None, error)
            else:
                done(*task.result())

        task = self._loop.create_task(run(), context=context)
        task.add_done_callback(report)
        return task.cancel
