"""The memory of the items that a pipeline has read and not yet delivered."""

import math

from ...queues.memory.budget import Account, Budget, Holding
from ...queues.timeline.steps import step


class ReadAhead:
    """Charges the copies of source items to a device. Hold the pipeline's lock.

    The charge gives way to calls that need the room, so the copies are also bounded by themselves.
    """

    def __init__(self, budget: Budget | None) -> None:
        self._budget = budget
        self._account = Account(None, Holding.READ_AHEAD)
        self._held = 0

    @property
    def is_full(self) -> bool:
        return self._held >= (math.inf if self._budget is None else self._budget.limit)

    def add(self, nbytes: int, insist: bool) -> bool:
        """Count an item if the device has room for it. With `insist`, count it anyway."""
        budget, account = self._budget, self._account

        def charge(budget: Budget) -> bool:
            if fits := budget.has_room(account, nbytes):
                budget.set_used(account, account.used + nbytes)
            return fits

        if budget is not None and nbytes and not step(charge, budget) and not insist:
            return False
        self._held += nbytes
        return True

    def remove(self, nbytes: int) -> None:
        self._held -= nbytes
        if self._budget is not None and self._account.used > self._held:
            step(self._reduce, self._budget)

    def _reduce(self, budget: Budget) -> None:
        budget.set_used(self._account, min(self._account.used, self._held))

    def close(self) -> None:
        budget, self._budget = self._budget, None
        if budget is not None:
            step(budget.close, self._account)
