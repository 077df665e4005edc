"""The only code that knows event loops: one waker per loop, which any thread can post to."""

import asyncio
import contextlib
import contextvars
import math
import os
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from types import NoneType, coroutine
from typing import Any

from ...errors import Cancelled, LoopError
from ..timeline.callbacks import LOCK, deliver, from_finalizer, start_gathering, stop_gathering

_running_loop = asyncio._get_running_loop
_current_task: Callable[[Any], object] = asyncio.current_task
if sys.version_info < (3, 12):  # There that is a Python function around this.
    _current_task = asyncio.tasks._current_tasks.get  # type: ignore[attr-defined]

Action = Callable[[], object]
Outcome = Callable[[Any, BaseException | None], object]


class Sleeper:
    """One suspension of one task."""

    __slots__ = ()

    def wake(self, error: BaseException | None = None) -> None:
        """End the sleep. Safe from any thread, at any time, any number of times."""
        raise NotImplementedError

    def sleep(self, timeout: float | None) -> Any:
        """Suspend until woken or until `timeout` has passed: for `await` or `yield from`."""
        raise NotImplementedError


class Waker:
    """Runs actions on one loop, waking it once for all that were posted since it last ran."""

    def __init__(self, key: object) -> None:
        self.key = key
        self.closed = False
        self.blocked = False
        self._actions: deque[Action] = deque()
        self._portable: deque[Action] = deque()
        self._held: dict[Action, None] = {}
        self._rung = False

    def post(self, action: Action) -> None:
        """Run `action` on the loop. If the loop has ended, it runs elsewhere with `closed` set."""
        self._actions.append(action)
        if not self._rung:
            self._ring()

    def post_portable(self, action: Action) -> bool:
        """Run `action` on the loop, unless that is held up; then return False and do nothing."""
        with LOCK:
            if self.blocked or not self.is_running():
                return False
            self._portable.append(action)
        if not self._rung:
            self._ring()
        return True

    def hold(self, action: Action) -> bool:
        """Keep `action`, which a task is about to do, in case the loop is held up before that.

        Returns False if it already is. Hold the lock.
        """
        if self.blocked or not self.is_running():
            return False
        self._held[action] = None
        return True

    def let_go(self, action: Action) -> None:
        self._held.pop(action, None)

    def run_portable(self) -> None:
        """Run, on this thread, the posted and held actions, which do not depend on the loop."""
        _run_all(self._portable)
        with LOCK:
            held, self._held = self._held, {}
        for action in held:
            action()

    def has_mail(self) -> bool:
        return bool(self._actions or self._portable)

    def _ring(self) -> None:
        self._rung = True
        postpone = thread_state.postpone
        if postpone is None:
            # Behind the callbacks that are already due, so that one turn resumes a whole batch.
            deliver((((self._ring_now,), None),))
        else:
            postpone(self._ring_now)

    def _ring_now(self, error: BaseException | None = None) -> None:
        bell = _Bell(self)
        try:
            self._call_soon(bell)
        except RuntimeError:
            bell.abandon()

    def _drain(self) -> None:
        # Cleared first: an action posted from now on either is seen below or rings again.
        self._rung = False
        # Calls that one wake-up resumes should reach the lanes together, to run in lock-step.
        several = len(self._actions) + len(self._portable) > 1
        gathering = several and not self.closed and start_gathering()
        try:
            _run_all(self._actions)
            _run_all(self._portable)
        except BaseException:  # Ctrl-C in a task must not strand the others.
            self._ring()
            raise
        finally:
            if gathering:
                self._after_tasks(_Release())

    def _after_tasks(self, action: Action) -> None:
        """Run `action` once the tasks that were just resumed have had their turn."""
        action()

    def _call_soon(self, action: Action) -> None:
        raise NotImplementedError

    def is_running(self) -> bool:
        return not self.closed

    def sleeper(self) -> Sleeper:
        raise NotImplementedError

    def checkpoint(self) -> Awaitable[object]:
        """Let other tasks have a turn, and raise if this one has been cancelled."""
        raise NotImplementedError

    def spawn(
        self, start: Callable[[], Awaitable[Any]], context: contextvars.Context, done: Outcome
    ) -> Action:
        """Start a task that reports to `done`, and return what cancels it. Call on the loop."""
        raise NotImplementedError


def _run_all(actions: deque[Action]) -> None:
    # Only those already there: an action that posts itself again must let the loop turn.
    for _ in range(len(actions)):
        try:
            action = actions.popleft()
        except IndexError:
            return
        action()


class _Bell:
    """The callback handed to a loop. A loop that closes drops it uncalled, which it notices."""

    __slots__ = ("_waker",)

    def __init__(self, waker: Waker) -> None:
        self._waker: Waker | None = waker

    def __call__(self) -> None:
        waker, self._waker = self._waker, None
        if waker is not None:
            waker._drain()

    def abandon(self) -> None:
        if self._waker is not None:
            waker = self._waker
            waker.closed = True
            self()
            waker.run_portable()

    def __del__(self) -> None:
        if self._waker is not None and not sys.is_finalizing():
            from_finalizer(self.abandon)


class _Release:
    """Ends a gathering when it is called, or when a loop that closes drops it."""

    __slots__ = ()

    def __call__(self) -> None:
        stop_gathering()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            stop_gathering()


class _AsyncioSleeper(Sleeper):
    """What asyncio's tasks take for a future. It resumes its task from inside the waker's own
    callback, which spares a handle and a turn of the loop.
    """

    __slots__ = ("_waker", "_loop", "_asyncio_future_blocking", "_step", "_context", "result")

    _waker: "_AsyncioWaker"
    _loop: asyncio.AbstractEventLoop
    _step: Any
    result: Action
    """What the task calls as it resumes."""

    def wake(self, error: BaseException | None = None) -> None:
        waker = self._waker
        waker._actions.append(self._resume)
        if not waker._rung:
            waker._ring()

    def _resume(self) -> None:
        step, self._step = self._step, None
        if step is not None and not self._waker.closed:
            self._context.run(step, self)

    @coroutine
    def sleep(self, timeout: float | None) -> Generator[Any, None, None]:
        self._asyncio_future_blocking = True
        if timeout is None:
            yield self
            return
        timer = self._loop.call_later(timeout, self._resume)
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
        self._loop.call_soon(self._resume)
        return True


class _AsyncioWaker(Waker):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self.loop = loop

    def _call_soon(self, action: Action) -> None:
        if _running_loop() is self.loop:
            self.loop.call_soon(action)
        else:
            self.loop.call_soon_threadsafe(action)

    def is_running(self) -> bool:
        return self.loop.is_running()

    def sleeper(self) -> Sleeper:
        sleeper = _AsyncioSleeper()  # An `__init__` would take three times as long.
        sleeper._waker, sleeper._loop = self, self.loop
        sleeper._step, sleeper.result = None, NoneType
        return sleeper

    @coroutine
    def checkpoint(self) -> Generator[None, None, None]:
        yield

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
            else:
                done(*task.result())

        task = self.loop.create_task(run(), context=context)
        task.add_done_callback(report)
        return task.cancel


class _TrioSleeper(Sleeper):
    __slots__ = ("_waker", "_task")

    def __init__(self, waker: "_TrioWaker") -> None:
        self._waker = waker
        self._task = waker.trio.lowlevel.current_task()

    def wake(self, error: BaseException | None = None) -> None:
        self._waker.post(self._resume)

    def _resume(self) -> None:
        task, self._task = self._task, None
        if task is not None and not self._waker.closed:
            self._waker.trio.lowlevel.reschedule(task)

    def _abort(self, raise_cancel: object) -> object:
        self._task = None
        return self._waker.trio.lowlevel.Abort.SUCCEEDED

    @coroutine
    def sleep(self, timeout: float | None) -> Generator[Any, None, None]:
        trio = self._waker.trio
        if timeout is None:
            yield from trio.lowlevel.wait_task_rescheduled(self._abort).__await__()
        else:
            with trio.move_on_after(timeout):
                yield from trio.lowlevel.wait_task_rescheduled(self._abort).__await__()


class _TrioWaker(Waker):
    def __init__(self, trio: Any, token: Any) -> None:
        super().__init__(token)
        self.trio = trio
        self._call_soon = token.run_sync_soon  # type: ignore[method-assign]

    def _after_tasks(self, action: Action) -> None:
        # Trio runs the tasks of one tick in any order, so only the tick after is surely later.
        def soon(step: Action) -> None:
            with contextlib.suppress(RuntimeError):
                self._call_soon(step)

        soon(lambda: soon(action))

    def sleeper(self) -> Sleeper:
        return _TrioSleeper(self)

    def checkpoint(self) -> Awaitable[object]:
        turn: Awaitable[object] = self.trio.lowlevel.checkpoint()
        return turn

    def spawn(
        self, start: Callable[[], Awaitable[Any]], context: contextvars.Context, done: Outcome
    ) -> Action:
        scope = self.trio.CancelScope(deadline=math.inf)

        async def run() -> None:
            result = None
            error: BaseException | None = Cancelled("the task of an async host call was cancelled")
            try:
                with scope:
                    result, error = await start(), None
            except self.trio.Cancelled:
                raise
            except BaseException as raised:
                error = raised
            finally:
                done(result, error)

        try:
            self.trio.lowlevel.spawn_system_task(run, context=context)
        except RuntimeError:
            done(None, Cancelled("the event loop of an async host call has ended"))
        cancel: Action = scope.cancel
        return cancel


class _PerThread(threading.local):
    waker: Waker | None = None
    postpone: Callable[[Action], None] | None = None
    """Set by a lane, which may know a better moment than now to wake a loop."""


thread_state = _PerThread()
os.register_at_fork(after_in_child=lambda: vars(thread_state).clear())


def running_waker() -> Waker | None:
    """The waker of the loop that is running on this thread, if there is one."""
    waker = thread_state.waker
    loop = _running_loop()
    # Trio can be the guest of an asyncio loop. Then what counts is whose task is running.
    if waker is not None and waker.key is loop and _current_task(loop) is not None:
        return waker
    trio = sys.modules.get("trio")
    if loop is not None and trio is not None and _current_task(loop) is not None:
        trio = None
    if trio is not None and hasattr(trio, "lowlevel") and trio.lowlevel.in_trio_run():
        token = trio.lowlevel.current_trio_token()
        if waker is None or waker.key is not token:
            waker = thread_state.waker = _TrioWaker(trio, token)
        return waker
    if loop is None:
        return None
    if waker is None or waker.key is not loop:
        waker = thread_state.waker = _AsyncioWaker(loop)
    return waker


def current_waker() -> Waker:
    waker = running_waker()
    if waker is None:
        raise LoopError("awaiting needs a running asyncio, uvloop or trio event loop")
    return waker


def current_actor() -> object:
    """What identifies the task that is running, or else the thread."""
    waker = running_waker()
    if isinstance(waker, _AsyncioWaker):
        return id(asyncio.current_task(waker.loop))
    if isinstance(waker, _TrioWaker) and waker.trio.lowlevel.in_trio_task():
        return id(waker.trio.lowlevel.current_task())
    return threading.get_ident()
