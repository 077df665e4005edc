"""Takes over a run of trio. The test's tasks are let into its queue one at a time."""

import contextvars
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import trio

from ..queues.loops.timers import Timer
from ..queues.loops.trio_waker import TrioWaker
from ..queues.timeline.critical_section import Action, run_locked
from ..support.internals import trio_run as internals
from .driver import Driver
from .events import CALLBACK, TIMER, Event
from .host import LoopHost, ScheduledWaker
from .tasks import SimTask
from .threads import Abandoned


class _TrioTask(SimTask):
    real: trio.lowlevel.Task
    scope: trio.CancelScope
    """Trio cancels scopes and not tasks, so each of the test's runs in one of its own."""

    async def run(self, body: Awaitable[Any]) -> Any:
        try:
            with self.scope:
                return await body
        except* Abandoned:
            pass

    def coroutine(self) -> Coroutine[Any, Any, Any]:
        return self.real.coro

    def given_name(self) -> str:
        return self.real.name

    def cancel_politely(self) -> bool:
        # Otherwise `nursery.start` is still waiting for it, and would raise.
        if has_started := self.real.eventual_parent_nursery is None:
            self.scope.cancel()
        return has_started

    def cancel(self) -> None:
        if self.scope.cancel_called:
            internals.lower_shields(self.real, self.scope)
        self.scope.cancel()

    def kill(self) -> None:
        if not any(nursery.child_tasks for nursery in self.real.child_nurseries):
            internals.interrupt(self.real, Abandoned())


def _seconds_to_next_deadline() -> float:
    return trio.lowlevel.current_statistics().seconds_to_next_deadline


class _ScheduledTrioWaker(ScheduledWaker, TrioWaker):
    pass


class TrioHost(LoopHost, trio.abc.Instrument):
    has_batches = True

    def __init__(self, undo: ExitStack) -> None:
        super().__init__(undo, _ScheduledTrioWaker(trio, trio.lowlevel.current_trio_token()))
        self._real_clock = trio.lowlevel.current_clock()
        self._own_task = trio.lowlevel.current_task()
        self._runner = internals.Runner(undo, self)
        self._tasks: dict[trio.lowlevel.Task, _TrioTask] = {}
        self._deadlines: dict[trio.CancelScope, Event] = {}
        self._stepping: tuple[_TrioTask, Event] | None = None
        self._bell: trio.Event | None = None
        trio.lowlevel.add_instrument(self)
        undo.callback(trio.lowlevel.remove_instrument, self)

    def begin_seed(self, driver: Driver, start_of: Callable[[float], float]) -> None:
        super().begin_seed(driver, start_of)
        self._first_deadline = _seconds_to_next_deadline()

    def end_seed(self) -> None:
        super().end_seed()
        self._tasks = {}

    # For the driver.

    def real_time(self) -> float:
        return self._real_clock.current_time()

    def spawn(self, main: Callable[[], Awaitable[None]], context: contextvars.Context) -> None:
        """As a system task it is outside the caller's scopes, whose deadlines are in real time."""

        @trio.lowlevel.disable_ki_protection
        async def run() -> None:
            await main()

        trio.lowlevel.spawn_system_task(run, context=context)

    @trio.lowlevel.enable_ki_protection
    async def run(self, events: Iterator[Event]) -> None:
        await trio.lowlevel.checkpoint()
        assert self.driver is not None
        for event in events:
            if not event.is_step:
                self.driver.perform(event)
                continue
            assert isinstance(event.actor, _TrioTask)
            self._stepping = event.actor, event
            self._runner.release(event.actor.real)
            while self._stepping is not None:
                await trio.lowlevel.cancel_shielded_checkpoint()

    async def wait(self, seconds: float) -> None:
        if not seconds:
            for _ in range(3):  # What a thread has sent takes two turns to reach a task.
                await trio.lowlevel.checkpoint()
            return
        self._bell = bell = trio.Event()
        timer = run_locked(Timer, seconds, self.ring)  # Trio's own clock may be a `MockClock`.
        try:
            await bell.wait()
        finally:
            run_locked(timer.clear)

    def ring(self) -> None:
        if (bell := self._bell) is not None:
            self._bell = None
            self._runner.really_call_soon(bell.set)

    def idle_waiters(self, gap: float) -> Action | None:
        waiters = [each for each in self._runner.idle_waiters() if each[1] in self._tasks]
        due = [task for cushion, task in waiters if cushion == waiters[0][0] < gap]
        return partial(self._runner.wake_idle_waiters, due) if due else None

    def has_real_timer_within(self, seconds: float) -> bool:
        # A task that polls has no deadline at the moment that it wakes, so one look is too few.
        return min(self._first_deadline, _seconds_to_next_deadline()) < seconds

    # What trio tells its instruments.

    def task_spawned(self, task: trio.lowlevel.Task) -> None:
        if (driver := self.inside(task.context)) is None:
            return
        is_own = self.is_marked(task.context) or driver.schedule.cause().actor.is_own
        adopted = self._adopt(driver, task, is_own)
        if is_own:
            adopted.scope = trio.CancelScope()
            internals.wrap(task, adopted.run)

    def _adopt(self, driver: Driver, real: trio.lowlevel.Task, is_own: bool) -> _TrioTask:
        task = self._tasks[real] = driver.tasks.add(_TrioTask, is_own)
        task.real = real
        return task

    def task_scheduled(self, task: trio.lowlevel.Task) -> None:
        driver, known = self.driver, self._tasks.get(task)
        if driver is None or task is self._own_task:
            return
        if driver.is_inside() or (known is not None and known.is_own):
            self._runner.withhold(task)
            known = known or self._adopt(driver, task, is_own=False)
            is_checkpoint = self._stepping is not None and self._stepping[0] is known
            event = driver.schedule.make_step(known, int, is_checkpoint)
            event.rank = known.number  # Trio walks the tasks of a cancelled scope as a set.
            event.hand_back = lambda seconds: self._runner.release(task)
            driver.schedule.post(event)

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        if self.driver and self._stepping and self._stepping[0].real is task:
            self.driver.begin_step(*self._stepping)

    def task_exited(self, task: trio.lowlevel.Task) -> None:
        if (known := self._tasks.pop(task, None)) is not None and self.driver:
            self.driver.tasks.remove(known)

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        if self.driver and self._stepping and self._stepping[0].real is task:
            (known, event), self._stepping = self._stepping, None
            if task in self._tasks:
                self.driver.tasks.after_step(known, event)
            self.driver.end_step(event)

    # What trio asks first.

    def time(self) -> float | None:
        driver = self.inside()
        return None if driver is None else self.time_of(driver)

    def add_deadline(self, when: float, scope: trio.CancelScope, expire: Action) -> bool:
        if (driver := self.inside()) is None:
            return False
        event = self._deadlines[scope] = driver.schedule.make(TIMER, expire)
        event.hand_back = lambda seconds: setattr(scope, "deadline", self.real_time() + seconds)
        self.post_deadline(driver, when, event)
        return True

    def remove_deadline(self, scope: trio.CancelScope) -> bool:
        if (event := self._deadlines.pop(scope, None)) is not None:
            event.turn_off()
        return event is not None

    def call_soon(self, action: Action) -> bool:
        if self.driver is not None and self.driver.is_inside():
            self._post(action)
            return True
        self.has_mail = True
        if is_tests := self.is_tests_thread():
            self._runner.really_call_soon(partial(self._post, action))
        return is_tests

    def _post(self, action: Action) -> None:
        if (driver := self.driver) is None:
            action()
            return
        event = driver.schedule.make(CALLBACK, action)
        if not event.actor.is_own:
            event.hand_back = lambda seconds: self._runner.really_call_soon(action)
        driver.schedule.post(event)

    def start_thread(self, body: Action) -> bool:
        if (driver := self.inside()) is not None:
            driver.threads.start("a thread", body)
        return driver is not None
