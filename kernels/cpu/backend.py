"""The backend of the "cpu" and "sync" devices."""

from collections.abc import Callable

from ...scheduler.ir.program import Program
from ..backend import SMALL_BYTES, Recording
from ..host import HostBackend
from .executor.lanes import NativeLanes
from .passes import CPU_LOWERING


class CpuBackend(HostBackend):
    name = "cpu"
    lowering = CPU_LOWERING

    def __init__(self, lanes: int) -> None:
        self.submitter = self._lanes = NativeLanes(lanes)
        self.small_slab = self.allocator.allocate_block(SMALL_BYTES)

    def warm_up(self, is_wanted: Callable[[], bool]) -> None:
        from .executor.recorder import warm_up

        warm_up(is_wanted)

    def record(self, program: Program) -> dict[str, Recording]:
        # Imported here so that a program which uses only queues never loads LLVM.
        from .executor.recorder import record

        return record(program, self._lanes)

    def dispatch_names(self) -> dict[int, tuple[str, str]]:
        return self._lanes.dispatch_names()


class BlockingCpuBackend(CpuBackend):
    name = "sync"
    is_blocking = True
