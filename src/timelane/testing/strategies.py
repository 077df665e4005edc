"""Who makes a run's decisions: a random search, or a list of those that were made before."""

import random
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .events import CALLBACK, Event


class Switch(NamedTuple):
    """The event with the key `held` waits until that with the key `until` has happened."""

    held: int
    until: int


class Fault(NamedTuple):
    """The fault with this key strikes. `draw`, from 0 up to 1, picks how."""

    key: tuple[str, int]
    draw: float


Decision = Switch | Fault


class Strategy:
    def choose(self, options: Sequence[Event]) -> Event:
        """`options` are in the plain order, that of a real loop."""
        raise NotImplementedError

    def draw(self, key: tuple[str, int], rate: float) -> float | None:
        """The `draw` of a fault, or None if it does not strike."""
        raise NotImplementedError

    def demote(self, event: Event) -> None:
        """Its task has kept another waiting for too long."""


class RandomWalk(Strategy):
    """Each option is as likely as any other."""

    def __init__(self, chance: random.Random) -> None:
        self._chance = chance

    def choose(self, options: Sequence[Event]) -> Event:
        return options[0] if len(options) == 1 else self._chance.choice(options)

    def draw(self, key: tuple[str, int], rate: float) -> float | None:
        drawn = self._chance.random()
        return drawn / rate if drawn < rate else None


class Priorities(RandomWalk):
    """PCT (Burckhardt et al., 2010): tasks get random priorities, the highest always goes first,
    and at a few random points the one that is running drops to the lowest.

    So one task often runs far ahead of another, which a random walk almost never sees. PCT spreads
    its points over a run of known length. Here a seed must replay alone, with no earlier run to
    measure, so each guesses how far apart they are.
    """

    def __init__(self, chance: random.Random) -> None:
        super().__init__(chance)
        self._drop_rate = 2 ** -chance.uniform(1, 7)
        self._tasks_own_work = chance.random() < 0.5
        """Whether a task's device work and threads have its priority, or each their own."""
        self._priorities: dict[int, float] = {}
        self._lowest = 0.0

    def choose(self, options: Sequence[Event]) -> Event:
        if len(options) == 1:
            return options[0]
        chosen = max(options, key=self._priority)
        if self._chance.random() < self._drop_rate:
            self.demote(chosen)
        return chosen

    def demote(self, event: Event) -> None:
        self._lowest -= 1
        self._priorities[event.actor.key] = self._lowest

    def _priority(self, event: Event) -> tuple[float, float]:
        if event.is_step or event.kind is CALLBACK:
            return self._of(event.actor.key), 0.5
        own = self._of(event.key)
        return (self._of(event.actor.key) if self._tasks_own_work else own), own

    def _of(self, key: int) -> float:
        if (priority := self._priorities.get(key)) is None:
            priority = self._priorities[key] = self._chance.random()
        return priority


def random_strategy(seed: int) -> Strategy:
    """A random walk finds shallow races soonest, so one seed in four takes that."""
    chance = random.Random(seed)
    return RandomWalk(chance) if chance.random() < 0.25 else Priorities(chance)


class FixedDecisions(Strategy):
    """Follows the plain order, except where `decisions` say otherwise."""

    def __init__(self, decisions: Iterable[Decision]) -> None:
        self._switches: dict[int, int] = {}
        self._faults: dict[tuple[str, int], float] = {}
        self._past: set[int] = set()
        for each in decisions:
            if isinstance(each, Switch):
                self._switches[each.held] = each.until
            else:
                self._faults[each.key] = each.draw

    def choose(self, options: Sequence[Event]) -> Event:
        chosen = next((each for each in options if not self._is_held(each)), options[0])
        self._past.add(chosen.key)
        return chosen

    def _is_held(self, event: Event) -> bool:
        return event.key in self._switches and self._switches[event.key] not in self._past

    def draw(self, key: tuple[str, int], rate: float) -> float | None:
        return self._faults.get(key)
