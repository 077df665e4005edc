"""Finds an adapter and opens it, once for all the devices of a process."""

import atexit
import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from ...errors import DeviceClosed, InputError, OutOfMemory
from ...support.internals.wgpu_native import stop_releasing
from ...support.platform.processes import at_fork
from .emit.generate import Target
from .heap import ALIGNMENT, Heap
from .launch_table import TABLE_BYTES

MAX_SLOTS = 15
MAX_BINDING_BYTES = (1 << 31) - 256
"""Kernels count in 32-bit integers."""
MAX_PIPELINES = 1024
"""So many compiled kernels are kept for modules that are yet to be loaded."""
FORKED = (
    "a forked child has no GPU, as a driver does not survive a fork: start processes with the "
    '"spawn" method, or open the GPU only after forking'
)
_FEATURES = ("shader-f16", "shader-f64", "shader-int64")
_BEST_FIRST = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")


class Gpu:
    """An open adapter, with its memory and its compiled kernels. Any thread may use it."""

    def __init__(self, adapter: Any) -> None:
        self.name: str = adapter.summary
        features = [name for name in _FEATURES if name in adapter.features]
        self.device = adapter.request_device_sync(required_features=features)
        limits = self.device.limits
        self.max_binding_bytes = min(limits["max-storage-buffer-binding-size"], MAX_BINDING_BYTES)
        self.target = Target(
            # One binding is for faults.
            max_slots=min(limits["max-storage-buffers-per-shader-stage"] - 1, MAX_SLOTS),
            max_piece_bytes=(self.max_binding_bytes & -ALIGNMENT) - ALIGNMENT,
            has_float16="shader-f16" in features,
            has_float64="shader-f64" in features,
            has_int64="shader-int64" in features,
            limits_loops="llvmpipe" in self.name,
        )
        self.heap = Heap(self._create, self.max_binding_bytes, limits["max-buffer-size"])
        self.lost: str | None = None
        """Why it can do no more, if that is so."""
        table = {"type": "uniform", "has_dynamic_offset": True, "min_binding_size": TABLE_BYTES}
        self.table_layout = self._layout(table, {"type": "storage"})
        self.slot_layout = functools.cache(
            lambda count: self._layout(*[{"type": "storage"}] * count)
        )
        self.pipeline = functools.lru_cache(MAX_PIPELINES)(self._pipeline)

    def _layout(self, *buffers: dict[str, Any]) -> Any:
        entries = [
            {"binding": number, "visibility": "COMPUTE", "buffer": buffer}
            for number, buffer in enumerate(buffers)
        ]
        return self.device.create_bind_group_layout(entries=entries)

    def _pipeline(self, source: str, slots: int) -> Any:
        device, groups = self.device, [self.slot_layout(slots), self.table_layout]
        return device.create_compute_pipeline(
            layout=device.create_pipeline_layout(bind_group_layouts=groups),
            compute={"module": device.create_shader_module(code=source), "entry_point": "main"},
        )

    def _create(self, nbytes: int) -> Any:
        with self.working():
            return self.device.create_buffer(size=nbytes, usage="STORAGE|COPY_SRC|COPY_DST")

    def check(self) -> None:
        if self.lost is not None:
            raise DeviceClosed(self.lost)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Around any use of the driver. wgpu tells a lost or a full GPU only by its message."""
        self.check()
        try:
            yield
        except (wgpu.GPUError, RuntimeError) as error:
            if "device is lost" in str(error) or "Could not map" in str(error):
                self.lost = f"the GPU was lost, and all that was on it: {self.name}"
                raise DeviceClosed(self.lost) from error
            if "Not enough memory" in str(error) or isinstance(error, wgpu.GPUOutOfMemoryError):
                raise OutOfMemory(f"the GPU has no memory left: {self.name}") from error
            raise


_lock = threading.Lock()
_open: dict[str | None, Gpu] = {}
"""By the name that was asked for."""
_has_asked_driver = _is_forked = False


def open_gpu(name: str | None) -> Gpu:
    global _has_asked_driver
    if _is_forked:
        raise DeviceClosed(FORKED)
    with _lock:
        if name not in _open or _open[name].lost is not None:
            _has_asked_driver = True
            _open[name] = Gpu(choose_adapter(name))
        return _open[name]


def choose_adapter(name: str | None) -> Any:
    """The best whose description has `name` in it. Without a name, none that is software."""
    # OpenGL is of no use here, and its drivers can crash a forked child as that exits.
    with contextlib.suppress(RuntimeError):  # wgpu has been started already.
        set_instance_extras(backends=["Primary"])
    found = [a for a in wgpu.gpu.enumerate_adapters_sync() if a.info["backend_type"] != "OpenGL"]
    if name is None:
        fitting = [each for each in found if each.info["adapter_type"] != "CPU"]
    else:
        fitting = [each for each in found if name.lower() in each.summary.lower()]
    if fitting:
        return min(fitting, key=_rank)
    listed = "; ".join(each.summary for each in found)
    if name is not None and found:
        raise InputError(f"no adapter has {name!r} in its name. These were found: {listed}")
    problem = (
        "no GPU was found. Install its maker's driver; on Linux, that is a Vulkan driver and its "
        "loader, such as Debian's mesa-vulkan-drivers and libvulkan1"
    )
    if found:
        problem += f". Software is used only if adapter= or --adapter names one: {listed}"
    raise InputError(problem)


def _rank(adapter: Any) -> tuple[int, bool]:
    """One card may appear twice, and have 64-bit integers through only one interface."""
    kind = adapter.info["adapter_type"]
    place = _BEST_FIRST.index(kind if kind in _BEST_FIRST else "Unknown")
    return place, "shader-int64" not in adapter.features


def _disown() -> None:
    global _is_forked
    if _has_asked_driver:
        stop_releasing()
        _is_forked = True
        for gpu in _open.values():
            gpu.lost = FORKED


at_fork(after_in_child=_disown)
atexit.register(stop_releasing)
