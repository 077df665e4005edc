"""Runs the lanes of a `SimDevice` that is used without `explore`."""

import contextlib
import random
import threading
import weakref
from functools import partial

from ..errors import Cancelled, Overloaded
from ..queues.loops import blocking
from ..queues.loops.blocking import ThreadSleeper
from ..queues.loops.current import running_waker
from ..queues.loops.lanes import Task
from ..queues.loops.wakers import Waker
from ..queues.timeline.critical_section import after_unlock, run_locked
from .lanes import CostFunction, LaneWork, SimLanes

QUIET_TURNS = 4
"""Virtual time moves on only after this many turns of the loop in which nothing was submitted."""
MAX_TURNS = 64
BURST = 32


class StandaloneLanes(SimLanes):
    """Work runs on an event loop that uses the device, or on a thread that blocks on a fence."""

    def __init__(self, width: int, cost: CostFunction | None, seed: int) -> None:
        self._random = chance = random.Random(seed)
        # A long tail, so that now and then one op outlasts a whole chain of others.
        super().__init__(width, cost or (lambda name: chance.lognormvariate(0, 1.5)))
        self._now = 0.0
        self.activity = 0
        """Rises whenever anything happens on the device."""
        self._waker: Waker | None = None
        """The loop that was last asked for a turn."""
        self._wakers: list[Waker] = []
        self._posted = self._closed = False
        self._seen = self._quiet = self._turns = 0
        self._working = threading.local()
        self._sleepers: list[ThreadSleeper] = []
        blocking.helpers[id(self)] = weakref.ref(self)

    @property
    def has_work(self) -> bool:
        return bool(self.ready or self.running)

    def now(self) -> float:
        return self._now

    def submit(self, work: LaneWork) -> None:
        after_unlock(self._get_going)
        self.ready.append(work)

    def choose(self, candidates: list[LaneWork], free_lanes: int) -> LaneWork:
        return self._random.choice(candidates)

    def is_failure_due(self, rate: float) -> bool:
        return self._random.random() < rate

    def close(self) -> None:
        super().close()
        self._closed = True
        blocking.helpers.pop(id(self), None)
        after_unlock(self._run_all)

    def restart_after_fork(self) -> None:
        super().restart_after_fork()
        self._sleepers, self._wakers, self._waker, self._posted = [], [], None, False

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
        while self.start_next():
            pass
        if not self.running:
            return False
        first = min(self.running, key=lambda work: (work.end, self._random.random()))
        self._now = first.end
        taken.append(first.task)
        self.activity += 1
        return self.finish(first)
