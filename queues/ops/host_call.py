"""Python callables as queue operations."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Sequence
from inspect import CO_COROUTINE, iscoroutinefunction
from types import CoroutineType, FunctionType
from typing import Any

from ...errors import Cancelled, InputError, LoopError
from ...support.nests import snapshot
from ..device_state import CLOSED
from ..lifecycle import READY, RUNNING
from ..loops.waiting import Wait, inside_host_call
from ..loops.wakers import Waker
from ..operation import DeviceState, Keys, Operation, select
from ..pending import Pending
from ..timeline.base import Point, Points
from ..timeline.critical_section import Action, after_unlock, any_thread, run_locked
from ..timeline.sites import Site
from .python_executor import perform


def is_async(fn: Callable[..., Any]) -> bool:
    code = getattr(fn, "__code__", None)
    if code is not None:
        return bool(code.co_flags & CO_COROUTINE)
    if isinstance(fn, functools.partial):
        return is_async(fn.func)
    return iscoroutinefunction(type(fn).__call__)


class HostCall(Operation):
    """Runs a plain callable on a host lane, or an async one as a task on the submitter's loop.

    Either sees the submitter's context variables. A `Pending` argument is replaced by its result.

    A plain callable runs to its end, unless its class has the method `timelane_interruptible`. That
    gives a callable for one run, whose `interrupt` makes the run end soon, and does not block.
    """

    __slots__ = (
        *("fn", "args", "name", "_context", "_waker", "_is_async", "_cancel_task"),
        *("_is_in_body", "_has_returned", "_waits", "_sharing", "_interrupt"),
    )

    kind = "call"

    def __init__(
        self,
        device_state: DeviceState,
        site: Site,
        wait: Points,
        owner: Operation | None,
        fn: Callable[..., Any],
        args: Sequence[Any],
        context: contextvars.Context,
        waker: Waker | None,
    ) -> None:
        Operation.__init__(self, device_state, site, wait, owner)
        self.fn: Any = fn
        self.args = args
        self._context: Any = context
        self._waker = waker
        self._cancel_task: Action | None = None
        self._interrupt: Action | None = None
        self._is_in_body = self._has_returned = False
        self._waits: tuple[Wait, ...] = ()
        self._sharing: _Sharing | None = None
        if type(fn) is FunctionType:
            self.name = fn.__name__
            self._is_async = fn.__code__.co_flags & CO_COROUTINE != 0
        elif callable(fn):
            self.name = str(getattr(fn, "__name__", type(fn).__name__))
            self._is_async = is_async(fn)
        else:
            raise InputError(f"call takes a callable, but got {type(fn).__name__}")
        if self._is_async and waker is None:
            raise self._no_loop()

    @any_thread
    def _no_loop(self) -> LoopError:
        return LoopError(
            f"{self.name} is async, so it needs an event loop: submit it from a task, as in "
            "`await queue.call(...)` or `await module.invoke(...)`"
        )

    def proceed(self) -> bool:
        if self.state is READY:
            self.state = RUNNING
            lanes = self.device_state.lanes
            target = lanes.before_loop if self._is_async else lanes.host
            if target is None:
                self._move_to_loop()
            else:
                target.put(self, self.priority, name=f"call {self.name}")
        return self._has_returned

    # On a lane.

    def claim(self) -> bool:
        if hasattr(type(self.fn), "timelane_interruptible"):
            self.fn = self.fn.timelane_interruptible()
            self._interrupt = self.fn.interrupt
        self._is_in_body = self.error is None
        return self._is_in_body

    @any_thread
    def run(self) -> None:
        try:
            if self._is_async:
                perform(self, self.label(), run_locked, self._move_to_loop)
                return
            result = perform(self, self.name, self._context.run, self._enter)
            if type(result) is CoroutineType:  # Such as from `lambda: fetch(url)`.
                run_locked(self._continue_on_loop, result)
            else:
                self._report(result, None)
        except BaseException as error:
            if self._has_returned:  # Ctrl-C, on a simulated lane. No failure would carry it now.
                raise
            run_locked(self.abandon, error)

    @any_thread
    def _enter(self) -> Any:
        inside_host_call.set(self)
        if not self.args:
            return self.fn()
        return self.fn(
            *[a.operation.argument(a.path) if type(a) is Pending else a for a in self.args]
        )

    @any_thread
    def convert(self, returned: Any) -> Any:
        """The result for what the callable has returned."""
        return returned

    @any_thread
    def _report(self, returned: Any, error: BaseException | None) -> None:
        if error is None:
            try:
                run_locked(self._succeed, self.convert(returned))
                return
            except Exception as raised:
                error = raised
        run_locked(self.abandon, error)

    def _succeed(self, result: Any) -> None:
        self.wake()
        self.result = result if self.error is None else None
        self._has_returned, self._is_in_body = True, False

    def abandon(self, error: BaseException) -> None:
        self.fail(error)
        self.wake()
        self._is_in_body = False

    # On an event loop.

    def _continue_on_loop(self, coroutine: Any) -> None:
        self.fn, self.args, self._is_async = _Started(coroutine), (), True
        self._move_to_loop()

    def _move_to_loop(self) -> None:
        self.wake()
        self._is_in_body = False
        if self._waker is None:
            raise self._no_loop()
        if self.error is None:
            self._waker.add_dependent(self)
            self._waker.post(functools.partial(self._spawn, self._waker))

    @any_thread
    def _spawn(self, waker: Waker) -> None:
        try:
            if waker.closed:
                run_locked(self.check_loop, waker)
            elif run_locked(self.claim):
                self._cancel_task = waker.spawn(self._enter, self._context, self._report)
        except BaseException as error:
            run_locked(self.abandon, error)
            raise

    @any_thread
    def _cancel_on_loop(self) -> None:
        if self._cancel_task is not None and self._waker is not None and not self._waker.closed:
            self._cancel_task()

    def check_loop(self, waker: Waker) -> None:
        if waker.closed or waker.has_ended():
            self.abandon(Cancelled(f"the event loop that was to run {self.name} has ended"))

    def clean_up(self) -> bool:
        waker = self._waker
        if self._is_in_body:
            if self._is_async and waker is not None:
                waker.post(self._cancel_on_loop)
            if self._interrupt is not None:
                after_unlock(self._interrupt)
            return False
        if self._is_async and waker is not None:
            waker.remove_dependent(self)
            if type(self.fn) is _Started:
                self.fn.discard()
        self.fn = self._context = self._waker = self._cancel_task = self._interrupt = None
        self.args = ()
        return True

    def orphan(self) -> None:
        self._is_in_body = False

    # What it waits for.

    def is_running(self) -> bool:
        return self._is_in_body

    def add_wait(self, wait: Wait) -> None:
        if self._is_in_body:
            if self.device_state.phase is CLOSED and not self._is_async:
                raise self._closed()
            self._waits += (wait,)
            self.device_state.note_change()

    def remove_wait(self, wait: Wait) -> None:
        self._waits = tuple(each for each in self._waits if each is not wait)

    def break_off(self) -> None:
        if not self._is_async:
            for wait in self._waits:
                wait.break_off(self._closed())
        elif self._waker is not None and not self._waker.is_running():
            self.abandon(self._closed())

    def _closed(self) -> Cancelled:
        return Cancelled(f"{self.label()} was cancelled: the device was closed")

    def is_active(self) -> bool:
        if self.state is not RUNNING and not self._is_in_body:
            return False
        if self._is_async and (self._waker is None or not self._waker.is_running()):
            return False
        return not self._waits or any(wait.is_timed for wait in self._waits)

    def needs(self, value: int) -> Sequence[Point] | None:
        awaited = (point for wait in self._waits for points in wait.choices for point in points)
        return [*self.wait, *awaited]

    def needs_loop(self) -> object | None:
        return self._waker if self._is_async else None

    def label(self) -> str:
        return f"call {self.name}"

    # Its result.

    def _share(self, with_reader: bool) -> _Sharing:
        if self._sharing is None:
            self._sharing = _Sharing(with_reader)
        return self._sharing

    def expect_reader(self) -> None:
        sharing = run_locked(self._share, True)
        if not sharing.reader_came_first and not sharing.copies:
            sharing.copies.append(snapshot(self.result))

    def outcome(self, keys: Keys = ()) -> Any:
        if self.error is not None:
            self.check()
        result = self.result
        if result is not None and (sharing := run_locked(self._share, False)).reader_came_first:
            if not sharing.copies:
                sharing.copies.append(snapshot(result))
            result = sharing.copies[0]
        return select(result, keys) if keys else result

    def operand(self, keys: Keys) -> Any:
        sharing = self._share(True)
        return select(self.result if sharing.reader_came_first else sharing.copies[0], keys)


class _Sharing:
    """A result that both the user and a module's call want: whichever asks second gets a copy."""

    __slots__ = ("reader_came_first", "copies")

    def __init__(self, reader_came_first: bool) -> None:
        self.reader_came_first = reader_came_first
        self.copies: list[Any] = []
        """Only the first counts. Threads that race each add their own."""


class _Started:
    """A coroutine that a plain callable has returned, as a callable that gives it once."""

    def __init__(self, coroutine: Any) -> None:
        self._coroutine = coroutine

    def __call__(self) -> Any:
        coroutine, self._coroutine = self._coroutine, None
        return coroutine

    def discard(self) -> None:
        if (coroutine := self()) is not None:
            coroutine.close()
