"""Gathers into one run the async calls that a test runner makes: fixtures, set-up and the test."""

import asyncio
import contextvars
import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from typing import Any
from unittest import IsolatedAsyncioTestCase

import pytest

from ..queues.loops.current import no_loop, running_waker
from .clocks import Clocks, is_clock_faked
from .exploration import Exploration
from .trial import Failure, Trial, TrialPlan, begin_trial

DEVICE_FIXTURE = "sim_device"
OWN_CLOCK = "it has its own clock"
_KNOWN_LOOPS = "asyncio.", "uvloop"

AsyncFunction = Callable[..., Awaitable[Any]]


class PhasedRun:
    """The run begins with the first call, on that call's loop, and ends with the last lease."""

    def __init__(self, exploration: Exploration, plan: TrialPlan) -> None:
        self.trial: Trial | None = None
        self.has_run_test = self.has_two_loops = self._is_finished = False
        self.obstacle = ""
        """Why the test cannot be explored, if that has come to light."""
        self._exploration, self._plan = exploration, plan
        self._undo, self._leases = ExitStack(), 0
        self._teardowns: list[AsyncFunction] = []
        self._loop: object = None
        self._clocks: Clocks | None = None
        self._context = contextvars.Context()
        """The runner's, at its last call."""

    def failure(self, outside_error: BaseException | None) -> Failure | None:
        """`outside_error` is one that the runner met beside the calls, as in a plain fixture."""
        if self.trial is None:
            return None
        return self.trial.failure or self.trial.find_failure(outside_error)

    def close(self) -> None:
        """Once the runner has torn everything down."""
        self._undo.close()
        if self._clocks is not None:
            self._clocks.remove_leftovers()

    # What the runner is given in place of the user's functions.

    def wrap_test(self, test: AsyncFunction) -> AsyncFunction:
        @functools.wraps(test)
        async def run(*args: Any, **kwargs: Any) -> None:
            async with self._lease():
                await self._call("", test, *args, **kwargs)
                self.has_run_test = True
                self._stop_if_failed()

        return run

    def wrap_fixture(self, name: str, fixture: Callable[..., Any]) -> Callable[..., Any]:
        """It gives an async generator, even for a coroutine, to hold a lease until teardown."""

        async def values(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            yield await fixture(*args, **kwargs)

        async def tear_down(generator: AsyncIterator[Any]) -> None:
            async for _ in generator:
                raise ValueError(f"the fixture {name} yields more than once")

        @functools.wraps(fixture)
        async def run(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            async with self._lease():
                start = fixture if inspect.isasyncgenfunction(fixture) else values
                generator = start(*args, **self._with_device(kwargs))
                value = await self._call(f"the set-up of {name}", generator.__anext__)
                self._stop_if_failed()
                self._teardowns.append(teardown := functools.partial(tear_down, generator))
                yield value
                self._teardowns.remove(teardown)
                await self._call(f"the teardown of {name}", teardown)

        return run

    def wrap_case(self, case: IsolatedAsyncioTestCase) -> None:
        """Bring in its async set-up, teardown and cleanups."""
        set_up, add_cleanup = case.asyncSetUp, case.addCleanup

        async def begin() -> None:
            await case.enterAsyncContext(self._lease())
            vars(case)["addCleanup"] = add_phase
            await self._call("asyncSetUp", set_up)
            self._stop_if_failed()

        def add_phase(function: Any, /, *args: Any, **kwargs: Any) -> None:
            if inspect.iscoroutinefunction(function):
                add_cleanup(self._call, "a cleanup", function, *args, **kwargs)
            else:
                add_cleanup(function, *args, **kwargs)

        tear_down = functools.partial(self._call, "asyncTearDown", case.asyncTearDown)
        vars(case).update(asyncSetUp=begin, asyncTearDown=tear_down)

    # The run.

    @asynccontextmanager
    async def _lease(self) -> AsyncIterator[None]:
        loop = (running_waker() or no_loop()).key
        if self.trial is None:
            await self._begin(loop)
        elif loop is not self._loop or self._is_finished:
            self.has_two_loops = True
            self._stop("its fixtures run on another loop")
        self._leases += 1
        try:
            yield
        finally:
            self._leases -= 1
            if not self._leases:
                await self._finish()

    async def _finish(self) -> None:
        if self.trial is not None and not self._is_finished:
            self._is_finished = True
            with self._undo:
                await self.trial.finish()

    async def _begin(self, loop: object) -> None:
        if is_clock_faked():
            self._stop(OWN_CLOCK)
        clock = loop.time if isinstance(loop, asyncio.AbstractEventLoop) else None
        if clock and not getattr(clock, "__module__", "").startswith(_KNOWN_LOOPS):
            self._stop("its loop has its own clock")
        takeover = await self._exploration.take_over(self._undo)
        self._loop, self._clocks = loop, takeover.clocks
        self._context = contextvars.copy_context()
        self.trial = begin_trial(self._undo, takeover, self._plan)

    async def _call(self, step: str, function: AsyncFunction, /, *args: Any, **kwargs: Any) -> Any:
        assert self.trial is not None and self._clocks is not None
        if self._is_finished:
            return await function(*args, **kwargs)
        before, self._context = self._context, contextvars.copy_context()
        changes = {
            variable: value
            for variable, value in self._context.items()
            if variable not in before or before[variable] is not value
        }
        results: list[Any] = []

        async def phase() -> None:
            __tracebackhide__ = True
            for variable, value in changes.items():  # Such as plain fixtures have made.
                variable.set(value)
            results.append(await function(*args, **self._with_device(kwargs)))

        try:
            await self.trial.run(phase, step)
        except (KeyboardInterrupt, SystemExit):  # These may end the runner, with its leases.
            for teardown in reversed(self._teardowns):
                await self.trial.run(teardown, "a teardown")
            await self._finish()
            raise
        if self._clocks.are_replaced:
            self.obstacle = OWN_CLOCK
        return results.pop() if results else None

    def _with_device(self, fixtures: dict[str, Any]) -> dict[str, Any]:
        if DEVICE_FIXTURE not in fixtures or self.trial is None:
            return fixtures
        return {**fixtures, DEVICE_FIXTURE: self.trial.device}

    def _stop_if_failed(self) -> None:
        """The runner is told of a skip, which it neither formats nor opens a debugger for."""
        if self.trial is not None and self.trial.failure is not None:
            pytest.skip("this run has failed")

    def _stop(self, obstacle: str) -> None:
        self.obstacle = obstacle
        pytest.skip(obstacle)
