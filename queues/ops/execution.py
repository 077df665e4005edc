"""Running command buffers: what an executor must do, and an executor in Python."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ..loops.lanes import ANY_LANE
from ..memory.budget import unuse, use
from ..memory.storage import Storage
from ..observers import AUDIENCE
from ..operation import Operation, Site
from ..timeline.callbacks import LOCK

if TYPE_CHECKING:
    from ..device import DeviceCore


class Executor(Protocol):
    """Runs the commands of one submission."""

    @property
    def progress(self) -> int:
        """Once retired: the last wave that began before anything went wrong, or -1."""

    def launch(self, operation: Execute) -> None:
        """Start, and call `operation.retire` once no command can touch its storages any more."""

    def stop(self) -> None:
        """Start no more workgroups. May be called before `launch`, or after the end."""


class Execute(Operation):
    """A submission of commands, which keeps their storages from reuse while they run."""

    __slots__ = ("executor", "storages", "mask", "has_begun")

    kind = "execute"

    def __init__(
        self,
        device: DeviceCore,
        site: Site,
        owner: Operation | None,
        executor: Executor,
        storages: Sequence[Storage],
        mask: int = ANY_LANE,
    ) -> None:
        super().__init__(device, site, owner)
        self.executor: Executor | None = executor
        self.storages = storages
        self.mask = mask
        self.has_begun = False

    def start(self) -> None:
        assert self.executor is not None
        use(self.storages)
        self.has_begun = True
        self.executor.launch(self)

    def stop(self) -> None:
        if (executor := self.executor) is not None:
            executor.stop()

    def release(self) -> None:
        for observer in AUDIENCE.observers:
            observer.executed(self)
        storages, self.storages, self.executor = self.storages, (), None
        if self.has_begun:
            unuse(storages)


class Access(NamedTuple):
    storage: Storage
    start: int
    stop: int
    writes: bool


class Step(NamedTuple):
    """One command, ready to run as `workgroups` independent calls of `run`."""

    name: str
    workgroups: int
    run: Callable[[int], object]
    accesses: Sequence[Access]


Waves = Iterator[Sequence[Step]]


class PythonExecutor:
    """Walks waves of steps on the device's Python lanes, one workgroup to a task."""

    def __init__(self, waves: Callable[[], Waves]) -> None:
        """`waves` is called when the storages have their memory."""
        self._make_waves = waves
        self._work: Iterator[tuple[Step, int]] = iter(())
        self._workers = 0
        self.progress = -1
        self._error: BaseException | None = None

    def launch(self, operation: Execute) -> None:
        self._waves = self._make_waves()
        self._next_wave(operation)

    def stop(self) -> None:
        """Nothing to do: each task looks at the operation before it starts a workgroup."""

    def _next_wave(self, operation: Execute) -> None:
        device = operation.device
        total = 0
        while not total and not self._has_stopped(operation):
            try:
                wave = next(self._waves, None)
                if wave is None:
                    break
                device._observe(operation, wave)
            except Exception as error:
                self._error = error
            else:
                self.progress += 1
                total = sum(step.workgroups for step in wave)
        if not total:
            self._waves = self._work = iter(())
            wave = None
            operation.retire(self._error)
            return
        assert wave is not None
        self._work = ((step, index) for step in wave for index in range(step.workgroups))
        self._workers = workers = min(total, device._lane_count)
        del wave
        for _ in range(workers):
            self._enlist(operation)

    def _enlist(self, operation: Execute) -> None:
        """Give one worker its next workgroup. The last one to find none goes on to the
        next wave.
        """
        with LOCK:
            work = None if self._has_stopped(operation) else next(self._work, None)
            self._workers -= work is None
            last = self._workers == 0
        if work is not None:
            task = partial(self._run_one, operation, [work])
            operation.device._command_lanes.put(
                task, operation.priority, operation.mask, work[0].name
            )
        elif last:
            self._next_wave(operation)

    def _has_stopped(self, operation: Execute) -> bool:
        return self._error is not None or operation.settled

    def _run_one(self, operation: Execute, work: list[tuple[Step, int]]) -> None:
        # Nothing may refer to the step afterwards: its views would keep memory from reuse.
        step, index = work.pop()
        try:
            if not self._has_stopped(operation):
                operation.device._perform(operation, step.name, step.run, index)
        except BaseException as error:
            self._error = self._error or error
        del step
        self._enlist(operation)
