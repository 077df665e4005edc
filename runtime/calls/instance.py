"""What one module has of its own: its state, and its unfinished calls."""

from ...errors import DeviceClosed
from ...queues.fence import Fence
from ...queues.operation import Operation
from ...queues.timeline.callbacks import LOCK
from ...queues.timeline.semaphore import Milestone
from .compiled import Compiled
from .variables import fresh_variables


class Instance:
    def __init__(self, compiled: Compiled) -> None:
        self.device = compiled.device
        self.variables = fresh_variables(compiled.source.globals)
        self.calls: dict[Operation, None] = {}
        self._drained: Milestone | None = None

    def check_open(self) -> None:
        if self._drained is not None:
            raise DeviceClosed("the module is closed")

    def close(self) -> Fence:
        with LOCK:
            first = self._drained is None
            if self._drained is None:
                causes = [(call, 1) for call in self.calls]
                self._drained = Milestone("the end of a closed module's calls", causes)
            idle = first and not self.calls
        if idle:
            self._free()
        return self._drained.at(1)

    def forget(self, call: Operation) -> None:
        with LOCK:
            self.calls.pop(call, None)
            last = self._drained is not None and not self.calls
        if last:
            self._free()

    def _free(self) -> None:
        assert self._drained is not None
        self.variables = {}
        self._drained.reach()
