"""From the command buffers of a program to launches on a device's native lanes."""

import functools
from array import array
from collections.abc import Sequence

from ....errors import OutOfMemory
from ....queues.memory.allocator import Memory
from ....queues.memory.storage import Storage
from ....queues.operation import Batch, Operation
from ....queues.timeline.steps import step
from ....scheduler.ir.program import Program
from ...backend import Recording
from ...codegen.launch_args import LaunchArgs, Status
from ...codegen.libraries import load
from ...codegen.target import Library
from ...host import out_of_range
from .dispatcher import EXPORTS, write_dispatcher
from .lanes import NativeLanes
from .recording import NativeRecording, Weights

INLINE_WORK = 4_000_000
"""Less work than this, some tens of microseconds, takes no longer than handing it to a lane."""

_PRIORITY, _STATUS = int(LaunchArgs.PRIORITY), int(LaunchArgs.STATUS)


@functools.cache
def dispatcher() -> Library:
    return load("dispatcher", write_dispatcher, EXPORTS)


def record(program: Program, lanes: NativeLanes) -> dict[str, Recording]:
    weights = Weights()
    tables = {c.name: NativeRecording(c, program, weights) for c in program.of_kind("commands")}
    step(lanes.connect, dispatcher().addresses, list(tables.values()))
    return {name: _Recording(each, lanes) for name, each in tables.items()}


class _Recording:
    def __init__(self, tables: NativeRecording, lanes: NativeLanes) -> None:
        self._tables, self._lanes = tables, lanes

    def prepare(self, sizes: Sequence[int]) -> "_Submission":
        return _Submission(self._tables, self._lanes, self._tables.launch_args(sizes))


class _Submission:
    __slots__ = ("tables", "lanes", "args", "is_small")

    def __init__(self, tables: NativeRecording, lanes: NativeLanes, args: "array[int]") -> None:
        self.tables, self.lanes, self.args = tables, lanes, args
        self.is_small = args[LaunchArgs.WORK] + tables.fixed_work < INLINE_WORK

    def executor(self, memories: Sequence[Memory], storages: Sequence[Storage] = ()) -> "Launch":
        launch = Launch()  # An `__init__` would take twice as long.
        launch.submission, launch.memories, launch.operation = self, memories, None
        launch.args = args = self.args[:]
        launch.address, launch.is_over = args.buffer_info()[0], False
        return launch


class Launch:
    """The executor of one run of a submission."""

    __slots__ = ("submission", "args", "address", "memories", "operation", "is_over")

    submission: _Submission
    args: "array[int]"
    address: int
    memories: Sequence[Memory]
    """Kept alive for as long as kernels may touch them."""
    operation: Operation | None
    """Set while it is with the lanes."""
    is_over: bool

    @property
    def progress(self) -> int:
        return self.args[LaunchArgs.PROGRESS]

    def proceed(self, operation: Operation) -> bool:
        submission = self.submission
        if submission.is_small:
            submission.lanes.bridge.run_here(self.address, *self.memories)
            self.is_over, self.memories = True, ()
            if operation.ledger.observers:
                self._report(operation)
        elif self.operation is None and not self.is_over:
            submission.lanes.bridge.bind(self.address, *self.memories)
            self.args[_PRIORITY], self.operation = operation.priority, operation
            submission.lanes.put(self, operation.awaiting_loop())
        if self.is_over and self.args[_STATUS]:
            raise self._fault()
        return self.is_over

    def finish(self) -> None:
        if (operation := self.operation) is not None:
            operation.poke()
            self._report(operation)
        self.is_over, self.memories, self.operation = True, (), None

    def _report(self, operation: Operation) -> None:
        args = self.args
        if operation.ledger.observers and args[LaunchArgs.PROGRESS] >= 0:
            batch = Batch(args[LaunchArgs.STARTED], args[LaunchArgs.GROUP_SIZE] or 1)
            for observer in operation.ledger.observers:
                observer.executed(operation, batch)

    def _fault(self) -> Exception:
        if self.args[_STATUS] == Status.OUT_OF_RANGE:
            check, index, size = self.args[LaunchArgs.FAULT_CHECK : LaunchArgs.FAULT_SIZE + 1]
            return out_of_range(self.submission.tables.checks[check], index, size)
        return OutOfMemory("the system has no memory left to schedule kernels")

    def stop(self) -> bool:
        if not self.is_over and self.submission.lanes.withdraw(self):
            self.orphan()
        return self.is_over

    def is_reading(self) -> bool:
        return not self.is_over and self.submission.lanes.cancel(self)

    def orphan(self) -> None:
        self.is_over, self.memories, self.operation = True, (), None
