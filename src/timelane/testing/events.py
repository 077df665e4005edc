"""What a schedule is made of: events, and the tasks that they belong to."""

from __future__ import annotations

import enum
from collections.abc import Callable

from ..queues.timeline.critical_section import Action
from ..queues.timeline.sites import Site


class EventKind(enum.Enum):
    STEP = "a task starts, or goes on because its wait is over"
    CHECKPOINT = "a task goes on from an await that waited for nothing, such as sleep(0)"
    CALLBACK = "any other callback of the loop"
    TIMER = "a timer of the loop fires"
    CANCEL = "`cancel_rate` cancels a task"
    WORK = "a piece of device work ends, or a thread runs until it next waits"
    ALARM = "a timer fires that needs no loop, such as that of `timeout=`"


STEP, CHECKPOINT, CALLBACK, TIMER, CANCEL, WORK, ALARM = EventKind


class Actor:
    """A task, as the schedule sees it. Sets of tasks are bit masks."""

    def __init__(self, number: int, key: int, ancestors: int, is_own: bool) -> None:
        self.number, self.key, self.bit = number, key, 1 << number
        self.ancestors = ancestors
        """The tasks that led to its start."""
        self.is_own = is_own
        """Whether it began during the seed. Others take part only when the test wakes them."""
        self.name = ""
        self.steps = 0


class Event:
    """One thing that can happen next."""

    __slots__ = (
        *("kind", "key", "actor", "action", "label", "causers", "is_off", "hand_back", "rank"),
        *("when", "turn", "is_delayable", "may_be_late", "is_late", "times_passed", "_children"),
        *("needs_loop", "site", "passed", "fault"),
    )

    def __init__(
        self, kind: EventKind, key: int, actor: Actor, action: Action, causers: int, label: str = ""
    ) -> None:
        self.kind, self.action, self.label = kind, action, label
        self.key = key
        """Follows from what caused it, so it is the same in runs that differ elsewhere."""
        self.actor = actor
        """The task that it runs, or else the one that asked for it."""
        self.causers = causers
        self.is_off: Callable[[], bool] = bool
        self.hand_back: Callable[[float], object] | None = None
        """If it must outlive the seed: gives it to the real loop, with the seconds still to go."""
        self.rank: int | None = None
        """Set if it was made in the order of a set. Neighbours that have one are sorted by it."""
        self.when = 0.0
        """When it is due, and afterwards when it happened."""
        self.turn = self.times_passed = self._children = 0
        self.needs_loop = kind is not WORK and kind is not ALARM
        self.is_delayable = kind is CHECKPOINT or kind is CANCEL
        self.may_be_late = self.is_late = False

        # For the story.
        self.site: Site = None
        self.passed: list[Event] | None = None
        """Those that would have come before it in the plain order."""
        self.fault = ""

    @property
    def is_step(self) -> bool:
        return self.kind is STEP or self.kind is CHECKPOINT

    def child_key(self) -> int:
        self._children += 1
        return hash((self.key, self._children))

    def turn_off(self) -> None:
        self.is_off = lambda: True
