"""The queue operations and the memory of one call that runs on the VM."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial

from ...queues.lifecycle import NEW, RETIRED
from ...queues.memory.budget import Account, Holding
from ...queues.memory.storage import Storage
from ...queues.operation import Operation
from ...queues.ops.execution import Execute
from ...queues.ops.host_call import HostCall
from ...queues.timeline.base import Points, are_reached
from ...queues.timeline.critical_section import requires_lock


@requires_lock
class Parts:
    """A tensor keeps its memory while a register or an unfinished operation holds it.

    The call's claim is what it needs if it takes memory in program order. An allocation that is
    ready before an earlier one may go first only if the claim can grow by that much.
    """

    def __init__(self, call: Operation, account: Account) -> None:
        self.running: dict[Operation, Sequence[Storage]] = {}
        """Those that have not been reaped, oldest first, with the tensors that each holds."""
        self._call, self._account, self._budget = call, account, call.device_state.budget
        self._settled: deque[Operation] = deque()
        self._holders: dict[Storage, int] = {}
        """For the call's own tensors. Inputs, constants and state are not counted."""
        self._ungranted: dict[_Allocation, None] = {}
        self._early: set[Storage] = set()
        """Those that were granted out of order."""

    def hold(self, *tensors: Storage) -> None:
        holders = self._holders
        for tensor in tensors:
            if tensor in holders:
                holders[tensor] += 1

    def release(self, *tensors: Storage | None) -> None:
        holders, freed = self._holders, 0
        for tensor in tensors:
            if tensor is not None and tensor in holders:
                holders[tensor] -= 1
                if not holders[tensor]:
                    del holders[tensor]
                    tensor.recycle(self._budget)
                    freed += tensor.nbytes
                    if tensor in self._early:
                        self._early.remove(tensor)
                        self._account.claim -= tensor.nbytes
        if freed:
            self._budget.set_used(self._account, self._account.used - freed)

    def issue(self, part: Operation, tensors: Sequence[Storage]) -> Points:
        """Submit `part`, and give its fence."""
        self.running[part] = tensors
        part.submit()
        if part.value:
            del self.running[part]
            return ()
        self.hold(*tensors)
        if part.error is None:
            part.watch(1, partial(self._note_settled, part))
        else:
            self._call.fail(part.error)
        return ((part, 1),)

    def _note_settled(self, part: Operation, error: BaseException | None) -> None:
        if error is None:
            self._settled.append(part)
        else:
            self._call.fail(error)

    def reap(self) -> None:
        """Let go of what finished operations held, and retry an allocation that lacked room."""
        while self._settled:
            self.release(*self.running.pop(self._settled.popleft(), ()))
        if self._ungranted and (first := next(iter(self._ungranted))).lacks_room:
            first.lacks_room = False
            first.wake()

    def allocate(self, tensors: Sequence[Storage], wait: Points, only_charge: bool) -> Points:
        """Take memory for `tensors` once `wait` is reached. Each comes back held once."""
        self._holders.update(dict.fromkeys(tensors, 1))
        nbytes = sum(tensor.nbytes for tensor in tensors)
        self._budget.check_fits(nbytes)
        ready = not self._ungranted and are_reached(wait)
        if ready and (not nbytes or self._budget.try_take(self._account, nbytes, Holding.PARTIAL)):
            self._fill(() if only_charge else tensors)
            return ()
        allocation = _Allocation(self._call, wait, self, tensors, only_charge)
        self._ungranted[allocation] = None
        return self.issue(allocation, tensors)

    def grant(self, allocation: _Allocation) -> bool:
        budget, account, nbytes = self._budget, self._account, allocation.nbytes
        if allocation is next(iter(self._ungranted)):
            if not budget.take(account, nbytes, Holding.PARTIAL):
                return False
        else:
            account.claim += nbytes
            if not budget.has_room(account, nbytes):
                account.claim -= nbytes
                return False
            budget.open(account)
            budget.take(account, nbytes, Holding.PARTIAL)
            self._early.update(allocation.tensors)
        del self._ungranted[allocation]
        self._fill(() if allocation.only_charge else allocation.tensors)
        return True

    def _fill(self, tensors: Iterable[Storage]) -> None:
        for tensor in tensors:
            tensor.allocate(self._budget)

    def cancel(self, error: BaseException) -> bool:
        """Fail them all, and say whether none can touch the device's memory. Safe to repeat."""
        self._budget.withdraw(self._account)
        for part in tuple(self.running):
            part.fail(error)
            if part.state in (NEW, RETIRED):
                del self.running[part]
        return all(isinstance(part, HostCall) for part in self.running)

    def recycle(self) -> int:
        """Let go of all but what running host calls hold, and give its size. Safe to repeat."""
        kept = {tensor for tensors in self.running.values() for tensor in tensors}
        for tensor in self._holders.keys() - kept:
            tensor.recycle(self._budget)
        self._account.claim = 0
        return sum(tensor.nbytes for tensor in kept)

    def free(self) -> None:
        """`recycle`, and give that back to the budget."""
        nbytes = self.recycle()
        self._budget.set_used(self._account, min(nbytes, self._account.used))

    def is_reading(self) -> bool:
        executors = (part.executor for part in self.running if isinstance(part, Execute))
        return any(executor is not None and executor.is_reading() for executor in executors)


class _Allocation(Operation):
    __slots__ = ("tensors", "nbytes", "only_charge", "lacks_room", "_parts")

    kind = "alloca"

    def __init__(
        self,
        call: Operation,
        wait: Points,
        parts: Parts,
        tensors: Sequence[Storage],
        only_charge: bool,
    ) -> None:
        super().__init__(call.device_state, call.site, wait, call)
        self.tensors, self.only_charge = tensors, only_charge
        self.nbytes = sum(tensor.nbytes for tensor in tensors)
        self.lacks_room = False
        self._parts: Parts | None = parts

    def proceed(self) -> bool:
        assert self._parts is not None
        self.lacks_room = not self._parts.grant(self)
        return not self.lacks_room

    def clean_up(self) -> bool:
        self._parts, self.tensors = None, ()
        return True

    def label(self) -> str:
        return f"alloca of {self.nbytes} bytes"
