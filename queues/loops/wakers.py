"""One waker for each event loop, through which any thread gets something run on that loop."""

import contextlib
import contextvars
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, Protocol

from ...errors import Overloaded
from ..timeline.critical_section import (
    Action,
    after_fork,
    after_unlock,
    requires_lock,
    run_locked,
    schedule,
)
from .timers import Timer, is_set

Outcome = Callable[[Any, BaseException | None], object]

PATROL_SECONDS = 0.05
"""How often a loop that work depends on is looked at. A loop tells nobody that it has stopped."""
STALL_SECONDS = 1.0
"""A loop that has left work untouched for this long may be waiting for another thread."""
RING_AGAIN_SECONDS = 0.05
"""Ctrl-C inside a loop's own code can lose a callback, so a ring is not trusted for ever."""


class Sleeper(Protocol):
    """One suspension of a task, or one blocking wait of a thread."""

    def wake(self, error: BaseException | None = None) -> None:
        """End the sleep. Call under the lock, from any thread, any number of times."""

    def sleep(self, timeout: float | None) -> Any:
        """Until woken or until `timeout` has passed. A task awaits what this returns."""


class Dependent(Protocol):
    """Work that waits for an event loop to do something."""

    def check_loop(self, waker: "Waker") -> None:
        """Do without the loop, or fail, if it is not coming. Is called now and then, locked."""


class _PerThread(threading.local):
    waker: "Waker | None" = None
    postpone: Callable[[Action], None] | None = None
    """Set by a lane, which may know a better moment than now to wake a loop."""


this_thread = _PerThread()
_process = [object()]
"""Holds a token that a forked child replaces."""


def _disown_loops() -> None:
    _process[0], this_thread.waker, this_thread.postpone = object(), None, None


after_fork(_disown_loops)


class Waker:
    """Runs actions on one loop, waking it once for all that were posted since it last ran."""

    def __init__(self, key: object) -> None:
        self.key = key
        self.closed = False
        self.blocked_in: Callable[[], object] | None = None
        """While the loop's thread is in a blocking wait: what ends that wait if it never could."""
        self._process = _process[0]
        self._actions: deque[Action] = deque()
        self._ring_after = 0.0
        self._gathered: dict[Action, None] | None = None
        self._dependents: dict[Dependent, None] = {}
        self._patrol: Timer | None = None

    @requires_lock
    def post(self, action: Action) -> None:
        """Run `action` on the loop. If the loop has ended, it runs elsewhere with `closed` set."""
        if (now := monotonic()) > self._ring_after:
            if (postpone := this_thread.postpone) is None:
                after_unlock(self._ring)
            else:
                postpone(self._ring)
            self._ring_after = now + RING_AGAIN_SECONDS
        self._actions.append(action)

    def has_posts(self) -> bool:
        return bool(self._actions)

    @requires_lock
    def gather(self, action: Action) -> bool:
        """If the loop is resuming several tasks, schedule `action` once all have had their turn.

        That is how calls which one wake-up sets off reach the lanes together, to run in lock-step.
        """
        if self._gathered is None:
            return False
        self._gathered[action] = None
        return True

    @requires_lock
    def stop_gathering(self) -> None:
        for action in self._gathered or ():
            schedule(action)
        self._gathered = None

    @requires_lock
    def add_dependent(self, dependent: Dependent) -> None:
        """Have `dependent` checked until it is removed. Raises `Overloaded` if it cannot be."""
        if not is_set(self._patrol):
            self._patrol = Timer(PATROL_SECONDS, self._go_on_patrol)
        self._dependents[dependent] = None

    @requires_lock
    def remove_dependent(self, dependent: Dependent) -> None:
        self._dependents.pop(dependent, None)

    @requires_lock
    def check_dependents(self) -> None:
        for dependent in tuple(self._dependents):
            dependent.check_loop(self)

    @requires_lock
    def _go_on_patrol(self) -> None:
        if self._dependents:
            with contextlib.suppress(Overloaded):  # Only at exit: this is the timers' own thread.
                self._patrol = Timer(PATROL_SECONDS, self._go_on_patrol)
            if self.blocked_in is not None:
                self.blocked_in()
            self.check_dependents()

    def is_held_up(self) -> bool:
        """Whether the loop is stopped, or its thread is in a blocking wait."""
        return self.blocked_in is not None or not self.is_running()

    @requires_lock
    def _begin_batch(self) -> int:
        self._ring_after = 0.0
        count = len(self._actions)
        if count > 1 and self._gathered is None and not self.closed:
            self._gathered = {}
        return count

    def _ring(self) -> None:
        # A loop of the parent process may have locks that no thread here will release.
        if self._process is _process[0]:
            try:
                self.call_soon(self._drain)
            except RuntimeError:
                self.closed = True
                self._drain()

    def _drain(self) -> None:
        actions = self._actions
        try:
            # Only those already there: an action that posts itself again must let the loop turn.
            for _ in range(run_locked(self._begin_batch)):
                try:
                    action = actions.popleft()
                except IndexError:
                    break
                action()
        except BaseException:  # Ctrl-C in one task must not strand the others.
            self._ring()
            raise
        finally:
            if self._gathered is not None:
                self.after_tasks(lambda: run_locked(self.stop_gathering))

    def start_thread(self, name: str, work: Action) -> None:
        """Do `work` for a task of this loop, on a new thread. `explore` schedules that itself."""
        threading.Thread(None, contextvars.copy_context().run, f"timelane-{name}", [work]).start()

    # The rest depends on the kind of loop.

    def call_soon(self, action: Action) -> None:
        """From any thread. Raises `RuntimeError` if the loop has ended."""
        raise NotImplementedError

    def after_tasks(self, action: Action) -> None:
        """Run `action` once the tasks that were just resumed have had their turn."""
        action()

    def is_running(self) -> bool:
        return not self.closed

    def has_ended(self) -> bool:
        return self.closed

    def sleeper(self) -> Sleeper:
        raise NotImplementedError

    def checkpoint(self) -> Awaitable[object]:
        """Let other tasks have a turn, and raise if this one has been cancelled."""
        raise NotImplementedError

    def postpone_cancellation(self, error: BaseException) -> bool:
        """If `error` cancels this task, have the task's next wait raise it, and return True."""
        raise NotImplementedError

    def is_cancellation_due(self) -> bool:
        """Whether this task has a postponed cancellation, which a checkpoint would raise."""
        raise NotImplementedError

    async def pause_until(self, is_over: Callable[[], bool], interval: float) -> None:
        """Poll `is_over`. A cancellation takes effect only afterwards."""
        raise NotImplementedError

    def task_name(self) -> str:
        raise NotImplementedError

    def spawn(
        self, start: Callable[[], Awaitable[Any]], context: contextvars.Context, done: Outcome
    ) -> Action:
        """Start a task that reports to `done`, and return what cancels it. Call on the loop."""
        raise NotImplementedError
