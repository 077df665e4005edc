"""Queue-ordered allocation of the user's buffers."""

from ...errors import InputError
from ..memory.budget import Account, Budget, Holding
from ..memory.storage import BufferStorage
from ..operation import DeviceState, Operation
from ..timeline.base import Points
from ..timeline.sites import Site


def waits_for_user(budget: Budget, account: Account) -> bool:
    """Whether `account` is in line for memory that only a dealloca not yet submitted can free."""
    first = budget.first_in_line()
    if account not in budget.waiting or first is None:
        return False
    buffers = (each for each in budget.accounts if each.holding is Holding.BUFFER)
    kept = sum(each.used for each in buffers if each.owner is None)
    return kept + max(account.wanted, first.wanted) > budget.limit


def describe_line(budget: Budget, account: Account | None) -> str:
    if account not in budget.waiting:
        return ""
    return f", waiting for memory ({budget.live} of {budget.limit} bytes are in use)"


class Alloca(Operation):
    __slots__ = ("nbytes", "_storage")

    kind = "alloca"

    def __init__(self, device_state: DeviceState, site: Site, wait: Points, storage: BufferStorage):
        super().__init__(device_state, site, wait)
        self.nbytes = storage.nbytes
        self._storage: BufferStorage | None = storage
        device_state.budget.check_fits(self.nbytes)

    def proceed(self) -> bool:
        storage, budget = self._storage, self.device_state.budget
        assert storage is not None
        if storage.is_freed:
            return True
        storage.account.owner = self
        if not budget.take(storage.account, self.nbytes, Holding.BUFFER):
            return False
        storage.allocate(budget)
        return True

    def clean_up(self) -> bool:
        if (storage := self._storage) is not None:
            if storage.memory is None:
                self.device_state.budget.close(storage.account)
            storage.account.owner = storage.dealloca
            self._storage = None
        return True

    def needs_host(self) -> bool:
        storage = self._storage
        return storage is not None and waits_for_user(self.device_state.budget, storage.account)

    def label(self) -> str:
        return f"alloca of {self.nbytes} bytes"

    def describe(self, value: int) -> str:
        account = None if self._storage is None else self._storage.account
        return super().describe(value) + describe_line(self.device_state.budget, account)


class Dealloca(Operation):
    """Frees its storage however it ends: also after a failure, which it then passes on."""

    __slots__ = ("storage",)

    kind = "dealloca"

    def __init__(self, device_state: DeviceState, site: Site, wait: Points, storage: BufferStorage):
        super().__init__(device_state, site, wait)
        self.storage: BufferStorage | None = storage

    def admit(self) -> None:
        assert self.storage is not None
        if self.storage.dealloca is not None or self.storage.is_freed:
            raise InputError("this buffer already has a dealloca")
        self.device_state.admit(is_limited=False)

    def on_suspend(self) -> None:
        assert self.storage is not None
        self.storage.dealloca = self
        if self.storage.memory is not None:
            self.storage.account.owner = self

    def clean_up(self) -> bool:
        if self.storage is not None:
            self.storage.free()
            self.storage = None
        return True
