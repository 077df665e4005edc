"""The backend of the "reference" device."""

from collections.abc import Callable

from ..scheduler.ir.program import Program
from .backend import Recording
from .cpu.passes import CPU_LOWERING
from .host import HostBackend


class ReferenceBackend(HostBackend):
    """It runs what the CPU's passes make, so a fault that both devices share is not a kernel's."""

    name = "reference"
    lowering = CPU_LOWERING

    def record(self, built: None, program: Callable[[], Program]) -> dict[str, Recording]:
        from .evaluator import NumPyRecording

        scheduled = program()
        return {
            each.name: NumPyRecording(each, scheduled) for each in scheduled.of_kind("commands")
        }
