"""Python callables as queue operations."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Awaitable, Callable
from inspect import CO_COROUTINE, iscoroutinefunction
from types import CoroutineType, FunctionType
from typing import TYPE_CHECKING, Any

from ...errors import Cancelled, InputError, LoopError
from ..fence import REACHED
from ..loops.wakers import Action, Waker
from ..observers import AUDIENCE
from ..operation import RETIRED, RUNNING, Operation, Site
from ..pending import Pending
from ..timeline.callbacks import LOCK

if TYPE_CHECKING:
    from ..device import DeviceCore

inside_host_call: contextvars.ContextVar[HostCall | None] = contextvars.ContextVar(
    "timelane_host_call", default=None
)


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
    """

    __slots__ = ("_fn", "_args", "_name", "_context", "_waker", "_on_loop", "_cancel_task")

    kind = "call"

    def __init__(
        self,
        device: DeviceCore,
        site: Site,
        owner: Operation | None,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        context: contextvars.Context,
        waker: Waker | None,
    ) -> None:
        Operation.__init__(self, device, site, owner)
        self._fn: Any = fn
        self._args = args
        self._context: Any = context
        self._waker = waker
        self._cancel_task: Action | None = None
        if type(fn) is FunctionType:
            self._name = fn.__name__
            self._on_loop = fn.__code__.co_flags & CO_COROUTINE != 0
        elif callable(fn):
            self._name = str(getattr(fn, "__name__", type(fn).__name__))
            self._on_loop = is_async(fn)
        else:
            raise InputError(f"call takes a callable, but got {type(fn).__name__}")
        if self._on_loop and waker is None:
            raise self._no_loop()

    def _no_loop(self) -> LoopError:
        return LoopError(
            f"{self._name} is async, so it needs an event loop: submit it from a task, as in "
            "`await queue.call(...)` or `await module.invoke(...)`"
        )

    def start(self) -> None:
        if self._on_loop or AUDIENCE.observers:
            self.device._host_start(self, self._move_to_loop if self._on_loop else self._run)
        else:
            self.device._host_lanes.put(self._run, self.priority)

    def _enter(self) -> Any:
        inside_host_call.set(self)
        if not self._args:
            return self._fn()
        return self._fn(*[a._outcome() if isinstance(a, Pending) else a for a in self._args])

    def _run(self) -> None:
        if self._error is not None:
            self.retire()
            return
        try:
            if AUDIENCE.observers:  # The simulator is one.
                result = self.device._perform(self, self._name, self._context.run, self._enter)
            else:
                result = self._context.run(self._enter)
        except BaseException as error:
            self.retire(error)
            return
        if type(result) is CoroutineType:  # Such as from `lambda: fetch(url)`.
            self._fn, self._args, self._on_loop = (lambda: result), (), True
            self._move_to_loop(result.close)
        elif self.owner is not None or AUDIENCE.observers or not self._succeed_alone(result):
            self._finish(result, None)

    def _succeed_alone(self, result: Any) -> bool:
        """`retire` in one step, if nothing depends on this call but the task that awaits it."""
        self.release()
        device = self.device
        LOCK.acquire()  # Half the cost of `with`, and no Ctrl-C can come between on a lane.
        try:
            if self._watchers or self._signals or self._error is not None:
                return False
            self.result, self._value, self.state = result, 1, RETIRED
            listener, self._listener, self.wait = self._listener, None, REACHED
            device._unsettled -= 1
            del device._operations[self]
        finally:
            LOCK.release()
        if listener is not None:
            listener(None)
        device._rest()
        return True

    def _move_to_loop(self, discard: Action = lambda: None) -> None:
        waker = self._waker

        def spawn() -> None:
            if waker is None or waker.closed or self._error is not None:
                discard()
                ended = Cancelled(f"the event loop that was to run {self._name} has ended")
                self.retire(self._no_loop() if waker is None else ended)
            else:
                start: Callable[[], Awaitable[Any]] = self._enter
                self._cancel_task = waker.spawn(start, self._context, self._finish)

        if waker is None:
            spawn()
        else:
            waker.post(spawn)

    def _finish(self, result: Any, error: BaseException | None) -> None:
        if self._error is None:
            self.result = result
        self.retire(error)

    def stop(self) -> None:
        waker = self._waker
        if self._on_loop and waker is not None:

            def cancel_task() -> None:
                if waker.closed:
                    self.retire()
                elif self._cancel_task is not None:
                    self._cancel_task()

            waker.post(cancel_task)

    def rescue(self) -> None:
        waker = self._waker
        if self._on_loop and self.state is RUNNING and waker and not waker.is_running():
            self.retire(Cancelled(f"the event loop that was running {self._name} has stopped"))

    def release(self) -> None:
        self._fn = self._context = self._waker = self._cancel_task = None
        self._args = ()

    def label(self) -> str:
        return f"call {self._name}"

    def _needs_loop(self) -> object | None:
        return self._waker if self._on_loop else None
