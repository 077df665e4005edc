"""From the command buffers of a program to launches on a device's native lanes."""

from array import array
from collections.abc import Callable, Sequence
from functools import partial

from ....errors import OutOfMemory
from ....queues.memory.allocator import Memory
from ....queues.memory.storage import Storage
from ....queues.operation import Operation
from ....queues.ops.execution import Executor, InlineExecutor
from ....queues.timeline.critical_section import run_locked
from ....scheduler.ir.program import Program
from ...backend import Recording, Submission
from ...codegen.launch_args import LaunchArgs, Status
from ...codegen.linking import Library, link
from ...host import out_of_range
from .lanes import NativeLanes
from .recording import NativeCode, NativeRecording

INLINE_WORK = 8_000_000
"""Less work than this takes about as long as handing it to a lane and back."""

_PRIORITY, _STATUS = int(LaunchArgs.PRIORITY), int(LaunchArgs.STATUS)
_PROGRESS, _STARTED = int(LaunchArgs.PROGRESS), int(LaunchArgs.STARTED)
_GROUP_SIZE = int(LaunchArgs.GROUP_SIZE)

_dispatchers: list[Library] = []
"""The first to be loaded, which lanes run for as long as the process lasts."""


def record(
    code: NativeCode, program: Callable[[], Program], lanes: NativeLanes
) -> dict[str, Recording]:
    if not _dispatchers:
        _dispatchers.append(link(code.dispatcher))
    recordings = {table.name: NativeRecording(table, program) for table in code.tables}
    run_locked(lanes.connect, _dispatchers[0].addresses, list(recordings.values()))
    return {name: _Recording(each, lanes) for name, each in recordings.items()}


class _Recording:
    def __init__(self, tables: NativeRecording, lanes: NativeLanes) -> None:
        self._tables, self._lanes = tables, lanes

    def prepare(self, sizes: Sequence[int]) -> Submission:
        is_small = self._tables.takes_less_than(INLINE_WORK, sizes)
        return (_SmallSubmission if is_small else _Submission)(self._tables, self._lanes, sizes)


class _Submission:
    is_small = False

    def __init__(self, tables: NativeRecording, lanes: NativeLanes, sizes: Sequence[int]) -> None:
        self.tables, self.lanes, self.args = tables, lanes, tables.launch_args(sizes)
        self._sizes = sizes

    def executor(self, memories: Sequence[Memory], storages: Sequence[Storage] = ()) -> Executor:
        return _QueuedLaunch(self, memories)

    def fault(self, args: "array[int]") -> Exception:
        if args[_STATUS] == Status.OUT_OF_RANGE:
            check, index, size = args[LaunchArgs.FAULT_CHECK : LaunchArgs.FAULT_SIZE + 1]
            return out_of_range(self.tables.checks[check], index, size)
        if args[_STATUS] == Status.BAD_SIZES:
            return self.tables.violation(args[LaunchArgs.FAULT_CHECK], self._sizes)
        return OutOfMemory("the system has no memory left to schedule kernels")


class _SmallSubmission(_Submission):
    is_small = True

    def __init__(self, tables: NativeRecording, lanes: NativeLanes, sizes: Sequence[int]) -> None:
        super().__init__(tables, lanes, sizes)
        self._shared = self.args[:]
        """Every `run` uses these, which is safe because each holds the lock."""
        self.run = partial(lanes.bridge.run_here, self._shared.buffer_info()[0])

    def executor(
        self, memories: Sequence[Memory], storages: Sequence[Storage] = ()
    ) -> InlineExecutor:
        return _InlineLaunch(self, memories)

    def last_fault(self) -> Exception:
        return self.fault(self._shared)


class _Launch:
    """One run of a submission."""

    __slots__ = ("submission", "args", "memories")

    def __init__(self, submission: _Submission, memories: Sequence[Memory]) -> None:
        self.submission, self.args = submission, submission.args[:]
        self.memories = memories
        """Kept alive for as long as kernels may touch them."""

    @property
    def progress(self) -> int:
        return self.args[LaunchArgs.PROGRESS]

    def _report(self, operation: Operation) -> None:
        args = self.args
        if args[_PROGRESS] >= 0:
            operation.batch = args[_STARTED], args[_GROUP_SIZE] or 1


class _InlineLaunch(_Launch, InlineExecutor):
    __slots__ = ()

    def run(self) -> None:
        run_here = self.submission.lanes.bridge.run_here
        has_succeeded = run_here(self.args.buffer_info()[0], *self.memories)
        self.memories = ()
        if not has_succeeded:
            raise self.submission.fault(self.args)

    def proceed(self, operation: Operation) -> bool:
        try:
            self.run()
        finally:
            self._report(operation)
        return True


class _QueuedLaunch(_Launch):
    __slots__ = ("address", "_operation", "_is_over")

    def __init__(self, submission: _Submission, memories: Sequence[Memory]) -> None:
        _Launch.__init__(self, submission, memories)
        self.address = 0
        self._operation: Operation | None = None
        self._is_over = False

    def proceed(self, operation: Operation) -> bool:
        if not self.address:
            lanes = self.submission.lanes
            self.address, self._operation = self.args.buffer_info()[0], operation
            self.args[_PRIORITY] = operation.priority
            lanes.bridge.bind(self.address, *self.memories)
            if (caller_runs := operation.blocked_caller()) is None:
                lanes.put(self, operation.awaiting_loop())
            else:
                caller_runs.leave = partial(lanes.settle, self)
                caller_runs.work = lanes.promise(self)
        elif self._is_over and self.args[_STATUS]:
            raise self.submission.fault(self.args)
        return self._is_over

    def finish(self) -> None:
        if (operation := self._operation) is not None:
            operation.wake()
            self._report(operation)
        self.orphan()

    def stop(self) -> bool:
        if self._operation is not None:
            self._report(self._operation)
        if not self._is_over and self.submission.lanes.withdraw(self):
            self.orphan()
        return self._is_over

    def is_reading(self) -> bool:
        return not self._is_over and self.submission.lanes.cancel(self)

    def orphan(self) -> None:
        self._is_over, self.memories, self._operation = True, (), None
