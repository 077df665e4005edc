"""Reference counts of copy-on-write state. However many stores hold it, it is charged once."""

from __future__ import annotations

from collections.abc import Mapping

from ...queues.memory.budget import Account, Budget, Holding
from ...queues.timeline.critical_section import requires_lock

Shape = tuple[int, ...]


@requires_lock
class Share:
    """Stands for one variable's memory in each store that has it.

    A store that alone holds a share keeps it when a call replaces the memory by the same shape.
    """

    __slots__ = ("shape", "holders", "_nbytes", "_account")

    def __init__(self, shape: Shape = (), nbytes: int = 0) -> None:
        """`nbytes` are those that count against the limit."""
        self.shape, self._nbytes = shape, nbytes
        self.holders: dict[Holdings, int] = {}
        """Each with how many rows it sees, if this is a segment of a cache."""
        self._account = Account(None, Holding.CARRIED)

    def counted_bytes(self, budget: Budget) -> int:
        return self._nbytes

    def charge(self, budget: Budget) -> None:
        """Bring its account up to date. Safe to repeat."""
        if not self.holders:
            budget.close(self._account)
        elif (nbytes := self.counted_bytes(budget)) != self._account.used:
            budget.set_used(self._account, nbytes)


@requires_lock
class StateShare(Share):
    """Of a `tl.State`. Like weights, it does not count, unless only forks hold it."""

    __slots__ = ()

    def counted_bytes(self, budget: Budget) -> int:
        """Forks may inherit it when there is too little room, and it then takes what is left."""
        if not all(holder.is_fork for holder in self.holders):
            return 0
        return min(self._nbytes, self._account.used + max(budget.limit - budget.live, 0))


@requires_lock
class Holdings:
    """The shares of one store. They refer to this and not to the store, which can so be freed."""

    __slots__ = ("budget", "shares", "is_fork")

    def __init__(self, budget: Budget) -> None:
        self.budget, self.is_fork = budget, False
        self.shares: dict[Share, int] = {}

    def become(self, wanted: Mapping[Share, int]) -> None:
        """Hold these and no others. Safe to repeat."""
        for share in [each for each in self.shares if each not in wanted]:
            share.holders.pop(self, None)
            share.charge(self.budget)
            del self.shares[share]
        for share, rows in wanted.items():
            if self.shares.get(share) != rows:
                self.shares[share] = -1  # An interruption must not lose it.
                share.holders[self] = rows
                share.charge(self.budget)
                self.shares[share] = rows
