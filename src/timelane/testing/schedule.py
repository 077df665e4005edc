"""The events of one run, the virtual clock, and the rules for which event may come next.

The loop's events keep the order of a real loop, except that a checkpoint may be passed, as it
stands for any short wait. Work and alarms need no loop, and may come at any point.
"""

import heapq
import itertools
import math
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from operator import attrgetter, itemgetter

from ..queues.timeline.critical_section import Action
from .events import ALARM, CALLBACK, CHECKPOINT, STEP, TIMER, WORK, Actor, Event, EventKind
from .strategies import Decision, Fault, Strategy, Switch

RESOLUTION = 2.0**-30
"""Times are multiples of this, so that sums and differences of them are exact."""
TOGETHER = 2.0**-21
"""Timers that are closer than this are due together."""
TICK = 2.0**-20
"""About a microsecond: the time of a piece of device work that has no `cost`."""
NEVER = 1e15
MAX_OPTIONS = 32
"""Of the loop's events, and of the others, only the first so many are looked at."""
MAX_TIMES_PASSED = 200
"""Then an event is next, so a task that spins cannot starve what it waits for."""
MAX_HISTORY = 5000
"""A run remembers this many of its first events, and as many of its last."""


class _CurrentEvent(threading.local):
    event: Event | None = None


class Schedule:
    """`make`, `post` and `post_after` are safe from any thread. The rest is for the driver."""

    def __init__(self, strategy: Strategy, delay_rate: float, has_batches: bool) -> None:
        """With `has_batches`, tasks that become ready in one turn run in any order, as on trio."""
        self.now = 0.0
        self.steps = 0
        self.here = _CurrentEvent()
        """The event that this thread is in."""
        self.origin = Event(CALLBACK, 0, Actor(0, 0, 0, is_own=True), int, 0)
        """The cause of what the driver itself does."""
        self.fingerprint = 0
        """The same for two runs that went the same way."""
        self.intrusions = 0
        """How many events came from outside the schedule."""
        self.ring: Action = int
        """Wakes the driver, if it is waiting."""
        self._strategy, self._delay_rate, self._has_batches = strategy, delay_rate, has_batches
        self._external = Event(CALLBACK, 1, Actor(0, 1, 0, is_own=False), int, 0)
        self._posted: deque[Event] = deque()
        self._on_loop: deque[Event] = deque()
        self._off_loop: deque[Event] = deque()
        self._later: list[tuple[float, int, Event]] = []
        self._first: list[Event] = []
        self._last: deque[Event] = deque(maxlen=MAX_HISTORY)
        self._order = itertools.count()
        self._turn, self._is_turn_open = 0, False
        self._switches: dict[int, int] = {}
        self._faults: list[Fault] = []

    # Making events.

    def cause(self) -> Event:
        return self.here.event or self._external

    def make(self, kind: EventKind, action: Action, label: str = "") -> Event:
        cause = self.cause()
        actor = cause.actor
        causers = (cause.causers if kind is CALLBACK else actor.ancestors) | actor.bit
        return Event(kind, cause.child_key(), actor, action, causers, label)

    def make_step(self, actor: Actor, action: Action, is_checkpoint: bool) -> Event:
        cause = self.cause()
        actor.steps += 1
        causers = cause.causers | cause.actor.bit | actor.ancestors
        key = hash((actor.key, actor.steps))
        return Event(CHECKPOINT if is_checkpoint else STEP, key, actor, action, causers)

    def post(self, event: Event) -> None:
        self._posted.append(event)
        if self.here.event is None:
            self.intrusions += 1
        self.ring()

    def post_after(self, seconds: float, event: Event) -> None:
        if seconds < NEVER:
            event.when = math.ceil((self.now + max(seconds, 0)) / RESOLUTION) * RESOLUTION
            self.post(event)

    # Deciding.

    @property
    def decisions(self) -> list[Decision]:
        """All in which the run has left the plain order. `FixedDecisions` of these repeats it."""
        return [*self._faults, *itertools.starmap(Switch, self._switches.items())]

    def history(self) -> list[Event]:
        return [*self._first, *self._last]

    def draw(self, fault: str, event: Event, rate: float) -> float | None:
        """None, unless a fault of this kind strikes `event`."""
        drawn = self._strategy.draw((fault, event.key), rate) if rate else None
        if drawn is not None:
            self._faults.append(Fault((fault, event.key), drawn))
        return drawn

    def choose(self, options: Sequence[Event]) -> Event:
        if len(options) == 1:
            return self._strategy.choose(options)
        starved = [each for each in options if each.times_passed >= MAX_TIMES_PASSED]
        if starved and self._first:
            self._strategy.demote((self._last or self._first)[-1])
        chosen = self._strategy.choose(starved[:1] or options)
        for each in options:
            each.times_passed += 1
        if chosen is not options[0]:
            chosen.passed = list(options[: options.index(chosen)])
            self._switches.update((each.key, chosen.key) for each in chosen.passed)
        return chosen

    # Taking the next event.

    @property
    def has_news(self) -> bool:
        return bool(self._posted)

    @property
    def has_events(self) -> bool:
        """Apart from those that are due later."""
        return bool(self._posted or self._on_loop or self._off_loop)

    @property
    def is_loop_busy(self) -> bool:
        """Whether the loop has something to run that cannot be passed."""
        return any(not each.is_delayable for each in itertools.islice(self._on_loop, MAX_OPTIONS))

    def collect(self) -> None:
        """Take in what has been posted."""
        if not (posted := self._posted):
            return
        events = [posted.popleft() for _ in range(len(posted))]
        for event in _in_order(events) if len(events) > 1 else events:
            if event.when > self.now:
                heapq.heappush(self._later, (event.when, next(self._order), event))
            else:
                event.when = self.now
                self._admit(event)

    def _admit(self, event: Event) -> None:
        if not event.needs_loop:
            self._off_loop.append(event)
            return
        shares_turn = self._has_batches and event.kind not in (CALLBACK, TIMER)
        if not (shares_turn and self._is_turn_open):
            self._turn += 1
        event.turn, self._is_turn_open = self._turn, shares_turn
        self._on_loop.append(event)

    def take(self, is_loop_blocked: bool = False) -> Event | None:
        """Choose what happens next, if anything can without time passing."""
        while True:
            options = [] if is_loop_blocked else self._loop_options()
            if self._off_loop:
                options += self._other_options(is_loop_blocked)
            if not options:
                return None
            event = self.choose(options)
            if not event.needs_loop:
                self._off_loop.remove(event)
            else:
                self._on_loop.remove(event)
                self._is_turn_open &= event.turn != self._turn
            if not (event.may_be_late and self._delay(event)):
                break
        self.steps += 1
        self.fingerprint = hash((self.fingerprint, event.actor.number, event.actor.steps))
        event.when = self.now
        (self._last if self.steps > MAX_HISTORY else self._first).append(event)
        return event

    def _loop_options(self) -> list[Event]:
        """A task and what it has set off keep their order across its checkpoints. That is what
        `event.set(); await sleep(0)` counts on.
        """
        options = []
        turn, is_barred = 0, False
        pausing = awaited = all_pausing = all_awaited = 0
        for event in _first_live(self._on_loop):
            if event.turn != turn:
                if is_barred:
                    break
                turn, pausing, awaited = event.turn, all_pausing, all_awaited
            bit = event.actor.bit if event.kind is CHECKPOINT else 0
            if not (event.causers & pausing or bit & awaited):
                options.append(event)
            if event.is_delayable:
                all_pausing |= bit
                all_awaited |= event.causers
            else:
                is_barred = True
        return options

    def _other_options(self, is_loop_blocked: bool) -> list[Event]:
        options = list(_first_live(self._off_loop))
        if any(each.is_late for each in options):
            rivals = options if is_loop_blocked else (*options, *self._on_loop)
            if any(each.kind in (TIMER, ALARM) and not each.is_off() for each in rivals):
                return [each for each in options if not each.is_late]
        return options

    def _delay(self, work: Event) -> bool:
        """Perhaps put `work` off until after a pending timer, most often the next."""
        work.may_be_late = False
        if not self._delay_rate:
            return False
        timers = (each for _, _, each in self._later if each.kind is not WORK)
        times = sorted({each.when for each in timers if not each.is_off()})
        if not times or (drawn := self.draw("delay", work, self._delay_rate)) is None:
            return False
        work.when, work.is_late = times[int(drawn**2 * len(times))], True
        work.key, work.fault = work.child_key(), "is slow, and outlasts a timer"
        work.times_passed, work.passed = 0, None
        heapq.heappush(self._later, (work.when, next(self._order), work))
        return True

    def perform(self, event: Event) -> None:
        outer, self.here.event = self.here.event, event
        action, event.action, event.hand_back, event.is_off = event.action, int, None, bool
        try:
            action()
        finally:
            del action  # A task or future that dies with it reports its exception in this event.
            self.here.event = outer

    def act(self, action: Action) -> None:
        """Do something on the driver's own behalf."""
        self.origin.action = action
        self.perform(self.origin)

    # The clock.

    def until_next(self) -> float:
        """The time until something is due. It is infinite if nothing will be."""
        later = self._later
        while later and later[0][2].is_off():
            heapq.heappop(later)
        return later[0][0] - self.now if later else math.inf

    def tick(self) -> None:
        if self.until_next() > 2 * TICK:
            self.now += TICK

    def advance(self, seconds: float) -> None:
        """Let time pass, but no further than to the next timer."""
        if seconds < self.until_next():
            self.now += seconds // RESOLUTION * RESOLUTION
            return
        later = self._later
        last = later[0][0] + TOGETHER
        due = []
        while later and later[0][0] <= last:
            due.append(heapq.heappop(later))
        self.now = max(self.now, due[-1][0])
        # In the order of setting: a real clock moves on between the two, so the first is due first.
        for _, _, event in sorted(due, key=itemgetter(1)):
            self._admit(event)

    def close(self) -> None:
        """Drop the test's own events, and hand the others back to the real loop."""
        self.collect()
        for event in (*self._on_loop, *self._off_loop, *(each[2] for each in sorted(self._later))):
            if event.hand_back is not None and not event.is_off():
                event.hand_back(max(event.when - self.now, 0))
        self._on_loop, self._off_loop, self._later = deque(), deque(), []


def _first_live(events: deque[Event]) -> Iterable[Event]:
    """The first few that have not been turned off. The others among them are dropped."""
    position = 0
    while position < len(events) and position < MAX_OPTIONS:
        if (event := events[position]).is_off():
            del events[position]
        else:
            position += 1
            yield event


def _in_order(events: list[Event]) -> Iterable[Event]:
    for has_rank, group in itertools.groupby(events, lambda event: event.rank is not None):
        neighbours = list(group)
        yield from sorted(neighbours, key=attrgetter("rank")) if has_rank else neighbours
