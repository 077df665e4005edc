"""What is common to taking over an asyncio loop and a run of trio.

The test runs on the loop that awaits `explore`, so that it can use whatever is already tied to that
loop. What it sets off goes to the schedule, and all else goes on as usual, in real time.
"""

import contextvars
import math
import threading
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from weakref import WeakSet

from ..queues.loops import wakers
from ..queues.loops.wakers import Dependent, Waker
from ..queues.timeline.critical_section import Action, after_unlock
from ..support.internals.patching import replace
from .driver import Driver, Loop
from .events import Event
from .schedule import NEVER, RESOLUTION

seed_of_context: contextvars.ContextVar[object] = contextvars.ContextVar("timelane_seed")
"""Marks the tasks and callbacks of a seed with that seed's `LoopHost.mark`."""


class LoopHost(Loop):
    def __init__(self, undo: ExitStack, waker: "ScheduledWaker") -> None:
        """The loop is given back when `undo` closes."""
        self.driver: Driver | None = None
        self.mark = object()
        self._start = 0.0
        self._thread = threading.get_ident()
        self._other_threads = WeakSet(threading.enumerate())
        self.has_mail, self._waker, waker.host = False, waker, self
        replace(undo, wakers.this_thread, "waker", waker)

    def begin_seed(self, driver: Driver, start_of: Callable[[float], float]) -> None:
        self.driver, self.mark, self._start = driver, object(), start_of(self.real_time())

    def end_seed(self) -> None:
        self.driver = None

    def inside(self, context: contextvars.Context | None = None) -> Driver | None:
        """The seed's driver, if the caller or `context` belongs to the test.

        A callback of a real socket runs in no event, but has the context of whoever opened it.
        """
        driver = self.driver
        if driver is None or driver.schedule.here.event is not None:
            return driver
        return driver if self.is_marked(context) and threading.get_ident() == self._thread else None

    def is_tests_thread(self) -> bool:
        """Whether this is a real thread that began after `explore` did, during a seed."""
        return self.driver is not None and threading.current_thread() not in self._other_threads

    def is_marked(self, context: contextvars.Context | None) -> bool:
        mark = seed_of_context.get(None) if context is None else context.get(seed_of_context)
        return mark is self.mark

    def time_of(self, driver: Driver) -> float:
        return self._start + driver.schedule.now

    def post_deadline(self, driver: Driver, when: float, event: Event) -> None:
        """`when` is on the loop's clock."""
        seconds = when - self.time_of(driver)
        if 0 < seconds < NEVER:
            # Whole nanoseconds leave out the rounding, which depends on where the clock began.
            seconds = max(math.ceil(seconds * 1e9 - 0.1) / 1e9, RESOLUTION, math.ulp(when))
        driver.schedule.post_after(seconds, event)

    def is_wake_due(self) -> bool:
        return self._waker.has_posts()

    def real_time(self) -> float:
        raise NotImplementedError

    def spawn(self, main: Callable[[], Awaitable[None]], context: contextvars.Context) -> None:
        """In an event: start the test's task."""
        raise NotImplementedError

    def has_real_timer_within(self, seconds: float) -> bool:
        raise NotImplementedError

    def collect_errors(self, driver: Driver) -> None:
        """Add to the driver's `errors` those of tasks that nobody has retrieved."""


class ScheduledWaker(Waker):
    """Goes before a loop's own kind of waker, and takes out what follows the real clock."""

    host: LoopHost

    def post(self, action: Action) -> None:
        if self.host.inside() is None:
            super().post(action)
        else:
            after_unlock(partial(self.call_soon, action))

    def add_dependent(self, dependent: Dependent) -> None:
        if self.host.inside() is None:
            super().add_dependent(dependent)
        else:  # The driver checks them when the loop is blocked, so there is no patrol.
            self._dependents[dependent] = None

    def start_thread(self, name: str, work: Action) -> None:
        if (driver := self.host.inside()) is None:
            super().start_thread(name, work)
        else:
            driver.threads.start(f"tl.{name}", partial(contextvars.copy_context().run, work))


def thread_label(function: object) -> str:
    """For a call on a thread. `asyncio.to_thread` wraps it in a context's `run`."""
    while isinstance(function, partial):
        is_wrapper = isinstance(getattr(function.func, "__self__", None), contextvars.Context)
        function = function.args[0] if is_wrapper else function.func
    return f"thread {getattr(function, '__name__', type(function).__name__)}"
