"""Devices: queues, lanes and memory, together with a way to run kernels."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from ..errors import DeviceClosed, InputError
from ..kernels.reference import ReferenceRecording
from ..queues.device import CLOSED, OPEN, DeviceCore
from ..queues.memory.storage import Storage
from ..queues.observers import AUDIENCE
from ..queues.ops.execution import Executor
from ..queues.timeline.callbacks import LOCK
from ..scheduler.ir.program import Program

KINDS = ("cpu", "sync", "reference")


class Recorded(Protocol):
    """A command buffer, ready to be submitted any number of times."""

    is_light: bool
    """Whether some submissions are small enough to run on the caller's thread."""

    def executor(
        self, sizes: Sequence[int], storages: Sequence[Storage], ready: bool, patient: bool
    ) -> Executor:
        """For one submission. It is `ready` if it waits for nothing, and `patient` if it may wait
        for the others that its event loop is about to make.
        """


class Device(DeviceCore):
    """Lanes and a memory budget, shared by the modules and queues that use it.

    `kind` is "cpu", "sync" (each submission blocks until it is done) or "reference" (kernels are
    NumPy). `lanes` defaults to the CPUs that the process may use, and `memory_limit`, in bytes, to
    half of its memory. Past `max_pending` unfinished submissions, a new one raises `Overloaded`.

    Leaving its `with` block finishes the work that can run and cancels the rest; leaving by an
    exception cancels at once.
    """

    def __init__(
        self,
        kind: str = "cpu",
        lanes: int | None = None,
        memory_limit: int | None = None,
        max_pending: int = 100_000,
    ) -> None:
        if kind not in KINDS:
            raise InputError(f"a device is one of {', '.join(map(repr, KINDS))}, but got {kind!r}")
        self._kind = kind
        super().__init__(lanes, memory_limit, max_pending, blocking=kind == "sync")

    def __repr__(self) -> str:
        return f"<Device {self._kind!r}, {self._lane_count} lanes, {self._state}>"

    def _open_lanes(self) -> None:
        super()._open_lanes()
        self._native_lanes: Any = None

    def _record(self, program: Program) -> dict[str, Recorded]:
        """Compile and record the command buffers of a scheduled program."""
        buffers = program.of_kind("commands")
        if self._kind == "reference":
            return {each.name: ReferenceRecording(each, program) for each in buffers}

        # Imported here so that a program which uses only queues never loads LLVM.
        from ..kernels.cpu.executor.native import NativeCommands
        from ..kernels.cpu.executor.recording import NativeRecording, Weights

        weights = Weights()
        recordings = {each.name: NativeRecording(each, program, weights) for each in buffers}
        for observer in AUDIENCE.observers:
            observer.compiled()
        return {name: NativeCommands(each, self._kernel_lanes) for name, each in recordings.items()}

    def _kernel_lanes(self) -> Any:
        if self._native_lanes is None:
            from ..kernels.cpu.executor.native import NativeLanes

            with LOCK:
                if self._state is CLOSED:
                    raise DeviceClosed("the device is closed")
                if self._native_lanes is None:
                    self._native_lanes = NativeLanes(self._lane_count)
                    self._all_lanes.append(self._native_lanes)
        return self._native_lanes


substitute_default: ContextVar[Device | None] = ContextVar("timelane_device", default=None)
_shared: list[Device] = []


def default_device() -> Device:
    """The device of modules that were given none."""
    if (device := substitute_default.get()) is not None:
        return device
    with LOCK:
        if not _shared or _shared[0]._state is not OPEN:
            _shared[:] = [Device()]
        return _shared[0]
