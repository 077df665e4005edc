"""The state of one run of a pipeline. It knows no event loop, and is safe from any thread."""

from __future__ import annotations

import contextvars
import math
import sys
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from ...errors import Cancelled
from ...nests import array_bytes, snapshot
from ...queues.loops.wakers import Outcome, Waker
from ...queues.memory.budget import Budget
from ...queues.operation import Operation
from ...queues.timeline.steps import step
from .items import Item, Line
from .read_ahead import ReadAhead
from .waiting import LOCK, Condition

RETRY_SECONDS = 0.005
"""How long a pipeline waits before it asks again of a device that was full."""

END: Any = object()
NOT_YET: Any = object()


class Receiver(Protocol):
    def offer(self, item: Item) -> None: ...


def _portable_context() -> contextvars.Context:
    """The caller's context, less the note of which loop it runs on: stages may run on another."""
    context = contextvars.copy_context()
    if (sniffio := sys.modules.get("sniffio")) is not None:
        context.run(sniffio.current_async_library_cvar.set, None)
    return context


class Run:
    """Admits items while the window has room, and holds finished ones for the consumer."""

    first: Receiver

    def __init__(
        self,
        waker: Callable[[], Waker],
        window: int,
        budget: Budget | None,
        ordered: bool,
        raises: bool,
        with_source: bool,
    ) -> None:
        """`waker` gives that of the loop on which async code is to run."""
        self.waker = waker
        self.window = window
        self.ordered = ordered
        self.context = _portable_context()
        self.stopped = False
        self.cutoff = math.inf
        """The first item whose error will be raised. No work starts on those after it."""
        self.admitted = self.delivered = 0
        self.calls: dict[Operation, None] = {}
        """Those of modules that have not settled."""
        self.room, self.results, self.idle = Condition(), Condition(self.calls.copy), Condition()
        self.work: dict[object, Callable[[], object] | None] = {}
        """All that is under way, each with what cancels it, if anything can."""
        self._raises, self._with_source = raises, with_source
        self._read_ahead = ReadAhead(budget)
        self._finished = Line(ordered)
        self._source_ended = False
        self._source_error: BaseException | None = None

    def may_read(self) -> bool:
        """Whether the source should go on: to read an item, or to see that it has to stop."""
        held = self.admitted - self.delivered
        fits = held < self.window and not (held and self._read_ahead.is_full)
        return self.stopped or (fits and self.cutoff is math.inf)

    def admit(self, value: Any) -> bool:
        """Take a copy of an item of the source. Returns False if there is no room for that yet."""
        nbytes = array_bytes(value)
        with LOCK:
            if not self._read_ahead.add(nbytes, insist=self.admitted == self.delivered):
                return False
        value = snapshot(value) if nbytes else value
        with LOCK:
            item = Item(self.admitted, value if self._with_source else None, value, nbytes)
            self.admitted += 1
        self.first.offer(item)
        return True

    def end_source(self, error: BaseException | None) -> None:
        with LOCK:
            self._source_ended, self._source_error = True, error
            self.results.notify()

    def fail(self, item: Item, error: BaseException) -> None:
        if isinstance(error, StopIteration | StopAsyncIteration):
            # Raised as it is, it would end the consumer's loop as if all had gone well.
            cause, error = error, RuntimeError(f"a stage raised {type(error).__name__}")
            error.__cause__ = cause
        item.value, item.error = None, error
        if self._is_raised(error):
            with LOCK:
                self.cutoff = min(self.cutoff, item.index)

    def _is_raised(self, error: BaseException) -> bool:
        return self._raises or not isinstance(error, Exception)

    def offer(self, item: Item) -> None:
        with LOCK:
            if not self.stopped:
                self._finished.add(item)
                if self._finished.is_ready():
                    self.results.notify()

    def has_news(self) -> bool:
        over = self._source_ended and self.delivered == self.admitted
        return self.stopped or over or self._finished.is_ready()

    def take(self) -> Any:
        """The next result, `NOT_YET` or `END`. Raising an error stops the run."""
        with LOCK:
            if not self.has_news():
                return NOT_YET
            if self._finished.is_ready():
                item = self._finished.take()
                error = item.error
                if error is None or not self._is_raised(error):
                    self.delivered += 1
                    self._read_ahead.remove(item.nbytes)
                    self.room.notify()
                    if self.has_news():
                        self.results.notify()
                    result = item.value if error is None else error
                    return (item.source, result) if self._with_source else result
            elif self.stopped or self._source_error is None:
                return END
            else:
                error = self._source_error
        self.stop()
        raise error

    def spawn(self, key: object, start: Callable[[], Awaitable[Any]], done: Outcome) -> None:
        """Run `start` as a task that `stop` cancels. `key` must be in `work` already."""
        waker = self.waker()

        def begin() -> None:
            if self.stopped or waker.closed:
                done(None, Cancelled("the pipeline or its event loop has ended"))
                return
            cancel = waker.spawn(start, self.context.copy(), done)
            with LOCK:
                if key in self.work:
                    self.work[key] = lambda: step(waker.post, cancel)
            if self.stopped:
                cancel()

        step(waker.post, begin)

    def retire(self, key: object) -> None:
        """Something in `work` has ended."""
        with LOCK:
            del self.work[key]
            if not self.work:
                self.idle.notify()

    def is_idle(self) -> bool:
        return not self.work

    def stop(self) -> None:
        """Start nothing more, and cancel what can be."""
        with LOCK:
            if self.stopped:
                return
            self.stopped = True
            self._finished.clear()
            self._read_ahead.close()
            self.room.notify()
            self.results.notify()
            cancels = [cancel for cancel in self.work.values() if cancel is not None]
        # The youngest first, so that none starts in the place of one that has been cancelled.
        for cancel in reversed(cancels):
            cancel()
