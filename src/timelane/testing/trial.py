"""One run of a test, under one schedule, from its start until nothing of it is left.

A run has phases, such as a fixture's set-up and the test itself. One task performs them all, and
the schedule stands still between them.
"""

import asyncio
import contextvars
import gc
import unittest
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio

from ..errors import ExecutionError
from ..queues.loops import blocking
from ..queues.loops.timers import virtual_clocks
from ..queues.registry import shut
from ..queues.timeline.critical_section import after_fork, run_locked
from ..runtime.devices import substitute_default
from .clocks import Clocks
from .deadlock import Deadlock, Livelock, describe_waits
from .driver import Driver, ExploreOptions, Halt
from .events import Event
from .host import LoopHost, seed_of_context
from .modules import ModuleSubstitutes
from .seed_device import SeedDevice
from .strategies import Decision, FixedDecisions, random_strategy
from .tasks import SimTask
from .threads import SharedThreadPool

Phase = Callable[[], Awaitable[object]]

LAST_STEPS = 100
"""What is ready when the test returns may take so many steps, before it is cancelled."""
CANCELLATIONS = 5
"""A task that outlasts this many is killed."""
STEPS_TO_END = 1000
"""After each, the time for tasks to end, beside some for each of them."""
REAL_TIMER_SECONDS = 1.0
"""A real timer that is further off is taken for a guard around the test, and not for part of it."""


class Unretrieved(ExecutionError):
    """A task, a future or a callback failed, and nobody asked for its exception."""


class Unstoppable(ExecutionError):
    """A task that the test left behind goes on although it is cancelled."""


@dataclass(frozen=True)
class Takeover:
    """What is in place while a loop is taken over, for one run or for many."""

    device_options: Mapping[str, Any]
    host: LoopHost
    clocks: Clocks
    substitutes: ModuleSubstitutes
    workers: SharedThreadPool


@dataclass(frozen=True)
class TrialPlan:
    seed: int
    options: ExploreOptions
    decisions: Sequence[Decision] | None = None
    """Those to repeat. Without them, the seed decides."""
    is_wary: bool = False
    """Whether to wait for something real even where none is seen at work."""
    real_clock_log: dict[str, str] | None = None
    """If given, it gets the clocks that the test read beyond the reach of virtual time."""


@dataclass(frozen=True)
class Failure:
    error: BaseException
    """What went wrong first."""
    raised: BaseException
    """What has the traceback to show."""
    others: Sequence[BaseException]
    """Errors that nobody had retrieved by then."""
    decisions: list[Decision]
    history: Sequence[Event]
    steps: int
    last_progress: int
    """The last step of the tasks that have been waiting for half of the run."""
    fingerprint: int
    influences: list[str] | None
    """None unless something real took part. Then, as much of that as has a name."""
    may_be_hasty: bool
    """Whether the run might have passed, had it waited longer for something real."""


_in_child: list[Callable[[], object]] = []
"""What a process that is forked during a seed does, to get real time and its collector back."""
after_fork(lambda: [each() for each in _in_child])


def begin_trial(undo: ExitStack, takeover: Takeover, plan: TrialPlan) -> "Trial":
    """Call `run` for each phase and then `finish`, before `undo` closes."""
    undo.callback(_in_child.clear)
    if gc.isenabled():
        gc.collect(1)  # Or an earlier seed's garbage would be blamed on this one.
        gc.disable()
        undo.callback(gc.enable)
        _in_child.append(gc.enable)
    return Trial(undo, takeover, plan)


class Trial:
    def __init__(self, undo: ExitStack, takeover: Takeover, plan: TrialPlan) -> None:
        self.failure: Failure | None = None
        self._takeover, self._options, host = takeover, plan.options, takeover.host
        self._phases: deque[tuple[Phase, str]] = deque()
        self._has_phase: anyio.Event | None = None
        """What the test's task waits for between phases."""
        self._raised: BaseException | None = None
        self._history: list[Event] = []
        """Up to the step in which the test raised."""
        self._has_begun = self._has_returned = self._is_last = self._is_over = False

        seed, decisions = plan.seed, plan.decisions
        strategy = random_strategy(seed) if decisions is None else FixedDecisions(decisions)
        self._driver = driver = Driver(
            host, takeover.workers, plan.options, seed, strategy, plan.is_wary, self._give_up
        )
        self.device = device = SeedDevice(driver, seed, **takeover.device_options)
        self._failure_rate = device.failure_injector.failure_rate
        driver.external_activity.own_device_state = device.device_state

        takeover.clocks.begin_seed()
        host.begin_seed(driver, takeover.clocks.start_of)
        takeover.substitutes.use(device)
        virtual_clocks.append(driver.take_timer)
        blocking.helpers[id(driver)] = weakref.ref(driver)
        undo.callback(self._close)
        _in_child.append(self._detach)
        if plan.real_clock_log is not None:
            takeover.clocks.log_real_reads(undo, plan.real_clock_log)

    def _detach(self) -> None:
        blocking.helpers.pop(id(self._driver), None)
        virtual_clocks.clear()
        self._takeover.substitutes.use(None)
        self._takeover.host.end_seed()

    def _close(self) -> None:
        self._detach()
        self._takeover.clocks.end_seed(self._driver.schedule.now)
        self.device.end_seed()
        self._driver.close()

    async def run(self, phase: Phase, fixture_step: str = "", is_last: bool = False) -> None:
        """Raises only what is no failure, such as a skip. `fixture_step` names a phase that is not
        the test itself, and so gets no faults.

        After a deadlock or an interruption this returns at once, and the phase runs in `finish`.
        """
        driver = self._driver
        self._phases.append((phase, fixture_step))
        if self._is_over:
            return
        driver.tasks.cancel_rate = 0 if fixture_step else self._options.cancel_rate
        self.device.failure_injector.failure_rate = 0 if fixture_step else self._failure_rate
        self._is_last, self._has_returned = is_last, False
        self._resume()
        try:
            await self._run_until(lambda: self._has_returned)
        except BaseException:  # Such as Ctrl-C.
            self._is_over = True
            raise
        driver.is_paused = True
        if (raised := self._raised) is not None and not is_failure(raised):
            self._raised = None
            raise raised
        self.failure = self.failure or self.find_failure()

    def _resume(self) -> None:
        host, schedule = self._takeover.host, self._driver.schedule
        self._driver.is_paused = False
        if not self._has_begun:
            self._has_begun, context = True, contextvars.copy_context()
            context.run(seed_of_context.set, host.mark)
            context.run(substitute_default.set, self.device)
            schedule.act(lambda: host.spawn(self._main, context))
        elif self._has_phase is not None:
            self._takeover.clocks.catch_up(schedule.now)
            schedule.act(self._has_phase.set)

    async def finish(self) -> None:
        driver, operations = self._driver, self.device.device_state.operations
        self._is_last = True
        self._resume()
        try:
            if self._has_returned and self.failure is None:
                await driver.run_while_ready(LAST_STEPS)
                # Tasks go before the device does, or they would fail for no fault of their own.
                await self._end_tasks(lambda task: not task.is_runtimes)
                await self._run_until(
                    lambda: not run_locked(lambda: any(op.is_active() for op in operations))
                )
                self.failure = self.find_failure()
        finally:
            with anyio.CancelScope(shield=True):
                await self._end_all()
        self.failure = self.failure or self.find_failure(is_final=True)

    async def _main(self) -> None:
        while self._phases or not self._is_last:
            if self._phases:
                await self._perform(*self._phases.popleft())
                continue
            self._has_phase = anyio.Event()
            with anyio.CancelScope(shield=True), suppress(asyncio.CancelledError):
                await self._has_phase.wait()

    async def _perform(self, phase: Phase, fixture_step: str) -> None:
        __tracebackhide__ = True
        schedule = self._driver.schedule
        try:
            await phase()
        except BaseException as error:
            # To await a task that `cancel_rate` has cancelled is no fault of the program's.
            is_asked_for = (
                self._driver.tasks.has_cancelled and type(error) is asyncio.CancelledError
            )
            if not self._is_over and not is_asked_for:
                self._raised, self._history = error, schedule.history()
        schedule.cause().label = f"ends {fixture_step}".rstrip()
        self._has_returned = True

    async def _run_until(self, is_done: Callable[[], bool]) -> None:
        steps = self._options.max_steps
        halt = await self._driver.run_until(lambda: self._is_over or is_done(), steps)
        if halt is not Halt.DONE:
            self._give_up(halt)

    def _give_up(self, halt: Halt) -> ExecutionError:
        driver, steps = self._driver, self._options.max_steps
        if halt is Halt.STUCK:
            kind: type[ExecutionError] = Deadlock
            lines = ["every task is waiting, and nothing is left to wake one"]
            lines += driver.tasks.describe()
        else:
            kind = Livelock
            lines = [
                f"the test has not ended after max_steps={steps} steps and "
                f"{driver.schedule.now:.6g} virtual seconds. That is a livelock, or a deadlock "
                "beside a task that keeps going, unless the test is just long"
            ]
            lines += driver.tasks.describe(moving_since=driver.schedule.steps - steps // 2)
        lines += [f"{job.label} was blocked" for job in driver.threads.jobs if job.thread]
        error = kind(describe_waits(lines, self.device.device_state))
        if not self._is_over:
            self.device.problems.append(error)
        self._is_over = True
        return error

    async def _end_all(self) -> None:
        driver, device_state = self._driver, self.device.device_state
        self._is_over = True
        driver.tasks.cancel_rate = 0
        driver.autojump.begin_ending()
        driver.schedule.act(partial(_stop, list(driver.tasks.alive), by_force=False))
        driver.schedule.act(lambda: run_locked(shut, device_state, "the seed is over"))
        await self._end_tasks(lambda task: True, are_cancelled=True)
        await driver.run_while_ready(LAST_STEPS)
        await driver.run_until(lambda: not driver.threads.jobs, STEPS_TO_END)
        driver.collect_garbage()  # That may start tasks, to close async generators.
        await driver.run_while_ready(LAST_STEPS)
        await self._end_tasks(lambda task: True)

    async def _end_tasks(
        self, which: Callable[[SimTask], bool], are_cancelled: bool = False
    ) -> None:
        driver = self._driver

        def have_ended() -> bool:
            return not any(map(which, driver.tasks.alive))

        attempt = 0
        while (left := list(filter(which, driver.tasks.alive))) and attempt < 4 * CANCELLATIONS:
            if attempt == CANCELLATIONS and not self.device.problems:
                lines = ["the test is over, but these tasks go on though they were cancelled"]
                lines += driver.tasks.describe()
                self.device.problems.append(Unstoppable("\n".join(lines)))
            if attempt or not are_cancelled:
                driver.schedule.act(partial(_stop, left, by_force=attempt >= CANCELLATIONS))
            await driver.run_until(have_ended, STEPS_TO_END + 20 * len(left))
            attempt += 1

    def find_failure(
        self, raised: BaseException | None = None, is_final: bool = False
    ) -> Failure | None:
        """`raised` is an error that the test's runner met outside the phases.

        Until `is_final`, the test may yet retrieve the errors of its tasks.
        """
        driver, host, raised = self._driver, self._takeover.host, raised or self._raised
        if not (is_final or raised is not None or self.device.problems):
            return None
        if self._options.catches_unretrieved:
            host.collect_errors(driver)
        lost = [
            _unretrieved(source, error)
            for source, error in driver.errors
            if not isinstance(error, asyncio.CancelledError)
        ]
        errors = [*self.device.problems, *([] if raised is None else [raised]), *lost]
        if not errors:
            return None
        first, schedule, autojump = errors[0], driver.schedule, driver.autojump
        last_steps = [task.last_step for task in driver.tasks.alive]
        return Failure(
            error=first,
            raised=raised or first,
            others=[each for each in lost if each is not first],
            decisions=schedule.decisions,
            history=self._history or schedule.history(),
            steps=schedule.steps,
            last_progress=max(last for last in (0, *last_steps) if last <= schedule.steps // 2),
            fingerprint=schedule.fingerprint,
            influences=list(autojump.seen) if schedule.intrusions else None,
            may_be_hasty=autojump.has_guessed and self._has_external_activity(),
        )

    def _has_external_activity(self) -> bool:
        driver = self._driver
        return (
            bool(driver.autojump.seen or driver.tasks.does_io or driver.schedule.intrusions)
            or driver.external_activity.has_bystanders()
            or self._takeover.host.has_real_timer_within(REAL_TIMER_SECONDS)
        )


def _stop(tasks: list[SimTask], by_force: bool) -> None:
    for task in tasks:
        if by_force:
            task.kill()
        else:
            task.cancel()


def is_failure(error: BaseException) -> bool:
    """Ctrl-C, a skip and `pytest.exit` are not. `pytest.fail` is, though it is no `Exception`."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_failure, error.exceptions))
    kind = type(error).__name__
    if isinstance(error, unittest.SkipTest) or kind == "Exit":
        return False
    return isinstance(error, Exception | asyncio.CancelledError) or kind == "Failed"


def _unretrieved(source: str, error: BaseException) -> Unretrieved:
    lost = Unretrieved(f"{source} failed with {error!r}, and that was never retrieved")
    lost.__cause__ = error
    return lost
