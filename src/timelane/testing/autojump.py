"""When virtual time may pass.

It jumps to the next timer when nothing is ready. While something real is at work for the test, it
follows the real clock instead, or every timeout around that work would expire.
"""

import math
from collections.abc import Callable, Iterator
from time import monotonic

from .deadlock import DeadlockDetector
from .external_activity import ExternalActivity
from .schedule import Schedule

POLLS = 0.0002, 0.02
"""The first and the longest real wait between looks at the outside, in seconds."""
LOOPBACK_SECONDS = 0.002
"""How long to wait for a socket whose both ends are in this process, before a timer."""
LAST_CHANCE_SECONDS = 0.05
"""And before a deadlock."""
PATIENCES = 10
"""After this many times `patience` of silence, the outside is no longer waited for."""

FREE_STEPS = 1000
"""Steps in a row that take no time. More must, or a task that spins could starve a timer."""
ROUND = 100
STEP_SECONDS = 1e-5
"""About what a real step takes."""
DOUBLING_STEPS = 10_000
"""After every so many more in a row a step takes twice as long, so that even an hour passes."""


class Autojump:
    def __init__(
        self,
        schedule: Schedule,
        external: ExternalActivity,
        does_io: Callable[[], bool],
        patience: float,
        is_wary: bool,
    ) -> None:
        """With `is_wary`, it waits for the outside even where it sees nothing at work there."""
        self.seen: dict[str, None] = {}
        """All that has been at work."""
        self.has_guessed = False
        """Whether it has gone on, or given up, in the belief that nothing was coming."""
        self._schedule, self._external, self._does_io = schedule, external, does_io
        self._patience, self._is_wary, self._is_ending = patience, is_wary, False
        self._busy_steps = 0
        self._waited = 0.0
        self._deadlock = DeadlockDetector(PATIENCES * patience)

    def count_step(self) -> None:
        self._busy_steps = steps = self._busy_steps + 1
        if steps % ROUND == 0 and steps > FREE_STEPS:
            seconds = ROUND * STEP_SECONDS
            if not self._is_wary and not self._look():
                seconds *= 2 ** min(steps / DOUBLING_STEPS, 40)
                self.has_guessed = True
            self._schedule.advance(seconds)

    def is_quiet(self) -> bool:
        """Whether a timer is set, and there is no reason to wait before it."""
        gap = self._schedule.until_next()
        return gap < math.inf and not self._limit(gap)

    def waits(self) -> Iterator[float]:
        """Nothing is ready. Gives real seconds to wait for news, and 0 for a last look."""
        gap, poll = self._schedule.until_next(), POLLS[0]
        while (left := min(gap, self._limit(gap)) - self._waited) > 0:
            if self._deadlock.has_expired:
                break
            start = monotonic()
            self._deadlock.begin_wait()
            yield min(poll, left)
            passed = monotonic() - start
            self._waited += passed
            self._deadlock.end_wait(passed, gap == math.inf and not self._is_ending)
            poll = min(2 * poll, POLLS[1])
        yield 0

    def _limit(self, gap: float) -> float:
        """For how long to wait in all, given what is at work now."""
        if self._look():
            return math.inf if self._is_wary or gap == math.inf else self._patience
        if self._is_wary:
            return self._patience
        if self._does_io():
            return LAST_CHANCE_SECONDS if gap == math.inf else LOOPBACK_SECONDS
        return 0

    def _look(self) -> bool:
        at_work = self._external.at_work(self._does_io())
        self.seen.update(dict.fromkeys(at_work))
        return bool(at_work)

    def hear(self) -> None:
        """News has ended the wait."""
        self._deadlock.note_progress()
        self._schedule.intrusions += 1
        self._schedule.advance(self._waited)
        self._waited = self._busy_steps = 0

    def jump(self) -> bool:
        """No news has come. Go on to the next timer, if there is one."""
        gap = self._schedule.until_next()
        self.has_guessed |= self._waited < gap and not self._is_ending
        if gap < math.inf:
            self._schedule.advance(gap)
        self._waited = self._busy_steps = 0
        return gap < math.inf

    def begin_ending(self) -> None:
        """The test is over, so what remains is worth `patience` at most."""
        self._is_wary, self._is_ending = False, True
        self._deadlock = DeadlockDetector(self._patience)
