"""What one module has of its own: its state, and its unfinished calls."""

from collections.abc import Iterable, Mapping

import numpy as np

from ...errors import DeviceClosed
from ...kernels.backend import Backend
from ...queues.memory.allocator import Memory
from ...queues.operation import DeviceLedger, Operation
from ...queues.timeline.base import Milestone, Timeline
from ...queues.timeline.steps import schedule
from ...scheduler.ir.program import Array


class Instance:
    """Use it in a step, unless a method says otherwise."""

    def __init__(
        self, ledger: DeviceLedger, backend: Backend, initial: Mapping[str, Array]
    ) -> None:
        self.ledger, self.backend, self.initial = ledger, backend, initial
        self.memories: dict[str, Memory] = {}
        """The committed value of each variable that a call has needed so far."""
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
            self.drained.rise(1)
