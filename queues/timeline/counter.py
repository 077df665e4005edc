"""The timeline behind a semaphore."""

from collections.abc import Callable, Sequence
from itertools import islice

from ...errors import ExecutionError, InputError
from .base import Point, Points, Timeline, Watcher
from .critical_section import schedule
from .explain import MAX_POINTS
from .lowest_first import LowestFirst

signal_observers: dict[Callable[[Points], object], None] = {}
"""Are told of each signal from the host, which belongs to no device. Use it under the lock."""


class Counter(Timeline):
    """Rises through any values. Operations that are due to signal it do so in order of value."""

    __slots__ = ("name", "promised", "_waiting", "_due")

    def __init__(self, value: int, name: str | None) -> None:
        super().__init__()
        self.name = name
        self.value = self.promised = value
        self._waiting: LowestFirst[dict[Watcher, None]] = LowestFirst()
        self._due: LowestFirst[Timeline] = LowestFirst()

    def label(self) -> str:
        return f"semaphore {id(self):#x}" if self.name is None else f"semaphore {self.name!r}"

    def __repr__(self) -> str:
        failure = "" if self.error is None else f", failed with {self.error!r}"
        return f"<{self.label()} at {self.value}{failure}>"

    def watch(self, value: int, watcher: Watcher) -> None:
        if (watchers := self._waiting.get(value)) is None:
            self._waiting.put(value, {watcher: None})
        else:
            watchers[watcher] = None

    def unwatch(self, value: int, watcher: Watcher) -> None:
        if (watchers := self._waiting.get(value)) is not None:
            watchers.pop(watcher, None)
            if not watchers:
                del self._waiting[value]

    def notify(self) -> None:
        waiting = self._waiting
        while waiting:
            lowest = waiting.lowest()
            if lowest > self.value and self.error is None:
                return
            for watcher in tuple(waiting[lowest]):
                watcher(None if lowest <= self.value else self.error)
            waiting.pop(lowest, None)

    def check_signal(self, value: int) -> None:
        if self.error is not None:
            raise ExecutionError(f"cannot signal {self!r}") from self.error
        self._check_ahead(value)

    def _check_ahead(self, value: int) -> None:
        if value <= self.value:
            raise InputError(
                f"cannot signal {value}: {self.label()} is already at {self.value}, "
                "and its value only rises"
            )

    def rise(self, value: int) -> None:
        """Reach `value`, and go on past the operations that have finished and were held back."""
        if self.error is not None:
            return
        due = self._due
        self.value = max(self.value, value)
        while due and ((lowest := due.lowest()) <= self.value or due[lowest].value):
            self.value = max(self.value, lowest)
            del due[lowest]
        self.notify()

    def fail(self, error: BaseException) -> None:
        if self.error is None:
            schedule(self.notify)
            self.error = error
        self._due.clear()

    def check_promise(self, value: int) -> None:
        """Raise unless an operation may be submitted to signal `value`."""
        self._check_ahead(value)
        if value in self._due:
            raise InputError(
                f"{self._due[value].describe(1)} is already due to signal {value} on {self.label()}"
            )

    def promise(self, value: int, operation: Timeline) -> None:
        self.promised = max(self.promised, value)
        if self.error is None:
            self._due.put(value, operation)

    def describe(self, value: int) -> str:
        return f"{self.label()} >= {value} (now {self.value})"

    def signallers(self, value: int) -> Sequence[Timeline]:
        if value not in self._due or len(self._due) > MAX_POINTS:
            return ()
        return [operation for key, operation in self._due.items() if key <= value]

    def needs(self, value: int) -> Sequence[Point] | None:
        due = self._due
        if value not in due:
            above = (key for key in due if key > value)
            return None if (key := min(above, default=None)) is None else [(self, key)]
        # Signals take effect in order, so the one before this is needed too.
        if value == due.lowest():
            return [(due[value], 1)]
        below = (key for key in islice(due, MAX_POINTS) if key < value)
        previous = value - 1 if value - 1 in due else max(below, default=due.lowest())
        return [(due[value], 1), (self, previous)]


def signal_from_host(points: Points) -> None:
    """Raise each member to its value, under the lock. If any of them cannot be, none changes."""

    def rise() -> None:
        for timeline, value in points:
            timeline.rise(value)
        for observer in tuple(signal_observers):
            observer(points)

    for timeline, value in points:
        timeline.check_signal(value)
    schedule(rise)
