"""The devices of this process: what happens to them at a fork and at exit, and who sees them."""

import atexit
import threading
import weakref

from ..errors import Cancelled
from .device_state import CLOSED, DeviceLanes
from .loops.lanes import join_all
from .operation import DeviceState, Observer
from .timeline.critical_section import (
    after_fork,
    before_unlock,
    from_finalizer,
    requires_lock,
    run_locked,
    schedule,
)

EXIT_PATIENCE = 0.2
"""Seconds for kernels to stop, before the interpreter frees their code and their arrays."""

_device_states: weakref.WeakSet[DeviceState] = weakref.WeakSet()
_observers: list[Observer] = []
"""Those of every device, which each new one gets too."""


@requires_lock
def register(device_state: DeviceState) -> None:
    """The lanes close when neither a user nor any work refers to the device."""
    _device_states.add(device_state)
    device_state.observers += _observers
    lanes = device_state.lanes
    weakref.finalize(device_state, from_finalizer, lambda: _close_lanes(lanes)).atexit = False


@requires_lock
def all_device_states() -> list[DeviceState]:
    return list(_device_states)


@requires_lock
def observe_all(observer: Observer) -> None:
    _observers.append(observer)
    for device_state in _device_states:
        device_state.observers.append(observer)


@requires_lock
def stop_observing_all(observer: Observer) -> None:
    for observers in (_observers, *(device_state.observers for device_state in _device_states)):
        if observer in observers:
            observers.remove(observer)


def _close_lanes(lanes: DeviceLanes) -> list[threading.Thread]:
    return [thread for each in lanes.all() for thread in each.close()]


@requires_lock
def shut(device_state: DeviceState, reason: str) -> None:
    """Cancel all of a device's work, and let its threads end."""

    def cancel() -> None:
        device_state.phase = CLOSED
        before_unlock(finish)
        # All fail before any goes on, so that none starts in another's place.
        for operation in tuple(device_state.operations):
            if not operation.is_settled:
                operation.fail(Cancelled(f"{operation.label()} was cancelled: {reason}"))
            operation.break_off()

    def finish() -> None:
        _close_lanes(device_state.lanes)
        device_state.budget.pool.shrink(0)

    schedule(cancel)


@atexit.register
def _shut_all() -> None:
    for device_state in run_locked(all_device_states):
        run_locked(shut, device_state, "the process is exiting")
        join_all(run_locked(_close_lanes, device_state.lanes), EXIT_PATIENCE)


def _restart_all() -> None:
    for device_state in _device_states:
        for lanes in device_state.lanes.all():
            lanes.restart_after_fork()
        for operation in tuple(device_state.operations):
            operation.fail(Cancelled(f"{operation.label()} was pending when the process forked"))
            operation.orphan()
            operation.wake()


after_fork(_restart_all)
