"""How the two ends of a pipeline wait, and where async code runs if its user has no loop."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future

from ..queues.loops.current import no_loop, running_waker
from ..queues.loops.lanes import join_all
from ..queues.loops.waiting import block_until_settled, until_settled
from ..queues.loops.wakers import Waker
from ..queues.timeline.base import Point, Timeline
from ..queues.timeline.critical_section import requires_lock, run_locked
from ..support.platform.threads import start_thread


class _News(Timeline):
    """Reached at the next `notify`. It shows what a host call that runs a pipeline needs."""

    __slots__ = ("_calls",)

    def __init__(self, calls: Callable[[], Iterable[Timeline]]) -> None:
        super().__init__()
        self._calls = calls

    def describe(self, value: int) -> str:
        return "a pipeline"

    def needs(self, value: int) -> Sequence[Point] | None:
        return [(call, 1) for call in self._calls()]

    def is_active(self) -> bool:
        return not self.needs(1)


class Condition:
    """What tasks and threads sleep on. A wait sleeps at most once, and not if `met` says so."""

    def __init__(self, calls: Callable[[], Iterable[Timeline]] = tuple) -> None:
        """`calls` gives the module calls that may have to end first."""
        self._calls = calls
        self._news: _News | None = None

    @requires_lock
    def notify(self) -> None:
        if self._news is not None:
            self._news.rise(1)
            self._news = None

    async def wait(self, met: Callable[[], bool], timeout: float | None = None) -> None:
        if (news := run_locked(self._unless, met)) is not None:
            await until_settled((((news, 1),),), timeout)

    def block(self, met: Callable[[], bool], timeout: float | None = None) -> None:
        if (news := run_locked(self._unless, met)) is not None:
            block_until_settled(((news, 1),), timeout, "async with tl.pipeline(...)", expires=True)

    def _unless(self, met: Callable[[], bool]) -> _News | None:
        if met():
            return None
        if self._news is None or self._news.value:
            self._news = _News(self._calls)
        return self._news


def join_idle(threads: Iterable[threading.Thread], patience: float) -> None:
    """Wait for lanes that are closed and have no work. Some may not even have begun to run."""
    deadline = time.monotonic() + patience
    for thread in threads:
        while not thread.is_alive() and thread in threading.enumerate():
            if time.monotonic() > deadline:
                return
            time.sleep(0)
        join_all([thread], deadline - time.monotonic())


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
                start_thread("pipeline-loop", lambda: self._run(started))
                self._started = started
        return self._started.result()

    def _run(self, started: Future[Waker]) -> None:
        async def serve() -> None:
            started.set_result(running_waker() or no_loop())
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
            run_locked(self._started.result().post, self._over.set)
