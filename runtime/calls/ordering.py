"""The order of the calls and forks that share state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from ...queues.timeline.base import Point, Points, Timeline
from ...queues.timeline.critical_section import Action, requires_lock, schedule


class _Call(Protocol):
    def take_place(self) -> None: ...


@requires_lock
class Lines:
    """One instance's. Variables that the same functions use form a group, which has one line."""

    __slots__ = ("last", "lone_call")

    def __init__(self) -> None:
        self.last: dict[int, PlaceInLine] = {}
        """By group."""
        self.lone_call: _Call | None = None
        """One that found nothing before it. It needs no place until something comes after it."""

    def next_place(self, groups: Sequence[int], call: Timeline | None) -> PlaceInLine:
        if self.lone_call is not None:
            self.lone_call.take_place()
            self.lone_call = None
        return PlaceInLine(self, groups, call)


@requires_lock
class PlaceInLine(Timeline):
    """Is reached when a call and all before it on the same state are over.

    Calls wait for this and not for each other, so that they inherit no failure.
    """

    __slots__ = ("earlier", "_call", "_lines", "_groups", "_action")

    def __init__(self, lines: Lines, groups: Sequence[int], call: Timeline | None) -> None:
        Timeline.__init__(self)
        self.earlier: Points = ()
        for group in groups:
            if (last := lines.last.get(group)) is not None and not last.value:
                self.earlier += ((last, 1),)
        self._call, self._groups = call, groups
        self._lines: Lines | None = lines
        self._action: Action | None = None

    def take(self) -> None:
        """Have later calls wait for it. Safe to repeat."""
        if self._lines is not None:
            for group in self._groups:
                self._lines.last[group] = self
            self._lines = None

    def run_in_turn(self, action: Action) -> None:
        """Take the place for `action`, which cannot fail or be cancelled and is safe to repeat."""
        self._action = action
        self.take()
        self.leave()

    def leave(self) -> None:
        """Safe to repeat."""
        self._call = self._lines = None
        for timeline, _ in self.earlier:
            if not timeline.value:
                timeline.watch(1, self._earlier_ended)
                return
        if self._action is not None:
            self._action()
        self.earlier, self._action = (), None
        self.rise(1)

    def _earlier_ended(self, error: BaseException | None) -> None:
        schedule(self.leave)

    def describe(self, value: int) -> str:
        return "the end of a call on the same state"

    def needs(self, value: int) -> Sequence[Point] | None:
        return self.earlier if self._call is None else (*self.earlier, (self._call, 1))
