"""Runs one async test under many schedules."""

import asyncio
import operator
import os
import random
import threading
from collections.abc import Awaitable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import anyio
import numpy as np

from ..errors import InputError
from ..queues.loops.current import no_loop, running_waker
from ..runtime.devices import substitute_default
from ..support.checks import whole_number
from ..support.platform import default_memory_limit
from .asyncio_host import AsyncioHost
from .clocks import Clocks
from .compatibility import check_compatibility
from .deadlock import Livelock
from .device import check_rate
from .driver import ExploreOptions
from .host import LoopHost
from .modules import ModuleSubstitutes
from .report import report
from .seed_device import SeedDevice
from .shrinking import shrink
from .strategies import Decision, FixedDecisions, search
from .threads import SharedThreadPool
from .trial import Exploration, Failure, Test, run_trial

TURN_POLL = 0.005
"""Seconds between looks at whether another call of `explore` has ended."""
LIVELOCK_STEPS = 1000

_exploring = threading.Lock()
"""One call at a time, as the `time` module and the collector belong to the whole process."""


async def explore(
    test: Test,
    seeds: int | Iterable[int] = 100,
    *,
    delay_rate: float = 0.0,
    cancel_rate: float = 0.0,
    max_steps: int = 100_000,
    trace: str | os.PathLike[str] | None = None,
    **sim_options: Any,
) -> None:
    """Await `test(device)` once for each seed, in virtual time and in an order that the seed picks.

    `seeds` is how many to try, or which: `seeds=[7]` replays one. Each gets a fresh `SimDevice`
    with `sim_options`, on which every module runs. `delay_rate` is the chance that a piece of work
    outlasts a timer, and `cancel_rate` that a task of the test's is cancelled at an await.

    Raises `AssertionError` at the first exception, race or deadlock, or if a run takes `max_steps`
    steps. The test is then run again, to shrink the schedule. `trace` is a path for a page of that.
    """
    chosen = _seeds(seeds)
    check_rate("delay_rate", delay_rate)
    check_rate("cancel_rate", cancel_rate)
    patience = sim_options.get("patience", 1.0)
    if not isinstance(patience, int | float) or not patience >= 0:
        raise InputError(f"patience is a number of seconds from 0 up, not {patience!r}")
    options = ExploreOptions(
        delay_rate, cancel_rate, whole_number("max_steps", max_steps, 1), patience
    )
    page = _page(trace)
    if not callable(test):
        raise InputError(f"explore takes an async function, but got {type(test).__name__}")
    if isinstance(outer := substitute_default.get(), SeedDevice) and not outer.is_over:
        raise InputError("explore cannot be called by a test that is being explored")
    if sim_options.get("memory_limit") is None:
        sim_options["memory_limit"] = default_memory_limit()  # Slow to find out for each seed.

    loop = (running_waker() or no_loop()).key
    with ExitStack() as undo:
        while not _exploring.acquire(blocking=False):
            await anyio.sleep(TURN_POLL)
        undo.callback(_exploring.release)
        check_compatibility("asyncio" if isinstance(loop, asyncio.AbstractEventLoop) else "trio")
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback((workers := SharedThreadPool()).close)
        host = _take_over(undo, loop)
        await host.wait(0)  # Tasks that the caller has just made get to their first wait.
        clocks, substitutes = Clocks(undo, host), ModuleSubstitutes(undo, host)
        exploration = Exploration(test, options, sim_options, host, clocks, substitutes, workers)
        await _search(exploration, chosen, page)


def _seeds(seeds: int | Iterable[int]) -> list[int]:
    try:
        chosen = [*map(operator.index, seeds if isinstance(seeds, Iterable) else range(seeds))]
    except TypeError:
        raise InputError(f"seeds is a count or a list of integers, not {seeds!r}") from None
    if not chosen:
        raise InputError("explore needs at least one seed")
    return chosen


def _page(trace: str | os.PathLike[str] | None) -> Path | None:
    if trace is None:
        return None
    if not isinstance(trace, str | os.PathLike) or not Path(trace).parent.is_dir():
        raise InputError(f"trace is the path of a file in a folder that exists, not {trace!r}")
    return Path(trace).absolute()


def _take_over(undo: ExitStack, loop: object) -> LoopHost:
    if isinstance(loop, asyncio.AbstractEventLoop):
        return AsyncioHost(undo, loop)
    from .trio_host import TrioHost  # Only its users have trio.

    return TrioHost(undo)


async def _search(exploration: Exploration, seeds: list[int], page: Path | None) -> None:
    is_wary = False
    for seed in seeds:
        failure = await run_trial(exploration, seed, search(seed), is_wary)
        if failure is not None and failure.may_be_hasty and not is_wary:
            # Time may have jumped past an answer that was on its way from something real.
            second = await run_trial(exploration, seed, search(seed), is_wary=True)
            is_wary = second is None
            failure = second if second is None or second.influences is not None else failure
        if failure is not None:
            shrunk = await _shrink(exploration, seed, failure)
            # What fails with no decision left may have been broken by the seeds before it.
            is_spoilt = (
                seed != seeds[0]
                and shrunk is not None
                and not shrunk.decisions
                and await run_trial(exploration, seeds[0], search(seeds[0]), is_wary) is not None
            )
            raise report(seed, failure, shrunk, is_spoilt, page) from failure.raised


async def _shrink(exploration: Exploration, seed: int, failure: Failure) -> Failure | None:
    """None if the failure cannot be repeated."""

    def replay(decisions: list[Decision]) -> Awaitable[Failure | None]:
        return run_trial(exploration, seed, FixedDecisions(decisions), is_wary=False)

    if failure.influences is not None:
        return None
    if isinstance(failure.error, Livelock):  # It shows long before `max_steps`, which is slow.
        steps = min(exploration.options.max_steps, LIVELOCK_STEPS + 4 * failure.last_progress)
        exploration = replace(exploration, options=replace(exploration.options, max_steps=steps))
    again = await replay(failure.decisions)
    if (
        again is not None
        and isinstance(again.error, Livelock)
        and isinstance(failure.error, Livelock)
    ):
        return await shrink(again, replay)
    if again is None or again.fingerprint != failure.fingerprint:
        return None
    return await shrink(failure, replay)
