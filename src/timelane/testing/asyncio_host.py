"""Takes over a running asyncio or uvloop loop, by replacing some of its methods for a while."""

import asyncio
import contextlib
import contextvars
import gc
import itertools
import sys
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial, wraps
from inspect import iscoroutinefunction
from typing import Any

import anyio

from ..queues.loops.asyncio_waker import AsyncioWaker
from ..queues.loops.wakers import Sleeper
from ..queues.timeline.critical_section import Action
from ..support.internals import asyncio_loop as internals
from ..support.internals.asyncio_tasks import current_task
from ..support.internals.patching import replace
from . import anyio_hooks
from .driver import Driver
from .events import CALLBACK, TIMER, WORK, Event
from .host import LoopHost, ScheduledWaker, seed_of_context, thread_label
from .places import is_anyios
from .tasks import SimTask
from .threads import SimThreads

Context = contextvars.Context

_REPLACED = (
    *("time", "call_soon", "call_soon_threadsafe", "call_later", "call_at"),
    *("create_future", "create_task", "run_in_executor", "call_exception_handler"),
)
_IO_METHODS = (
    *("add_reader", "add_writer", "add_signal_handler", "getaddrinfo", "getnameinfo"),
    *("create_connection", "create_server", "create_unix_connection", "create_unix_server"),
    *("create_datagram_endpoint", "connect_accepted_socket"),
    *("connect_read_pipe", "connect_write_pipe", "subprocess_exec", "subprocess_shell"),
    *("sock_accept", "sock_connect", "sock_recv", "sock_recv_into", "sock_sendall"),
)


class SeededFuture(asyncio.Future[Any]):
    """Sets of these are walked in an order that follows the seed, and not their addresses."""

    seeded_hash: int

    def __hash__(self) -> int:
        return self.seeded_hash


class SeededTask(asyncio.Task[Any]):
    def __init__(self, host: "AsyncioHost", coroutine: Any, **options: Any) -> None:
        self._host, self._hash = host, host.next_hash()
        super().__init__(coroutine, **options)

    def __hash__(self) -> int:
        return self._hash

    def cancel(self, msg: Any = None) -> bool:
        if not is_anyios(sys._getframe(1)):
            return super().cancel(msg)
        self._host.rank = self._hash  # anyio walks its scopes in the order of their addresses.
        try:
            return super().cancel(msg)
        finally:
            self._host.rank = None


class _AsyncioTask(SimTask):
    real: asyncio.Task[Any]
    peers: "dict[asyncio.Task[Any], _AsyncioTask]"
    scopes: list[anyio.CancelScope]
    outer_scopes: list[anyio.CancelScope]
    """Those that it was started in."""
    on_future: Callable[[], object] | None = None

    def coroutine(self) -> Coroutine[Any, Any, Any]:
        return self.real.get_coro()  # type: ignore[return-value]

    def given_name(self) -> str:
        name = self.real.get_name()
        is_default = name.startswith("Task-") and name[5:].isdigit()
        return getattr(self.coroutine(), "__name__", "task") if is_default else name

    def awaited(self) -> SimTask | str | None:
        future = internals.awaited_by(self.real)
        if isinstance(future, asyncio.Task):
            return self.peers.get(future) or "a task outside the test"
        if future is None:
            return None
        return "the tasks of asyncio.gather" if internals.is_gathering(future) else "a future"

    def cancel_politely(self) -> bool:
        if self.real.cancelling() or any(s.shield for s in (*self.outer_scopes, *self.scopes)):
            return False
        # anyio gives each task of a group a scope. To cancel the task would take the others along.
        frame = getattr(self.coroutine(), "cr_frame", None)
        has_own_scope = self.scopes and frame is not None and is_anyios(frame)
        (self.scopes[0] if has_own_scope else self.real).cancel()
        return True

    def cancel(self) -> None:
        self.real.cancel()

    def kill(self) -> None:
        with contextlib.suppress(Exception):
            self.coroutine().close()
        self.real.cancel()


class AsyncioHost(LoopHost):
    has_batches = False

    def __init__(self, undo: ExitStack, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(undo, _ScheduledAsyncioWaker(loop))
        self.rank: int | None = None
        """For the events that are made now."""
        self._loop, self._context = loop, contextvars.copy_context()
        self._waiter: asyncio.Future[None] | None = None
        self._tasks: dict[asyncio.Task[Any], _AsyncioTask] = {}
        self._failed: dict[int, tuple[str, weakref.ref[asyncio.Task[Any]]]] = {}
        """By `id`, which is all that is left to tell one by when it is collected."""
        self._is_starting_own = False
        self._driving_task: object = None
        self._interruptions: list[BaseException] = []
        self._real = {name: replace(undo, loop, name, getattr(self, name)) for name in _REPLACED}
        for name in _IO_METHODS:
            replace(undo, loop, name, self._noting_io(getattr(loop, name)))
        replace(undo, asyncio, "as_completed", partial(self._as_completed, asyncio.as_completed))
        replace(undo, asyncio, "all_tasks", partial(self._all_tasks, asyncio.all_tasks))
        anyio_hooks.install(undo, self._running_task)

    def begin_seed(self, driver: Driver, start_of: Callable[[float], float]) -> None:
        super().begin_seed(driver, start_of)
        self._handler, self._hashes = self._loop.get_exception_handler(), itertools.count()

    def end_seed(self) -> None:
        super().end_seed()
        self._tasks, self._failed = {}, {}

    def next_hash(self) -> int:
        assert self.driver is not None
        return hash((self.driver.seed, next(self._hashes))) >> 8

    # For the driver.

    def real_time(self) -> float:
        return float(self._real["time"]())

    def spawn(self, main: Callable[[], Awaitable[None]], context: Context) -> None:
        self.create_task(main(), context=context)

    async def run(self, events: Iterator[Event]) -> None:
        def perform() -> None:
            self._perform(events)
            _resolve(over)

        self._driving_task = current_task(self._loop)
        over, handle = self._real["create_future"](), self._real["call_soon"](perform)
        try:
            await over
        finally:
            handle.cancel()
        if self._interruptions:
            raise self._interruptions.pop()

    def _perform(self, events: Iterator[Event]) -> None:
        """In a callback, as no task can run inside another."""
        assert self.driver is not None
        try:
            for event in events:
                self.driver.perform(event)
        except BaseException as error:  # Such as Ctrl-C, which is for whoever awaits `explore`.
            self._interruptions.append(error)

    def _catch_up(self) -> None:
        """Run what a real callback has asked for, as soon as the real loop would."""
        if self.driver is not None:
            self._perform(self.driver.events(0))

    async def wait(self, seconds: float) -> None:
        self._waiter = waiter = self._real["create_future"]()
        # uvloop would round a shorter time down to none.
        timer = self._real["call_later"](seconds and max(seconds, 0.001), _resolve, waiter)
        try:
            await waiter
        finally:
            self._waiter = None
            timer.cancel()

    def ring(self) -> None:
        if (waiter := self._waiter) is not None:
            self._waiter = None
            self._real["call_soon_threadsafe"](_resolve, waiter, context=self._context.copy())

    def idle_waiters(self, gap: float) -> None:
        """asyncio has no way to wait for a lull."""

    def has_real_timer_within(self, seconds: float) -> bool:
        # uvloop has no list of its timers, but each refers to its loop.
        timers = (
            each for each in gc.get_referrers(self._loop) if type(each).__name__ == "TimerHandle"
        )
        now = self.real_time()
        return any(not each.cancelled() and abs(each.when() - now) < seconds for each in timers)

    def collect_errors(self, driver: Driver) -> None:
        for name, ref in self._failed.values():
            if (task := ref()) is not None and internals.has_unretrieved_error(task):
                driver.errors.append((f"the task {name}", task.exception() or Exception()))

    # In place of the loop's methods.

    def time(self) -> float:
        driver = self.inside()
        return self.real_time() if driver is None else self.time_of(driver)

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> Any:
        real = internals.task_resumed_by(callback)
        task = None if real is None else self._tasks.get(real)
        driver = self.driver if task is not None and task.is_own else self.inside(context)
        if driver is None:
            return self._real["call_soon"](callback, *args, context=context)
        handle = asyncio.Handle(callback, args, self._loop, context)
        if real is None:
            event = driver.schedule.make(CALLBACK, partial(internals.run_handle, handle))
        else:
            task = task or self._adopt(driver, real, self.is_marked(context))
            action = partial(self._step, driver, task, handle)
            event = driver.schedule.make_step(task, action, real is current_task(self._loop))
        event.rank = self.rank
        driver.schedule.post(self._tied_to(handle, context, event))
        if not driver.is_inside():
            self._real["call_soon"](self._catch_up, context=self._context.copy())
        return handle

    def call_soon_threadsafe(self, call: Any, *args: Any, context: Context | None = None) -> Any:
        if self.driver is not None and self.driver.is_inside():
            handle = self.call_soon(call, *args, context=context)
            if (job := self.driver.threads.here.job) is not None and job.has_returned:
                job.end()
            return handle
        self.has_mail = True
        if context is None and self.is_tests_thread():
            context = contextvars.copy_context()
            context.run(seed_of_context.set, self.mark)
        return self._real["call_soon_threadsafe"](call, *args, context=context)

    def call_later(self, delay: float, call: Any, *args: Any, context: Any = None) -> Any:
        if (driver := self.inside()) is None:
            return self._real["call_later"](delay, call, *args, context=context)
        when = self.time_of(driver) + delay
        handle = internals.UnlistedTimer(when, call, args, self._loop, context)
        driver.schedule.post_after(delay, self._timer(driver, handle, context))
        return handle

    def call_at(self, when: float, call: Any, *args: Any, context: Any = None) -> Any:
        if (driver := self.inside()) is None:
            return self._real["call_at"](when, call, *args, context=context)
        handle = internals.UnlistedTimer(when, call, args, self._loop, context)
        self.post_deadline(driver, when, self._timer(driver, handle, context))
        return handle

    def _timer(self, driver: Driver, handle: asyncio.Handle, context: Context | None) -> Event:
        event = driver.schedule.make(TIMER, partial(internals.run_handle, handle))
        return self._tied_to(handle, context, event)

    def _tied_to(self, handle: asyncio.Handle, context: Context | None, event: Event) -> Event:
        event.is_off = handle.cancelled
        if not self.is_marked(context):
            event.hand_back = partial(self._hand_back, handle)
        return event

    def _hand_back(self, handle: asyncio.Handle, seconds: float) -> None:
        def run() -> None:
            if not handle.cancelled():
                internals.run_handle(handle)

        if seconds:
            self._real["call_later"](seconds, run)
        else:
            self._real["call_soon"](run)

    def create_future(self) -> Any:
        if self.inside() is None:
            return self._real["create_future"]()
        future = SeededFuture(loop=self._loop)
        future.seeded_hash = self.next_hash()
        return future

    def create_task(self, coro: Any, **options: Any) -> Any:
        if (driver := self.inside()) is None:
            return self._real["create_task"](coro, **options)
        is_own = self.is_marked(None) or driver.schedule.cause().actor.is_own
        outer, self._is_starting_own = self._is_starting_own, is_own
        try:
            if self._loop.get_task_factory() is None:
                real = SeededTask(self, coro, loop=self._loop, **options)
            else:
                real = self._real["create_task"](coro, **options)
            if real not in self._tasks:  # It has started eagerly.
                self._note_end(driver, self._adopt(driver, real, is_own))
        finally:
            self._is_starting_own = outer
        return real

    def _adopt(self, driver: Driver, real: asyncio.Task[Any], is_marked: bool) -> _AsyncioTask:
        task = self._tasks[real] = driver.tasks.add(
            _AsyncioTask, is_marked or self._is_starting_own
        )
        task.real, task.peers, task.scopes = real, self._tasks, []
        starter = driver.schedule.cause().actor
        task.outer_scopes = (
            [*starter.outer_scopes, *starter.scopes] if isinstance(starter, _AsyncioTask) else []
        )
        return task

    def _step(self, driver: Driver, task: _AsyncioTask, handle: asyncio.Handle) -> None:
        event = driver.schedule.cause()
        driver.tasks.before_step(task, event)
        try:
            internals.run_handle(handle)
        finally:
            if not self._note_end(driver, task):
                driver.tasks.after_step(task, event)
                if task.on_future is not None and internals.awaited_by(task.real) is not None:
                    task.on_future()

    def _note_end(self, driver: Driver, task: _AsyncioTask) -> bool:
        if is_done := task.real.done():
            driver.tasks.remove(task)
            del self._tasks[task.real]
            if task.is_own and internals.has_unretrieved_error(task.real):
                self._failed[id(task.real)] = driver.tasks.name_of(task), weakref.ref(task.real)
            del task.real
        return is_done

    def call_exception_handler(self, details: dict[str, Any]) -> None:
        driver, error = self.inside(), details.get("exception")
        # A handler that the test has set shows that it expects errors there.
        is_expected = self._loop.get_exception_handler() is not self._handler
        if not driver or error is None or is_expected or not driver.options.catches_unretrieved:
            self._real["call_exception_handler"](details)
        elif isinstance(future := details.get("future"), asyncio.Task):
            if id(future) in self._failed:
                driver.errors.append((f"the task {self._failed[id(future)][0]}", error))
        elif future is not None:
            driver.errors.append(("a future", error))
        else:
            source = "a callback" if "handle" in details else f"{details.get('message')!r}: it"
            driver.errors.append((source, error))

    def run_in_executor(self, executor: Executor | None, function: Any, *args: Any) -> Any:
        if (driver := self.inside()) is None:
            return self._real["run_in_executor"](executor, function, *args)
        executor = executor or internals.chosen_default_executor(self._loop)
        if executor is not None and not isinstance(executor, ThreadPoolExecutor):
            driver.external_activity.futures.append(work := executor.submit(function, *args))
            return asyncio.wrap_future(work, loop=self._loop)
        future, label = self.create_future(), thread_label(function)
        body = partial(_call, driver, future, label, partial(function, *args))
        if executor is None:
            driver.threads.start(label, body)
        else:
            job = driver.threads.line_up(executor, internals.width_of(executor), label, body)

            def note_shutdown(work: Future[None]) -> None:
                if work.cancelled():
                    driver.threads.drop(job)
                    self._loop.call_soon_threadsafe(future.cancel)

            try:
                work = executor.submit(job.main)
            except BaseException:
                driver.threads.drop(job)
                raise
            work.add_done_callback(note_shutdown)
            future.add_done_callback(lambda _: driver.threads.withdraw(job))
        return future

    def _running_task(self) -> tuple[SimThreads, _AsyncioTask] | None:
        driver, real = self.inside(), current_task(self._loop)
        if driver is None or real is None or driver.threads.here.job is not None:
            return None
        task = self._tasks.get(real)
        return None if task is None else (driver.threads, task)

    def _noting_io(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """It is async if `method` is, since `mock.patch` chooses its kind of mock by that."""

        def call(*args: Any, **options: Any) -> Any:
            if (driver := self.inside()) is not None:
                driver.tasks.does_io = True
            return method(*args, **options)

        async def call_async(*args: Any, **options: Any) -> Any:
            return await call(*args, **options)

        return wraps(method)(call_async if iscoroutinefunction(method) else call)

    def _all_tasks(self, real: Callable[..., set[Any]], loop: object = None) -> set[Any]:
        """A test that counts its tasks, or cancels them all, must not meet the one that runs it."""
        return real(loop) - {self._driving_task} if self.inside() else real(loop)

    def _as_completed(self, real: Callable[..., Any], fs: Iterable[Any], **options: Any) -> Any:
        """asyncio starts coroutines in the order of their addresses here."""
        if self.inside() is not None and isinstance(fs, Iterable):
            order = sorted(dict.fromkeys(fs), key=lambda _: self.next_hash() % 1009)
            fs = [asyncio.ensure_future(each) for each in order]
        return real(fs, **options)


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def _call(driver: Driver, future: asyncio.Future[Any], label: str, function: Action) -> None:
    """On a thread. The result reaches the loop in a later event, so results may pass each other."""
    try:
        settle = partial(future.set_result, function())
    except StopIteration as error:  # A future refuses it.
        settle = partial(future.set_exception, RuntimeError(f"{label} raised {error!r}"))
    except BaseException as error:
        settle = partial(future.set_exception, error)

    def report() -> None:
        future.get_loop().call_soon(lambda: future.done() or settle())

    driver.schedule.post(driver.schedule.make(WORK, report))


class _FutureSleeper:
    """A real future, so that the task's next step is an event of its own."""

    def __init__(self, waker: "_ScheduledAsyncioWaker", loop: asyncio.AbstractEventLoop) -> None:
        self._waker, self._future = waker, loop.create_future()

    def wake(self, error: BaseException | None = None) -> None:
        self._waker.post(self._resume)

    def _resume(self) -> None:
        if not self._waker.closed:
            _resolve(self._future)

    async def sleep(self, timeout: float | None) -> None:
        loop = self._future.get_loop()
        timer = None if timeout is None else loop.call_later(timeout, self._resume)
        try:
            await self._future
        finally:
            if timer is not None:
                timer.cancel()


class _ScheduledAsyncioWaker(ScheduledWaker, AsyncioWaker):
    def sleeper(self) -> Sleeper:
        return _FutureSleeper(self, self._loop)
