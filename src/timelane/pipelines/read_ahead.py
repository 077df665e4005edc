"""The memory of the items that a pipeline has read and not yet delivered."""

import math

from ..queues.memory.budget import Account, Budget, Holding
from ..queues.timeline.critical_section import requires_lock


@requires_lock
class ReadAhead:
    """Charges the copies of source items to a device.

    The charge gives way to calls that need the room, so the copies are also bounded by themselves.
    """

    def __init__(self, budget: Budget | None) -> None:
        self._budget = budget
        self._account = Account(None, Holding.READ_AHEAD)
        self._held = 0
        self._limit = math.inf if budget is None else budget.limit
        self.is_full = False

    def add(self, nbytes: int, insist: bool) -> bool:
        """Count an item if the device has room for it. With `insist`, count it anyway."""
        budget, account = self._budget, self._account
        if budget is not None:
            if budget.has_room(account, nbytes):
                budget.set_used(account, account.used + nbytes)
            elif not insist:
                return False
        self._held += nbytes
        self.is_full = self._held >= self._limit
        return True

    def remove(self, nbytes: int) -> None:
        self._held -= nbytes
        self.is_full = self._held >= self._limit
        if self._budget is not None and self._account.used > self._held:
            self._budget.set_used(self._account, self._held)

    def close(self) -> None:
        budget, self._budget = self._budget, None
        if budget is not None:
            budget.close(self._account)
