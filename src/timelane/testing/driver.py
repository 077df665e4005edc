"""Runs the events of a schedule: on the loop, or beside it while its thread is blocked."""

import enum
import gc
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import sleep
from typing import Protocol

from ..queues.loops import blocking
from ..queues.loops.blocking import ThreadSleeper
from ..queues.loops.current import running_waker
from ..queues.loops.timers import Timer
from ..queues.timeline.critical_section import Action, run_locked
from ..support.platform.threads import is_asleep
from .autojump import Autojump
from .events import ALARM, Event
from .external_activity import ExternalActivity
from .schedule import Schedule
from .strategies import Strategy
from .tasks import SimTask, SimTasks
from .threads import SharedThreadPool, SimThreads

STEPS_PER_TURN = 100
"""Then the real loop has a turn, for its sockets and for the tasks that are not the test's."""
MAX_OVERTIME = 1000
"""Or after this many more, if the loop never runs out of callbacks."""
STEPS_PER_COLLECTION = 5000


@dataclass(frozen=True)
class ExploreOptions:
    delay_rate: float
    cancel_rate: float
    max_steps: int
    patience: float
    catches_unretrieved: bool = True
    """Otherwise the loop deals with an error that nobody retrieves, as it usually does."""


class Halt(enum.Enum):
    DONE = enum.auto()
    STUCK = enum.auto()
    OUT_OF_STEPS = enum.auto()


class Loop(Protocol):
    """What the driver needs of the real event loop."""

    has_batches: bool
    """Whether the tasks that become ready in one turn may run in any order in the next."""
    has_mail: bool
    """Whether another thread has sent it a callback since the last `wait`."""

    async def run(self, events: Iterator[Event]) -> None:
        """Perform these, and give the real loop a turn."""

    async def wait(self, seconds: float) -> None:
        """Let the real loop run for that long, or until `ring`. Even for 0, it polls once."""

    def is_wake_due(self) -> bool:
        """Whether real work of a device has ended, and the loop has yet to hear of it."""

    def ring(self) -> None:
        """From any thread."""

    def idle_waiters(self, gap: float) -> Action | None:
        """What wakes the tasks that wait for a lull, if one of `gap` seconds will do for any."""


class Driver:
    def __init__(
        self,
        loop: Loop,
        workers: SharedThreadPool,
        options: ExploreOptions,
        seed: int,
        strategy: Strategy,
        is_wary: bool,
        give_up: Callable[[Halt], BaseException],
    ) -> None:
        """`give_up` gives the error for a blocking wait that will not end."""
        self.seed, self.options = seed, options
        self.schedule = schedule = Schedule(strategy, options.delay_rate, loop.has_batches)
        self.tasks = tasks = SimTasks(schedule, options.cancel_rate)
        self.threads = SimThreads(schedule, workers, self.start_deputy)
        self.external_activity = ExternalActivity(self.threads, loop.is_wake_due)
        self.autojump = Autojump(
            schedule, self.external_activity, lambda: tasks.does_io, options.patience, is_wary
        )
        self.before_choice: Callable[[bool], object] = bool
        """Is told whether the loop is blocked."""
        self.errors: list[tuple[str, BaseException]] = []
        """Those that nobody retrieved, each with what raised it."""
        self.is_idle = False
        self.is_paused = False
        """Set between the phases of a test, when plain fixtures run on the loop's thread."""
        self._loop, self._give_up = loop, give_up
        self._loop_thread = threading.current_thread()
        self._in_loop_event: Event | None = None
        self._suspect: Event | None = None
        self._workers = workers
        self._deputy_lock = threading.RLock()
        self._collected_at = 0
        schedule.ring = loop.ring

    def is_inside(self) -> bool:
        """Whether the code that calls this is running in an event."""
        return self.schedule.here.event is not None

    def close(self) -> None:
        self.schedule.ring = int
        self._workers.keep_calling(None)
        self.threads.close()
        self.schedule.close()

    # On the loop.

    async def run_until(
        self, is_done: Callable[[], bool], steps: int, may_jump: bool = True
    ) -> Halt:
        schedule = self.schedule
        last = schedule.steps + steps
        while not is_done():
            if schedule.steps >= last:
                return Halt.OUT_OF_STEPS
            self.is_idle = False
            turn = 1 if self.tasks.does_io else min(last - schedule.steps, STEPS_PER_TURN)
            await self._loop.run(self.events(turn, is_done, may_jump))
            if schedule.steps - self._collected_at > STEPS_PER_COLLECTION:
                self.collect_garbage()
            if self.is_idle and not is_done() and not await self._pass_time():
                return Halt.STUCK
        return Halt.DONE

    def events(
        self, count: int, is_done: Callable[[], bool] = bool, may_jump: bool = False
    ) -> Iterator[Event]:
        """The next `count`, and then those that must come before the real loop polls its sockets.

        Otherwise a reader could be called again, before the callback that removes it.
        """
        schedule = self.schedule
        for number in range(count + MAX_OVERTIME):
            if number >= count or is_done():
                schedule.collect()
                if not schedule.is_loop_busy:
                    return
            if (event := self._take(False)) is not None:
                yield event
            elif may_jump and self._is_alone() and self.autojump.jump():
                self.is_idle = False
            else:
                return

    def _is_alone(self) -> bool:
        """Whether time can pass without the real loop being asked for news."""
        if self._has_news() or self._loop.idle_waiters(math.inf) or not self.autojump.is_quiet():
            return False
        return not self._loop.has_mail  # Last, since a thread sends it before it goes idle.

    async def run_while_ready(self, steps: int) -> None:
        """Let no time pass."""
        self.is_idle = not (self.schedule.has_events or self.threads.jobs)
        await self.run_until(lambda: self.is_idle, steps, may_jump=False)

    def collect_garbage(self) -> None:
        """The collector is off during a seed, so finalizers run at the same points each time."""
        self._collected_at = self.schedule.steps
        self.schedule.act(lambda: gc.collect(0))

    async def _pass_time(self) -> bool:
        schedule = self.schedule
        if schedule.has_events or self.threads.has_news:
            return True
        steps, gap = schedule.steps, schedule.until_next()
        wake_idle_waiters = self._loop.idle_waiters(gap)
        for seconds in (0,) if wake_idle_waiters else self.autojump.waits():
            self._loop.has_mail = False
            await self._loop.wait(seconds)
            if schedule.steps > steps or self._has_news():
                self.autojump.hear()
                return True
        if wake_idle_waiters is None:
            return self.autojump.jump()
        schedule.act(wake_idle_waiters)
        return True

    def _has_news(self) -> bool:
        return self.schedule.has_news or self.threads.has_news

    def _take(self, is_loop_blocked: bool) -> Event | None:
        schedule = self.schedule
        if self.threads.jobs:
            schedule.act(self.threads.review)
        schedule.collect()
        self.before_choice(is_loop_blocked)
        if (event := schedule.take(is_loop_blocked)) is None:
            self.is_idle = not is_loop_blocked
        else:
            self.is_idle = False
            self.autojump.count_step()
        return event

    def perform(self, event: Event) -> None:
        if not event.needs_loop:
            self.schedule.perform(event)
            return
        self._in_loop_event = event
        try:
            self.schedule.perform(event)
        finally:
            self._leave_loop_event()

    def begin_step(self, task: SimTask, event: Event) -> None:
        """With `end_step`, for a loop that runs a task's step itself."""
        self.schedule.here.event = self._in_loop_event = event
        self.tasks.before_step(task, event)

    def end_step(self, event: Event) -> None:
        event.hand_back = self.schedule.here.event = None
        self._leave_loop_event()

    def _leave_loop_event(self) -> None:
        with self._deputy_lock:
            self._in_loop_event = None

    # Waits that block a thread.

    def take_timer(self, seconds: float, timer: Timer) -> bool:
        """Put one of the runtime's timers on the virtual clock, if the test has set it."""
        if not self.is_inside():
            return False
        event = self.schedule.make(ALARM, lambda: run_locked(timer.expire))
        event.label = f"a timeout of {seconds:g} s expires"
        event.is_off = lambda: timer.action is None
        event.hand_back = lambda left: run_locked(timer.start_real, left)
        self.schedule.post_after(seconds, event)
        return True

    def help(self, sleeper: ThreadSleeper | None) -> None:
        """Go on with the schedule while this thread waits for a fence."""
        if sleeper is None:
            return
        if not self.is_inside():
            if self.is_paused and threading.current_thread() is self._loop_thread:
                self.schedule.act(lambda: self.help(sleeper))
            return
        for ref in blocking.helpers.copy().values():
            if (other := ref()) is not None and other is not self:
                other.help(sleeper)
        self.block(lambda: sleeper.woken, sleeper.timeout)
        run_locked(sleeper.wake)

    def block(self, is_over: Callable[[], bool], timeout: float | None) -> None:
        """In an event: hold up this thread until `is_over`, or for `timeout` virtual seconds."""
        rings: list[None] = []
        alarm = self.schedule.make(ALARM, lambda: rings.append(None))
        if timeout is not None:
            self.schedule.post_after(timeout, alarm)
        try:
            if (job := self.threads.here.job) is not None:
                job.wait(lambda: bool(rings) or is_over())
            else:
                with self._deputy_lock:
                    self._run_beside_loop(lambda: bool(rings) or is_over())
        finally:
            alarm.turn_off()

    def _run_beside_loop(self, is_over: Callable[[], bool]) -> None:
        last = self.schedule.steps + self.options.max_steps
        while not is_over():
            if self.schedule.steps >= last:
                raise self._give_up(Halt.OUT_OF_STEPS)
            if (event := self._take(True)) is not None:
                self.schedule.perform(event)
                continue
            _release_dependents()
            if is_over() or self._has_news():
                continue
            for seconds in self.autojump.waits():
                sleep(seconds)
                if is_over() or self._has_news():
                    self.autojump.hear()
                    break
            else:
                if not self.autojump.jump():
                    raise self._give_up(Halt.STUCK)

    def start_deputy(self) -> None:
        """A task may block the loop's thread unseen, on a lock or by joining a thread, and what it
        waits for may need its turn. So a deputy goes on with all that needs no loop.
        """
        self._workers.keep_calling(self._watch)

    def _watch(self, seconds: float) -> None:
        """On the deputy's thread, `seconds` after the last time."""
        event, suspect, self._suspect = self._in_loop_event, self._suspect, None
        has_threads = self.threads.jobs or self.schedule.intrusions
        if event is not None and has_threads and is_asleep(self._loop_thread) is not False:
            self._suspect = event
            while event is suspect and self._deputise(event, seconds):
                seconds = 0

    def _deputise(self, blocked: Event, seconds: float) -> bool:
        """Let `seconds` pass and perform one event, if the loop is still in `blocked`."""
        if not self._deputy_lock.acquire(blocking=False):
            return False
        try:
            if self._in_loop_event is not blocked:
                return False
            self.schedule.advance(seconds)
            if (event := self._take(True)) is not None:
                self.schedule.intrusions += 1
                self.schedule.perform(event)
            return event is not None
        finally:
            self._deputy_lock.release()


def _release_dependents() -> None:
    """Work that waits for this thread's loop must do without it, or fail."""
    if (waker := running_waker()) is not None and waker.blocked_in is not None:
        run_locked(waker.blocked_in)
        run_locked(waker.check_dependents)
