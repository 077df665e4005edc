"""How the two ends of a pipeline wait, and where async code runs if its user has no loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future

from ...queues.loops.blocking import ThreadSleeper, call_helpers
from ...queues.loops.wakers import Waker, current_waker
from ...queues.timeline.callbacks import LOCK, Callback


class Condition:
    """What tasks and threads sleep on. A wait sleeps at most once, and not if `met` says so."""

    def __init__(self) -> None:
        self._wakes: dict[Callback, None] = {}

    def notify(self) -> None:
        """Hold the lock."""
        while self._wakes:
            self._wakes.popitem()[0](None)

    async def wait(self, met: Callable[[], bool], timeout: float | None = None) -> None:
        sleeper = current_waker().sleeper()
        if self._enlist(met, sleeper.wake):
            try:
                call_helpers(None)
                await sleeper.sleep(timeout)
            finally:
                self._leave(sleeper.wake)

    def block(self, met: Callable[[], bool], timeout: float | None = None) -> None:
        sleeper = ThreadSleeper()
        if self._enlist(met, sleeper.wake):
            try:
                sleeper.sleep(timeout)
            finally:
                self._leave(sleeper.wake)

    def _enlist(self, met: Callable[[], bool], wake: Callback) -> bool:
        with LOCK:
            if met():
                return False
            self._wakes[wake] = None
            return True

    def _leave(self, wake: Callback) -> None:
        with LOCK:
            self._wakes.pop(wake, None)


class SpareLoop:
    """An asyncio loop on a thread of its own, started when it is first needed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._started: Future[Waker] | None = None
        self._over = asyncio.Event()
        self._closed = False

    def waker(self) -> Waker:
        with self._lock:
            if self._started is None:
                started: Future[Waker] = Future()
                threading.Thread(
                    target=self._run, args=(started,), name="timelane-pipeline-loop", daemon=True
                ).start()
                self._started = started
        return self._started.result()

    def _run(self, started: Future[Waker]) -> None:
        async def serve() -> None:
            started.set_result(current_waker())
            if not self._closed:
                await self._over.wait()

        try:
            asyncio.run(serve())
        except OSError as error:  # A loop needs file descriptors, and there may be none left.
            started.set_exception(error)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._started is not None and self._started.exception() is None:
            self._started.result().post(self._over.set)
