"""A device's queues, lanes and memory, and how it closes."""

from __future__ import annotations

import atexit
import os
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

from ..errors import Cancelled, DeviceClosed, LoopError, Overloaded
from ..platform import default_lanes, default_memory_limit
from .loops.blocking import ThreadSleeper
from .loops.lanes import Lanes, Task, ThreadLanes
from .loops.wakers import current_waker, running_waker
from .memory.budget import Budget
from .observers import AUDIENCE
from .operation import RUNNING, WAITING, Operation
from .ops.allocation import Dealloca, break_standstill, resume_search
from .ops.execution import Access, Step
from .ops.host_call import HostCall, inside_host_call
from .queue import Queue, whole_number
from .timeline.callbacks import LOCK, Callback, deliver, from_finalizer
from .timeline.explain import explain, upstream

T = TypeVar("T")

MAX_LANES = 1024
HOST_LANES = 64
"""How many plain host calls run at once, not counting those blocked on a fence."""
RESCUE_INTERVAL = 0.05
"""How often, in seconds, a closing device looks for work whose event loop has stopped."""

OPEN, DRAINING, CLOSED = "open", "draining", "closed"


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


class DeviceCore:
    """Everything about a device except its kernels."""

    def __init__(
        self, lanes: int | None, memory_limit: int | None, max_pending: int, blocking: bool = False
    ) -> None:
        count = default_lanes() if lanes is None else whole_number("lanes", lanes, 1)
        limit = default_memory_limit() if memory_limit is None else memory_limit
        self._lane_count = min(count, MAX_LANES)
        self._budget = Budget(whole_number("memory_limit", limit))
        self._max_pending = whole_number("max_pending", max_pending, 1)
        self._blocking = blocking
        self._state = OPEN
        self._operations: dict[Operation, int] = {}
        """Those that have not retired, each with its place in the order of submission."""
        self._search_paused = self._search_missed = False
        self._running = 0
        self._unsettled = 0
        self._submissions = 0
        self._idle_watchers: list[Callback] = []
        self._open_lanes()
        _devices.add(self)

    def queue(self, affinity: int = -1) -> Queue:
        """A queue onto the lanes in the bit mask `affinity`, which wraps round; -1 is any lane."""
        return Queue(self, affinity)

    def stats(self) -> Stats:
        with LOCK:
            budget = self._budget
            return Stats(
                lanes=self._lane_count,
                memory_limit=budget.limit,
                live_bytes=budget.live,
                peak_bytes=budget.peak,
                idle_bytes=budget.cache.nbytes,
                pending=self._unsettled,
                submissions=self._submissions,
            )

    def trim(self) -> None:
        """Give idle memory back to the system."""
        with LOCK:
            self._budget.cache.shrink(0)

    def explain(self) -> str:
        """Say what each unfinished submission waits for, and who is due to signal that."""
        with LOCK:
            points = [(op, 1) for op in self._operations if op.owner is None and not op.settled]
            return explain(points) or "nothing is pending"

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
            while kind is None and self._is_draining(sleeper := ThreadSleeper(), blocking=True):
                sleeper.sleep(RESCUE_INTERVAL)
        finally:
            self._shut("the device was closed")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            while kind is None and self._is_draining(sleeper := current_waker().sleeper()):
                await sleeper.sleep(RESCUE_INTERVAL)
        finally:
            self._shut("the device was closed")

    def _is_draining(self, sleeper: Any, blocking: bool = False) -> bool:
        """Whether there is work to wait for. If so, `sleeper` is woken when that may have ended."""
        with LOCK:
            if self._state is CLOSED:
                return False
            self._state = DRAINING
            operations = list(self._operations)
        for operation in operations:
            operation.rescue()
        resume_search(self)
        with LOCK:
            running = [op for op in self._operations if op.state is RUNNING]
            if not running:
                # Work that waits for work that is running on another device can still run, too.
                graph = (t for (t, _), _ in upstream((op, 1) for op in self._operations))
                running = [t for t in graph if isinstance(t, Operation) and t.state is RUNNING]
            if inside_host_call.get() in running:
                raise LoopError("a host call cannot wait for its own device to close")
            waker = running_waker() if blocking else None
            if waker is not None and any(op._needs_loop() is waker for op in running):
                raise LoopError(
                    "closing here would stop the event loop that async host calls need; "
                    "use `async with device` or `await device.aclose()` instead"
                )
            if not running and not self._running:
                return False
            self._idle_watchers.append(sleeper.wake)
            return True

    def _shut(self, reason: str, patience: float = 0.0) -> None:
        if sys.is_finalizing():  # From a block in an abandoned coroutine. It is closed already.
            return
        notices: list[Any] = []
        with LOCK:
            self._state = CLOSED
            # All fail before any callback runs, so that none starts in another's place.
            for operation in [each for each in self._operations if not each.settled]:
                operation._fail(Cancelled(f"{operation.label()} was cancelled: {reason}"), notices)
        deliver(notices)
        _close_all(self._all_lanes, patience)
        self.trim()

    def _shut_at_exit(self) -> None:
        """Kernels must have stopped before the interpreter frees their code and their arrays."""
        error = Cancelled("the work was cancelled: the process is exiting")
        notices: list[Any] = []
        with LOCK:
            # What has not begun is only failed. Giving back its memory would hold up Ctrl-C.
            for operation in self._operations:
                if operation.state is WAITING:
                    operation._settle(error, notices)
        self._shut("the process is exiting", patience=0.2)
        deliver(notices)

    def _open_lanes(self) -> None:
        self._command_lanes: Lanes = ThreadLanes(self._lane_count, "timelane-commands")
        self._host_lanes: Lanes = ThreadLanes(HOST_LANES, "timelane-host", elastic=True)
        self._all_lanes: list[Any] = [self._command_lanes, self._host_lanes]

    def _restart_after_fork(self) -> None:
        """In a child process, which has none of the parent's threads."""
        self._open_lanes()
        self._idle_watchers = []
        self._search_paused = False
        notices: list[Any] = []
        operations = list(self._operations)
        for operation in operations:
            error = Cancelled(f"{operation.label()} was pending when the process forked")
            operation._settle(error, notices)
        for operation in reversed(operations):  # A call's parts come after it.
            if operation in self._operations:
                operation.retire_after_fork()
        self._running = 0
        deliver(notices)

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():
            from_finalizer(partial(_close_all, getattr(self, "_all_lanes", ())))

    def _admit(self, operation: Operation) -> None:
        """Hold the lock."""
        if operation.owner is not None:
            if self._state is CLOSED:
                raise DeviceClosed("the device is closed")
        else:
            if self._state is not OPEN:
                # A host call that is being drained may need more work in order to finish.
                caller = inside_host_call.get()
                if self._state is CLOSED or caller is None or caller.state is not RUNNING:
                    raise DeviceClosed("the device is closed")
            if self._unsettled >= self._max_pending and not isinstance(operation, Dealloca):
                raise Overloaded(f"{self._unsettled} submissions are pending, which is max_pending")
            self._unsettled += 1
            self._submissions += 1
        self._operations[operation] = self._submissions

    def _forget(self, operation: Operation) -> None:
        del self._operations[operation]

    def _rest(self) -> None:
        """An operation has stopped running, and everything that this made ready has started."""
        self._running -= 1  # The interpreter never switches threads inside this statement.
        if not self._running:
            self._review()

    def _review(self) -> None:
        if self._running:
            return
        if self._budget.waiting:
            break_standstill(self)
        if self._idle_watchers:
            with LOCK:
                watchers, self._idle_watchers = self._idle_watchers, []
            deliver([(watchers, None)])

    # The simulator overrides the rest, to choose when work runs and to see what it touches.

    def _host_start(self, operation: HostCall, task: Task) -> None:
        if operation._on_loop:
            task()
        else:
            self._host_lanes.put(task, operation.priority)

    def _observe(self, operation: Operation, wave: Sequence[Step]) -> None:
        """`wave` is about to run."""

    def _observe_view(self, operation: Operation, access: Access) -> None:
        """A host call has taken a NumPy view of a buffer."""

    def _perform(self, operation: Operation, name: str, run: Callable[[Any], T], item: Any) -> T:
        """Do one piece of an operation's work."""
        if not AUDIENCE.observers:
            return run(item)
        start = time.monotonic_ns()
        try:
            return run(item)
        finally:
            end = time.monotonic_ns()
            for observer in AUDIENCE.observers:
                observer.performed(operation, name, start, end)


def _close_all(all_lanes: Sequence[Lanes], patience: float = 0.0) -> None:
    for lanes in all_lanes:
        lanes.close(patience)


_devices: weakref.WeakSet[DeviceCore] = weakref.WeakSet()


@atexit.register
def _shut_all() -> None:
    for device in list(_devices):
        device._shut_at_exit()


def _restart_all() -> None:
    for device in list(_devices):
        device._restart_after_fork()


os.register_at_fork(after_in_child=_restart_all)
