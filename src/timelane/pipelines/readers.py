"""Reads a plain or async iterable one value at a time, for the source and for `flat_map`."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, NamedTuple, Protocol

from ..queues.loops.lanes import Lanes
from ..queues.timeline.critical_section import any_thread, requires_lock, run_locked
from .reuse import ReuseCheck, is_stored
from .run import Run
from .waiting import Condition
from .work import Crew, Job, LoopTask, clean_up

VALUES_PER_TURN = 256
"""An async generator that never waits lets the loop's other tasks run after this many values."""

_END: Any = object()
_IS_ASYNC: Any = object()


class Outlet(Protocol):
    def prepare(self, value: Any) -> Any:
        """Copy what is needed of a value, before the iterator can change it. Without the lock.

        None skips the value.
        """

    def receive(self, prepared: Any) -> None:
        """Under the lock: the answer to one `pull`."""

    def end(self, error: BaseException | None) -> None:
        """Under the lock: there are no more values."""


class Seat(NamedTuple):
    """One thread's place in a stage. A simulator tells threads apart by `name`."""

    lanes: Lanes
    name: str


@requires_lock
class Reader:
    """Reads what `make()` gives. An async iterable is read by one task, and a plain one in `seat`,
    as it may block. Stopping closes a generator, where it has run.
    """

    def __init__(
        self,
        run: Run,
        seat: Seat,
        outlet: Outlet,
        make: Callable[[], Any],
        is_async: bool,
        timeout: float | None = None,
    ) -> None:
        """`is_async` has `make` called on the loop. `timeout` is for each value that is awaited."""
        self.is_pulling = False
        self._run, self._lanes, self._name, self._outlet = run, *seat, outlet
        self._make, self._is_async, self._timeout = make, is_async, timeout
        self._context = run.context.copy()
        in_context: Callable[..., Any] = self._context.run
        read_one = partial(in_context, self._read_one)
        self._crew = Crew(run, seat.lanes, f"call {seat.name}", read_one, self._has_read)
        self._iterator: Iterator[Any] | None = None
        self._check_reuse = ReuseCheck()
        self._made: Any = None
        """What a plain `make` gave, if that turned out to need the loop."""
        self._job: Job | None = None
        self._task: LoopTask | None = None
        self._asked = Condition()
        run.work[self] = None

    def pull(self) -> None:
        """Have the outlet get one value, or the end."""
        self.is_pulling = True
        if not self._is_async:
            self._job = self._crew.start(None)
            return
        if self._task is None:
            self._task = LoopTask(self._run, self._read_all, self._end)
        if self._timeout is not None:
            self._task.limit(self._name, self._timeout)
        self._asked.notify()

    def stop(self) -> None:
        # A task is work of its own. A job that has begun comes back here when it ends.
        if self._task is None and self._job not in self._run.work:
            self._end(None, None)

    def _end(self, result: None, error: BaseException | None) -> None:
        iterator, self._iterator = self._iterator, None
        if isinstance(iterator, GeneratorType) and iterator.gi_frame is not None:
            clean_up(self._run, self._lanes, lambda: self._context.run(iterator.close))
        if type(self._made) is CoroutineType:
            self._made.close()
        self.is_pulling, self._job, self._task, self._made = False, None, None, None
        self._run.retire(self)
        if not self._run.stopped:
            self._outlet.end(error)

    # On a lane.

    @any_thread
    def _read_one(self, _: None) -> Any:
        if self._iterator is None:
            made = self._make()
            if isinstance(made, AsyncIterable | CoroutineType):  # As from `lambda x: pages(x)`.
                self._made = made
                self._run.waker()
                return _IS_ASYNC
            self._iterator = iter(made)
            self._check_reuse.is_needed = not is_stored(made)
        prepare, run = self._outlet.prepare, self._run
        while (value := next(self._iterator, _END)) is not _END:
            if (prepared := prepare(value)) is not None:
                self._check_reuse(value)
                return prepared
            if run.stopped:
                break
        return _END

    def _has_read(self, _: None, prepared: Any, error: BaseException | None) -> None:
        if error is not None or prepared is _END or self._run.stopped:
            self._end(None, error)
        elif prepared is _IS_ASYNC:
            self._is_async = True
            self.pull()
        else:
            self.is_pulling, self._job = False, None
            self._outlet.receive(prepared)

    # On the loop.

    @any_thread
    async def _read_all(self) -> None:
        made = self._make() if self._made is None else self._made
        if type(made) is CoroutineType:
            made = await made
        iterator = aiter(made if isinstance(made, AsyncIterable) else _each(made))
        count = 0
        try:
            while (value := await anext(iterator, _END)) is not _END:
                if (prepared := self._outlet.prepare(value)) is not None:
                    self._check_reuse(value)
                    run_locked(self._has_awaited, prepared)
                del value, prepared
                count += 1
                if count % VALUES_PER_TURN == 0:
                    await self._run.waker().checkpoint()
                while not self.is_pulling:
                    await self._asked.wait(lambda: self.is_pulling)
        finally:
            if isinstance(iterator, AsyncGeneratorType):
                import anyio

                with anyio.CancelScope(shield=True):
                    await iterator.aclose()

    def _has_awaited(self, prepared: Any) -> None:
        if self._timeout is not None and self._task is not None:
            self._task.limit(self._name, None)
        self.is_pulling = False
        if not self._run.stopped:
            self._outlet.receive(prepared)


async def _each(values: Iterable[Any]) -> AsyncIterator[Any]:
    for value in values:
        yield value
