"""A device's state: its pending operations, and the lanes and memory that they share."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ..errors import DeviceClosed, Overloaded
from .loops.lanes import Lanes, Threads
from .loops.waiting import inside_host_call
from .memory.allocator import Allocator
from .memory.budget import Budget, SeesMemory
from .timeline.critical_section import Action, before_unlock, requires_lock


class Phase(enum.Enum):
    OPEN = "open"
    DRAINING = "draining"
    CLOSED = "closed"


OPEN, DRAINING, CLOSED = Phase


@dataclass(frozen=True)
class DeviceLanes:
    width: int
    commands: Lanes
    """For the commands that users record, and for kernels in Python."""
    host: Lanes
    """For plain host calls."""
    service: Lanes
    """For transfers and the VM, which no function of a user's must be able to hold up."""
    kernels: Threads | None
    """The backend's own."""
    before_loop: Lanes | None = None
    """If there are any, an async host call passes through these on the way to its event loop."""

    def all(self) -> list[Threads]:
        every = (self.commands, self.host, self.service, self.kernels)
        return list({each: None for each in every if each is not None})


OperationT = TypeVar("OperationT")
ObserverT = TypeVar("ObserverT", bound=SeesMemory)


@requires_lock
class GenericDeviceState(Generic[OperationT, ObserverT]):
    """Work that ends in the critical section that submits it is counted but not entered."""

    def __init__(
        self, lanes: DeviceLanes, allocator: Allocator, memory_limit: int, max_pending: int
    ) -> None:
        self.lanes = lanes
        self.phase = OPEN
        self.max_pending = max_pending
        self.submissions = 0
        self.operations: dict[OperationT, None] = {}
        """Those that have not retired."""
        self.pending: set[OperationT] = set()
        """The user's own that have not settled."""
        self.observers: list[ObserverT] = []
        self.tallies: list[Callable[[OperationT, int], object]] = []
        """Are given each operation as it settles, and its nanoseconds since it was submitted."""
        self.budget = Budget(memory_limit, allocator, self.observers)
        self.when_empty: Action | None = None
        """Wakes whoever is closing the device."""
        self.review_memory: Callable[[Any], object] = lambda device_state: None
        """Looks for a way on when requests for memory are waiting."""

    def admit(self, is_limited: bool = True) -> None:
        """Count one of the user's submissions, or refuse it."""
        if self.phase is not OPEN:
            # A host call that is being drained may need more work in order to finish.
            caller = inside_host_call.get()
            if self.phase is CLOSED or caller is None or not caller.is_running():
                raise DeviceClosed("the device is closed")
        if len(self.pending) >= self.max_pending and is_limited:
            raise Overloaded(f"{len(self.pending)} submissions are pending, which is max_pending")
        self.submissions += 1

    def forget(self, operation: OperationT) -> None:
        self.operations.pop(operation, None)
        if self.when_empty is not None and not self.operations:
            self.when_empty()
        if self.budget.waiting:
            self.note_change()

    def note_change(self) -> None:
        """Who waits for whom may have changed."""
        if self.budget.waiting:
            before_unlock(self._review)

    def _review(self) -> None:
        self.review_memory(self)
