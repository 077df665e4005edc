"""The backend of the "cpu" and "sync" devices.

It imports late: a program that uses only queues never loads LLVM, and one that finds its code in
the cache never loads the code generator.
"""

from collections.abc import Callable
from typing import Any

from ...scheduler.ir.program import Precision, Program
from ...support.disk_cache import digest
from ..backend import SMALL_BYTES, Builder, Recording
from ..codegen.target import Target
from ..host import HostBackend
from .executor.lanes import NativeLanes
from .executor.spans import SpanLog
from .passes import CPU_LOWERING


def builder_for(target: Target) -> Builder:
    from ..codegen.levels import generator

    def build(program: Program) -> Any:
        from .executor import building

        return building.build(program, target)

    version = generator()
    return Builder(build, version and digest(version, target))


class CpuBackend(HostBackend):
    name = "cpu"
    lowering = CPU_LOWERING
    workgroup_log = SpanLog

    def __init__(self, lanes: int) -> None:
        self.submitter = self._lanes = NativeLanes(lanes)
        self.small_slab = self.allocator.allocate_block(SMALL_BYTES)

    def warm_up(self, precision: Precision, is_wanted: Callable[[], bool]) -> None:
        from .executor.building import warm_up

        warm_up(precision, is_wanted)

    def builder(self) -> Builder:
        from ..codegen.levels import host

        return builder_for(host())

    def record(self, built: Any, program: Callable[[], Program]) -> dict[str, Recording]:
        from .executor.recorder import record

        return record(built, program, self._lanes)

    def dispatch_names(self) -> dict[int, tuple[str, str]]:
        return self._lanes.dispatch_names()


class BlockingCpuBackend(CpuBackend):
    name = "sync"
    is_blocking = True
