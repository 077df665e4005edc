"""The consumer's end of a pipeline."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import Cancelled
from ..queues.loops.wakers import Waker
from ..queues.timeline.critical_section import any_thread, requires_lock, run_locked
from ..support.progress import PipelineStats
from .blame import Blame, add_note
from .items import Item
from .run import Run
from .runners import Runner
from .windows import Window

if TYPE_CHECKING:
    from .commits import Committer

_END: Any = object()
_NOT_YET: Any = object()


class _Raise(NamedTuple):
    """What is to be raised once the critical section is over."""

    error: BaseException
    blame: Blame | None


@requires_lock
class Delivery(Runner):
    """Holds finished items for the consumer.

    With a checkpoint, a result is done only when the task or thread that took it comes back for
    more, and it keeps its place in the window until somebody does.
    """

    def __init__(
        self, run: Run, window: Window, with_source: bool, committer: Committer | None
    ) -> None:
        super().__init__(run, window, run.meters.consumer, run.ordered)
        self.committer = committer
        self._with_source = with_source
        self._results: deque[Item] = deque()
        self._in_use: dict[object, Item] = {}
        """The last result of each thread or coroutine. An id could pass to another one."""
        self._latest: Item | None = None
        self._blame: Blame | None = None

    def pump(self) -> None:
        ready = self._line.ready
        while ready:
            item = ready.popleft()
            if item.skips and item.error is None:
                self._window.discard(item)
            else:
                self._results.append(item)
        if self._results or self.has_news():
            self._run.results.notify()

    def update_meter(self) -> None:
        pass

    @any_thread
    def has_news(self) -> bool:
        window, committer = self._window, self.committer
        if committer is not None and not committer.is_settled():
            return committer.is_free()
        return bool(self._results or self._run.stopped) or (
            window.has_ended and self._has_seen_all()
        )

    def take(self, consumer: object) -> Any:
        """The next result, `_NOT_YET`, `_END` or a `_Raise`. The last two stop the run."""
        run, window = self._run, self._window
        if self.committer is not None:
            if (used := self._in_use.pop(consumer, None)) is not None:
                window.finish(used)
            if not self.committer.is_settled():
                return _NOT_YET
        if run.stopped:
            failure, run.failure = run.failure, None
            return _END if failure is None else _Raise(failure, self._blame)
        if self._latest is not None:
            latest, self._latest = self._latest, None
            window.release(latest)
        if not self._results:
            if not (window.has_ended and self._has_seen_all()):
                return _NOT_YET
            run.stop(window.error)
            return self.take(consumer)
        item = self._results.popleft()
        result, error = item.value, item.error
        if error is not None:
            if run.is_fatal(error):
                self._blame = item.blame
                run.stop(error)
                return self.take(consumer)
            result = error
        item.value = None
        if self.committer is not None:
            self._latest = self._in_use[consumer] = item
        else:
            window.discard(item)
        self._meter.items += 1
        return (item.source, result) if self._with_source else result

    def clear(self) -> None:
        super().clear()
        self._results.clear()
        self._in_use.clear()
        self._latest = self._blame = None


class _Results:
    def __init__(self, run: Run, delivery: Delivery) -> None:
        self._run, self._delivery = run, delivery
        self._meter = run.meters.consumer
        """Only consumers write its times, so that needs no lock."""

    def stats(self) -> PipelineStats:
        """What each stage has done so far, or had done when the run ended."""
        return run_locked(self._run.meters.read)

    def _take(self, consumer: object) -> Any:
        try:
            result = run_locked(self._delivery.take, consumer)
        except BaseException:  # After Ctrl-C here, a result may be neither held nor delivered.
            run_locked(self._run.stop, Cancelled("the pipeline was interrupted"))
            raise
        if type(result) is _Raise:
            if result.blame is not None:
                add_note(result.error, result.blame)
            raise result.error
        if result is _NOT_YET and (committer := self._delivery.committer) and committer.is_due():
            self._meter.note(1, False)
            committer.attend()
            self._meter.note(0, False)
        return result


class Results(_Results):
    """What `with pipeline(...)` gives."""

    def __iter__(self) -> Results:
        return self

    def __next__(self) -> Any:
        delivery, consumer = self._delivery, threading.current_thread()
        self._meter.note(0, False)
        while (result := self._take(consumer)) is _NOT_YET:
            self._run.results.block(delivery.has_news)
        if result is _END:
            raise StopIteration
        self._meter.note(1, False)
        return result


class AsyncResults(_Results):
    """What `async with pipeline(...)` gives."""

    def __init__(self, run: Run, delivery: Delivery, waker: Waker) -> None:
        super().__init__(run, delivery)
        self._waker = waker

    def __aiter__(self) -> AsyncResults:
        return self

    def __anext__(self) -> Coroutine[Any, Any, Any]:
        # The consumer is the task that asks. `asyncio.wait_for` may have another one wait.
        consumer = None
        if self._delivery.committer is not None:
            import anyio

            consumer = anyio.get_current_task().coro
        return self._next(consumer)

    async def _next(self, consumer: object) -> Any:
        delivery = self._delivery
        self._meter.note(0, False)
        # Before the result is taken, so that a cancellation cannot lose it.
        if delivery.has_news():
            await self._waker.checkpoint()
        while (result := self._take(consumer)) is _NOT_YET:
            await self._run.results.wait(delivery.has_news)
        if result is _END:
            raise StopAsyncIteration
        self._meter.note(1, False)
        return result
