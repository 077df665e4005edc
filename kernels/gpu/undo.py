"""Takes back writes to state. That is rare, so it goes by way of the host."""

from collections.abc import Sequence

from ...scheduler.ir.program import Array
from ..backend import Undo
from ..host import undo_on_host
from .batch import Batch
from .heap import GpuMemory
from .queue import Command, Encoded
from .uploads import write


class UndoCommand(Command):
    def __init__(self, undos: Sequence[Undo]) -> None:
        used = {
            memory: None for each in undos for memory in (each.target, each.saved, *each.indices)
        }
        super().__init__(list(used), list({each.target: None for each in undos}))
        self._undos = undos

    def encode(self, batch: Batch) -> Encoded:
        if not self.received:
            for memory in self.reads:
                batch.read(self, memory, 0, memory.nbytes)
            return Encoded.QUESTION
        arrays: dict[GpuMemory, Array] = dict(zip(self.reads, self.received, strict=True))
        for overwrite, target, saved, indices in self._undos:
            on_host = [arrays[memory] for memory in indices]
            undo_on_host(Undo(overwrite, arrays[target], arrays[saved], on_host))
        for memory in self.writes:
            write(batch.gpu, memory, arrays[memory])
        self._undos, self.received = (), []
        return Encoded.ALL
