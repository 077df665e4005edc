"""What a device needs of the hardware that runs its kernels."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from ..queues.loops.lanes import Threads
from ..queues.memory.allocator import Allocator, Memory
from ..queues.memory.storage import Storage
from ..queues.ops.execution import Executor
from ..scheduler.ir.program import DType, Precision, Program
from ..scheduler.options import Lowering

SMALL_BYTES = 256 << 10


class Submission(Protocol):
    """A recording with its sizes filled in. It can be run any number of times, even at once."""

    is_small: bool
    """Whether it runs on the thread that starts it, as a hop to a lane would cost more."""

    def executor(self, memories: Sequence[Memory], storages: Sequence[Storage] = ()) -> Executor:
        """For one run, with a memory for each binding. `storages` name those to observers."""


class SmallSubmission(Submission, Protocol):
    """What one that `is_small` also offers, under the lock."""

    def run(self, *memories: Memory) -> bool:
        """Run it now, with no record of how far it got, and say whether it has succeeded."""

    def last_fault(self) -> Exception: ...


class Recording(Protocol):
    """A command buffer of a scheduled program."""

    def prepare(self, sizes: Sequence[int]) -> Submission: ...


class Overwrite(NamedTuple):
    """A write to state in a command buffer, and where an earlier one saved what it replaces."""

    wave: int
    target: int
    """Like `saved` and `indices`, the number of a binding."""
    saved: int
    indices: tuple[int, ...]
    shape: tuple[int, ...]
    saved_shape: tuple[int, ...]
    dtype: DType
    place: dict[str, Any]
    """The attributes of the write: its window, or the axes of its indices."""


class Undo(NamedTuple):
    """An `Overwrite`, with the memories of its bindings."""

    write: Overwrite
    target: Memory
    saved: Memory
    indices: Sequence[Memory]


class Workgroup(NamedTuple):
    """When a piece of a dispatch ran, in `time.perf_counter_ns`."""

    kernel: str
    location: str
    dispatch: int
    lane: int
    group: int
    start: int
    end: int
    wave: int


class WorkgroupLog(Protocol):
    """Notes the workgroups of all of a backend's devices, from its making until it is closed."""

    dropped: int
    names: dict[int, tuple[str, str]]
    """Whoever keeps the log fills this in, from `Backend.dispatch_names`."""

    def close(self) -> list[Workgroup]: ...


class Builder(NamedTuple):
    """Compiles the command buffers of a scheduled program, to something that can be pickled."""

    build: Callable[[Program], Any]
    key: str | None = None
    """Names all but the program that decides the result, if that is worth caching."""


class Backend:
    """Memory, passes, a recorder and a submitter. Each device has one of its own."""

    name: ClassVar[str]
    lowering: ClassVar[Lowering]
    """Its own passes."""
    is_blocking: ClassVar[bool] = False
    """Whether its queue can only block."""
    workgroup_log: ClassVar[Callable[[], WorkgroupLog] | None] = None
    """For traces, if its kernels run where observers cannot see them."""
    max_default_memory: ClassVar[int] = sys.maxsize

    adapter: str | None = None
    """The name of its hardware, if there is a choice."""
    allocator: Allocator
    submitter: Threads | None = None
    """Its own lanes, unless its executors use the device's."""
    small_slab: Memory = None
    """`SMALL_BYTES` that small submissions may use while they run, if it has any of those."""

    def __init__(self, lanes: int) -> None:
        """Start no thread yet: the device may be used only for its queues."""

    def warm_up(self, precision: Precision, is_wanted: Callable[[], bool]) -> None:
        """Do what most programs need, on a spare thread, for as long as that `is_wanted`."""

    def builder(self) -> Builder:
        """Unless a backend says otherwise, it records straight from the program."""
        return Builder(lambda program: None)

    def record(self, built: Any, program: Callable[[], Program]) -> dict[str, Recording]:
        """Make what its builder gave ready to run. Getting the scheduled `program` may be slow."""
        raise NotImplementedError

    def undo(self, undos: Sequence[Undo]) -> None:
        """Put back what these writes replaced, in order and ahead of all later work. It may be
        called again after an interruption.
        """
        raise NotImplementedError

    def dispatch_names(self) -> dict[int, tuple[str, str]]:
        """The kernel and source location of each dispatch that it logs for traces, by its key."""
        return {}
