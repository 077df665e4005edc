"""The handle on a result that is still being computed."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, Self

from ..errors import Cancelled, InputError
from ..support.checks import check_timeout
from .loops.current import no_loop, running_waker
from .loops.fence import Fence, HasFence
from .loops.waiting import block_until_settled, until_ended
from .operation import Keys, Operation
from .timeline.critical_section import run_locked
from .timeline.explain import timed_out


class Pending(HasFence):
    """The future result of `module.submit` or `queue.call`.

    It can be awaited any number of times, from any loop. Cancelling such a wait ends only the
    wait; `cancel` stops the work, and so does leaving a `with` block.
    """

    __slots__ = ("operation", "path")

    # `p[0]` never raises IndexError before the result exists, so iterating would never end.
    __iter__ = None

    def __init__(self, operation: Operation, path: Keys = ()) -> None:
        self.operation = operation
        self.path = path

    @property
    def fence(self) -> Fence:
        """Reached when the result is valid."""
        return self.operation.fence

    def __await__(self) -> Generator[Any, None, Any]:
        operation = self.operation
        for timeline, _ in operation.readable(self.path):
            if not timeline.value and timeline.error is None:
                yield from until_ended(timeline, running_waker() or no_loop())
        return operation.outcome(self.path)

    def result(self, timeout: float | None = None) -> Any:
        """Block until there is a result. A timeout ends the wait but not the work. It does not
        cover copying a finished result from a GPU.
        """
        timeout, points = check_timeout(timeout), self.fence.points
        readable = self.operation.readable(self.path)
        block_until_settled(points, timeout, "await pending")
        if not self.operation.is_settled:
            raise run_locked(timed_out, timeout, points)
        for point in readable[1:]:
            block_until_settled((point,), None, "await pending")
        return self.operation.outcome(self.path)

    def cancel(self) -> bool:
        """Stop the work and fail its fence at once. Returns False if it had already ended."""
        operation = self.operation
        if operation.is_settled:
            return False
        error = Cancelled(f"{operation.label()} was cancelled")
        run_locked(operation.fail, error)
        return operation.error is error

    def __getitem__(self, key: int | str) -> Pending:
        """One part of the result, by position or name."""
        if not isinstance(key, int | str):
            raise InputError(f"a Pending is indexed by position or name, but got {key!r}")
        return Pending(self.operation, (*self.path, key))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def __repr__(self) -> str:
        operation = self.operation
        state = "done" if operation.value else "failed" if operation.is_settled else "unfinished"
        return f"<Pending {operation.label()}: {state}>"
