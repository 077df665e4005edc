"""What a fence can point at: a value that only rises, or fails."""

from collections.abc import Callable, Iterable, Sequence

from ...errors import InputError
from .critical_section import any_thread, requires_lock, schedule

Watcher = Callable[[BaseException | None], object]
"""Is told under the lock, perhaps twice, that a point has settled: with None or the root error."""

Point = tuple["Timeline", int]
Points = tuple[Point, ...]


@requires_lock
class Timeline:
    """Goes from 0 to 1 once, or fails."""

    __slots__ = ("value", "error", "watchers", "__weakref__")

    def __init__(self) -> None:
        self.value = 0
        self.error: BaseException | None = None
        self.watchers: dict[Watcher, None] | None = None

    def watch(self, value: int, watcher: Watcher) -> None:
        """Register `watcher` for `value`, which has not settled yet."""
        if self.watchers is None:
            self.watchers = {watcher: None}
        else:
            self.watchers[watcher] = None

    def unwatch(self, value: int, watcher: Watcher) -> None:
        """Forget `watcher`, if it is still registered."""
        if self.watchers is not None:
            self.watchers.pop(watcher, None)

    def notify(self) -> None:
        """Tell the watchers that it has settled."""
        if self.watchers is not None:
            for watcher in tuple(self.watchers):
                watcher(self.error)
            self.watchers = None

    def check_signal(self, value: int) -> None:
        """Raise unless the user may signal `value`."""
        raise InputError(f"only {self.describe(value)} can signal its own fence")

    def rise(self, value: int) -> None:
        """Reach `value`. Safe to repeat."""
        self.value = value
        self.notify()

    def fail(self, error: BaseException) -> None:
        """Fail for good, if that is still possible."""
        if not self.value and self.error is None:
            schedule(self.notify)
            self.error = error

    def describe(self, value: int) -> str:
        raise NotImplementedError

    def needs(self, value: int) -> Sequence[Point] | None:
        """The points that must settle before `value` can, or None if nobody is due to signal it."""
        raise NotImplementedError

    def signallers(self, value: int) -> Sequence["Timeline"]:
        """Those whose success is sure to bring it to `value`, or none if they are not known."""
        return (self,)

    def is_active(self) -> bool:
        """Whether something is being done for it that will end by itself."""
        return False

    def needs_host(self) -> bool:
        """Whether it waits for memory that only a dealloca not yet submitted can give back."""
        return False

    @any_thread
    def needs_loop(self) -> object | None:
        """The waker of the event loop that has to run for this timeline to advance, if any."""
        return None


class Milestone(Timeline):
    """Is raised by the runtime itself, once some operations have come far enough."""

    __slots__ = ("_name", "_causes")

    def __init__(self, name: str, causes: Iterable[Timeline]) -> None:
        super().__init__()
        self._name, self._causes = name, causes

    def describe(self, value: int) -> str:
        return self._name

    def needs(self, value: int) -> Sequence[Point] | None:
        return [(cause, 1) for cause in self._causes]


def is_settled(point: Point) -> bool:
    timeline, value = point
    return timeline.value >= value or timeline.error is not None


def are_reached(points: Sequence[Point]) -> bool:
    for timeline, value in points:  # noqa: SIM110 (a generator costs 3x as much)
        if timeline.value < value:
            return False
    return True


def first_failure(points: Sequence[Point]) -> BaseException | None:
    for timeline, value in points:
        if timeline.error is not None and timeline.value < value:
            return timeline.error
    return None
