"""One call's changes to a store, which take effect wholly or not at all."""

from collections.abc import Iterable, Sequence

from ...queues.memory.allocator import Memory
from ...queues.operation import Operation
from ...queues.timeline.critical_section import requires_lock, schedule
from .caches import Append, Cache
from .copies import Copy, Source
from .shares import Share
from .store import Layout, Store
from .undo_log import UndoLog


@requires_lock
class LayoutChange:
    """What a call needs beyond its plan if it meets shared state or changes a shape."""

    def __init__(self, store: Store) -> None:
        self.memories = list(store.memories)
        """The variables as the call gets them, once the copies are made."""
        self.copies: list[Copy] = []
        self.nbytes = 0
        """What the copies and appends add to the memory that counts."""
        self.shares: dict[int, Share] = {}
        """The new ones, by variable."""
        self.caches: list[Cache] = []
        self._store = store

    def is_shared(self, variable: int) -> bool:
        share = self._store.layout.shares[variable]
        return share is None or len(share.holders) > 1

    def copy(self, variable: int, sources: Sequence[Source], nbytes: int) -> None:
        self.copies.append(Copy(self.memories, variable, sources, nbytes))

    def append(self, append: Append) -> None:
        self.caches.append(append.after)
        self.copies += append.copies
        self.nbytes += append.nbytes
        tail, rows = append.after.pieces[-1]
        tail.is_appended, tail.touched = True, max(tail.touched, rows)

    def end_appends(self) -> None:
        for cache in self.caches:
            cache.pieces[-1].segment.is_appended = False

    def applied_to(self, layout: Layout) -> Layout:
        shares = (self.shares.get(number, old) for number, old in enumerate(layout.shares))
        return Layout(tuple(shares), tuple(self.caches) or layout.caches)


@requires_lock
class Transaction:
    """Make it when it is the call's turn on the state."""

    __slots__ = ("store", "read", "written", "change", "undo_log", "_before", "_version")

    def __init__(self, store: Store) -> None:
        self.store, self.read = store, store.memories
        self.written: Sequence[Memory] | None = None
        """Once the call has run: every variable's next memory, unless it sets none."""
        self.change: LayoutChange | None = None
        self.undo_log: UndoLog | None = None
        self._before: tuple[Sequence[Memory], Layout] | None = None
        store.version += 1

    def log(self) -> UndoLog:
        if self.undo_log is None:
            self.undo_log = UndoLog(self.store.backend)
        return self.undo_log

    def commit(self, own: Iterable[int]) -> None:
        """Calls on other variables than its `own` may have committed meanwhile. Safe to repeat."""
        store, written = self.store, self.written
        if written is None:
            return
        if self._before is None:
            self._before = store.memories, store.layout
        memories, layout = self._before
        if memories is not self.read:
            merged = list(memories)
            for variable in own:
                merged[variable] = written[variable]
            written = merged
        store.memories = written
        if self.change is not None:
            self.change.end_appends()
            store.set_layout(self.change.applied_to(layout))
        self._version = store.version = store.version + 1

    def roll_back(self, call: Operation) -> bool:
        """Say whether that is done, or else wake `call` when it is. None of the call's kernels may
        be running. Safe to repeat.
        """
        if self.undo_log is not None and not self.undo_log.roll_back(call):
            return False
        store, change = self.store, self.change
        if self._before is not None:
            store.memories = self._before[0]
            store.set_layout(self._before[1])
        elif change is not None:
            change.end_appends()
            for cache in change.caches:
                cache.pieces[-1].segment.charge(store.holdings.budget)
        self.undo_log = self.change = self._before = None
        return True

    def revoke(self, call: Operation) -> bool:
        """Take back a commit if that is still possible, and say whether none is left.

        It is not if anything has read the state since, if a fork may have written over the state
        before it, or if undoing it would take long.
        """
        if self._before is None:
            return True
        store, log = self.store, self.undo_log
        if store.version != self._version or (log is not None and not log.is_short):
            return False
        given_up = self._before[1].holdings().keys() - store.holdings.shares.keys()
        if any(share.holders for share in given_up):
            return False
        schedule(lambda: self.roll_back(call))
        return True
