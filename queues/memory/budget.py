"""A device's memory limit: who holds how much, and who is next in line."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...errors import OutOfMemory
from ..observers import AUDIENCE
from ..timeline.base import Timeline
from ..timeline.callbacks import LOCK, deliver
from .blocks import Block, BlockCache
from .storage import FREED, LIVE, PROMISED, Storage

if TYPE_CHECKING:
    from ..operation import Operation
    from ..ops.allocation import Alloca

MAX_IDLE_BYTES = 1 << 30


class Budget:
    """Grants memory in turn. Nobody overtakes a request that does not fit, so none is starved.

    A holder is the call, task or thread on whose behalf memory was taken.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.live = 0
        self.peak = 0
        self.cache = BlockCache()
        self.held: dict[object, int] = {}
        self.claimed: dict[Storage, Operation] = {}
        """The user's buffers that have memory and whose dealloca has been submitted."""
        self.waiting: dict[object, dict[Alloca, None]] = {}
        self._line: list[tuple[int, bool, int, Alloca]] = []
        self._order = itertools.count()
        self._withdrawn = 0

    def check_fits(self, nbytes: int) -> None:
        if nbytes > self.limit:
            raise OutOfMemory(
                f"{nbytes} bytes were asked for at once, "
                f"but the device's memory_limit is {self.limit} bytes"
            )

    def fits(self, nbytes: int) -> bool:
        return self.live + nbytes <= self.limit

    def grant(self, storages: Sequence[Storage], holder: object) -> None:
        """Give memory to all of `storages`. Hold the lock, and have checked that they fit."""
        for storage in storages:
            if storage.state is not PROMISED:
                continue
            try:
                if storage.pool is None:
                    storage.adopt(np.empty(storage.nbytes, np.uint8))
                else:
                    block = storage.block = self.cache.take(storage.pool, storage.nbytes)
                    storage.array, storage.address, storage.state = block.bytes, block.address, LIVE
            except MemoryError as error:
                raise OutOfMemory(f"the system refused {storage.nbytes} bytes: {error}") from None
            if storage.nbytes:
                storage.budget, storage.holder = self, holder
                if storage.dealloca is not None:
                    self.claimed[storage] = storage.dealloca
                self.live += storage.nbytes
                self.held[holder] = self.held.get(holder, 0) + storage.nbytes
        if self.live > self.peak:
            self.peak = self.live
        if self.live + self.cache.nbytes > self.limit:
            self.cache.shrink(self.limit - self.live)
        for observer in AUDIENCE.observers:
            observer.memory_changed(self)

    def unclaimed(self) -> int:
        """The bytes that no submitted work will give back. Hold the lock."""
        users = sum(n for holder, n in self.held.items() if not isinstance(holder, Timeline))
        return users - sum(storage.nbytes for storage in self.claimed)

    def join_line(self, request: Alloca) -> None:
        """Hold the lock. Calls that are already under way go before new ones."""
        fresh = request.owner is None or request.holder not in self.held
        heapq.heappush(self._line, (-request.priority, fresh, next(self._order), request))
        self.waiting.setdefault(request.holder, {})[request] = None

    def is_waiting(self, request: Alloca) -> bool:
        return request in self.waiting.get(request.holder, ())

    def leave_line(self, request: Alloca) -> None:
        """Hold the lock. The entry stays in the heap until it surfaces or many have piled up."""
        requests = self.waiting[request.holder]
        del requests[request]
        if not requests:
            del self.waiting[request.holder]
        self._withdrawn += 1
        if 2 * self._withdrawn > len(self._line):
            self._line = [entry for entry in self._line if self.is_waiting(entry[3])]
            heapq.heapify(self._line)
            self._withdrawn = 0

    def first_in_line(self) -> Alloca | None:
        while self._line and not self.is_waiting(self._line[0][3]):
            heapq.heappop(self._line)
            self._withdrawn -= 1
        return self._line[0][3] if self._line else None

    def serve(self) -> None:
        """Grant requests from the front of the line, for as long as they fit."""
        served = []
        with LOCK:
            while (request := self.first_in_line()) is not None and self.fits(request.nbytes):
                served.append(request.take_turn())
        deliver(served)

    def collect(self, storage: Storage) -> None:
        """Free a storage that has lost its last reference.

        Weak references still reach it during its finalizer, so another thread may free it too.
        """
        free(storage)

    def reclaim(self, holder: object, nbytes: int, pool: int | None, block: Block | None) -> None:
        with LOCK:
            self.live -= nbytes
            if self.held[holder] == nbytes:
                del self.held[holder]
            else:
                self.held[holder] -= nbytes
            if block is not None and pool is not None:
                self.cache.give(pool, block)
                if self.cache.nbytes > MAX_IDLE_BYTES:
                    self.cache.shrink(MAX_IDLE_BYTES)
            for observer in AUDIENCE.observers:
                observer.memory_changed(self)
        if self.waiting:
            self.serve()


def use(storages: Sequence[Storage]) -> None:
    """Keep `storages` from reuse until `unuse`. Raises if one has no contents."""
    with LOCK:
        for storage in storages:
            if storage.state is not LIVE:
                storage.require_live()
        for storage in storages:
            storage.users += 1


def unuse(storages: Sequence[Storage]) -> None:
    with LOCK:
        for storage in storages:
            storage.users -= 1
    for storage in storages:
        if storage.state is FREED:
            free(storage)


def free(storage: Storage) -> None:
    """End the life of `storage`. Its memory comes back when its last user lets go."""
    with LOCK:
        storage.state = FREED
        if storage.users:
            return
        block, storage.block, storage.array = storage.block, None, None
    uncharge(storage, block)


def uncharge(storage: Storage, block: Block | None = None) -> None:
    """Take `storage` out of its budget. Unless it was freed, its contents stay."""
    with LOCK:
        budget, holder = storage.budget, storage.holder
        storage.budget = storage.holder = None
    if budget is not None:
        budget.reclaim(holder, storage.nbytes, storage.pool, block)
