"""Queue-ordered allocation, and the way out when everyone waits for everyone else's memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...errors import InputError, OutOfMemory
from ..fence import Fence
from ..loops.deadlines import Deadline
from ..memory.budget import free
from ..memory.storage import FREED, Storage
from ..operation import PARKED, Operation, Site
from ..timeline.callbacks import LOCK, Notice, deliver
from ..timeline.explain import upstream

if TYPE_CHECKING:
    from ..device import DeviceCore

MANY_HOLDERS = 200
SEARCH_PAUSE = 0.05
"""After a search among many holders found no way out, seconds until the next may be made."""


class Alloca(Operation):
    """Takes memory for all of its storages at once, so that it never holds part and waits."""

    __slots__ = ("storages", "holder", "nbytes", "serial")

    kind = "alloca"

    def __init__(
        self,
        device: DeviceCore,
        site: Site,
        owner: Operation | None,
        storages: Sequence[Storage],
        holder: object,
    ) -> None:
        super().__init__(device, site, owner)
        self.storages = storages
        self.holder = holder
        self.nbytes = sum(storage.nbytes for storage in storages)
        self.serial = device._submissions
        device._budget.check_fits(self.nbytes)

    def start(self) -> None:
        budget = self.device._budget
        with LOCK:
            cancelled = self._error is not None
            if not cancelled:
                budget.join_line(self)
                self.park()
        if cancelled:
            self.retire()
            return
        budget.serve()
        deliver((), self.device._rest)

    def take_turn(self) -> Notice:
        """Leave the line with the memory. Hold the lock, and deliver what this returns."""
        budget = self.device._budget
        budget.leave_line(self)
        if not self.unpark():
            return (), None
        try:
            budget.grant(self.storages, self.holder)
        except OutOfMemory as error:
            return (self.retire,), error
        return (self.retire,), None

    def release(self) -> None:
        budget = self.device._budget
        with LOCK:
            withdrawn = budget.is_waiting(self)
            if withdrawn:
                budget.leave_line(self)
            self.storages, self.holder = (), None
        if withdrawn:
            budget.serve()

    def _needs_host(self) -> bool:
        budget = self.device._budget
        first = budget.first_in_line() if self.state is PARKED else None
        if first is None:
            return False
        return budget.unclaimed() + max(self.nbytes, first.nbytes) > budget.limit

    def label(self) -> str:
        return f"alloca of {self.nbytes} bytes"

    def _describe(self, value: int) -> str:
        budget = self.device._budget
        text = super()._describe(value)
        if self.state is PARKED:
            text += f", waiting for memory ({budget.live} of {budget.limit} bytes are in use)"
        return text


class Dealloca(Operation):
    """Frees its storage however it ends: also after a failure, which it then passes on."""

    __slots__ = ("storage",)

    kind = "dealloca"

    def __init__(
        self, device: DeviceCore, site: Site, owner: Operation | None, storage: Storage
    ) -> None:
        super().__init__(device, site, owner)
        self.storage: Storage | None = storage

    def admit(self, wait: Fence) -> Fence:
        storage = self.storage
        if self.owner is not None or storage is None:
            return super().admit(wait)
        if storage.dealloca is not None or storage.state is FREED:
            raise InputError("this buffer already has a dealloca")
        super().admit(wait)
        storage.dealloca = self
        if storage.budget is not None:
            storage.budget.claimed[storage] = self
        return wait

    def release(self) -> None:
        storage, self.storage = self.storage, None
        if storage is None:
            return
        if self.owner is None:
            with LOCK:
                storage.state, storage.dealloca = FREED, None
                if storage.budget is not None:
                    del storage.budget.claimed[storage]
        free(storage)


def break_standstill(device: DeviceCore) -> None:
    """With nothing running, help a line for memory that would otherwise never move.

    A request may overtake if memory can only come back through it. If none of those fits either and
    no memory can come back in any other way, the youngest of them fails.
    """
    budget = device._budget
    with LOCK:
        first = budget.first_in_line()
        if first is None or device._running or budget.fits(first.nbytes):
            return
        if device._search_paused:
            device._search_missed = True
            return
        needed, stuck_bytes = _needed_requests(device)
        hopeful = [
            request
            for holder in budget.held
            if holder != first.holder
            for request in budget.waiting.get(holder, ())
        ]
        fitting = [request for request in (*needed, *hopeful) if budget.fits(request.nbytes)]
        if fitting:
            notice = min(fitting, key=lambda request: request.serial).take_turn()
        elif needed and stuck_bytes + min(request.nbytes for request in needed) > budget.limit:
            youngest = max(needed, key=_birth)
            error = OutOfMemory(
                f"{youngest.nbytes} more bytes are needed, but {budget.live} of the memory_limit "
                f"of {budget.limit} bytes are held by work that is itself waiting for memory"
            )
            notice = ((youngest.owner or youngest).cancel,), error  # type: ignore[assignment]
        else:
            # Or else each further submission would walk them all.
            if len(budget.held) + len(budget.claimed) > MANY_HOLDERS:
                device._search_paused, device._search_missed = True, False
                Deadline(SEARCH_PAUSE, lambda: resume_search(device))
            return
    deliver((notice,))


def resume_search(device: DeviceCore) -> None:
    with LOCK:
        missed = device._search_missed
        device._search_paused = device._search_missed = False
    if missed:
        break_standstill(device)


def _birth(request: Alloca) -> int:
    return request.device._operations.get(request.owner or request, 0)


def _needed_requests(device: DeviceCore) -> tuple[list[Alloca], int]:
    """The requests in line that stand between held memory and its release, and how much that is."""
    budget = device._budget
    needed: dict[Alloca, None] = {}
    stuck_bytes = 0
    claims = [(h, nbytes) for h, nbytes in budget.held.items() if isinstance(h, Operation)]
    claims += [(op, storage.nbytes) for storage, op in budget.claimed.items()]
    for operation, nbytes in claims:
        blockers = [
            timeline
            for (timeline, _), _ in upstream([(operation, 1)])
            if isinstance(timeline, Alloca) and budget.is_waiting(timeline)
        ]
        if blockers:
            needed.update(dict.fromkeys(blockers))
            stuck_bytes += nbytes
    return list(needed), stuck_bytes
