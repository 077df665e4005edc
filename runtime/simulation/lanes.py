"""Lanes without threads: a seeded choice among ready tasks, on a virtual clock."""

from __future__ import annotations

import heapq
import random
import weakref
from collections.abc import Callable

from ...queues.loops import blocking
from ...queues.loops.blocking import ThreadSleeper
from ...queues.loops.lanes import ANY_LANE, Task
from ...queues.loops.wakers import Waker, running_waker
from ...queues.timeline.callbacks import LOCK, deliver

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
        self._free = (1 << count) - 1
        self._ready: list[tuple[int, int, str, Task]] = []
        self._running: list[tuple[float, float, int, Task]] = []
        self._waker: Waker | None = None
        self._posted = self._closed = False
        self._seen = self._quiet = self._turns = 0
        self._sleepers: list[ThreadSleeper] = []
        key, helpers = id(self), blocking.helpers
        helpers[key] = weakref.ref(self, lambda _: helpers.pop(key, None))

    @property
    def has_work(self) -> bool:
        return bool(self._ready or self._running)

    def put(self, task: Task, priority: int = 0, mask: int = ANY_LANE, name: str = "") -> None:
        with LOCK:
            self._ready.append((priority, mask, name, task))
        self.help(None)

    def close(self, patience: float = 0.0) -> None:
        self._closed = True
        blocking.helpers.pop(id(self), None)
        self._run_all()

    def help(self, sleeper: ThreadSleeper | None) -> None:
        """Get the work going: on this thread until `sleeper` is woken, or else wherever it can."""
        self._sleepers = [each for each in self._sleepers if not each.woken]
        if sleeper is not None:
            while not sleeper.woken and self._step():
                pass
            self._sleepers.append(sleeper)
            return
        waker = running_waker() or self._waker
        if waker is not None and waker.is_running() and not waker.blocked:
            if self.has_work and (not self._posted or waker is not self._waker):
                self._waker, self._posted = waker, True
                waker.post(self._turn)
        elif self._sleepers or self._closed:
            deliver((), self._run_all)

    def _run_all(self) -> None:
        while self._step():
            pass

    def _turn(self) -> None:
        waker, self._posted = self._waker, False
        assert waker is not None
        if waker.closed:
            self._run_all()
            return
        self._quiet = self._quiet + 1 if self._seen == self.activity else 0
        self._turns += 1
        if self._quiet >= QUIET_TURNS or self._turns >= MAX_TURNS:
            self._posted, self._quiet, self._turns = True, 0, 0
            for _ in range(BURST):
                if not self._step() or waker.has_mail():
                    break
            self._posted = False
        self._seen = self.activity
        self.help(None)

    def _step(self) -> bool:
        with LOCK:
            self._fill_lanes()
            if not self._running:
                return False
            self.now, _, lane, task = heapq.heappop(self._running)
            self._free |= lane
            self.activity += 1
        task()
        return True

    def _fill_lanes(self) -> None:
        ready, choices = self._ready, self._choices
        while self._free and ready:
            able = [at for at, entry in enumerate(ready) if entry[1] & self._free]
            if not able:
                return
            top = max(ready[at][0] for at in able)
            _, mask, name, task = ready.pop(choices.choice([a for a in able if ready[a][0] == top]))
            lane = mask & self._free & -(mask & self._free)
            self._free ^= lane
            end = self.now + (self._cost(name) if name else 0.0)
            heapq.heappush(self._running, (end, choices.random(), lane, task))
