"""Timers that need no event loop: one thread, alive only while a timer is set."""

import contextlib
import heapq
import itertools
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic

from ...support.platform.threads import start_thread
from ..timeline.critical_section import (
    Action,
    after_fork,
    after_unlock,
    requires_lock,
    run_locked,
    schedule,
)

MAX_AT_ONCE = 64
"""When thousands expire together, other threads get the lock in between."""

virtual_clocks: list[Callable[[float, "Timer"], bool]] = []
"""While `explore` runs, what is offered each new timer first, and says whether it took it."""


@requires_lock
class Timer:
    """Schedules `action` after `seconds`, unless `clear` comes first.

    Raises `Overloaded` if there is no thread for it. The next timer then tries again.
    """

    __slots__ = ("action",)

    def __init__(self, seconds: float, action: Action) -> None:
        self.action: Action | None = action
        if not virtual_clocks or not any(take(seconds, self) for take in virtual_clocks):
            self.start_real(seconds)

    def start_real(self, seconds: float) -> None:
        _clock.add(monotonic() + seconds, self)

    def expire(self) -> None:
        if self.action is not None:
            schedule(self.action)
            self.clear()

    def clear(self) -> None:
        self.action = None


def is_set(timer: Timer | None) -> bool:
    return timer is not None and timer.action is not None


class _Clock:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._bell: SimpleQueue[None] | None = None
        """What the thread sleeps on, while there is one."""
        self._sweep_at = 64

    def add(self, when: float, timer: Timer) -> None:
        if self._bell is None:
            bell: SimpleQueue[None] = SimpleQueue()
            start_thread("timers", partial(self._tick, bell))
            self._bell = bell
        elif not self._heap or when < self._heap[0][0]:
            after_unlock(partial(self._bell.put, None))
        if len(self._heap) >= self._sweep_at:
            self._heap = sorted(entry for entry in self._heap if is_set(entry[2]))
            self._sweep_at = 2 * len(self._heap) + 64
        heapq.heappush(self._heap, (when, next(self._order), timer))

    def _tick(self, bell: SimpleQueue[None]) -> None:
        try:
            while (delay := run_locked(self._expire, bell)) is not None:
                with contextlib.suppress(Empty):
                    bell.get(timeout=max(delay, 1e-5))
        finally:
            run_locked(self._leave, bell)

    def _expire(self, bell: SimpleQueue[None]) -> float | None:
        """Gives the time until the next timer, or None if the thread is to end."""
        now, heap = monotonic(), self._heap
        if self._bell is not bell or not heap:
            self._leave(bell)
            return None
        for _ in range(MAX_AT_ONCE):
            if not heap or heap[0][0] > now:
                break
            heapq.heappop(heap)[2].expire()
        return heap[0][0] - now if heap else 0.0

    def _leave(self, bell: SimpleQueue[None]) -> None:
        if self._bell is bell:
            self._bell = None

    def forget(self) -> None:
        for _, _, timer in self._heap:
            timer.clear()
        self._heap, self._bell = [], None


_clock = _Clock()
after_fork(_clock.forget)
