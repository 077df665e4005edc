"""Runs one async test under many schedules."""

import asyncio
import operator
import os
import random
import threading
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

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
from .device import SimDevice, check_rate
from .driver import ExploreOptions
from .host import LoopHost
from .modules import ModuleSubstitutes, Twins
from .report import report
from .search import Search
from .seed_device import SeedDevice
from .threads import SharedThreadPool
from .trial import Failure, Takeover, TrialPlan, begin_trial

Test = Callable[[SimDevice], Awaitable[object]]

TURN_POLL = 0.005
"""Seconds between looks at whether another call of `explore` has ended."""
SEEDS, MAX_STEPS = 100, 100_000

_exploring = threading.Lock()
"""One call at a time, as the `time` module and the collector belong to the whole process."""


async def explore(
    test: Test,
    seeds: int | Iterable[int] = SEEDS,
    *,
    delay_rate: float = 0.0,
    cancel_rate: float = 0.0,
    max_steps: int = MAX_STEPS,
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
    exploration = Exploration(seeds, delay_rate, cancel_rate, max_steps, trace, **sim_options)
    if not callable(test):
        raise InputError(f"explore takes an async function, but got {type(test).__name__}")
    search = Search(exploration.seeds, exploration.options)
    with ExitStack() as undo:
        takeover = await exploration.take_over(undo)
        keep_random_state(undo)
        for plan in search:
            search.failure = await _run_trial(test, takeover, plan)
    if search.finding is not None:
        raise report(search.finding, exploration.page)


async def _run_trial(test: Test, takeover: Takeover, plan: TrialPlan) -> Failure | None:
    seed_random(plan.seed)
    with ExitStack() as undo:
        trial = begin_trial(undo, takeover, plan)
        try:
            await trial.run(partial(test, trial.device), is_last=True)
        finally:
            await trial.finish()
    return trial.failure


class Exploration:
    """The checked options for one test, and what its runs share."""

    def __init__(
        self,
        seeds: int | Iterable[int] = SEEDS,
        delay_rate: float = 0.0,
        cancel_rate: float = 0.0,
        max_steps: int = MAX_STEPS,
        trace: str | os.PathLike[str] | None = None,
        **sim_options: Any,
    ) -> None:
        self.seeds, self.page = _seeds(seeds), _page(trace)
        check_rate("delay_rate", delay_rate)
        check_rate("cancel_rate", cancel_rate)
        patience = sim_options.get("patience", 1.0)
        if not isinstance(patience, int | float) or not patience >= 0:
            raise InputError(f"patience is a number of seconds from 0 up, not {patience!r}")
        max_steps = whole_number("max_steps", max_steps, 1)
        self.options = ExploreOptions(delay_rate, cancel_rate, max_steps, patience)
        if sim_options.get("memory_limit") is None:
            sim_options["memory_limit"] = default_memory_limit()  # Slow to find out for each seed.
        self._device_options = sim_options
        self._twins: Twins = WeakKeyDictionary()

    async def take_over(self, undo: ExitStack) -> Takeover:
        """Take the running loop, the clocks and the modules, until `undo` closes."""
        if isinstance(outer := substitute_default.get(), SeedDevice) and not outer.is_over:
            raise InputError("explore cannot be called by a test that is being explored")
        loop = (running_waker() or no_loop()).key
        while not _exploring.acquire(blocking=False):
            await anyio.sleep(TURN_POLL)
        undo.callback(_exploring.release)
        check_compatibility("asyncio" if isinstance(loop, asyncio.AbstractEventLoop) else "trio")
        undo.callback((workers := SharedThreadPool()).close)
        host = _host_of(undo, loop)
        await host.wait(0)  # Tasks that the caller has just made get to their first wait.
        clocks, substitutes = Clocks(undo, host), ModuleSubstitutes(undo, host, self._twins)
        return Takeover(self._device_options, host, clocks, substitutes, workers)


def keep_random_state(undo: ExitStack) -> None:
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())


def seed_random(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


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


def _host_of(undo: ExitStack, loop: object) -> LoopHost:
    if isinstance(loop, asyncio.AbstractEventLoop):
        return AsyncioHost(undo, loop)
    from .trio_host import TrioHost  # Only its users have trio.

    return TrioHost(undo)
