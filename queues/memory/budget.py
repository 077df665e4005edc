"""A device's memory limit: who holds how much, and who is next in line.

A call that takes memory piece by piece declares a *claim*, the most that it will hold at once. It
gets a piece only while all the rest of its claim is free too. So whichever call got a piece last
can always finish, and calls that each fit alone never deadlock. This is the banker's algorithm,
with a test that needs no search.
"""

from __future__ import annotations

import enum
import heapq
import itertools
from collections.abc import Sequence
from typing import Protocol

from ...errors import OutOfMemory, Overloaded
from ..timeline.critical_section import any_thread, requires_lock, schedule
from .allocator import Allocator, Memory
from .pool import BlockPool


class Holding(enum.Enum):
    """What an account's memory waits for before it comes back."""

    BUFFER = "the user's dealloca"
    UNSTARTED = "the start of its call"
    PARTIAL = "the rest of its call, which may need more memory or the host"
    FINAL = "kernels alone"
    CARRIED = "the end of a stream"
    READ_AHEAD = "the consumer of a pipeline"


# Looking up a member of an enum takes as long as a call.
UNSTARTED, _CARRIED = Holding.UNSTARTED, Holding.CARRIED
_UNDER_WAY = Holding.PARTIAL, Holding.FINAL


class Owner(Protocol):
    priority: int

    def wake(self) -> None:
        """Have another try at what it was waiting for."""


class SeesMemory(Protocol):
    def memory_changed(self, budget: Budget) -> None: ...


Rank = tuple[int, int, int]


class Account:
    """The memory of one call, buffer, stream or pipeline."""

    __slots__ = (
        "owner",
        "holding",
        "claim",
        "used",
        "wanted",
        "rank",
        "overtakes",
        "is_nested",
        "blocks",
    )

    def __init__(self, owner: Owner | None, holding: Holding, claim: int = 0) -> None:
        self.owner = owner
        self.holding = holding
        self.claim = claim
        self.used = 0
        self.wanted = 0
        """While it is in line, what it has asked for."""
        self.rank: Rank | None = None
        self.overtakes = False
        """Set when memory can come back only if this gets what it has asked for."""
        self.is_nested = False
        """Whether it works for a host call of a call that holds memory."""
        self.blocks: list[tuple[int, Memory]] = []
        """Those that go back to the pool when it is closed, with their sizes."""

    def remaining(self, nbytes: int) -> int:
        """How much must be free for it to take `nbytes`."""
        return max(self.claim - self.used, nbytes)


@requires_lock
class Budget:
    """Calls that are under way go first, the closest to its end first. The others go by priority
    and arrival, and nobody overtakes one that does not fit, so none is starved.
    """

    def __init__(self, limit: int, allocator: Allocator, observers: Sequence[SeesMemory]) -> None:
        self.limit = limit
        self.live = 0
        self.peak = 0
        self.carried = 0
        """The part of `live` that streams hold. Nothing waits for it: they may all be waiting."""
        self.allocator = allocator
        self.pool = BlockPool()
        self.accounts: dict[Account, None] = {}
        """All that hold memory or have a claim, oldest first."""
        self.under_way: dict[Account, None] = {}
        """Those of calls that have started."""
        self.waiting: dict[Account, None] = {}
        self._observers = observers
        self._line: list[tuple[Rank, int, Account]] = []
        self._order = itertools.count()
        self._greediest: Account | None = None
        """The account with the largest claim, or a closed one whose claim is no smaller."""

    @any_thread
    def check_fits(self, nbytes: int) -> None:
        if nbytes > self.limit - self.carried:
            carried = f", of which streams carry {self.carried}" if self.carried else ""
            raise OutOfMemory(
                f"{nbytes} bytes were asked for at once, "
                f"but the device's memory_limit is {self.limit} bytes{carried}"
            )

    def lend(self, nbytes: int) -> bool:
        """Whether there is room for memory that will be back before this critical section ends."""
        used = self.live + nbytes
        if used > self.peak:
            if used > self.limit:
                return False
            self.peak = used
        return True

    def open(self, account: Account) -> None:
        """Count `account` among those that will want memory. Call it again if its claim rises."""
        if self._greediest is None or account.claim > self._greediest.claim:
            self._greediest = account
        self.accounts[account] = None

    def try_take(self, account: Account, nbytes: int, holding: Holding) -> bool:
        """Give `account` more memory, if that is safe and its turn."""
        if not account.overtakes:
            first = self.first_in_line()
            if first is not None and first is not account:
                assert first.rank is not None
                if first.rank < self._rank(account, nbytes):
                    return False
            if not self.is_safe(account, nbytes):
                return False
        elif self.live + nbytes > self.limit:
            account.overtakes = False
            return False
        self.withdraw(account)
        account.holding = holding
        self.set_used(account, account.used + nbytes)
        return True

    def take(self, account: Account, nbytes: int, holding: Holding) -> bool:
        """`try_take`, or else join the line. The owner is woken when it should ask again."""
        if account.claim > account.used + nbytes:
            self.open(account)
        if nbytes and self.has_room(account, nbytes):
            account.holding = holding
            self.set_used(account, account.used + nbytes)
            return True
        self.check_fits(nbytes)
        if account.claim:
            self.open(account)
        if not nbytes or self.try_take(account, nbytes, holding):
            return True
        rank = self._rank(account, nbytes)
        self.waiting[account] = None
        if rank != account.rank:
            schedule(self._serve)
            heapq.heappush(self._line, (rank, next(self._order), account))
        account.rank, account.wanted = rank, nbytes
        return False

    def has_room(self, account: Account, nbytes: int) -> bool:
        """Whether `take` would succeed even if nobody gave anything back."""
        free = self.limit - self.live
        return not self.waiting and nbytes <= free and account.claim - account.used <= free

    def is_safe(self, account: Account, nbytes: int) -> bool:
        free = self.limit - self.live
        if account.remaining(nbytes) <= free:
            return True
        # A claim is an upper bound. With no call left to wait for, the call may as well try.
        others = len(self.under_way) - (account in self.under_way)
        return nbytes <= free and not others

    def _rank(self, account: Account, nbytes: int) -> Rank:
        arrival = next(self._order) if account.rank is None else account.rank[2]
        if account.is_nested or account in self.under_way:
            return 0, account.remaining(nbytes), arrival
        return 1, 0 if account.owner is None else -account.owner.priority, arrival

    def first_in_line(self) -> Account | None:
        line = self._line
        while line and line[0][0] != line[0][2].rank:
            heapq.heappop(line)
        return line[0][2] if line else None

    def withdraw(self, account: Account) -> None:
        """Leave the line. The entry stays in the heap until it surfaces or many have piled up."""
        if account in self.waiting:
            schedule(self._serve)
            account.rank, account.wanted, account.overtakes = None, 0, False
            del self.waiting[account]
            if len(self._line) > 2 * len(self.waiting) + 16:
                self._line = sorted(entry for entry in self._line if entry[0] == entry[2].rank)

    def _serve(self) -> None:
        first = self.first_in_line()
        if first is None or first.owner is None:
            return
        if self.is_safe(first, first.wanted) or first.wanted > self.limit - self.carried:
            first.owner.wake()

    def set_used(self, account: Account, used: int) -> None:
        """Safe to repeat."""
        if self.waiting:
            schedule(self._serve)
        self.accounts[account] = None
        more = used - account.used
        carried = self.carried + more if account.holding is _CARRIED else self.carried
        self.live, self.carried, account.used = self.live + more, carried, used
        if used and account.holding in _UNDER_WAY:
            self.under_way[account] = None
        if self.live > self.peak:
            self.peak = self.live
        for observer in self._observers:
            observer.memory_changed(self)

    def close(self, account: Account) -> None:
        """Take back all that `account` has. Safe to repeat."""
        if self.waiting:
            self.withdraw(account)
        while account.blocks:
            self.pool.give(self.allocator, 0, *account.blocks.pop())
        if account.used:
            self.set_used(account, 0)
        elif self.waiting:
            schedule(self._serve)
        self.under_way.pop(account, None)
        account.owner = None
        self.accounts.pop(account, None)

    def lend_blocks(self, account: Account, sizes: Sequence[int]) -> list[Memory]:
        """Pooled memory for bytes that `account` has taken, until it is closed."""
        blocks = []
        for nbytes in sizes:
            blocks.append(block := self.pool.take(self.allocator, 0, nbytes))
            account.blocks.append((nbytes, block))
        self.trim_idle()
        return blocks

    def trim_idle(self) -> None:
        """Idle blocks count against the limit too."""
        if self.live + self.pool.at_most > self.limit:
            self.pool.shrink(self.limit - self.live)

    def release_idle(self) -> None:
        """Give all idle memory back to the system."""
        self.pool.shrink(0)
        self.allocator.trim()

    def check_room(self, nbytes: int) -> None:
        """Raise unless a snapshot of `nbytes` fits now."""
        self.check_fits(nbytes)
        if self.live + nbytes > self.limit:
            raise Overloaded(
                f"a copy of the inputs needs {nbytes} bytes, but {self.live} of the "
                f"memory_limit of {self.limit} bytes are in use"
            )

    def check_snapshot(self, nbytes: int, claim: int, can_start: bool) -> None:
        """Raise unless a call may hold `nbytes` before it starts, and need `claim` more later.

        A snapshot cannot wait for room, and comes back only when its call has run. So snapshots
        must leave room for the largest call that there is.
        """
        self.check_room(nbytes)
        free = self.limit - self.live - nbytes
        if can_start and not self.waiting and claim <= free:
            return
        greediest = self._greediest
        if greediest is not None and greediest.claim > free and greediest not in self.accounts:
            greediest = self._greediest = max(self.accounts, key=_claim, default=None)
        needed = max(claim, 0 if greediest is None else greediest.remaining(0))
        if needed > free:
            # Buffers are the user's to free, and calls wait for that.
            held = (Holding.UNSTARTED, Holding.PARTIAL)
            pinned = sum(each.used for each in self.accounts if each.holding in held)
            if pinned and pinned + nbytes + needed > self.limit:
                raise Overloaded(
                    f"a copy of the inputs needs {nbytes} bytes, which would leave too little of "
                    f"the memory_limit of {self.limit} bytes to run the calls that are waiting"
                )


def _claim(account: Account) -> int:
    return account.claim
