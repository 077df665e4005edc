"""The backend of the "gpu" device. It imports late, as wgpu is an extra."""

from collections.abc import Callable, Sequence

from ...errors import InputError
from ...queues.timeline.critical_section import run_locked
from ...scheduler.ir.program import Program
from ...scheduler.options import Lowering, OwnPasses
from ..backend import Backend, Recording, Undo


def _passes() -> OwnPasses:
    from .passes import own_passes

    return own_passes()


class GpuBackend(Backend):
    name = "gpu"
    lowering = Lowering("gpu", _passes)
    max_default_memory = 4 << 30  # WebGPU does not say how much an adapter has.

    def __init__(self, lanes: int, adapter: str | None = None) -> None:
        try:
            from .adapters import open_gpu
        except ModuleNotFoundError as error:
            raise InputError(f"a GPU needs {error.name}: pip install 'timelane[gpu]'") from None
        from .allocator import GpuAllocator
        from .queue import GpuQueue

        self.submitter = self.queue = GpuQueue(open_gpu(adapter))
        self.allocator = GpuAllocator(self.queue)
        self.adapter = self.queue.gpu.name

    def record(self, built: None, program: Callable[[], Program]) -> dict[str, Recording]:
        from .launches import record

        return record(program(), self.queue)

    def undo(self, undos: Sequence[Undo]) -> None:
        from .undo import UndoCommand

        if self.queue.gpu.lost is None:
            run_locked(self.queue.follow, UndoCommand(undos))
