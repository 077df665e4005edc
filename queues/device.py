"""A device's queues, lanes and memory, and how it closes."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from ..errors import LoopError
from ..support.checks import whole_number
from ..support.platform import default_lanes
from .device_state import CLOSED, DRAINING, DeviceLanes, GenericDeviceState
from .loops.blocking import ThreadSleeper, call_helpers
from .loops.current import no_loop, running_waker
from .loops.lanes import ThreadLanes, Threads
from .loops.waiting import inside_host_call
from .loops.wakers import Sleeper, Waker
from .memory.allocator import Allocator
from .operation import DeviceState
from .ops.memory_deadlock import MemoryDeadlockDetector
from .queue import Queue
from .registry import register, shut
from .timeline.critical_section import from_finalizer, run_locked
from .timeline.explain import explain, upstream

MAX_LANES = 1024
HOST_LANES = 64
"""How many plain host calls run at once, not counting those blocked on a fence."""
DRAIN_POLLS = 0.001, 0.05
"""The first and the longest time, in seconds, between a closing device's looks at its work."""


@dataclass(frozen=True)
class Stats:
    """A device at one moment."""

    lanes: int
    memory_limit: int
    live_bytes: int
    """Memory that counts against the limit."""
    peak_bytes: int
    idle_bytes: int
    """Memory kept for reuse, which `trim` gives back."""
    pending: int
    """The user's submissions that have not finished."""
    submissions: int
    """The user's submissions so far."""


def lane_count(lanes: int | None) -> int:
    return min(default_lanes() if lanes is None else whole_number("lanes", lanes, 1), MAX_LANES)


def thread_lanes(width: int, kernels: Threads | None) -> DeviceLanes:
    return DeviceLanes(
        width,
        commands=ThreadLanes(width, "commands"),
        host=ThreadLanes(HOST_LANES, "host", elastic=True),
        service=ThreadLanes(width, "service"),
        kernels=kernels,
    )


class DeviceCore:
    """Everything about a device except its kernels."""

    def __init__(
        self,
        lanes: DeviceLanes,
        allocator: Allocator,
        memory_limit: int,
        max_pending: int,
        is_blocking: bool,
    ) -> None:
        self.device_state: DeviceState = GenericDeviceState(
            lanes,
            allocator,
            whole_number("memory_limit", memory_limit),
            whole_number("max_pending", max_pending, 1),
        )
        self._is_blocking = is_blocking
        self._deadlock_detector = MemoryDeadlockDetector()
        self.device_state.review_memory = self._deadlock_detector.review
        run_locked(register, self.device_state)

    def queue(self, affinity: int = -1) -> Queue:
        """A queue onto the lanes in the bit mask `affinity`, which wraps round; -1 is any lane."""
        return Queue(self.device_state, affinity, self._is_blocking)

    def stats(self) -> Stats:
        device_state, budget = self.device_state, self.device_state.budget
        return run_locked(
            lambda: Stats(
                lanes=device_state.lanes.width,
                memory_limit=budget.limit,
                live_bytes=budget.live,
                peak_bytes=budget.peak,
                idle_bytes=budget.pool.idle_bytes(),
                pending=len(device_state.pending),
                submissions=device_state.submissions,
            )
        )

    def trim(self) -> None:
        """Give idle memory back to the system."""
        run_locked(self.device_state.budget.release_idle)

    def explain(self) -> str:
        """Say what each unfinished submission waits for, and who is due to signal that."""
        device_state = self.device_state
        text = run_locked(
            lambda: explain((op, 1) for op in device_state.operations if op in device_state.pending)
        )
        return text or "nothing is pending"

    def close(self) -> None:
        """Finish the work that can run, then cancel what is still blocked. Blocks until then."""
        self.__exit__(None, None, None)

    async def aclose(self) -> None:
        """The awaitable form of `close`. If it is cancelled, so is all the work."""
        await self.__aexit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            for delay in _polls() if kind is None else ():
                if not run_locked(self._is_draining, sleeper := ThreadSleeper(), running_waker()):
                    break
                sleeper.sleep(delay)
        finally:
            self._shut(kind)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            for delay in _polls() if kind is None else ():
                sleeper = (running_waker() or no_loop()).sleeper()
                if not run_locked(self._is_draining, sleeper, None):
                    break
                call_helpers(None)
                await sleeper.sleep(delay)
        finally:
            self._shut(kind)

    def _is_draining(self, sleeper: Sleeper, blocked: Waker | None) -> bool:
        """Whether there is work to wait for. `blocked` is the loop that the wait would stop."""
        device_state = self.device_state
        if device_state.phase is CLOSED:
            return False
        device_state.phase = DRAINING
        # Work that waits for work that is running on another device can still run, too.
        graph = (point[0] for point, _ in upstream((each, 1) for each in device_state.operations))
        active = [each for each in {*device_state.operations, *graph} if each.is_active()]
        caller: object = inside_host_call.get()
        if caller in active:
            raise LoopError("a host call cannot wait for its own device to close")
        if blocked is not None and any(each.needs_loop() is blocked for each in active):
            raise LoopError(
                "closing here would stop the event loop that async host calls need; "
                "use `async with device` or `await device.aclose()` instead"
            )
        device_state.when_empty = sleeper.wake
        return self._deadlock_detector.hurry(device_state) or bool(active)

    def _shut(self, kind: object) -> None:
        # That is how the collector leaves the blocks of an abandoned coroutine.
        run = from_finalizer if kind is GeneratorExit or sys.is_finalizing() else run_locked
        run(lambda: shut(self.device_state, "the device was closed"))


def _polls() -> Iterator[float]:
    delay, longest = DRAIN_POLLS
    while True:
        yield delay
        delay = min(2 * delay, longest)
