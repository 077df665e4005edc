"""Submissions of commands, and what an executor of them must do."""

from collections.abc import Callable, Sequence
from typing import Protocol

from ..lifecycle import READY, RUNNING
from ..memory.storage import BufferStorage
from ..operation import DeviceState, Operation
from ..timeline.base import Points
from ..timeline.sites import Site


class Executor(Protocol):
    """Runs the commands of one submission. Call its methods under the lock."""

    @property
    def progress(self) -> int:
        """Once it is over: the last wave that began before anything went wrong, or -1."""

    def proceed(self, operation: Operation) -> bool:
        """Start or go on, and say whether all has succeeded. If not yet, it will wake `operation`,
        or fail it.
        """

    def stop(self) -> bool:
        """Start no more workgroups, and say whether it is over. If not, it will wake its
        operation. Safe at any point, and to repeat.
        """

    def is_reading(self) -> bool:
        """After `stop`: whether a workgroup may be touching its memory. Once False, it stays so."""

    def orphan(self) -> None:
        """The threads that were running it are gone."""


class InlineExecutor:
    """The base of executors that do all of their work in the critical section that starts them."""

    __slots__ = ()

    @property
    def progress(self) -> int:
        return -1

    def run(self) -> None:
        raise NotImplementedError

    def proceed(self, operation: Operation) -> bool:
        self.run()
        return True

    def stop(self) -> bool:
        return True

    def is_reading(self) -> bool:
        return False

    def orphan(self) -> None:
        """It has no threads to lose."""


class Execute(Operation):
    """A submission of commands, which keeps their storages from reuse while they run."""

    __slots__ = ("executor", "storages", "is_queued", "_prepare")

    kind = "execute"

    def __init__(
        self,
        device_state: DeviceState,
        site: Site,
        wait: Points,
        owner: Operation | None,
        prepare: Callable[[], Executor],
        storages: Sequence[BufferStorage] = (),
    ) -> None:
        """`prepare` is called once the waits are met, and so the memory is there."""
        super().__init__(device_state, site, wait, owner)
        self.executor: Executor | None = None
        self.storages, self.is_queued = storages, False
        self._prepare: Callable[[], Executor] | None = prepare

    def proceed(self) -> bool:
        if self.state is READY:
            assert self._prepare is not None
            self.state = RUNNING
            for storage in self.storages:
                storage.add_user(self)
            self.executor = self._prepare()
        assert self.executor is not None
        return self.executor.proceed(self)

    def note_queued(self) -> None:
        self.is_queued = True

    def clean_up(self) -> bool:
        if self.executor is not None and not self.executor.stop():
            return False
        for storage in self.storages:
            storage.remove_user(self)
        self.storages, self.executor, self._prepare = (), None, None
        return True

    def orphan(self) -> None:
        if self.executor is not None:
            self.executor.orphan()

    def is_active(self) -> bool:
        return self.executor is not None
