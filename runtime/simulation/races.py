"""Finds two accesses to the same bytes, one of them a write, that nothing orders.

One operation is ordered before another if a chain of fences leads from it to the other, or if it
had ended when the host submitted the other or signalled a value that the other waited for.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from ...queues.execution import Access, Step
from ...queues.operation import Operation
from ...queues.storage import Storage
from ...queues.timeline import Timeline


@dataclass(eq=False)
class _History:
    """What is known to have happened before an operation."""

    since: int
    """Everything that ended before this moment."""
    ancestors: int = 0
    """And these operations, as a set of bits."""
    bit: int = 0
    ended: float = float("inf")
    started: bool = False

    def follows(self, other: _History) -> bool:
        return other is self or other.ended < self.since or bool(self.ancestors & other.bit)


@dataclass(frozen=True)
class _Touch:
    history: _History
    start: int
    stop: int
    words: str


class RaceDetector:
    """Hold the lock."""

    def __init__(self) -> None:
        self._clock = itertools.count()
        self._bits = itertools.count()
        self._histories: WeakKeyDictionary[Timeline, _History] = WeakKeyDictionary()
        self._signallers: WeakKeyDictionary[Timeline, dict[int, _History]] = WeakKeyDictionary()
        self._touches: WeakKeyDictionary[Storage, tuple[list[_Touch], list[_Touch]]]
        self._touches = WeakKeyDictionary()

    def submitted(self, operation: Operation) -> None:
        history = self._histories[operation] = _History(next(self._clock))
        for semaphore, value in operation._signals:
            self._signallers.setdefault(semaphore, {})[value] = history

    def started(self, operation: Operation) -> _History:
        history = self._histories[operation]
        if not history.started:
            history.started = True
            for timeline, value in operation.wait._points:
                causes = self._causes(timeline, value)
                if not causes:
                    history.since = next(self._clock)
                for cause in causes:
                    history.since = max(history.since, cause.since)
                    history.ancestors |= cause.ancestors | cause.bit
        return history

    def _causes(self, timeline: Timeline, value: int) -> list[_History]:
        """The operations that brought `timeline` to `value`: none if the host did."""
        if timeline in self._histories:
            return [self._histories[timeline]]
        signallers = self._signallers.get(timeline, {})
        first = min((each for each in signallers if each >= value), default=None)
        causes = [cause for each, cause in signallers.items() if first and each <= first]
        return causes if all(cause.ended < float("inf") for cause in causes) else []

    def ended(self, operation: Operation) -> None:
        self.started(operation).ended = next(self._clock)

    def check(self, operation: Operation, wave: Sequence[Step]) -> str | None:
        """Note what `wave` touches, and describe a race if it makes one."""
        history = self.started(operation)
        history.bit = history.bit or 1 << next(self._bits)
        place = f"{operation.site[0]}:{operation.site[1]}"
        accesses = [(step, access) for step in wave for access in step.accesses]
        for (left, a), (right, b) in itertools.combinations(accesses, 2):
            shared = a.storage is b.storage and max(a.start, b.start) < min(a.stop, b.stop)
            if left is not right and shared and (a.writes or b.writes):
                return (
                    f"{_words(left, a, place)}, and {_words(right, b, place)}, "
                    "with no barrier between them"
                )
        for step, access in accesses:
            touch = _Touch(history, access.start, access.stop, _words(step, access, place))
            reads, writes = self._touches.setdefault(access.storage, ([], []))
            for other in (*writes, *reads) if access.writes else writes:
                shared = max(touch.start, other.start) < min(touch.stop, other.stop)
                if shared and not history.follows(other.history):
                    return f"{other.words}, and {touch.words}, with no fence between them"
            if access.writes:
                # Whatever follows this write also follows what it covers.
                for earlier in (reads, writes):
                    earlier[:] = [
                        o for o in earlier if o.start < touch.start or o.stop > touch.stop
                    ]
            (writes if access.writes else reads).append(touch)
        return None


def _words(step: Step, access: Access, place: str) -> str:
    return (
        f"{step.name} submitted at {place} {'may write' if access.writes else 'reads'} bytes "
        f"{access.start} to {access.stop} of a buffer of {access.storage.nbytes}"
    )
