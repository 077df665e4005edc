"""The handle on a result that is still being computed."""

from __future__ import annotations

from collections.abc import Generator
from functools import partial
from typing import Any, Self

from ..errors import Cancelled, InputError
from .fence import Fence, HasFence, block_until_settled, timed_out
from .loops.blocking import call_helpers, helpers
from .loops.wakers import current_waker, running_waker
from .operation import Operation
from .timeline.callbacks import LOCK, Callback, from_finalizer


class Pending(HasFence):
    """The future result of `module.submit` or `queue.call`.

    It can be awaited any number of times, from any loop. Cancelling such a wait ends only the
    wait; `cancel` stops the work, and so does leaving a `with` block.
    """

    __slots__ = ("_operation", "_keys")

    # `p[0]` never raises IndexError before the result exists, so iterating would never end.
    __iter__ = None

    def __init__(self, operation: Operation, keys: tuple[int | str, ...] = ()) -> None:
        self._operation = operation
        self._keys = keys

    @property
    def fence(self) -> Fence:
        """Reached when the result is valid."""
        return self._operation.fence

    def __await__(self) -> Generator[Any, None, Any]:
        operation, sleeper = self._operation, None
        with LOCK:
            if not operation._value and operation._error is None:
                sleeper = (running_waker() or current_waker()).sleeper()
                wake = sleeper.wake
                if operation._listener is None:
                    operation._listener = wake
                else:
                    operation._watch(1, wake)
        if sleeper is not None:
            try:
                if helpers:
                    call_helpers(None)
                yield from sleeper.sleep(None)
            except BaseException:
                from_finalizer(partial(_stop_listening, operation, wake))
                raise
        if operation._value and not self._keys:
            return operation.result
        return operation.outcome(self._keys)

    def result(self, timeout: float | None = None) -> Any:
        """Block until there is a result. A timeout ends the wait but not the work."""
        block_until_settled(self.fence, timeout, "await pending")
        if not self._operation.settled:
            raise timed_out(timeout, self.fence)
        return self._outcome()

    def cancel(self) -> bool:
        """Stop the work and fail its fence at once. Returns False if it had already ended."""
        return self._operation.cancel(Cancelled(f"{self._operation.label()} was cancelled"))

    def __getitem__(self, key: int | str) -> Pending:
        """One part of the result, by position or name."""
        if not isinstance(key, int | str):
            raise InputError(f"a Pending is indexed by position or name, but got {key!r}")
        return Pending(self._operation, (*self._keys, key))

    def _outcome(self) -> Any:
        return self._operation.outcome(self._keys)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def __repr__(self) -> str:
        operation = self._operation
        state = "done" if operation._value else "failed" if operation.settled else "unfinished"
        return f"<Pending {operation.label()}: {state}>"


def _stop_listening(operation: Operation, wake: Callback) -> None:
    with LOCK:
        operation._unwatch(1, wake)
