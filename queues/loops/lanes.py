"""Threads that run Python tasks which are ready to run."""

import contextlib
import heapq
import itertools
import threading
import time
from collections.abc import Iterable
from functools import partial
from queue import SimpleQueue
from typing import Protocol

from ...errors import Overloaded
from ...support.platform.threads import start_thread
from ..timeline.critical_section import Action, after_unlock, requires_lock, run_locked
from . import blocking, wakers
from .timers import Timer, is_set

ANY_LANE = -1
HEAD_START = 1024
"""Each step of priority lets a task pass this many earlier ones, so none waits for ever."""
RETRY_SECONDS = 0.05
"""After the system has refused a thread, the time until one is asked for again."""


class Task(Protocol):
    def claim(self) -> bool:
        """Under the lock, as a lane takes it: whether it is still to run."""

    def run(self) -> None:
        """Without the lock. It must not raise."""

    def abandon(self, error: BaseException) -> None:
        """Under the lock: it will never run, or was interrupted."""


class Threads(Protocol):
    """Whatever has threads on a device's behalf. Call these under the lock."""

    def close(self) -> Iterable[threading.Thread]:
        """Let the threads end once their work has, and give them."""

    def restart_after_fork(self) -> None:
        """Forget the threads and their work, which a child process does not have."""


class Lanes(Threads, Protocol):
    """Where a device sends ready work."""

    @requires_lock
    def put(self, task: Task, priority: int = 0, mask: int = ANY_LANE, name: str = "") -> None:
        """"""


def rank_of(order: int, priority: int) -> int:
    """The place in line of the task that came at `order`."""
    return order - HEAD_START * max(min(priority, 64), -64)


def join_all(threads: Iterable[threading.Thread], patience: float) -> None:
    deadline = time.monotonic() + patience
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))


class _Lane:
    def __init__(self, bit: int) -> None:
        self.bit = bit
        self.bell: SimpleQueue[None] = SimpleQueue()
        self.ring = partial(self.bell.put, None)
        self.thread: threading.Thread | None = None


class ThreadLanes:
    """Up to `width` threads, started as they are needed. Sets of lanes are bit masks.

    Only one lane is roused at a time, and it rouses the next if it leaves work behind. So a burst
    of short tasks is drained by one thread, and tasks that block spread over many.
    """

    def __init__(self, width: int, name: str, elastic: bool = False) -> None:
        """An `elastic` set gains a lane for each that blocks on a fence, so nesting cannot hang."""
        self._width = width
        self._name = name
        self._elastic = elastic
        self._order = itertools.count()
        self._closed = False
        self.restart_after_fork()

    def restart_after_fork(self) -> None:
        self._ready: dict[int, list[tuple[int, int, Task]]] = {}
        """For each mask, a heap of tasks."""
        self._lanes: dict[int, _Lane] = {}
        self._busy = self._roused = self._blocked = 0
        self._postponed: list[Action] = []
        self._retry: Timer | None = None

    def put(self, task: Task, priority: int = 0, mask: int = ANY_LANE, name: str = "") -> None:
        order = next(self._order)
        rank = rank_of(order, priority) if priority else order
        if (heap := self._ready.get(mask)) is None:
            self._ready[mask] = [(rank, order, task)]
        else:
            heapq.heappush(heap, (rank, order, task))
        if not mask & self._roused:
            self._rouse(mask)

    def close(self) -> list[threading.Thread]:
        self._closed = True
        for lane in self._lanes.values():
            after_unlock(lane.ring)
        return [lane.thread for lane in self._lanes.values() if lane.thread is not None]

    def _rouse_all(self) -> None:
        for mask in tuple(self._ready):
            if not mask & self._roused:
                self._rouse(mask)

    def _rouse(self, mask: int) -> None:
        """Send a lane on its way to the tasks of `mask`, if one is free."""
        width = self._width + (self._blocked.bit_count() if self._elastic else 0)
        free = mask & ~self._busy & ((1 << width) - 1)
        if not free:
            return
        bit = free & -free
        if (lane := self._lanes.get(bit)) is not None:
            after_unlock(lane.ring)
            self._roused |= bit
            return
        lane = _Lane(bit)
        name = f"{self._name}-{bit.bit_length() - 1}"
        try:
            lane.thread = start_thread(name, partial(self._work, lane))
        except Overloaded as error:
            self._do_without(mask, error)
        else:
            self._lanes[bit], self._roused = lane, self._roused | bit

    def _do_without(self, mask: int, error: Overloaded) -> None:
        """Leave the tasks to the lanes that there are, or fail them if none will come."""
        able = [lane for bit, lane in self._lanes.items() if bit & mask & ~self._blocked]
        if not able:
            for _, _, task in self._ready[mask]:
                task.abandon(error)
            del self._ready[mask]
        elif idle := next((lane for lane in able if not lane.bit & self._busy), None):
            after_unlock(idle.ring)
            self._roused |= idle.bit
        elif not is_set(self._retry):
            with contextlib.suppress(Overloaded):
                self._retry = Timer(RETRY_SECONDS, self._rouse_all)

    def _on_block(self, bit: int, blocked: bool) -> None:
        self._blocked = self._blocked | bit if blocked else self._blocked & ~bit
        self._rouse_all()

    def _postpone(self, ring: Action) -> None:
        """Wake a loop when this lane runs out of tasks or the next one arrives, whichever is first.

        So a burst of short tasks wakes it once, and one that blocks delays nobody: the next lane
        arrives as soon as this one lets go of the interpreter.
        """
        if self._roused:
            self._postponed.append(ring)
        else:
            after_unlock(ring)

    def _take(self, lane: _Lane) -> Task | None:
        bit, ready = lane.bit, self._ready
        if self._lanes.get(bit) is not lane:  # Whoever started the thread was interrupted.
            return None
        arrives = not bit & self._busy
        if arrives:
            self._roused &= ~bit
            self._busy |= bit
        while (task := self._pop(bit)) is not None and not task.claim():
            pass
        if task is None:
            self._busy &= ~bit
            if self._closed:
                del self._lanes[bit]
        # While another lane is on its way, tasks that any lane may take need no more.
        if ready and (not self._roused or len(ready) > 1 or ANY_LANE not in ready):
            self._rouse_all()
        if arrives or task is None:
            while self._postponed:
                after_unlock(self._postponed.pop())
        return task

    def _pop(self, bit: int) -> Task | None:
        ready, best = self._ready, None
        for mask in ready:
            if mask & bit and (best is None or ready[mask][0] < ready[best][0]):
                best = mask
        if best is None:
            return None
        heap = ready[best]
        task = heapq.heappop(heap)[2]
        if not heap:
            del ready[best]
        return task

    def _work(self, lane: _Lane) -> None:
        wakers.this_thread.postpone = self._postpone
        blocking.this_thread.on_block = partial(self._on_block, lane.bit)
        try:
            while True:
                while (task := run_locked(self._take, lane)) is not None:
                    task.run()
                if self._lanes.get(lane.bit) is not lane:
                    return
                lane.bell.get()
        finally:
            run_locked(self._leave, lane)

    def _leave(self, lane: _Lane) -> None:
        """Make way for another thread, if this one has died, say for want of memory."""
        if self._lanes.get(lane.bit) is lane:
            del self._lanes[lane.bit]
            self._busy &= ~lane.bit
            self._roused &= ~lane.bit
            self._rouse_all()
