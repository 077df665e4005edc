"""What one module has of its own: its state, and its unfinished calls."""

import weakref
from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np

from ...errors import DeviceClosed
from ...kernels.backend import Backend
from ...queues.memory.allocator import Memory
from ...queues.memory.budget import Account, Holding
from ...queues.operation import DeviceLedger, Operation
from ...queues.timeline.base import Milestone, Timeline
from ...queues.timeline.steps import from_finalizer, schedule
from ...scheduler.ir.program import Array
from .carried import Carried


class Instance:
    """Use it in a step, unless a method says otherwise."""

    def __init__(
        self, ledger: DeviceLedger, backend: Backend, initial: Mapping[str, Array]
    ) -> None:
        self.ledger, self.backend, self.initial = ledger, backend, initial
        self.memories: dict[str, Memory] = {}
        """The committed value of each variable that a call has needed so far."""
        self.carried: Carried | None = None
        """The committed outputs that feed the next call."""
        self._account: Account | None = None
        self.version = 0
        """Rises whenever a call begins to read the state, and whenever one commits."""
        self.last_in_line: dict[int, Timeline] = {}
        """For each group of variables."""
        self.calls: dict[Operation, None] = {}
        self.drained: Milestone | None = None
        """Set once it is closed."""

    def materialise(self, names: Iterable[str]) -> None:
        """Give variables their first value. Call it outside a step, as they may be large."""
        memories, initial = self.memories, self.initial
        for name in names:
            if name not in memories and name in initial:
                memory = self.backend.allocator.upload(np.array(initial[name], order="C"))
                memories.setdefault(name, memory)

    def carry(self, carried: Carried | None) -> None:
        """Keep `carried`, and count it against the device's memory limit. Safe to repeat."""
        budget, account = self.ledger.budget, self._account
        if account is None:
            account = Account(None, Holding.CARRIED)
            weakref.finalize(self, from_finalizer, partial(budget.close, account)).atexit = False
            self._account = account
        self.carried, nbytes = carried, 0 if carried is None else carried.nbytes
        if nbytes != account.used:
            budget.set_used(account, nbytes)

    def admit(self) -> None:
        """Count a call, or refuse it."""
        if self.drained is not None:
            raise DeviceClosed("the module is closed")
        self.ledger.admit()

    def close(self) -> Milestone:
        schedule(self._free_if_idle)
        if self.drained is None:
            self.drained = Milestone("the end of a closed module's calls", self.calls)
        return self.drained

    def forget(self, call: Operation) -> None:
        self.calls.pop(call, None)
        if self.drained is not None:
            self._free_if_idle()

    def _free_if_idle(self) -> None:
        if self.drained is not None and not self.calls:
            self.memories, self.initial, self.version = {}, {}, -1
            if self.carried is not None:
                self.carry(None)
            self.drained.rise(1)
