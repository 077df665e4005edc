"""Brings anyio's worker threads and cancel scopes on asyncio under the schedule.

It wraps only public methods of anyio, whose own threads and scopes still do the work.
"""

import asyncio
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

import anyio
import anyio.abc
import anyio.to_thread

from ..support.internals.frames import await_stack
from ..support.internals.patching import replace
from .host import thread_label
from .threads import SimThreads, ThreadJob

ARRIVAL_SECONDS = 1.0
"""How long a worker thread may take to pick up a call. A later one runs outside the schedule."""


class HookedTask(Protocol):
    real: asyncio.Task[Any]
    scopes: list[anyio.CancelScope]
    """Those that the task has entered and not left, the outermost first."""
    on_future: Callable[[], object] | None
    """Is called after each step that leaves the task waiting for a future."""


Current = Callable[[], tuple[SimThreads, HookedTask] | None]
"""Gives the running task and the threads of its seed, if it is a task of the schedule."""


def install(undo: ExitStack, current: Current) -> None:
    """Call in a task of an asyncio loop."""
    scope_class = type(anyio.CancelScope())
    backends = {each.__module__: each for each in anyio.abc.AsyncBackend.__subclasses__()}

    def enter(scope: anyio.CancelScope) -> object:
        entered = real_enter(scope)
        if (found := current()) is not None:
            found[1].scopes.append(scope)
        return entered

    def leave(scope: anyio.CancelScope, *exception: object) -> object:
        if (found := current()) is not None and scope in found[1].scopes:
            found[1].scopes.remove(scope)
        return real_leave(scope, *exception)

    async def run_sync(function: Any, args: tuple[Any, ...], **options: Any) -> Any:
        if (found := current()) is None:
            return await real_run_sync(function, args, **options)
        call = _ThreadCall(*found, partial(function, *args))
        try:
            found[1].on_future = call.line_up
            return await real_run_sync(call.run, (), **options)
        finally:
            found[1].on_future = None

    real_enter = replace(undo, scope_class, "__enter__", enter)
    real_leave = replace(undo, scope_class, "__exit__", leave)
    backend = backends[scope_class.__module__]
    real_run_sync = replace(undo, backend, "run_sync_in_worker_thread", run_sync)


class _ThreadCall:
    """One `to_thread.run_sync`. The worker thread waits for its turn before it calls the function,
    and keeps the turn until it has sent the result to the loop.
    """

    def __init__(self, threads: SimThreads, task: HookedTask, function: Callable[[], Any]) -> None:
        self._threads, self._task, self._function = threads, task, function
        self._job = ThreadJob(threads, thread_label(function))
        self._has_arrived = threading.Event()
        self._decided = threading.Lock()
        """Taken by the worker as it arrives, or by the task as it stops waiting for that."""

    def line_up(self) -> None:
        """The task waits for the capacity limiter, or else for its thread."""
        stack = await_stack(self._task.real.get_coro())
        if not any(frame.f_code.co_name == "acquire_on_behalf_of" for frame in stack):
            self._task.on_future = None
            # Until then, a cancellation would drop the call or not, as the real clock has it.
            self._has_arrived.wait(ARRIVAL_SECONDS)
            if not self._decided.acquire(blocking=False):
                self._threads.adopt(self._job)

    def run(self) -> Any:
        if not self._decided.acquire(blocking=False):
            return self._function()
        self._has_arrived.set()
        try:
            self._job.begin()
            return self._function()
        finally:
            self._job.has_returned = True


async def holds() -> bool:
    """Whether the hooks see what anyio does."""
    callers: list[str] = []

    def note() -> None:
        callers.append(sys._getframe(1).f_code.co_name)

    with ExitStack() as undo:
        install(undo, note)
        with anyio.CancelScope():
            await anyio.to_thread.run_sync(int)
    return set(callers) == {"enter", "run_sync", "leave"}
