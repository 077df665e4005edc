"""One call's changes to a module's state, which take effect wholly or not at all."""

from collections.abc import Sequence

from ...queues.memory.allocator import Memory
from ...queues.timeline.steps import schedule
from .carried import Carried
from .instance import Instance
from .undo_log import UndoLog


class Transaction:
    """There is one however many variables the call has. Make it, when the call is about to read the
    state, and use it in a step.
    """

    __slots__ = ("instance", "stores", "carried", "undo_log", "_previous", "_version")

    def __init__(self, instance: Instance) -> None:
        self.instance = instance
        self.stores: tuple[Sequence[str], Sequence[Memory]] = (), ()
        """The variables that are set or written in place, and their new values."""
        self.carried: Carried | None = None
        self.undo_log: UndoLog | None = None
        self._previous: tuple[dict[str, Memory], Carried | None] | None = None
        instance.version += 1

    def log(self) -> UndoLog:
        if self.undo_log is None:
            self.undo_log = UndoLog(self.instance.backend)
        return self.undo_log

    def commit(self) -> None:
        """Safe to repeat."""
        instance = self.instance
        if self._previous is None:
            self._previous = instance.memories.copy(), instance.carried
        if self.stores[0]:
            instance.memories.update(zip(*self.stores))  # noqa: B905 (strict costs time)
        if self.carried is not None:
            instance.carry(self.carried)
        self._version = instance.version = instance.version + 1

    def roll_back(self) -> None:
        """None of the call's kernels may be running. Safe to repeat."""
        if self.undo_log is not None:
            self.undo_log.roll_back()
        if self._previous is not None:
            memories, carried = self._previous
            self.instance.memories.update(memories)
            if self.carried is not None:
                self.instance.carry(carried)
        self.undo_log = self._previous = None

    def revoke(self) -> bool:
        """Take back a commit unless another call may have seen it. Says whether none is left."""
        if not self.stores[0] and self.carried is None:
            return True
        if self.instance.version != self._version:
            return False
        schedule(self.roll_back)
        return True
