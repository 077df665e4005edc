"""The waker of a run of trio, which is passed in so that only its users import it."""

import contextlib
import contextvars
import math
from collections.abc import Awaitable, Callable, Generator
from types import coroutine
from typing import Any

from ...errors import Cancelled
from ..timeline.critical_section import Action
from .wakers import Outcome, Sleeper, Waker


class _Sleeper:
    __slots__ = ("_waker", "_trio", "_task")

    def __init__(self, waker: Waker, trio: Any) -> None:
        self._waker, self._trio = waker, trio
        self._task = None

    def wake(self, error: BaseException | None = None) -> None:
        self._waker.post(self._resume)

    def _resume(self) -> None:
        task, self._task = self._task, None
        if task is not None and not self._waker.closed:
            self._trio.lowlevel.reschedule(task)

    def _abort(self, raise_cancel: object) -> object:
        self._task = None
        return self._trio.lowlevel.Abort.SUCCEEDED

    @coroutine
    def sleep(self, timeout: float | None) -> Generator[Any, None, None]:
        trio = self._trio
        try:
            self._task = trio.lowlevel.current_task()
            if timeout is None:
                yield from trio.lowlevel.wait_task_rescheduled(self._abort).__await__()
            else:
                with trio.move_on_after(timeout):
                    yield from trio.lowlevel.wait_task_rescheduled(self._abort).__await__()
        finally:
            self._task = None


class TrioWaker(Waker):
    def __init__(self, trio: Any, token: Any) -> None:
        super().__init__(token)
        self._trio, self._token = trio, token

    def call_soon(self, action: Action) -> None:
        self._token.run_sync_soon(action)

    def after_tasks(self, action: Action) -> None:
        # Trio runs the tasks of one tick in any order, so only the tick after is surely later.
        def soon(following: Action) -> None:
            with contextlib.suppress(RuntimeError):
                self.call_soon(following)
                return
            action()

        soon(lambda: soon(action))

    def sleeper(self) -> Sleeper:
        return _Sleeper(self, self._trio)

    def checkpoint(self) -> Awaitable[object]:
        turn: Awaitable[object] = self._trio.lowlevel.checkpoint()
        return turn

    def postpone_cancellation(self, error: BaseException) -> bool:
        return isinstance(error, self._trio.Cancelled)  # A cancelled scope stays so.

    def is_cancellation_due(self) -> bool:
        return bool(self._trio.current_effective_deadline() == -math.inf)

    async def pause_until(self, is_over: Callable[[], bool], interval: float) -> None:
        with self._trio.CancelScope(shield=True):
            while not is_over():
                await self._trio.sleep(interval)

    def task_name(self) -> str:
        return str(self._trio.lowlevel.current_task().name)

    def spawn(
        self, start: Callable[[], Awaitable[Any]], context: contextvars.Context, done: Outcome
    ) -> Action:
        scope = self._trio.CancelScope()

        async def run() -> None:
            result = None
            error: BaseException | None = Cancelled("the task of an async host call was cancelled")
            try:
                with scope:
                    result, error = await start(), None
            except self._trio.Cancelled:
                raise
            except BaseException as raised:
                error = raised
            finally:
                done(result, error)

        try:
            self._trio.lowlevel.spawn_system_task(run, context=context)
        except RuntimeError:
            done(None, Cancelled("the event loop of an async host call has ended"))
        cancel: Action = scope.cancel
        return cancel
