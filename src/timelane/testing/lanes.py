"""Lanes without threads: a seeded choice among ready tasks, on a virtual clock."""

from __future__ import annotations

import contextlib
import random
import threading
import weakref
from collections.abc import Callable
from functools import partial

from ..errors import Cancelled, Overloaded
from ..queues.loops import blocking
from ..queues.loops.blocking import ThreadSleeper
from ..queues.loops.current import running_waker
from ..queues.loops.lanes import ANY_LANE, Task
from ..queues.loops.wakers import Waker
from ..queues.timeline.critical_section import after_unlock, run_locked

QUIET_TURNS = 4
"""Virtual time moves on only after this many turns of the loop in which nothing was submitted."""
MAX_TURNS = 64
BURST = 32


class SimLanes:
    """A task takes a lane for its cost in virtual time, and runs at the end of that.

    The tasks run on the event loop that uses the device, or on a thread that blocks on a fence.
    """

    def __init__(self, count: int, choices: random.Random, cost: Callable[[str], float]) -> None:
        self.now = 0.0
        self.activity = 0
        """Rises whenever anything happens on the device."""
        self._choices, self._cost = choices, cost
        self._every = (1 << count) - 1
        self._ready: list[tuple[int, int, str, Task]] = []
        self._running: list[tuple[float, float, int, Task]] = []
        self._waker: Waker | None = None
        """The loop that was last asked for a turn."""
        self._wakers: list[Waker] = []
        self._posted = self._closed = False
        self._seen = self._quiet = self._turns = 0
        self._working = threading.local()
        self._sleepers: list[ThreadSleeper] = []
        key, helpers = id(self), blocking.helpers
        helpers[key] = weakref.ref(self, lambda _: helpers.pop(key, None))

    @property
    def has_work(self) -> bool:
        return bool(self._ready or self._running)

    def put(self, task: Task, priority: int = 0, mask: int = ANY_LANE, name: str = "") -> None:
        after_unlock(self._get_going)
        self._ready.append((priority, mask, name, task))

    def close(self) -> list[threading.Thread]:
        self._closed = True
        blocking.helpers.pop(id(self), None)
        after_unlock(self._run_all)
        return []

    def restart_after_fork(self) -> None:
        self._ready, self._running, self._sleepers, self._wakers = [], [], [], []
        self._waker, self._posted = None, False

    def help(self, sleeper: ThreadSleeper | None) -> None:
        """Get the work going: on this thread until `sleeper` is woken, or else wherever it can."""
        if sleeper is None:
            self._get_going()
            return
        while not sleeper.woken and self._run_next():
            pass
        run_locked(self._add_sleeper, sleeper)

    def _add_sleeper(self, sleeper: ThreadSleeper) -> None:
        self._sleepers = [each for each in (*self._sleepers, sleeper) if not each.woken]
        after_unlock(self._get_going)

    def _get_going(self) -> None:
        if not run_locked(self._post_turn, running_waker()):
            self._run_all()

    def _post_turn(self, waker: Waker | None) -> bool:
        """Returns False if no loop will do the work, though somebody is waiting for it."""
        # Any loop that has used the device will do, as its tasks may be the ones that wait.
        self._wakers = [each for each in self._wakers if each.is_running()]
        if waker is not None and waker not in self._wakers:
            self._wakers.append(waker)
        able = (each for each in (waker, self._waker, *self._wakers) if each is not None)
        waker = next((each for each in able if not each.is_held_up()), None)
        if waker is None:
            return not self._closed and all(each.woken for each in self._sleepers)
        if self.has_work and (not self._posted or waker is not self._waker):
            waker.post(partial(self._turn, waker))
            self._waker, self._posted = waker, True
            with contextlib.suppress(Overloaded):
                waker.add_dependent(self)
        return True

    def check_loop(self, waker: Waker) -> None:
        if not self.has_work or waker.is_held_up():
            waker.remove_dependent(self)
        if self.has_work and not waker.is_running():
            after_unlock(self._get_going)

    def _run_all(self) -> None:
        """A task that makes more work leaves it to the loop that is already here."""
        if not getattr(self._working, "is_set", False):
            while self._run_next():
                pass

    def _turn(self, waker: Waker) -> None:
        self._posted = False
        if waker.closed:
            self._run_all()
            return
        self._quiet = self._quiet + 1 if self._seen == self.activity else 0
        self._turns += 1
        try:
            if self._quiet >= QUIET_TURNS or self._turns >= MAX_TURNS:
                self._posted, self._quiet, self._turns = True, 0, 0
                for _ in range(BURST):
                    if not self._run_next() or waker.has_posts():
                        break
        finally:
            self._posted, self._seen = False, self.activity
            self._get_going()

    def _run_next(self) -> bool:
        """Run the task that ends first, if there is one."""
        taken: list[Task] = []
        outer = getattr(self._working, "is_set", False)
        try:
            self._working.is_set = True
            if run_locked(self._take, taken):
                taken[0].run()
            self._working.is_set = outer
        except BaseException:
            self._working.is_set = outer
            for task in taken:
                run_locked(
                    task.abandon, Cancelled("the work was cancelled: its thread was interrupted")
                )
            raise
        return bool(taken)

    def _take(self, taken: list[Task]) -> bool:
        self._fill_lanes()
        if not self._running:
            return False
        first = min(self._running, key=lambda entry: entry[:3])
        self.now, task = first[0], first[3]
        taken.append(task)
        self._running.remove(first)
        self.activity += 1
        return task.claim()

    def _fill_lanes(self) -> None:
        ready, choices = self._ready, self._choices
        free = self._every - sum(entry[2] for entry in self._running)
        while free and ready:
            able = [at for at, entry in enumerate(ready) if entry[1] & free]
            if not able:
                return
            top = max(ready[at][0] for at in able)
            chosen = choices.choice([at for at in able if ready[at][0] == top])
            _, mask, name, task = ready[chosen]
            lane = mask & free & -(mask & free)
            free ^= lane
            entry = self.now + (self._cost(name) if name else 0.0), choices.random(), lane, task
            self._ready, self._running = (
                ready[:chosen] + ready[chosen + 1 :],
                [*self._running, entry],
            )
            ready = self._ready
