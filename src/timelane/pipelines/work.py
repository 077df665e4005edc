"""The ways in which a run is under way: on a lane, as a task, and waiting for a timer.

Each is made under the lock, reports under the lock, and is among the run's `work` in between.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from ..errors import Cancelled, Overloaded
from ..queues.loops.lanes import Lanes
from ..queues.loops.timers import Timer
from ..queues.loops.wakers import Outcome
from ..queues.timeline.critical_section import Action, run_locked, schedule
from .run import Run

FIRST_BACKOFF, LONGEST_BACKOFF = 0.01, 1.0


def too_slow(name: str, timeout: float) -> TimeoutError:
    return TimeoutError(f"{name} took longer than its timeout of {timeout:g} s")


class Crew:
    """Calls `body(argument)` on `lanes`, then `done(argument, result, error)` under the lock."""

    def __init__(
        self,
        run: Run,
        lanes: Lanes,
        name: str,
        body: Callable[[Any], Any],
        done: Callable[[Any, Any, BaseException | None], object],
    ) -> None:
        """A simulator gives each call a time by `name`, and none if that is empty."""
        self.run, self.body, self.done = run, body, done
        self.reporting: Job | None = None
        """The job that is in `done`, and so is free for more."""
        self._lanes, self._name = lanes, name

    def start(self, argument: Any) -> Job:
        """If the run stops before the call begins, there is neither a call nor a report."""
        job, self.reporting = self.reporting, None
        if job is None:
            job = Job(self)
            self.run.work[job] = None
            self._lanes.put(job, name=self._name)
        job.argument = argument
        return job


class Job:
    """A lane's turn at a crew's work. On a thread, it lasts for as long as one call leads to the
    next. A simulator gets to choose after each.
    """

    __slots__ = ("argument", "_crew", "_has_begun")

    def __init__(self, crew: Crew) -> None:
        self.argument: Any = None
        self._crew, self._has_begun = crew, False

    def claim(self) -> bool:
        self._has_begun = self in self._crew.run.work
        return self._has_begun

    def run(self) -> None:
        body, goes_on = self._crew.body, True
        while goes_on:
            try:
                result = body(self.argument)
            except BaseException as error:
                goes_on = run_locked(self._report, None, error)
            else:
                goes_on = run_locked(self._report, result, None)
                del result

    def _report(self, result: Any, error: BaseException | None) -> bool:
        crew = self._crew
        may_go_on = self._has_begun and not crew.run.is_simulated
        crew.reporting = self if may_go_on else None
        crew.done(self.argument, result, error)
        if may_go_on and crew.reporting is None:
            return True
        crew.reporting = None
        crew.run.retire(self)
        return False

    def abandon(self, error: BaseException) -> None:
        self._has_begun = False
        schedule(lambda: self in self._crew.run.work and self._report(None, error))

    def stop(self) -> None:
        if not self._has_begun:
            self._crew.run.retire(self)


def clean_up(run: Run, lanes: Lanes, action: Action) -> None:
    """Call `action` on a lane, in a run that has stopped. Nobody is left to hear of an error."""
    Crew(run, lanes, "", lambda _: action(), lambda *outcome: None).start(None)


class Delay:
    """Calls `action` after `seconds`, unless it is stopped first."""

    def __init__(self, run: Run, seconds: float, action: Action) -> None:
        self._run, self._action = run, action
        self._timer: Timer | None = None
        if not run.stopped:
            try:
                self._timer = Timer(seconds, self._expire)
                run.work[self] = None
            except Overloaded as error:
                schedule(partial(run.stop, error))

    def _expire(self) -> None:
        if self in self._run.work:
            self._run.retire(self)
            self._action()

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.clear()
        self._run.retire(self)


def retry(run: Run, failures: int, again: Action) -> None:
    """Call `again` at once after a first failure, and after ever longer pauses from then on."""
    if failures == 1:
        again()
    else:
        Delay(run, min(FIRST_BACKOFF * 2 ** min(failures - 2, 16), LONGEST_BACKOFF), again)


class LoopTask:
    """Awaits `start()` in a task on the run's event loop, which must have been started."""

    def __init__(
        self, run: Run, start: Callable[[], Awaitable[Any]], done: Outcome, outlasts: bool = False
    ) -> None:
        """One that `outlasts` the run goes on when that stops, until it is cancelled."""
        self._run, self._start, self._done, self._outlasts = run, start, done, outlasts
        self._waker = run.waker()
        self._cancel: Action | None = None
        self._deadline: Delay | None = None
        self._timeout: TimeoutError | None = None
        run.work[self] = None
        self._waker.post(self._begin)

    def limit(self, name: str, timeout: float | None) -> None:
        """Cancel the task and report a `TimeoutError` after `timeout`. None lifts the limit."""
        if self._deadline is not None:
            self._deadline.stop()
        if timeout is not None:
            self._deadline = Delay(self._run, timeout, partial(self._expire, name, timeout))

    def _expire(self, name: str, timeout: float) -> None:
        self._timeout = too_slow(name, timeout)
        self.cancel()

    def stop(self) -> None:
        if not self._outlasts:
            self.cancel()

    def cancel(self) -> None:
        self._waker.post(self._cancel_on_loop)

    def _begin(self) -> None:
        if (self._run.stopped and not self._outlasts) or self._waker.closed:
            self._report(None, Cancelled("the pipeline or its event loop has ended"))
        else:
            self._cancel = self._waker.spawn(self._start, self._run.context.copy(), self._report)

    def _cancel_on_loop(self) -> None:
        if self._cancel is not None and not self._waker.closed:
            self._cancel()

    def _report(self, result: Any, error: BaseException | None) -> None:
        run_locked(self._end, result, error)

    def _end(self, result: Any, error: BaseException | None) -> None:
        self.limit("", None)
        self._cancel = None
        self._done(result, self._timeout if self._timeout and type(error) is Cancelled else error)
        self._run.retire(self)
