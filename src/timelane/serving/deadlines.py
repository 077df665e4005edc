"""The several reasons for which a request is cut short."""

import asyncio
import math
import time
from types import TracebackType
from typing import NamedTuple, Self

import anyio

from .refusals import Refusal

MAX_TIMER_SECONDS = 1


class _Deadline(NamedTuple):
    when: float
    status: int
    message: str


class Deadlines:
    """Cancels its block at the first of its deadlines, and then raises that one's `Refusal`.

    One cancel scope and one timer serve them all, since each costs about as much as parsing a
    request. The timer looks again at least once a second, so a deadline seldom has to move it.
    """

    def __init__(self) -> None:
        self._scope, self._loop = anyio.CancelScope(), asyncio.get_running_loop()
        self._by_name: dict[str, _Deadline] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._next_look = math.inf

    def set(self, name: str, seconds: float, status: int, message: str) -> None:
        self._by_name[name] = deadline = _Deadline(time.monotonic() + seconds, status, message)
        if self._timer is None or deadline.when < self._next_look:
            self._look()

    def clear(self, name: str) -> None:
        if not self._scope.cancel_called:
            del self._by_name[name]

    def _look(self) -> None:
        self._stop_timer()
        now, first = time.monotonic(), min(self._by_name.values())
        if first.when <= now:
            self._scope.cancel()
        else:
            self._next_look = min(first.when, now + MAX_TIMER_SECONDS)
            self._timer = self._loop.call_later(self._next_look - now, self._look)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def __enter__(self) -> Self:
        self._scope.__enter__()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._stop_timer()
        if self._scope.__exit__(kind, error, traceback):
            first = min(self._by_name.values())
            raise Refusal(first.status, first.message) from None
