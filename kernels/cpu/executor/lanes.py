"""The Python side of the native lanes: their threads, and the launches that they hold."""

from __future__ import annotations

import contextlib
import threading
from array import array
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Protocol
from weakref import WeakSet

from ....errors import DeviceClosed, Overloaded
from ....queues.loops.wakers import Waker, this_thread
from ....queues.memory.blocks import Block
from ....queues.timeline.critical_section import (
    any_thread,
    before_unlock,
    requires_lock,
    run_locked,
)
from ....support.platform import usable_cpus
from ....support.platform.threads import start_thread
from ....support.platform.topology import place_lanes
from ...codegen.launch_args import SCRATCH_BYTES, LaunchArgs, Queueing
from .bridge import Bridge
from .spans import LOG_ADDRESS
from .tables import Lane, Pool

MAX_GATHERED = 32
"""This many launches make a good group, which the lanes can run while others are submitted."""

_NEXT, _QUEUED = int(LaunchArgs.NEXT), int(LaunchArgs.QUEUED)


class Queued(Protocol):
    address: int
    args: array[int]

    def finish(self) -> None:
        """No lane will touch it again."""


class Named(Protocol):
    @property
    def dispatches(self) -> dict[int, tuple[str, str]]: ...


@requires_lock
class NativeLanes:
    """Lanes that stay in native code, and one more thread that retires what they finish."""

    bridge: Bridge

    def __init__(self, count: int) -> None:
        self._count = count
        self._recordings: WeakSet[Named] = WeakSet()
        self._closed = False
        self.restart_after_fork()

    @any_thread
    def restart_after_fork(self) -> None:
        self._pool: Block | None = None
        self._staged: dict[int, Queued] = {}
        self._running: dict[int, Queued] = {}
        self._threads: dict[int, threading.Thread] = {}
        """The retiring thread is number -1."""
        self._scratches: dict[int, Block] = {}

    def connect(self, addresses: Mapping[str, int], recordings: Iterable[Named]) -> None:
        """Get ready for new recordings. `addresses` are the dispatcher's."""
        if not hasattr(self, "bridge"):
            self.bridge = Bridge(addresses)
        self._recordings.update(recordings)

    def dispatch_names(self) -> dict[int, tuple[str, str]]:
        return {key: name for each in self._recordings for key, name in each.dispatches.items()}

    def put(self, launch: Queued, loop: Waker | None) -> None:
        """If a task on `loop` awaits it, it may wait for what other tasks are about to submit."""
        self._get_ready()
        may_wait = loop is this_thread.waker and len(self._staged) + 1 < MAX_GATHERED
        if loop is None or not may_wait or not loop.gather(self._hand_over):
            before_unlock(self._hand_over)
        self._staged[launch.address] = launch

    def promise(self, launch: Queued) -> Callable[[], object]:
        """In place of `put`, for a caller that blocks. It is to call what this gives, without the
        lock, and then `settle`.
        """
        self._get_ready()
        assert self._pool is not None
        launch.args[_QUEUED], self._running[launch.address] = Queueing.PROMISED, launch
        return partial(
            self.bridge.caller_runs, self._pool.address, self._scratches[0].address, launch.address
        )

    def settle(self, launch: Queued) -> None:
        """Retire a promised launch if it has ended, or leave it to the lanes. Safe to repeat."""
        if launch.args[_QUEUED] == Queueing.KEPT and launch.address in self._running:
            launch.finish()
            del self._running[launch.address]
        else:
            self._release(launch)

    def _release(self, launch: Queued) -> None:
        if self._pool is not None and launch.address in self._running:
            self.bridge.release(self._pool.address, launch.address)

    def withdraw(self, launch: Queued) -> bool:
        """Cancel `launch`, and say whether it is over. Safe to repeat."""
        if launch.args[_QUEUED] and launch.address in self._running:
            self.cancel(launch)
            return False
        self._staged.pop(launch.address, None)
        self._running.pop(launch.address, None)
        return True

    def cancel(self, launch: Queued) -> bool:
        """Start no more workgroups of `launch`, and say whether one is still running."""
        if self._pool is None or launch.address not in self._running:
            return False
        is_running = self.bridge.cancel(self._pool.address, launch.address)
        self._release(launch)
        return bool(is_running)

    def _hand_over(self) -> None:
        self._running.update(self._staged)
        following = 0
        for launch in reversed(self._staged.values()):
            if not launch.args[_QUEUED]:
                launch.args[_NEXT], following = following, launch.address
        if following and self._pool is not None:
            self.bridge.submit(self._pool.address, following)
        self._staged.clear()

    def _get_ready(self) -> None:
        if self._closed:
            raise DeviceClosed("the device is closed")
        if len(self._threads) <= self._count:
            self._start()

    def _start(self) -> None:
        """Start the threads that are missing. One lane is enough to make progress."""
        if (pool := self._pool) is None:
            pool = Block(8 * (Pool.WORDS + Lane.WORDS * self._count))
            pool.bytes.fill(0)
            words = pool.bytes.view("i8")
            words[Pool.LOG], words[Pool.LANES] = LOG_ADDRESS.buffer_info()[0], self._count
            words[Pool.WIDTH], self._places = (
                min(self._count, usable_cpus()),
                place_lanes(self._count),
            )
            for lane, (team, seat, domain) in zip(
                words[Pool.WORDS :].reshape(self._count, -1), self._places, strict=True
            ):
                lane[Lane.TEAM : Lane.IS_SLOW + 1] = team, seat, domain.node, domain.is_slow
            self.bridge.open(pool.address)
            self._pool = pool
        for number in (-1, 0):
            self._start_one(pool, number)
        with contextlib.suppress(Overloaded, MemoryError):
            for number in range(1, self._count):
                self._start_one(pool, number)

    def _start_one(self, pool: Block, number: int) -> None:
        if number not in self._threads:
            # The scratch memory comes first, so that a thread which has started cannot fail.
            if number >= 0 and number not in self._scratches:
                self._scratches[number] = Block(SCRATCH_BYTES)
            scratch = self._scratches.get(number)
            name = "retire" if number < 0 else str(number)
            self._threads[number] = start_thread(name, partial(self._work, pool, number, scratch))

    @any_thread
    def _work(self, pool: Block, number: int, scratch: Block | None) -> None:
        # If whoever started this thread was interrupted, another will take its place.
        if run_locked(self._threads.get, number) is not threading.current_thread():
            return
        if scratch is not None:
            self._places[number].pin_this_thread()
            self.bridge.lane(pool.address, scratch.address, number)
            return
        while latest := self.bridge.collect(pool.address):
            run_locked(self._retire, latest)

    def _retire(self, address: int) -> None:
        finished = []
        while address:
            finished.append(self._running[address])
            address = finished[-1].args[_NEXT]
        for launch in reversed(finished):
            launch.finish()
            del self._running[launch.address]

    def close(self) -> list[threading.Thread]:
        self._closed = True
        self._hand_over()
        for launch in self._running.values():
            self._release(launch)
        if self._pool is not None:
            self.bridge.stop(self._pool.address)
        return list(self._threads.values())
