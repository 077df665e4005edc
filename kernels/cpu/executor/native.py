"""The Python side of the native executor: its threads, and the submissions that they hold."""

from __future__ import annotations

import ctypes
import functools
import threading
import time
from array import array
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ....errors import DeviceClosed, OutOfMemory
from ....queues.memory.blocks import Block
from ....queues.memory.storage import DATA_OFFSET, Storage
from ....queues.ops.execution import Execute
from ....queues.timeline.callbacks import LOCK, deliver, gather
from ....scheduler.ir.program import Array
from ...codegen.launch_args import SCRATCH_BYTES, SMALL_BYTES, Binding, LaunchArgs, Small, Status
from ...codegen.libraries import load
from ...reference import out_of_range
from .dispatcher import EXPORTS, Pool, write_dispatcher
from .groups import MAX_SHARES
from .spans import LOG_ADDRESS

if TYPE_CHECKING:
    from .recording import NativeRecording

INLINE_WORK = 4_000_000
"""Less work than this, some tens of microseconds, takes no longer than handing it to a lane."""

_NEXT, _PRIORITY, _STATUS = int(LaunchArgs.NEXT), int(LaunchArgs.PRIORITY), int(LaunchArgs.STATUS)
_WORK, _VALUES = int(LaunchArgs.WORK), int(LaunchArgs.VALUES)
_GET_ITEM = ctypes.cast(ctypes.pythonapi.PyList_GetItem, ctypes.c_void_p).value or 0


class _Entries:
    """The native functions. Those that return at once keep the GIL: taking it back can be slow."""

    def __init__(self) -> None:
        self._library = load("dispatcher", write_dispatcher, EXPORTS)
        self.open, self.stop = (self._bind(ctypes.PYFUNCTYPE, name, 1) for name in ("open", "stop"))
        self.submit = self._bind(ctypes.PYFUNCTYPE, "submit", 2)
        self.run_here = self._bind(ctypes.PYFUNCTYPE, "run_here", 3)
        self.lane = self._bind(ctypes.CFUNCTYPE, "lane", 3)
        self.collect = self._bind(ctypes.CFUNCTYPE, "collect", 1)
        self.run_small = ctypes.PYFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.py_object)(
            self._library.addresses["run_small"]
        )
        self.scratch = Block(SCRATCH_BYTES + SMALL_BYTES)
        """For `run_here` and `run_small`, whose callers the GIL takes one at a time."""

    def _bind(self, convention: Any, name: str, count: int) -> Any:
        return convention(*[ctypes.c_int64] * (count + 1))(self._library.addresses[name])


entries = functools.cache(_Entries)


class NativeLanes:
    """Lanes that stay in native code, and one more thread that retires what they finish."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._native = entries()
        self._pool = Block(8 * Pool.WORDS)
        self._pool.bytes.fill(0)
        words = self._pool.bytes.view("i8")
        words[Pool.LOG], words[Pool.SHARES] = LOG_ADDRESS.buffer_info()[0], min(count, MAX_SHARES)
        self._native.open(self._pool.address)
        self._launches: dict[int, Launch] = {}
        self._staged: list[Launch] = []
        self._threads: list[threading.Thread] = []
        self._started = self._closed = False

    def put(self, launch: Launch, patient: bool) -> None:
        """A `patient` launch may wait for those that other tasks are about to submit."""
        if not self._started:
            self._start()
        with LOCK:
            if self._closed:
                raise DeviceClosed("the device is closed")
            self._staged.append(launch)
        if patient:
            gather(self._hand_over)
        else:
            self._hand_over()

    def _hand_over(self) -> None:
        with LOCK:
            following = 0
            for launch in reversed(self._staged):
                launch.frame[_NEXT] = following
                following = launch.frame.buffer_info()[0]
                self._launches[following] = launch
            self._staged.clear()
            if following:
                self._native.submit(self._pool.address, following)

    def _start(self) -> None:
        with LOCK:
            started, self._started = self._started, True
        if started:
            return
        lanes = ((str(n), functools.partial(self._lane, n)) for n in range(self._count))
        work: list[tuple[str, Any]] = [("retire", self._retire), *lanes]
        try:
            for name, target in work:
                thread = threading.Thread(target=target, name=f"timelane-{name}", daemon=True)
                thread.start()
                self._threads.append(thread)
        except RuntimeError:
            # The system has no more threads. One lane is enough to make progress.
            if len(self._threads) < 2:
                self._started = False
                raise

    def _lane(self, number: int) -> None:
        scratch = Block(SCRATCH_BYTES)
        self._native.lane(self._pool.address, scratch.address, number)

    def _retire(self) -> None:
        while address := self._native.collect(self._pool.address):
            finished = []
            while address:
                launch = self._launches.pop(address)
                finished.append(launch.retire)
                address = launch.frame[_NEXT]
            deliver([(reversed(finished), None)])
            del finished, launch

    def close(self, patience: float = 0.0) -> None:
        with LOCK:
            self._hand_over()
            self._closed = True
            self._native.stop(self._pool.address)
        deadline = time.monotonic() + patience
        for thread in self._threads:
            if patience and thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))


class NativeCommands:
    """A native recording on one device."""

    def __init__(self, recording: NativeRecording, lanes: Callable[[], NativeLanes]) -> None:
        self.recording, self.lanes = recording, lanes
        self._room = INLINE_WORK - recording.fixed_work
        self.is_light = self._room > 0
        native = entries()
        self._run_here, self._scratch = native.run_here, native.scratch.address

    def executor(
        self, sizes: Sequence[int], storages: Sequence[Storage], ready: bool, patient: bool
    ) -> Launch:
        frame = self.recording.launch_args(sizes)
        return Launch(self, frame, ready and frame[_WORK] < self._room, patient)

    def prepare(
        self, sizes: Sequence[int], bindings: Sequence[Binding]
    ) -> Callable[[list[Array]], bool] | None:
        """If the work is small: a function that does it on some arrays, and says if all went well.

        That is one native call under the GIL, so all threads can share the function.
        """
        frame = self.recording.launch_args(sizes)
        if frame[_WORK] >= self._room:
            return None
        patches = []
        for slot, binding in enumerate(bindings, _VALUES):
            frame[slot] = self._scratch + SCRATCH_BYTES + binding.offset
            patches += [] if binding.array is None else [slot, binding.array]
        words = [0] * Small.PATCHES + patches
        words[Small.FRAME], words[Small.SCRATCH] = frame.buffer_info()[0], self._scratch
        words[Small.LOG], words[Small.COUNT] = LOG_ADDRESS.buffer_info()[0], len(patches) // 2
        words[Small.GET_ITEM], words[Small.DATA] = _GET_ITEM, DATA_OFFSET
        table = array("q", words)
        run = functools.partial(entries().run_small, ctypes.c_void_p(table.buffer_info()[0]))
        vars(run)["held"] = table, frame, self.recording
        return run

    def run_here(self, frame: array[int]) -> None:
        self._run_here(frame.buffer_info()[0], self._scratch, LOG_ADDRESS[0])


class Launch:
    """The executor of one submission of a native recording."""

    __slots__ = ("frame", "_commands", "_operation", "_inline", "_patient")

    def __init__(
        self, commands: NativeCommands, frame: array[int], inline: bool, patient: bool
    ) -> None:
        self.frame = frame
        self._commands, self._inline, self._patient = commands, inline, patient
        self._operation: Execute | None = None

    @property
    def progress(self) -> int:
        return self.frame[LaunchArgs.PROGRESS]

    def launch(self, operation: Execute) -> None:
        frame = self.frame
        self._operation = operation
        frame[_PRIORITY] = operation.priority
        for slot, storage in enumerate(operation.storages, _VALUES):
            frame[slot] = storage.address
        if self._inline:
            self._commands.run_here(frame)
            self.retire()
        else:
            self._commands.lanes().put(self, self._patient)

    def stop(self) -> None:
        self.frame[_STATUS] = Status.CANCELLED

    def retire(self, _: object = None) -> None:
        operation, self._operation, frame = self._operation, None, self.frame
        assert operation is not None
        if not frame[_STATUS]:
            operation.retire()
        elif frame[_STATUS] == Status.OUT_OF_RANGE:
            check, index, size = frame[LaunchArgs.FAULT_CHECK : LaunchArgs.FAULT_SIZE + 1]
            operation.retire(out_of_range(self._commands.recording.checks[check], index, size))
        else:  # If it was cancelled, it has its error already.
            operation.retire(OutOfMemory("the system has no memory left to schedule kernels"))
