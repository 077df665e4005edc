"""One call's use of a module's state, which takes effect in order and wholly or not at all."""

from collections.abc import Iterable, Sequence

from ...queues.memory.allocator import Memory
from ...queues.timeline.base import Point, Points, Timeline
from ...queues.timeline.steps import schedule
from .instance import Instance
from .undo_log import UndoLog


class Transaction(Timeline):
    """A timeline too, reached when it and all before it on the same state have ended.

    Calls wait for that and not for each other, so that they inherit no failure. Variables that the
    same functions use form one group, with one line of transactions. Use it in a step.
    """

    __slots__ = ("instance", "stores", "undo_log", "_call", "_groups", "_earlier")

    def __init__(self, instance: Instance, call: Timeline, groups: Sequence[int]) -> None:
        self.value = 0
        self.error = self.watchers = None
        self.instance = instance
        self.stores: Iterable[tuple[str, Memory]] = ()
        """The new value of each variable that is set, or written in place."""
        self.undo_log: UndoLog | None = None
        self._call: Timeline | None = call
        self._groups = groups
        self._earlier: Points = ()

    def earlier(self) -> Points:
        """What the call must wait for, if it is submitted in this step."""
        for group in self._groups:
            latest = self.instance.latest.get(group)
            if latest is not None and not latest.value:
                self._earlier += ((latest, 1),)
        return self._earlier

    def join_line(self) -> None:
        """Have later calls wait for it. Safe to repeat."""
        for group in self._groups:
            self.instance.latest[group] = self
        self._groups = ()

    def log(self) -> UndoLog:
        if self.undo_log is None:
            self.undo_log = UndoLog(self.instance.backend)
        return self.undo_log

    def end(self, commit: bool) -> None:
        """None of the call's kernels may be running. Safe to repeat."""
        if commit:
            self.instance.memories.update(self.stores)
        elif self.undo_log is not None:
            self.undo_log.roll_back()
        self.stores, self.undo_log, self._call = (), None, None
        self._pass_on()

    def _pass_on(self) -> None:
        for timeline, _ in self._earlier:
            if not timeline.value:
                timeline.watch(1, self._earlier_ended)
                return
        self._earlier = ()
        self.rise(1)

    def _earlier_ended(self, error: BaseException | None) -> None:
        schedule(self._pass_on)

    def describe(self, value: int) -> str:
        return "the end of a call on the same state"

    def needs(self, value: int) -> Sequence[Point] | None:
        return self._earlier if self._call is None else (*self._earlier, (self._call, 1))
