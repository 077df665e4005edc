"""Threads that run Python tasks which are ready to run."""

import heapq
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from ..timeline.callbacks import LOCK
from . import blocking, wakers

Task = Callable[[], object]
ANY_LANE = -1
HEAD_START = 1024
"""Each step of priority lets a task pass this many earlier ones, so none waits for ever."""


class Lanes(Protocol):
    """Where a device sends ready work. A task must not raise."""

    def put(self, task: Task, priority: int = 0, mask: int = ANY_LANE, name: str = "") -> None: ...

    def close(self, patience: float = 0.0) -> None:
        """Let the threads end once their tasks have, waiting up to `patience` seconds for that."""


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
        self._ready: dict[int, list[tuple[int, int, Task]]] = {}
        self._plain: deque[Task] = deque()
        """Tasks in order of arrival, for as long as none has a priority or a mask."""
        self._postponed: deque[Task] = deque()
        self._order = itertools.count()
        self._bells: dict[int, threading.Lock] = {}
        self._threads: dict[int, threading.Thread] = {}
        self._busy = 0
        self._roused = 0
        self._closed = False

    def put(self, task: Task, priority: int = 0, mask: int = ANY_LANE, name: str = "") -> None:
        if not priority and mask == ANY_LANE and not self._ready:
            # No lock: a roused lane stops counting as such before it looks for work.
            self._plain.append(task)
            if self._roused:
                return
        else:
            with LOCK:
                while self._plain and (earlier := self._take_plain()) is not None:
                    self._rank(earlier, 0, ANY_LANE)
                self._rank(task, priority, mask)
        with LOCK:
            unborn = self._rouse()
        self._start(unborn)

    def _rank(self, task: Task, priority: int, mask: int) -> None:
        order = next(self._order)
        rank = order - HEAD_START * max(min(priority, 64), -64)
        heapq.heappush(self._ready.setdefault(mask, []), (rank, order, task))

    def _take_plain(self) -> Task | None:
        try:
            return self._plain.popleft()
        except IndexError:
            return None

    def close(self, patience: float = 0.0) -> None:
        with LOCK:
            self._closed = True
            for lane, bell in self._bells.items():
                if not lane & (self._busy | self._roused):
                    self._roused |= lane
                    bell.release()
            threads = list(self._threads.values())
        deadline = time.monotonic() + patience
        for thread in threads:
            if patience and thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))

    def _rouse(self) -> list[int]:
        """See that a lane is on its way to each kind of task. Returns those that need a thread."""
        unborn = []
        for mask in (*self._ready, *[ANY_LANE] * bool(self._plain)):
            free = mask & ~self._busy & ((1 << self._width) - 1)
            if free and not mask & self._roused:
                lane = free & -free
                self._roused |= lane
                if lane in self._bells:
                    self._bells[lane].release()
                else:
                    self._bells[lane] = threading.Lock()
                    self._bells[lane].acquire()
                    unborn.append(lane)
        return unborn

    def _start(self, unborn: list[int]) -> None:
        for lane in unborn:
            name = f"{self._name}-{lane.bit_length() - 1}"
            thread = threading.Thread(target=self._work, args=(lane,), name=name, daemon=True)
            try:
                thread.start()
            except RuntimeError:
                # The system has no more threads. A lane that exists will get to the task.
                with LOCK:
                    self._roused &= ~lane
                    del self._bells[lane]
                    if not self._bells:
                        self._ready.clear()
                        self._plain.clear()
                        raise
                self._run_postponed()
            else:
                with LOCK:
                    self._threads[lane] = thread

    def _take(self, lane: int) -> Task | None:
        if (task := self._take_plain()) is not None:
            return task
        best = None
        for mask, heap in self._ready.items():
            if mask & lane and (best is None or heap[0] < self._ready[best][0]):
                best = mask
        if best is None:
            return None
        task = heapq.heappop(self._ready[best])[2]
        if not self._ready[best]:
            del self._ready[best]
        return task

    def _widen(self, change: int) -> None:
        with LOCK:
            self._width += change
            unborn = self._rouse()
        self._start(unborn)

    def _postpone(self, ring: Task) -> None:
        """Wake a loop when this lane runs out of tasks or the next one arrives, whichever is first.

        So a burst of short tasks wakes it once, and one that blocks delays nobody: the next lane
        arrives as soon as this one lets go of the interpreter.
        """
        self._postponed.append(ring)
        if not self._roused:
            self._run_postponed()

    def _run_postponed(self) -> None:
        while self._postponed:
            try:
                ring = self._postponed.popleft()
            except IndexError:
                return
            ring()

    def _work(self, lane: int) -> None:
        wakers.thread_state.postpone = self._postpone
        if self._elastic:
            blocking.thread_state.on_block = self._widen
        bell = self._bells[lane]
        while True:
            with LOCK:
                self._roused &= ~lane
                task = self._take(lane)
                if task is not None:
                    self._busy |= lane
                else:
                    self._busy &= ~lane
                unborn = self._rouse() if self._ready or self._plain else None
                leaving = task is None and self._closed
                if leaving:
                    del self._bells[lane]
            if unborn:
                self._start(unborn)
            self._run_postponed()
            if leaving:
                return
            if task is None:
                bell.acquire()
            while task is not None:
                task()
                # While another lane is on its way, what is left needs no more to be roused.
                task = self._take_plain() if self._roused else None
