"""Which runs to make: one for each seed, and then those that confirm and shrink a failure.

The runs are left to the caller, so that `explore` can make them all on one loop, and pytest each on
a loop of its own.
"""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace

from .deadlock import Deadlock, Livelock
from .driver import ExploreOptions
from .shrinking import shrink
from .trial import Failure, TrialPlan

LIVELOCK_STEPS = 1000


@dataclass(frozen=True)
class Finding:
    seed: int
    found: Failure
    shrunk: Failure | None
    """None if the run could not be repeated."""
    is_spoilt: bool
    """Whether a seed that had passed no longer does."""
    real_clocks: str
    """Those that the test read, and where."""


class Search:
    """Iterate for the plan of each run, and set `failure` to that run's before taking the next."""

    def __init__(self, seeds: Sequence[int], options: ExploreOptions) -> None:
        self.failure: Failure | None = None
        self.finding: Finding | None = None
        self._plans = _search(seeds, options)

    def __iter__(self) -> Iterator[TrialPlan]:
        try:
            while True:
                yield self._plans.send(self.failure)
        except StopIteration as end:
            self.finding = end.value


def _search(
    seeds: Sequence[int], options: ExploreOptions
) -> Generator[TrialPlan, Failure | None, Finding | None]:
    is_wary = False
    for seed in seeds:
        failure = yield TrialPlan(seed, options, is_wary=is_wary)
        if failure is not None and failure.may_be_hasty and not is_wary:
            # Time may have jumped past an answer that was on its way from something real.
            second = yield TrialPlan(seed, options, is_wary=True)
            is_wary = second is None
            failure = second if second is None or second.influences is not None else failure
        if failure is None:
            continue
        clock_log: dict[str, str] = {}
        shrunk = yield from _repeat_and_shrink(seed, options, failure, clock_log)
        # What fails with no decision left may have been broken by the seeds before it.
        is_spoilt = False
        if seed != seeds[0] and shrunk is not None and not shrunk.decisions:
            is_spoilt = (yield TrialPlan(seeds[0], options, is_wary=is_wary)) is not None
        real_clocks = ", ".join(f"{name} at {place}" for name, place in clock_log.items())
        return Finding(seed, failure, shrunk, is_spoilt, real_clocks)
    return None


def _repeat_and_shrink(
    seed: int, options: ExploreOptions, failure: Failure, clock_log: dict[str, str]
) -> Generator[TrialPlan, Failure | None, Failure | None]:
    """None if the failure cannot be repeated."""
    if failure.influences is not None and isinstance(failure.error, Deadlock):
        return None  # To wait it out again would take long, and show nothing.
    if is_livelock := isinstance(failure.error, Livelock):  # It shows long before `max_steps`.
        steps = min(options.max_steps, LIVELOCK_STEPS + 4 * failure.last_progress)
        options = replace(options, max_steps=steps)
    again = yield TrialPlan(seed, options, failure.decisions, real_clock_log=clock_log)
    if again is None or failure.influences is not None:
        return None
    if is_livelock and isinstance(again.error, Livelock):
        failure = again
    elif again.fingerprint != failure.fingerprint:
        return None
    return (yield from shrink(failure, lambda decisions: TrialPlan(seed, options, decisions)))
