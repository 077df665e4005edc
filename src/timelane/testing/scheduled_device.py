"""The device of one seed of `explore`, whose work is among the events of that seed's schedule."""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ..errors import DeviceClosed
from ..queues.device_state import DeviceLanes
from ..queues.loops.lanes import ANY_LANE, Task
from ..queues.timeline.critical_section import run_locked
from .device import SimDevice
from .driver import Driver
from .events import WORK, Event
from .schedule import MAX_OPTIONS


class ScheduledDevice(SimDevice):
    def __init__(self, driver: Driver, seed: int, **options: Any) -> None:
        self._driver = driver
        super().__init__(seed, **options)

    @property
    def is_over(self) -> bool:
        """Whether its seed is."""
        return self._driver.is_closed

    @property
    def now(self) -> float:
        return self._driver.schedule.now

    def _make_lanes(self, width: int) -> DeviceLanes:
        shared = _SharedLanes(self._driver, width, self._cost)
        plain, host = _Entrance(shared, has_threads=False), _Entrance(shared, has_threads=True)
        return DeviceLanes(width, plain, host, plain, kernels=None, before_loop=plain)

    def _chance(self) -> Callable[[float], bool]:
        schedule = self._driver.schedule

        def strikes(rate: float) -> bool:
            event = schedule.cause()
            if has_struck := schedule.draw("failure", event, rate) is not None:
                event.fault = "is made to fail"
            return has_struck

        return strikes

    def _watch(self, patience: float) -> None:
        """The driver sees a deadlock at once."""


class _Piece(NamedTuple):
    task: Task
    priority: int
    mask: int
    has_thread: bool


class _SharedLanes:
    """A piece of work takes a lane for its cost in virtual time, and runs at the end of that."""

    def __init__(self, driver: Driver, width: int, cost: Callable[[str], float] | None) -> None:
        self._driver, self._schedule, self._cost = driver, driver.schedule, cost
        self._free = (1 << width) - 1
        self._ready: dict[Event, _Piece] = {}
        driver.before_choice = self._fill

    @property
    def is_over(self) -> bool:
        return self._driver.is_closed

    def put(self, piece: _Piece, name: str) -> None:
        schedule = self._schedule
        self._ready[schedule.make(WORK, int, name)] = piece
        if not self._driver.is_inside() or self._driver.threads.running:
            # The driver may be waiting, or its thread be blocked, so it needs news.
            schedule.post(schedule.make(WORK, int))
            self._driver.start_deputy()

    def _fill(self, is_loop_blocked: bool) -> None:
        # Tasks that are about to run submit first, or priorities would have little to sort.
        if self._ready and self._free and (is_loop_blocked or not self._schedule.is_loop_busy):
            while run_locked(self._start_one):
                pass
            self._schedule.collect()

    def _start_one(self) -> bool:
        ready, free, schedule = self._ready, self._free, self._schedule
        able = [each for each, piece in ready.items() if piece.mask & free]
        if not able:
            return False
        top = max(ready[each].priority for each in able)
        able = [each for each in able if ready[each].priority == top][:MAX_OPTIONS]
        start = schedule.choose(able) if len(able) > free.bit_count() else able[0]
        piece, name = ready.pop(start), start.label
        lane = piece.mask & free & -(piece.mask & free)
        self._free ^= lane
        action = partial(self._finish, piece, lane, name)
        end = Event(WORK, start.child_key(), start.actor, action, start.causers, name)
        end.may_be_late, end.passed = bool(name), start.passed
        cost = self._cost(name) if self._cost and name else 0
        schedule.act(partial(schedule.post_at, schedule.now + cost, end))
        return True

    def _finish(self, piece: _Piece, lane: int, name: str) -> None:
        self._free |= lane
        if name and self._cost is None:
            self._schedule.tick()
        if not run_locked(piece.task.claim):
            self._schedule.cause().label = f"{name} is dropped" if name else ""
        elif piece.has_thread:
            self._driver.threads.run(name, piece.task.run)
        else:
            piece.task.run()


class _Entrance:
    """The way onto the shared lanes. A user's plain function may block, so it gets a thread."""

    def __init__(self, shared: _SharedLanes, has_threads: bool) -> None:
        # The device's finalizer refers to this, so nothing here may keep the device alive.
        self._shared, self._has_threads = weakref.ref(shared), has_threads

    def put(self, task: Task, priority: int = 0, mask: int = ANY_LANE, name: str = "") -> None:
        if (shared := self._shared()) is None or shared.is_over:
            task.abandon(DeviceClosed("the seed that this device belongs to is over"))
        else:
            shared.put(_Piece(task, priority, mask, self._has_threads), name)

    def close(self) -> list[threading.Thread]:
        return []

    def restart_after_fork(self) -> None:
        """The schedule does not go on in a child process."""
