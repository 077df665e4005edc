"""An executor whose workgroups are Python functions."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from ..loops.lanes import ANY_LANE, Lanes
from ..operation import Access, Operation
from ..timeline.critical_section import run_locked

T = TypeVar("T")


class Dispatch(NamedTuple):
    """One command, ready to run as `workgroups` independent calls of `run`.

    One with no name is the runtime's own, and observers are not told of it.
    """

    name: str
    workgroups: int
    run: Callable[[int], object]
    accesses: Sequence[Access] = ()


class InnerWave(list[Dispatch]):
    """A wave of a branch or a loop. An executor's `progress` counts only the others."""


Waves = Iterator[Sequence[Dispatch]]
"""Each is asked for only when the one before it is over, so it may depend on what that wrote."""


def perform(operation: Operation, name: str, run: Callable[[Any], T], item: Any) -> T:
    """Do one piece of an operation's work, in sight of its device's observers."""
    observers = tuple(operation.device_state.observers)
    if not observers or not name:
        return run(item)
    start = time.perf_counter_ns()
    try:
        for observer in observers:
            observer.performing(operation, name)
        return run(item)
    finally:
        end = time.perf_counter_ns()
        for observer in observers:
            observer.performed(operation, name, start, end)


class PythonExecutor:
    """Walks waves of dispatches on `lanes`, with at most one workgroup queued for each lane."""

    def __init__(self, waves: Waves, lanes: Lanes | None = None, mask: int = ANY_LANE) -> None:
        """The default is the device's lanes for commands."""
        self.progress = -1
        self._waves, self._lanes, self._mask = waves, lanes, mask
        self._work: Iterator[tuple[Dispatch, int]] = iter(())
        self._issued: set[_Workgroup] = set()
        """Those that are queued or running."""

    def proceed(self, operation: Operation) -> bool:
        while operation.error is None and len(self._issued) < operation.device_state.lanes.width:
            if (work := next(self._work, None)) is not None:
                workgroup = _Workgroup(operation, self._issued, *work)
                self._issued.add(workgroup)
                lanes = self._lanes or operation.device_state.lanes.commands
                lanes.put(workgroup, operation.priority, self._mask, work[0].name)
            elif self._issued:
                break
            elif (wave := next(self._waves, None)) is None:
                return True
            else:
                for observer in operation.device_state.observers:
                    observer.touching(operation, [(each.name, each.accesses) for each in wave])
                if not isinstance(wave, InnerWave):
                    self.progress += 1
                self._work = ((each, index) for each in wave for index in range(each.workgroups))
        return False

    def stop(self) -> bool:
        self._waves = self._work = iter(())
        for workgroup in tuple(self._issued):
            if not workgroup.is_running:
                workgroup.drop()
        return not self._issued

    def is_reading(self) -> bool:
        return bool(self._issued)

    def orphan(self) -> None:
        self._issued.clear()


class _Workgroup:
    __slots__ = ("is_running", "_operation", "_issued", "_dispatch", "_index")

    def __init__(
        self, operation: Operation, issued: set[_Workgroup], dispatch: Dispatch, index: int
    ) -> None:
        self.is_running = False
        self._operation, self._issued = operation, issued
        self._dispatch: Dispatch | None = dispatch
        self._index = index

    def claim(self) -> bool:
        self.is_running = self in self._issued
        return self.is_running

    def run(self) -> None:
        assert self._dispatch is not None
        try:
            perform(self._operation, self._dispatch.name, self._dispatch.run, self._index)
        except BaseException as error:
            run_locked(self.abandon, error)
        else:
            run_locked(self._finish)

    def abandon(self, error: BaseException) -> None:
        self._operation.fail(error)
        self._finish()

    def _finish(self) -> None:
        self._operation.wake()
        self.drop()

    def drop(self) -> None:
        # Nothing may refer to the dispatch afterwards: its views would keep memory from reuse.
        self._dispatch = None
        self._issued.discard(self)
