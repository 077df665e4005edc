"""The hooks through which traces and metrics see what devices do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from .timeline.callbacks import LOCK

if TYPE_CHECKING:
    from .device import DeviceCore
    from .memory.budget import Budget
    from .operation import Operation
    from .ops.execution import Execute
    from .timeline.base import Point

Shapes = Sequence[tuple[str, object]]
"""The name and shape of each input of a call."""


class Observer:
    """Is told of events on every device, from any thread, and often with the lock held.

    So each method must be quick, and must neither raise nor submit. Times are `time.monotonic_ns`.
    """

    def submitted(self, operation: Operation) -> None:
        """It was accepted, and has not started."""

    def ready(self, operation: Operation) -> None:
        """Its waits are met."""

    def settled(self, operation: Operation) -> None:
        """It has just succeeded or failed."""

    def executed(self, operation: Execute) -> None:
        """Its executor has stopped, and is about to be let go."""

    def performed(self, operation: Operation, name: str, start: int, end: int) -> None:
        """This thread ran a host call, or a workgroup in Python."""

    def ran_inline(
        self, device: DeviceCore, name: str, inputs: Callable[[], Shapes], start: int, end: int
    ) -> None:
        """This thread ran a whole call of the function `name`, with no operation."""

    def compiled(self) -> None:
        """A module's commands were recorded."""

    def signalled(self, points: Sequence[Point]) -> None:
        """The host raised these semaphores."""

    def memory_changed(self, budget: Budget) -> None:
        """Memory was granted or taken back."""


class _Audience:
    """`observers` is replaced whole, under the lock, so that it can be walked without."""

    __slots__ = ("observers",)

    def __init__(self) -> None:
        self.observers: tuple[Observer, ...] = ()

    def add(self, observer: Observer) -> None:
        with LOCK:
            self.observers += (observer,)

    def remove(self, observer: Observer) -> None:
        """Safe in a finalizer."""
        with LOCK:
            while True:
                before = self.observers
                others = tuple([each for each in before if each is not observer])
                if self.observers is before:  # Or else a finalizer has removed another meanwhile.
                    self.observers = others
                    return


AUDIENCE = _Audience()
