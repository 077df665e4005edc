"""The order of the calls that share state."""

from collections.abc import Sequence

from ...queues.timeline.base import Point, Points, Timeline
from ...queues.timeline.steps import schedule
from .instance import Instance


def earlier_calls(instance: Instance, groups: Sequence[int]) -> Points:
    """What a call on these groups of variables must wait for, if it is submitted in this step."""
    points: Points = ()
    for group in groups:
        last = instance.last_in_line.get(group)
        if last is not None and not last.value:
            points += ((last, 1),)
    return points


class PlaceInLine(Timeline):
    """Is reached when a call and all before it on the same state are over. Use it in a step.

    Calls wait for this and not for each other, so that they inherit no failure. Variables that the
    same functions use form one group, which has one line.
    """

    __slots__ = ("earlier", "_call", "_instance", "_groups")

    def __init__(self, instance: Instance, call: Timeline, groups: Sequence[int]) -> None:
        Timeline.__init__(self)
        self.earlier = earlier_calls(instance, groups)
        self._call: Timeline | None = call
        self._instance: Instance | None = instance
        self._groups = groups

    def take(self) -> None:
        """Have later calls wait for it. Safe to repeat."""
        if self._instance is not None:
            for group in self._groups:
                self._instance.last_in_line[group] = self
            self._instance = None

    def leave(self) -> None:
        """Safe to repeat."""
        self._call = self._instance = None
        for timeline, _ in self.earlier:
            if not timeline.value:
                timeline.watch(1, self._earlier_ended)
                return
        self.earlier = ()
        self.rise(1)

    def _earlier_ended(self, error: BaseException | None) -> None:
        schedule(self.leave)

    def describe(self, value: int) -> str:
        return "the end of a call on the same state"

    def needs(self, value: int) -> Sequence[Point] | None:
        return self.earlier if self._call is None else (*self.earlier, (self._call, 1))
