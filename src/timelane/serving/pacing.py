"""Cooperative scheduling of long work, so that the event loop is never held for long.

A thread would not do: parsing and serialising hold the GIL, and could not be cancelled there.
"""

import asyncio
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial

SLICE_SECONDS = 0.002
"""What paced work may take of one turn of the loop, before it finishes the piece that it is at."""
SMALL_BYTES = 4096
"""Work on no more than this costs about as much as a request does anyway."""


class Pacer:
    """Gives work a slice of each turn of the loop. What does not fit waits, first come first."""

    def __init__(self) -> None:
        self._slice_end: float | None = None
        self._waiting: deque[Callable[[], None]] = deque()

    def has_time(self) -> bool:
        if self._slice_end is None:
            self._start_slice()
            return True
        return time.perf_counter() < self._slice_end

    def spend(self, seconds: float) -> None:
        """Count work that has been set off, and will run outside the slice."""
        if self._slice_end is not None:
            self._slice_end -= seconds

    def call_later(self, work: Callable[[], None]) -> None:
        """For work that has just found that there is no time."""
        self._waiting.append(work)

    async def wait(self) -> None:
        """For a task that has just found that there is no time. It resumes with a whole slice."""
        woken = asyncio.get_running_loop().create_future()
        self.call_later(partial(self._wake, woken))
        await woken
        self._start_slice()

    def _wake(self, woken: asyncio.Future[None]) -> None:
        if not woken.cancelled():
            woken.set_result(None)
            self.spend(SLICE_SECONDS)

    def _start_slice(self) -> None:
        if self._slice_end is None:
            asyncio.get_running_loop().call_soon(self._next_turn)
        self._slice_end = time.perf_counter() + SLICE_SECONDS

    def _next_turn(self) -> None:
        self._slice_end = None
        while self._waiting and self.has_time():
            self._waiting.popleft()()


_pacers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Pacer] = weakref.WeakKeyDictionary()


def loop_pacer() -> Pacer:
    """The one that all long work on the running loop shares."""
    loop = asyncio.get_running_loop()
    return _pacers.get(loop) or _pacers.setdefault(loop, Pacer())


async def pace(nbytes: int | None = None) -> None:
    """Await this before each piece of long work. A piece should take a few milliseconds at most.

    If the whole of the work is on `nbytes`, and that is small, it does not queue behind others.
    """
    if (nbytes is None or nbytes > SMALL_BYTES) and not (pacer := loop_pacer()).has_time():
        await pacer.wait()
