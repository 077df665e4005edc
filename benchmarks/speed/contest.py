"""Contenders take turns at the same work, and their answers are compared."""

import asyncio
import gc
import statistics
import sys
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

OURS = "timelane"
FINALISTS = 2
REST = 0.15
"""Seconds between turns, for the threads of the last contender to stop spinning."""

Serve = Callable[[Any], Awaitable[Any]]


@dataclass
class Turn:
    seconds: float
    answers: list[Any]
    latency: float | None = None
    """The 99th percentile, as is `lag`."""
    lag: float | None = None


Contender = Callable[[], Awaitable[Turn]]


@dataclass
class Result:
    work: str
    target: float
    """The ratio below which a run points the row out."""
    unit: str
    items: int
    """How many of `unit` one turn does."""
    turns: dict[str, list[Turn]]
    operations: float = 0
    """The floating-point operations in one turn, if those are what limits it."""
    traffic: float = 0
    """The bytes that one turn must fetch from memory, if those are what limits it."""
    callers: int = 0
    """Set for the rows of the table of models."""
    heats: dict[str, float] = field(default_factory=dict)
    narrow: dict[str, str] = field(default_factory=dict)
    """For each kind of contender that may use less than float32, the name of its best set-up."""
    errors: dict[str, float] = field(default_factory=dict)
    """Those of the same kinds, against Timelane in float32."""
    in_mean: bool = False

    def median(self, name: str, figure: str = "seconds") -> float:
        return statistics.median(getattr(turn, figure) for turn in self.turns[name])

    def spread(self, name: str) -> float:
        """Half the distance between the quartiles, as a share of the median."""
        low, middle, high = statistics.quantiles([turn.seconds for turn in self.turns[name]])
        return (high - low) / 2 / middle

    @property
    def best_peer(self) -> str:
        return min(self.turns.keys() - {OURS, *self.narrow.values()}, key=self.median)

    @property
    def ratio(self) -> float:
        return self.median(self.best_peer) / self.median(OURS)


def closed_loop(serve: Serve, requests: Sequence[Any], callers: int) -> Contender:
    """Each of `callers` tasks sends the next request as soon as its last one is answered."""

    async def turn() -> Turn:
        answers, waits, lags = [None] * len(requests), [], []
        todo, clock = enumerate(requests), time.perf_counter

        async def caller():
            for number, request in todo:
                sent = clock()
                answers[number] = await serve(request)
                waits.append(clock() - sent)

        # A lone caller leaves the loop idle, and a ticker would only disturb it.
        ticker = asyncio.ensure_future(tick(lags)) if callers > 1 else None
        started = clock()
        await asyncio.gather(*(caller() for _ in range(callers)))
        seconds = clock() - started
        if ticker:
            ticker.cancel()
        return Turn(seconds, answers, p99(waits), p99(lags) if lags else None)

    return turn


def timed(work: Callable[[], Awaitable[list[Any]]]) -> Contender:
    async def turn() -> Turn:
        started = time.perf_counter()
        answers = await work()
        return Turn(time.perf_counter() - started, answers)

    return turn


async def tick(lags: list[float]) -> None:
    """Note how late a 1 ms timer fires, until cancelled."""
    while True:
        due = time.perf_counter() + 0.001
        await asyncio.sleep(0.001)
        lags.append(time.perf_counter() - due)


def p99(values: Sequence[float]) -> float:
    return float(np.percentile(values, 99))


def close_to(tolerance: float) -> Callable[[Any, Any], None]:
    return lambda ours, theirs: np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


class Race(NamedTuple):
    result: Result
    contenders: Mapping[str, Contender]
    narrow: Mapping[str, Sequence[str]] = {}
    """The names of the set-ups of each narrow kind. They do not count as peers."""

    async def run(self, name: str) -> Turn:
        gc.collect()
        await asyncio.sleep(REST)
        return await self.contenders[name]()

    async def finalists(self, agree: Callable[[Any, Any], None], warm: bool) -> list[str]:
        """The fastest peers in heats. Those that are `warm` already run one heat each."""
        result, heats = self.result, self.result.heats
        print(result.work, file=sys.stderr)
        expected = (await self.run(OURS)).answers
        others = {OURS, *(name for names in self.narrow.values() for name in names)}
        for name in [name for name in self.contenders if name not in others]:
            first = await self.run(name)
            for ours, theirs in zip(expected, first.answers, strict=True):
                agree(ours, theirs)
            heats[name] = first.seconds
            # The first heat warms it up, so any that is within sight of the best gets another.
            if not warm and first.seconds < 2.5 * min(heats.values()):
                heats[name] = min(first.seconds, (await self.run(name)).seconds)
            print(f"  {result.items / heats[name]:10.1f} {result.unit}/s  {name}", file=sys.stderr)
        for kind, names in self.narrow.items():
            seconds = {name: len(names) > 1 and (await self.run(name)).seconds for name in names}
            result.narrow[kind] = min(seconds, key=seconds.get)
        return [*sorted(heats, key=heats.get)[:FINALISTS], *result.narrow.values()]


async def hold_together(
    races: Sequence[Race],
    agree: Callable[[Any, Any], None],
    rounds: int,
    always: Sequence[str] = (),
    warm: bool = False,
) -> None:
    """The finalists of all races, and the peers named in `always`, take turns with us."""
    entries = [
        (race, name)
        for race in races
        for name in dict.fromkeys((OURS, *await race.finalists(agree, warm), *always))
    ]
    for number in range(rounds):
        for race, name in entries[number % len(entries) :] + entries[: number % len(entries)]:
            turn = await race.run(name)
            turn.answers = []
            race.result.turns.setdefault(name, []).append(turn)
    for result, *_ in races:
        rate = result.items / result.median(OURS)
        print(f"  {rate:10.1f} {result.unit}/s  {OURS}: {result.ratio:.2f}x", file=sys.stderr)
        for kind, name in result.narrow.items():
            print(
                f"  {result.items / result.median(name):10.1f} {result.unit}/s  {kind}",
                file=sys.stderr,
            )
        if result.ratio < result.target:
            print(f"  That is below {result.target:g}x.", file=sys.stderr)


async def hold(
    result: Result,
    contenders: Mapping[str, Contender],
    agree: Callable[[Any, Any], None],
    rounds: int,
    always: Sequence[str] = (),
    warm: bool = False,
) -> Result:
    await hold_together([Race(result, contenders)], agree, rounds, always, warm)
    return result
