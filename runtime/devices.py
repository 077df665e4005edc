"""Devices: queues, lanes and memory, together with a way to run kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from ..errors import DeviceClosed, InputError
from ..kernels.reference import ReferenceRecording
from ..queues.callbacks import LOCK
from ..queues.device import CLOSED, OPEN, DeviceCore
from ..queues.execution import Executor
from ..queues.storage import Storage
from ..scheduler.ir import Program

KINDS = ("cpu", "sync", "reference")

Recorded = Callable[[Any, Sequence[int], Sequence[Storage], bool, bool], Executor]
"""A command buffer. From a device, sizes, bindings, and `Launch`'s two flags, it makes
an executor.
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
            return {each.name: _by_numpy(ReferenceRecording(each, program)) for each in buffers}

        # Imported here so that a program which uses only queues never loads LLVM.
        from ..kernels.native import Launch, NativeLanes, entries
        from ..kernels.recording import NativeRecording, Weights

        def start_lanes(device: Device) -> NativeLanes:
            with LOCK:
                if device._state is CLOSED:
                    raise DeviceClosed("the device is closed")
                if device._native_lanes is None:
                    device._native_lanes = NativeLanes(device._lane_count)
                    device._all_lanes.append(device._native_lanes)
                return device._native_lanes  # type: ignore[no-any-return]

        def natively(recording: NativeRecording) -> Recorded:
            return lambda device, sizes, storages, ready, patient: Launch(
                recording, device._native_lanes or start_lanes(device), sizes, ready, patient
            )

        entries()
        weights = Weights()
        return {each.name: natively(NativeRecording(each, program, weights)) for each in buffers}


def _by_numpy(recording: ReferenceRecording) -> Recorded:
    return lambda device, sizes, storages, ready, patient: recording.executor(sizes, storages)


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
