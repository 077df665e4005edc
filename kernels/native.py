"""The Python side of the native executor: its threads, and the submissions that they hold."""

from __future__ import annotations

import ctypes
import functools
import threading
import time
from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..errors import DeviceClosed, OutOfMemory
from ..queues.blocks import Block
from ..queues.callbacks import LOCK, deliver, gather
from ..queues.execution import Execute
from .dispatcher import EXPORTS, Pool, write_dispatcher
from .frames import SCRATCH_BYTES, Frame, Status
from .generate import load
from .reference import out_of_range

if TYPE_CHECKING:
    from .recording import NativeRecording

INLINE_WORK = 4_000_000
"""Less work than this, some tens of microseconds, takes no longer than handing it to a lane."""

_NEXT, _PRIORITY, _STATUS = int(Frame.NEXT), int(Frame.PRIORITY), int(Frame.STATUS)
_VALUES = int(Frame.VALUES)


class _Entries:
    """The native functions. Those that return at once keep the GIL: taking it back can be slow."""

    def __init__(self) -> None:
        self._library = load("dispatcher", write_dispatcher, EXPORTS)
        self.open, self.stop = (self._bind(ctypes.PYFUNCTYPE, name, 1) for name in ("open", "stop"))
        self.submit = self._bind(ctypes.PYFUNCTYPE, "submit", 2)
        self.run_here = self._bind(ctypes.PYFUNCTYPE, "run_here", 2)
        self.lane = self._bind(ctypes.CFUNCTYPE, "lane", 2)
        self.collect = self._bind(ctypes.CFUNCTYPE, "collect", 1)
        self.scratch = Block(SCRATCH_BYTES)
        """For `run_here`, whose callers the GIL takes one at a time."""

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
        self._native.open(self._pool.address)
        self._launches: dict[int, Launch] = {}
        self._staged: list[Launch] = []
        self._threads: list[threading.Thread] = []
        self._started = self._closed = False

    def run_here(self, launch: Launch) -> None:
        self._native.run_here(launch.frame.buffer_info()[0], self._native.scratch.address)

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
        work = [("retire", self._retire), *((str(n), self._lane) for n in range(self._count))]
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

    def _lane(self) -> None:
        scratch = Block(SCRATCH_BYTES)
        self._native.lane(self._pool.address, scratch.address)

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


class Launch:
    """The executor of one submission of a native recording."""

    __slots__ = ("frame", "_recording", "_lanes", "_operation", "_inline", "_patient")

    def __init__(
        self,
        recording: NativeRecording,
        lanes: NativeLanes,
        sizes: Sequence[int],
        ready: bool,
        patient: bool,
    ) -> None:
        """`ready` says that there is nothing to wait for, so the submitter may do the work."""
        self.frame = array("q", recording.frame_words(*sizes))
        self._recording, self._lanes, self._patient = recording, lanes, patient
        self._inline = ready and self.frame[Frame.WORK] + recording.fixed_work < INLINE_WORK
        self._operation: Execute | None = None

    @property
    def progress(self) -> int:
        return self.frame[Frame.PROGRESS]

    def launch(self, operation: Execute) -> None:
        frame = self.frame
        self._operation = operation
        frame[_PRIORITY] = operation.priority
        for slot, storage in enumerate(operation.storages, _VALUES):
            frame[slot] = storage.address
        if self._inline:
            self._lanes.run_here(self)
            self.retire()
        else:
            self._lanes.put(self, self._patient)

    def stop(self) -> None:
        self.frame[_STATUS] = Status.CANCELLED

    def retire(self, _: object = None) -> None:
        operation, self._operation, frame = self._operation, None, self.frame
        assert operation is not None
        if not frame[_STATUS]:
            operation.retire()
        elif frame[_STATUS] == Status.OUT_OF_RANGE:
            check, index, size = frame[Frame.FAULT_CHECK : Frame.FAULT_SIZE + 1]
            operation.retire(out_of_range(self._recording.checks[check], index, size))
        else:  # If it was cancelled, it has its error already.
            operation.retire(OutOfMemory("the system has no memory left to schedule kernels"))
