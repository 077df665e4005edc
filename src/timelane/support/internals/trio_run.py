"""How `explore` takes tasks, deadlines and threads out of the hands of a run of trio."""

import math
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

import outcome
import trio
import trio.testing
from trio.lowlevel import Task

from .patching import replace

Action = Callable[[], object]


class Controller(Protocol):
    """It is asked first. None or False leaves the matter to trio."""

    def time(self) -> float | None: ...

    def add_deadline(self, when: float, scope: trio.CancelScope, expire: Action) -> bool: ...

    def remove_deadline(self, scope: trio.CancelScope) -> bool: ...

    def call_soon(self, action: Action) -> bool: ...

    def start_thread(self, body: Action) -> bool: ...


class _Clock:
    def __init__(self, real: trio.abc.Clock, controller: Controller) -> None:
        self._real, self._controller = real, controller

    def current_time(self) -> float:
        now = self._controller.time()
        return self._real.current_time() if now is None else now

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _Deadlines:
    def __init__(self, real: Any, controller: Controller) -> None:
        self._real, self._controller = real, controller
        self.next_deadline, self.expire = real.next_deadline, real.expire

    def add(self, deadline: float, scope: trio.CancelScope) -> None:
        if not self._controller.add_deadline(
            deadline, scope, partial(self._expire, deadline, scope)
        ):
            self._real.add(deadline, scope)

    def _expire(self, deadline: float, scope: trio.CancelScope) -> None:
        alone = type(self._real)()
        alone.add(deadline, scope)
        alone.expire(math.inf)

    def remove(self, deadline: float, scope: trio.CancelScope) -> None:
        if not self._controller.remove_deadline(scope):
            self._real.remove(deadline, scope)


class Runner:
    """The current run of trio, which defers to `controller` until `undo` closes."""

    def __init__(self, undo: ExitStack, controller: Controller) -> None:
        self._runner = runner = trio.lowlevel.current_task()._runner
        queue = runner.entry_queue

        def run_sync_soon(of: object, fn: Any, *args: object, idempotent: bool = False) -> None:
            if of is not queue or not controller.call_soon(partial(fn, *args)):
                real_soon(of, fn, *args, idempotent=idempotent)

        def start_thread_soon(fn: Action, deliver: Any, name: str | None = None) -> None:
            if not controller.start_thread(lambda: deliver(outcome.capture(fn))):
                real_start(fn, deliver, name)

        replace(undo, runner, "clock", _Clock(runner.clock, controller))
        replace(undo, runner, "clock_autojump_threshold", math.inf)  # That of a `MockClock`.
        replace(undo, runner, "deadlines", _Deadlines(runner.deadlines, controller))
        real_soon = replace(undo, type(queue), "run_sync_soon", run_sync_soon)
        real_start = replace(undo, trio._threads, "start_thread_soon", start_thread_soon)
        self.really_call_soon: Callable[[Action], None] = partial(real_soon, queue)

    def withhold(self, task: Task) -> None:
        """From an instrument's `task_scheduled`: keep it from running until `release`."""
        self._runner.runq.remove(task)

    def release(self, task: Task) -> None:
        self._runner.runq.append(task)

    def idle_waiters(self) -> list[tuple[float, Task]]:
        """The tasks in `wait_all_tasks_blocked`, with their cushions, the shortest first."""
        return [(key[0], task) for key, task in self._runner.waiting_for_idle.items()]

    def wake_idle_waiters(self, tasks: list[Task]) -> None:
        waiting = self._runner.waiting_for_idle
        for key in [key for key in waiting if waiting[key] in tasks]:
            trio.lowlevel.reschedule(waiting.pop(key))


def wrap(task: Task, wrapper: Callable[[Any], Coroutine[Any, Any, Any]]) -> None:
    """From an instrument's `task_spawned`: have the task await `wrapper(its coroutine)`."""
    task.coro = wrapper(task.coro)  # type: ignore[assignment]


def lower_shields(task: Task, outermost: trio.CancelScope) -> None:
    status: Any = task._cancel_status
    while status is not None and status._scope is not outermost:
        status._scope.shield = False
        status = status.parent


def interrupt(task: Task, error: BaseException) -> None:
    """If the task is blocked, raise `error` there, even in a wait that cannot be cancelled."""
    if task._abort_func is not None:
        trio.lowlevel.reschedule(task, outcome.Error(error))


async def holds() -> bool:
    asked: list[str] = []
    due: list[Action] = []

    class Spy(trio.abc.Instrument):
        def time(self) -> float:
            return -5.0

        def add_deadline(self, when: float, scope: object, expire: Action) -> bool:
            due.append(expire)
            return True

        def remove_deadline(self, scope: object) -> bool:
            return True

        def call_soon(self, action: Action) -> bool:
            return bool(asked.append("call"))  # type: ignore[func-returns-value]

        def start_thread(self, body: Action) -> bool:
            return bool(asked.append("thread"))  # type: ignore[func-returns-value]

        def task_spawned(self, task: Task) -> None:
            wrap(task, noted)

        def task_scheduled(self, task: Task) -> None:
            runner.withhold(task)

    async def noted(body: Any) -> None:
        asked.append("wrapped")
        await body

    async def stubborn() -> None:
        with trio.CancelScope(shield=True):
            await trio.testing.wait_all_tasks_blocked(1000)
            asked.append("woken")
            await trio.sleep_forever()

    with trio.fail_after(10), ExitStack() as undo:
        runner = Runner(undo, spy := Spy())
        await trio.to_thread.run_sync(int)
        async with trio.open_nursery() as nursery:
            trio.lowlevel.add_instrument(spy)
            nursery.start_soon(stubborn)
            trio.lowlevel.remove_instrument(spy)
            await trio.testing.wait_all_tasks_blocked()
            asked.append("withheld")
            runner.release(*nursery.child_tasks)
            await trio.testing.wait_all_tasks_blocked()
            runner.wake_idle_waiters([task := runner.idle_waiters()[0][1]])
            await trio.testing.wait_all_tasks_blocked()
            nursery.cancel_scope.deadline = trio.current_time() + 1
            lower_shields(task, nursery.cancel_scope)
            due.pop()()
        is_on_our_clock = nursery.cancel_scope.deadline == -4
    return is_on_our_clock and asked == ["thread", "call", "withheld", "wrapped", "woken"]
