"""Finds two accesses to the same bytes, one of them a write, that nothing orders.

One operation is ordered before another if a chain of fences leads from it to the other, or if it
had ended when the host submitted the other or signalled a value that the other waited for.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from ..errors import ExecutionError
from ..queues.loops.waiting import inside_host_call
from ..queues.memory.storage import Storage
from ..queues.operation import Access, Observer, Operation
from ..queues.ops.allocation import Dealloca
from ..queues.timeline.base import Point, Timeline
from ..queues.timeline.critical_section import any_thread, requires_lock
from ..queues.timeline.sites import describe_site

Wave = Sequence[tuple[str, Sequence[Access]]]


class Race(ExecutionError):
    """Two operations touch the same bytes, at least one may write them, and nothing orders them."""


@dataclass(eq=False)
class _History:
    """What is known to have happened before an operation."""

    since: int
    """Everything that ended before this moment."""
    ancestors: int = 0
    """And these operations, as a set of bits."""
    bit: int = 0
    ended: float = math.inf

    def follow(self, cause: _History) -> None:
        self.since = max(self.since, cause.since)
        self.ancestors |= cause.ancestors | cause.bit

    def follows(self, other: _History) -> bool:
        return other is self or other.ended < self.since or bool(self.ancestors & other.bit)


@dataclass(frozen=True)
class _Touch:
    history: _History
    start: int
    stop: int
    words: str


class _Performing(threading.local):
    stack: tuple[Operation, ...] = ()


@requires_lock
class RaceDetector(Observer):
    def __init__(self, problems: list[ExecutionError]) -> None:
        self._problems = problems
        self._freeing: WeakKeyDictionary[Operation, Storage] = WeakKeyDictionary()
        self._performing = _Performing()
        """The operations whose Python code this thread is in, which may itself submit or signal."""
        self._clock = itertools.count()
        self._bits = itertools.count()
        self._histories: WeakKeyDictionary[Timeline, _History] = WeakKeyDictionary()
        self._signallers: WeakKeyDictionary[Timeline, dict[int, _History]] = WeakKeyDictionary()
        self._touches: WeakKeyDictionary[Storage, tuple[list[_Touch], list[_Touch]]]
        self._touches = WeakKeyDictionary()

    def _now(self) -> _History:
        """What has happened before the code that is running."""
        history = _History(next(self._clock))
        stack = self._performing.stack
        actor = stack[-1] if stack else inside_host_call.get()
        if isinstance(actor, Operation) and actor in self._histories:
            history.follow(self._histories[actor])
        return history

    @any_thread
    def performing(self, operation: Operation, name: str) -> None:
        self._performing.stack += (operation,)

    @any_thread
    def performed(self, operation: Operation, name: str, start: int, end: int) -> None:
        self._performing.stack = self._performing.stack[:-1]

    def submitted(self, operation: Operation) -> None:
        if isinstance(operation, Dealloca) and operation.storage is not None:
            self._freeing[operation] = operation.storage
        history = self._histories[operation] = self._now()
        if operation.owner is not None:
            history.follow(self._histories[operation.owner])
        for semaphore, value in operation.signals:
            self._signallers.setdefault(semaphore, {})[value] = history

    def signalled(self, points: Sequence[Point]) -> None:
        history = self._now()
        history.ended = history.since
        for semaphore, value in points:
            self._signallers.setdefault(semaphore, {})[value] = history

    def ready(self, operation: Operation) -> None:
        if operation in self._histories:
            self._follow(self._histories[operation], operation.wait)

    def settled(self, operation: Operation) -> None:
        if (storage := self._freeing.pop(operation, None)) is not None and operation.value:
            with contextlib.suppress(Race):  # It is too late to fail, but the problem is kept.
                self.touching(operation, [("dealloca", [Access(storage, 0, storage.nbytes, True)])])
        if (history := self._histories.get(operation)) is not None:
            if operation.owner is not None:
                self._histories[operation.owner].follow(history)
            history.ended = next(self._clock)

    def _follow(self, history: _History, points: Sequence[Point]) -> None:
        for timeline, value in points:
            causes = self._causes(timeline, value)
            for cause in causes:
                history.follow(cause)
            if not causes:  # Something out of sight brought it about, no later than now.
                history.since = next(self._clock)

    def _causes(self, timeline: Timeline, value: int) -> list[_History]:
        """What brought `timeline` to `value`."""
        if timeline in self._histories:
            return [self._histories[timeline]]
        signallers = self._signallers.get(timeline, {})
        over = {each: cause for each, cause in signallers.items() if cause.ended < math.inf}
        first = min((each for each in over if each >= value), default=-1)
        return [cause for each, cause in over.items() if each <= first]

    def touching(self, operation: Operation, wave: Wave) -> None:
        if (found := self._check(operation, wave)) is not None:
            self._problems.append(race := Race(found))
            raise race

    def _check(self, operation: Operation, wave: Wave) -> str | None:
        """Note what `wave` touches, and describe a race if it makes one."""
        history = self._histories[operation]
        history.bit = history.bit or 1 << next(self._bits)
        place = describe_site(operation.site)
        accesses = [(command, access) for command in wave for access in command[1]]
        for (left, a), (right, b) in itertools.combinations(accesses, 2):
            shared = a.storage is b.storage and max(a.start, b.start) < min(a.stop, b.stop)
            if left is not right and shared and (a.writes or b.writes):
                return (
                    f"{_words(left, a, place)}, and {_words(right, b, place)}, "
                    "with no barrier between them"
                )
        for command, access in accesses:
            touch = _Touch(history, access.start, access.stop, _words(command, access, place))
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


def _words(command: tuple[str, Sequence[Access]], access: Access, place: str) -> str:
    return (
        f"{command[0]} submitted at {place} {'may write' if access.writes else 'reads'} bytes "
        f"{access.start} to {access.stop} of a buffer of {access.storage.nbytes}"
    )
