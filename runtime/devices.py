"""Devices: queues, lanes and memory, together with a backend that runs kernels."""

from contextvars import ContextVar
from typing import Any, Literal
from weakref import WeakSet

from ..errors import InputError
from ..kernels.backend import Backend, WorkgroupLog
from ..kernels.cpu.backend import BlockingCpuBackend, CpuBackend
from ..kernels.gpu.backend import GpuBackend
from ..kernels.reference import ReferenceBackend
from ..queues.device import DeviceCore, lane_count, thread_lanes
from ..queues.device_state import OPEN, DeviceLanes
from ..queues.timeline.critical_section import run_locked
from ..support.platform import default_memory_limit

Kind = Literal["cpu", "gpu", "sync", "reference"]
BACKENDS = {
    each.name: each for each in (CpuBackend, GpuBackend, BlockingCpuBackend, ReferenceBackend)
}

backends: WeakSet[Backend] = WeakSet()
"""Those of all devices. Use it under the lock."""


class Device(DeviceCore):
    """Lanes and a memory budget, shared by the modules and queues that use it.

    `kind` is "cpu", "gpu", "sync" (each submission blocks until it is done) or "reference" (kernels
    are NumPy). `lanes` defaults to the physical cores that the process may use, and `memory_limit`,
    in bytes, to half of its memory, or for a GPU to at most 4 GiB. Past `max_pending` unfinished
    submissions, a new one raises `Overloaded`. `adapter` picks a GPU by a part of its name.

    Leaving its `with` block finishes the work that can run and cancels the rest; leaving by an
    exception cancels at once.
    """

    redirect: Any = None
    """If modules can outlive the device, what gives the instance that then takes their calls."""

    def __init__(
        self,
        kind: Kind | type[Backend] = "cpu",
        lanes: int | None = None,
        memory_limit: int | None = None,
        max_pending: int = 100_000,
        *,
        adapter: str | None = None,
    ) -> None:
        chosen = BACKENDS.get(kind) if isinstance(kind, str) else kind
        if not (isinstance(chosen, type) and issubclass(chosen, Backend)):
            names = ", ".join(map(repr, BACKENDS))
            raise InputError(f"a device is one of {names}, but got {kind!r}")
        width = lane_count(lanes)
        if adapter is None:
            self.backend = backend = chosen(width)
        elif issubclass(chosen, GpuBackend) and isinstance(adapter, str) and adapter:
            self.backend = backend = chosen(width, adapter)
        else:
            raise InputError(f"adapter= takes a name, for a 'gpu' device, but got {adapter!r}")
        if memory_limit is None:
            memory_limit = min(default_memory_limit(), backend.max_default_memory)
        super().__init__(
            self._make_lanes(width),
            backend.allocator,
            memory_limit,
            max_pending,
            backend.is_blocking,
        )
        run_locked(backends.add, backend)

    def _make_lanes(self, width: int) -> DeviceLanes:
        return thread_lanes(width, self.backend.submitter)

    def __repr__(self) -> str:
        width, phase = self.device_state.lanes.width, self.device_state.phase
        hardware = self.backend.adapter or f"{width} lanes"
        return f"<Device {self.backend.name!r}, {hardware}, {phase.value}>"


def open_workgroup_logs() -> list[WorkgroupLog]:
    """One for each kind of backend that has any."""
    return [kind() for kind in {each.workgroup_log for each in BACKENDS.values()} if kind]


substitute_default: ContextVar[Device | None] = ContextVar("timelane_device", default=None)
_shared: list[Device] = []


def default_device() -> Device:
    """The device of modules that were given none."""
    return substitute_default.get() or run_locked(_shared_device)


def _shared_device() -> Device:
    if not _shared or _shared[0].device_state.phase is not OPEN:
        _shared[:] = [Device()]
    return _shared[0]
