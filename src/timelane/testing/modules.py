"""Brings every module onto the seed's device, and leaves it usable afterwards.

A module that belongs elsewhere is not touched. For each seed it gets a substitute, with the state
that it had when the test first used it.
"""

import contextvars
import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from ..kernels.backend import Builder, Recording, Submission
from ..kernels.cpu.backend import CpuBackend
from ..kernels.host import HostBackend
from ..queues.device_state import CLOSED
from ..queues.memory.allocator import Memory
from ..queues.memory.storage import Storage
from ..queues.operation import DeviceState
from ..queues.ops.execution import Execute, Executor
from ..queues.ops.python_executor import Dispatch, InnerWave, PythonExecutor
from ..queues.timeline.critical_section import after_unlock, run_locked
from ..runtime.calls.artifacts import Artifacts
from ..runtime.calls.compiled import Compiled, options_for
from ..runtime.calls.instance import Instance, redirects
from ..runtime.devices import Device, default_device
from ..scheduler.ir.program import Array, Program
from .device import SimDevice
from .host import LoopHost
from .seed_device import SeedDevice

Twins = WeakKeyDictionary[Compiled, Compiled]
"""For code that is on a device that lasts: the same code for the devices of seeds."""

_originals: WeakKeyDictionary[Compiled, Compiled] = WeakKeyDictionary()
"""For code that is on the device of a seed: the same code on a device that lasts."""
_successors: WeakKeyDictionary[Instance, Instance] = WeakKeyDictionary()
"""For a module that was made during a seed: what it has become since."""


def _outside_a_seed(instance: Instance) -> Instance:
    if not _has_outlived_its_seed(instance):
        return instance
    if (successor := _successors.get(instance)) is None:
        compiled = instance.compiled
        if compiled not in _originals:
            lasting = contextvars.Context().run(default_device)  # Not that of a running seed.
            _originals[compiled] = _compile_for(lasting, compiled)
        successor = Instance(_originals[compiled], instance.saved)
        successor = _successors.setdefault(instance, successor)
    return successor


def _has_outlived_its_seed(instance: Instance) -> bool:
    device = instance.device
    return isinstance(device, SeedDevice) and device.is_over and not instance.is_closed


def _compile_for(device: Device, compiled: Compiled) -> Compiled:
    artifacts = compiled.artifacts
    options = options_for(device, artifacts.options)
    if options != artifacts.options or device.backend.lowering is not artifacts.lowering:
        artifacts = Artifacts(artifacts.read, options, device.backend.lowering)
    return Compiled(artifacts, device)


class ModuleSubstitutes:
    def __init__(self, undo: ExitStack, host: LoopHost, twins: Twins) -> None:
        self._host, self._twins = host, twins
        self._device: SeedDevice | None = None
        self._states: WeakKeyDictionary[Instance, Mapping[str, Array]] = WeakKeyDictionary()
        self._of_this_seed: WeakKeyDictionary[Instance, Instance] = WeakKeyDictionary()
        redirects.append(self._redirect)
        undo.callback(redirects.clear)

    def use(self, device: SeedDevice | None) -> None:
        """A seed begins or ends."""
        self._device, self._of_this_seed = device, WeakKeyDictionary()
        if device is not None:
            device.redirect = _outside_a_seed

    def _redirect(self, instance: Instance) -> Instance:
        """The test's tasks, and the threads that it has started, use the seed's device."""
        device = self._device
        if device is not None and (self._host.inside() or self._host.is_tests_thread()):
            return self._find(_successors.get(instance, instance), device)
        return _outside_a_seed(instance)

    def _find(self, instance: Instance, device: SeedDevice) -> Instance:
        if instance.device is device:
            return instance
        if (substitute := self._of_this_seed.get(instance)) is not None:
            return substitute
        if instance.is_closed or self._stays(instance.device, device):
            return instance
        original, is_orphan = instance.compiled, _has_outlived_its_seed(instance)
        if instance not in self._states:
            self._states[instance] = instance.saved if is_orphan else instance.read_state()
        compiled = copy.copy(original if is_orphan else self._twin_of(original))
        compiled.device = device
        if not is_orphan or original in _originals:
            _originals[compiled] = _originals.get(original, original)
        return self._of_this_seed.setdefault(instance, Instance(compiled, self._states[instance]))

    def _stays(self, home: Device, device: SeedDevice) -> bool:
        """A closed device refuses work, and a test that makes a simulator means to watch it."""
        if isinstance(home, SeedDevice):
            return False
        is_tests_own = isinstance(home, SimDevice) and home.made_under is device
        return is_tests_own or home.device_state.phase is CLOSED

    def _twin_of(self, compiled: Compiled) -> Compiled:
        """The same code, in a form that the lanes of any seed's device can run."""
        if compiled not in self._twins:
            is_native = isinstance(compiled.device.backend, CpuBackend)
            device = Device(_NativeKernels) if is_native else Device("reference")
            self._twins[compiled] = _compile_for(device, compiled)
        return self._twins[compiled]


class _NativeKernels(HostBackend):
    """Runs each submission with the CPU's kernels, as one piece of Python work. So a module gives
    the very results under `explore` that it gives outside, and as fast.
    """

    name = "cpu"
    lowering = CpuBackend.lowering

    def __init__(self, lanes: int) -> None:
        self._real = Device("cpu", lanes)

    def builder(self) -> Builder:
        return self._real.backend.builder()

    def record(self, built: Any, program: Callable[[], Program]) -> dict[str, Recording]:
        recordings = self._real.backend.record(built, program)
        return {
            name: _NativeRecording(each, self._real.device_state)
            for name, each in recordings.items()
        }


class _NativeRecording:
    def __init__(self, real: Recording, device_state: DeviceState) -> None:
        self._real, self._device_state = real, device_state

    def prepare(self, sizes: Sequence[int]) -> Submission:
        return _NativeSubmission(self._real.prepare(sizes), self._device_state)


class _NativeSubmission:
    is_small = False

    def __init__(self, real: Submission, device_state: DeviceState) -> None:
        self._real, self._device_state = real, device_state

    def executor(self, memories: Sequence[Memory], storages: Sequence[Storage] = ()) -> Executor:
        return _NativeExecutor(self._real.executor(memories), self._device_state)


class _NativeExecutor(PythonExecutor):
    def __init__(self, real: Executor, device_state: DeviceState) -> None:
        # An inner wave leaves `progress` alone, which is to be that of the real executor.
        super().__init__(iter([InnerWave([Dispatch("dispatch kernels", 1, self._run)])]))
        self._real, self._device_state = real, device_state

    def _run(self, workgroup: int) -> None:
        work = Execute(self._device_state, None, (), None, lambda: self._real)
        over = threading.Event()

        def notify(error: BaseException | None = None) -> None:
            after_unlock(over.set)

        run_locked(work.submit)
        run_locked(lambda: notify() if work.is_settled else work.watch(1, notify))
        over.wait()
        self.progress = self._real.progress
        work.check()
