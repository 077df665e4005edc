"""The devices of this process: what happens to them at a fork and at exit, and who sees them."""

import atexit
import threading
import weakref

from ..errors import Cancelled
from .ledger import CLOSED, DeviceLanes
from .loops.lanes import join_all
from .operation import DeviceLedger, Observer
from .timeline.steps import after_fork, at_end_of_step, from_finalizer, schedule, step

EXIT_PATIENCE = 0.2
"""Seconds for kernels to stop, before the interpreter frees their code and their arrays."""

_ledgers: weakref.WeakSet[DeviceLedger] = weakref.WeakSet()
_observers: list[Observer] = []
"""Those of every device, which each new one gets too."""


def register(ledger: DeviceLedger) -> None:
    """Call in a step. The lanes close when neither a user nor any work refers to the device."""
    _ledgers.add(ledger)
    ledger.observers += _observers
    lanes = ledger.lanes
    weakref.finalize(ledger, from_finalizer, lambda: _close_lanes(lanes)).atexit = False


def all_ledgers() -> list[DeviceLedger]:
    """Call in a step."""
    return list(_ledgers)


def observe_all(observer: Observer) -> None:
    """Call in a step."""
    _observers.append(observer)
    for ledger in _ledgers:
        ledger.observers.append(observer)


def stop_observing_all(observer: Observer) -> None:
    """Call in a step."""
    for observers in (_observers, *(ledger.observers for ledger in _ledgers)):
        if observer in observers:
            observers.remove(observer)


def _close_lanes(lanes: DeviceLanes) -> list[threading.Thread]:
    return [thread for each in lanes.all() for thread in each.close()]


def shut(ledger: DeviceLedger, reason: str) -> None:
    """Cancel all of a device's work, and let its threads end. Call in a step."""

    def cancel() -> None:
        ledger.phase = CLOSED
        at_end_of_step(finish)
        # All fail before any goes on, so that none starts in another's place.
        for operation in tuple(ledger.operations):
            if not operation.is_settled:
                operation.fail(Cancelled(f"{operation.label()} was cancelled: {reason}"))
            operation.break_off()

    def finish() -> None:
        _close_lanes(ledger.lanes)
        ledger.budget.pool.shrink(0)

    schedule(cancel)


@atexit.register
def _shut_all() -> None:
    for ledger in step(all_ledgers):
        step(shut, ledger, "the process is exiting")
        join_all(step(_close_lanes, ledger.lanes), EXIT_PATIENCE)


def _restart_all() -> None:
    for ledger in _ledgers:
        for lanes in ledger.lanes.all():
            lanes.restart_after_fork()
        for operation in tuple(ledger.operations):
            operation.fail(Cancelled(f"{operation.label()} was pending when the process forked"))
            operation.orphan()
            operation.poke()


after_fork(_restart_all)
