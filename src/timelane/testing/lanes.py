"""The model of a device's lanes: which ready work gets a lane, and for how much virtual time."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from ..errors import DeviceClosed
from ..queues.device_state import DeviceLanes
from ..queues.loops.lanes import ANY_LANE, Task
from ..queues.timeline.critical_section import Action, requires_lock

CostFunction = Callable[[str], float]


@dataclass(eq=False)
class LaneWork:
    task: Task
    priority: int
    mask: int
    name: str
    """Empty for the runtime's own bookkeeping, which takes no time."""
    is_host_call: bool
    lane: int = 0
    end: float = 0.0


class SimLanes:
    """Work takes a lane for its cost in virtual time, and runs at the end of that.

    A subclass makes the choices, keeps the clock, and finds a thread to run the work on.
    """

    def __init__(self, width: int, cost: CostFunction | None) -> None:
        self.ready: list[LaneWork] = []
        self.running: list[LaneWork] = []
        self.on_close: Action = int
        self._width, self._cost = width, cost
        self._ports = _LanePort(self, is_for_host=False), _LanePort(self, is_for_host=True)

    def now(self) -> float:
        raise NotImplementedError

    def submit(self, work: LaneWork) -> None:
        raise NotImplementedError

    def choose(self, candidates: list[LaneWork], free_lanes: int) -> LaneWork:
        raise NotImplementedError

    def is_failure_due(self, rate: float) -> bool:
        raise NotImplementedError

    def device_lanes(self) -> DeviceLanes:
        plain, host = self._ports
        return DeviceLanes(self._width, plain, host, plain, kernels=None, before_loop=plain)

    @requires_lock
    def start_next(self) -> LaneWork | None:
        """Give a free lane to ready work of the highest priority, if there is any."""
        free = (1 << self._width) - 1 - sum(each.lane for each in self.running)
        if not free or not (fitting := [each for each in self.ready if each.mask & free]):
            return None
        top = max(each.priority for each in fitting)
        work = self.choose([each for each in fitting if each.priority == top], free.bit_count())
        allowed = work.mask & free
        work.lane = allowed & -allowed
        work.end = self.now() + (self._cost(work.name) if self._cost and work.name else 0)
        # In one statement, so that Ctrl-C neither loses the work nor doubles it.
        self.ready, self.running = [w for w in self.ready if w is not work], [*self.running, work]
        return work

    @requires_lock
    def finish(self, work: LaneWork) -> bool:
        """Free its lane, and say whether it is still to run."""
        self.running.remove(work)
        return work.task.claim()

    def close(self) -> None:
        self.on_close()

    def disconnect(self) -> None:
        """Take no more work. The device's finalizer holds the ports, and now nothing beyond."""
        self.close()
        for port in self._ports:
            port.lanes = None

    def restart_after_fork(self) -> None:
        self.ready, self.running = [], []


class _LanePort:
    """One of the device's kinds of lanes. In a simulation, all of them are the same lanes."""

    def __init__(self, lanes: SimLanes, is_for_host: bool) -> None:
        self.lanes: SimLanes | None = lanes
        self._is_for_host = is_for_host

    def put(self, task: Task, priority: int = 0, mask: int = ANY_LANE, name: str = "") -> None:
        if self.lanes is None:
            task.abandon(DeviceClosed("the seed that this device belongs to is over"))
        else:
            self.lanes.submit(LaneWork(task, priority, mask, name, self._is_for_host))

    def close(self) -> list[threading.Thread]:
        if self.lanes is not None:
            self.lanes.close()
        return []

    def restart_after_fork(self) -> None:
        if self.lanes is not None:
            self.lanes.restart_after_fork()
