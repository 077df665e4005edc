"""Timers for work that has no event loop: one thread, alive only while a timer is set."""

import heapq
import itertools
import os
import threading
import time
from collections.abc import Callable

from ..timeline.callbacks import LOCK


class Deadline:
    """Calls `action` after `seconds`, unless `clear` comes first."""

    __slots__ = ("action",)

    def __init__(self, seconds: float, action: Callable[[], object]) -> None:
        self.action: Callable[[], object] | None = action
        _clock.add(time.monotonic() + seconds, self)

    def clear(self) -> None:
        self.action = None


class _Clock:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Deadline]] = []
        self._order = itertools.count()
        self._changed = threading.Condition(LOCK)
        self._ticking = False
        self._sweep_at = 64

    def add(self, when: float, deadline: Deadline) -> None:
        with LOCK:
            if len(self._heap) >= self._sweep_at:
                self._heap = sorted(entry for entry in self._heap if entry[2].action is not None)
                self._sweep_at = 2 * len(self._heap) + 64
            heapq.heappush(self._heap, (when, next(self._order), deadline))
            if self._heap[0][2] is deadline:
                self._changed.notify()
            ticking, self._ticking = self._ticking, True
        if not ticking:
            threading.Thread(target=self._tick, name="timelane-deadlines", daemon=True).start()

    def _tick(self) -> None:
        while True:
            with LOCK:
                while self._heap and (left := self._heap[0][0] - time.monotonic()) > 0:
                    self._changed.wait(left)
                if not self._heap:
                    self._ticking = False
                    return
                action = heapq.heappop(self._heap)[2].action
            if action is not None:
                action()
            del action


_clock = _Clock()
os.register_at_fork(after_in_child=_clock.__init__)  # type: ignore[misc]
