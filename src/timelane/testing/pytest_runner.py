"""Explores one test of pytest's. Each run goes through all of its set-up, call and teardown."""

import asyncio
import dataclasses
import functools
import inspect
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from time import perf_counter
from types import MethodType
from typing import Any, Literal
from unittest import IsolatedAsyncioTestCase

import anyio
import pytest

from ..errors import Error
from ..queues.timeline.critical_section import Action
from ..support.internals import pytest_items
from ..support.internals.patching import replace
from .compatibility import check_compatibility
from .exploration import Exploration, keep_random_state, seed_random
from .phases import AsyncFunction, PhasedRun
from .report import report
from .search import Finding, Search
from .shrinking import root_of
from .trial import Failure, TrialPlan, Unretrieved

OTHER_SEEDS = 5
"""If so many more fail, and the plain order too, then the order is not what makes a test fail."""
PLAIN_SECONDS = 10
"""The real time for a plain run of a test that failed in every order, as it may never end."""

Reports = list[pytest.TestReport]


@dataclasses.dataclass
class _NotExplorable(Exception):
    reason: str
    plain_reports: Reports | None = None
    """Those of a run that can stand for the plain one."""


class _OrdinaryOutcome(Exception):
    """The last run was skipped, or ended before any of its async code."""


class ItemExplorer:
    def __init__(self, item: pytest.Function, is_marked: bool, before_run: Action) -> None:
        """A test that `is_marked` fails if it cannot be explored. Any other runs plainly."""
        self.is_explored = False
        self.plain_reason = ""
        self.outside_error: BaseException | None = None
        """The first error of this run that pytest has reported."""
        self._item, self._is_marked, self._before_run = item, is_marked, before_run
        self._run: PhasedRun | None = None
        self._reports: Reports = []
        self._passes: list[Reports] = []
        """Of the first two runs that passed before any failed."""
        self._failing_output: list[tuple[str, str, str]] | None = None
        self._is_timed = self._has_timed_out = False
        # pytest-trio runs each fixture in a task of its own, and some side by side.
        self._explores_fixtures = item.get_closest_marker("trio") is None
        is_claimed = item.get_closest_marker("asyncio") or "anyio_backend" in item.fixturenames
        is_case = issubclass(item.cls or object, IsolatedAsyncioTestCase)
        self._needs_loop = is_marked and self._explores_fixtures and not (is_claimed or is_case)
        self._runner = asyncio.Runner()

    def run(self, options: Callable[[], dict[str, Any]], next_item: pytest.Item | None) -> Reports:
        start = perf_counter()
        reports = self._outcome(options)
        tear_down = functools.partial(pytest_items.tear_down_wider_scopes, self._item, next_item)
        ending = self._report("teardown", tear_down)
        if not ending.passed or (reports[-1].passed and ending.sections):
            reports[-1] = ending
        reports[-2].duration = perf_counter() - start
        return reports

    def _outcome(self, options: Callable[[], dict[str, Any]]) -> Reports:
        try:
            self._exploration = Exploration(**options())
            # Now, as a fixture may patch what the checks look at.
            check_compatibility("asyncio")
            if "trio" in sys.modules:
                with suppress(Error):  # Only a test on trio is to fail for that.
                    check_compatibility("trio")
        except (Error, OSError) as error:
            return self._failed(error)
        try:
            with ExitStack() as undo:
                keep_random_state(undo)
                finding, note = self._search()
        except _OrdinaryOutcome:
            return self._reports
        except _NotExplorable as obstacle:
            if self._is_marked:
                message = f"this test cannot be explored, as {obstacle.reason}"
                return self._failed(pytest.fail.Exception(message, pytrace=False))
            self.plain_reason = obstacle.reason
            return obstacle.plain_reports or self._run_once(None)
        self.is_explored = True
        return self._reports if finding is None else self._failed(self._error_of(finding, note))

    # Runs.

    def _search(self) -> tuple[Finding | None, str]:
        """The failure, if there is one, and a note for its report."""
        exploration = self._exploration
        search = Search(exploration.seeds, exploration.options)
        for plan in search:
            search.failure = self._run_trial(plan)
        if (finding := search.finding) is None or not self._fails_in_every_order(finding):
            return finding, ""
        if self._passes:
            raise _NotExplorable("it keeps state, and passes only once", self._passes[0])
        if isinstance(finding.found.error, Unretrieved) or finding.found.others:
            # The test always leaves an error to the loop, and so means to.
            exploration.options = dataclasses.replace(
                exploration.options, catches_unretrieved=False
            )
            self._failing_output = None
            return self._search()
        return finding, self._try_plainly(finding)

    def _run_trial(self, plan: TrialPlan) -> Failure | None:
        seed_random(plan.seed)
        reports = self._run_once(run := PhasedRun(self._exploration, plan))
        if run.has_two_loops and self._explores_fixtures:
            self._explores_fixtures = False  # They are still made afresh, but run in real time.
            return self._run_trial(plan)
        if run.obstacle:
            raise _NotExplorable(run.obstacle)
        if (failure := run.failure(self.outside_error)) is not None:
            if self._failing_output is None:
                self._failing_output = pytest_items.captured_output(self._item).copy()
            return failure
        if not run.has_run_test:
            self._explain_absence(reports)
        if self._failing_output is None and len(self._passes) < 2:
            self._passes.append(reports)
        return None

    def _explain_absence(self, reports: Reports) -> None:
        """Raise the reason why the last run did not get through the test."""
        if all(each.passed for each in reports):
            raise _NotExplorable("its runner calls it in a way of its own", reports)
        if self.outside_error is not None and self._passes and not self._is_marked:
            raise _NotExplorable("it cannot be set up twice", self._passes[0])
        raise _OrdinaryOutcome

    def _run_once(self, run: PhasedRun | None) -> Reports:
        self._run, self._runner, self.outside_error = run, asyncio.Runner(), None
        self._before_run()
        try:
            self._reports = pytest_items.run_again(self._item)
        finally:
            if run is not None:
                run.close()
            self._run = None
            self._runner.close()
        return self._reports

    # Telling a bug from a test that was not made for this.

    def _fails_in_every_order(self, finding: Finding) -> bool:
        if self._is_marked or len(self._passes) > 1:
            return False
        options = self._exploration.options
        others = [TrialPlan(finding.seed + 1 + n, options) for n in range(OTHER_SEEDS)]
        plans = TrialPlan(finding.seed, options, decisions=[]), *others
        return all(self._run_trial(plan) is not None for plan in plans)

    def _try_plainly(self, finding: Finding) -> str:
        """Raise if the test passes without exploring. Otherwise give a note for its report."""
        self._is_timed = True
        reports = self._run_once(None)
        if self._has_timed_out:
            return f"Without exploring, it had not ended after {PLAIN_SECONDS} s."
        if any(each.failed for each in reports):
            return "It fails without exploring too."
        if finding.real_clocks:
            raise _NotExplorable(f"it reads a real clock, {finding.real_clocks}", reports)
        kind = type(root_of(finding.found.error)).__name__
        reason = f"it passes plainly, but fails with {kind} in every order that was tried"
        raise _NotExplorable(reason, reports)

    # What the plugin's hooks call during a run.

    @contextmanager
    def calling_test(self) -> Iterator[None]:
        item, run = self._item, self._run
        test = item.obj
        wrapped = self._timed(test) if run is None else run.wrap_test(test)
        with ExitStack() as undo:
            undo.callback(setattr, item, "obj", test)
            item.obj = wrapped
            if isinstance(case := item.instance, IsolatedAsyncioTestCase):
                replace(undo, case, item.name, wrapped)
                if run is not None:
                    run.wrap_case(case)
                    # A subtest would report each run's failure by itself, and hide it from ours.
                    replace(undo, case, "subTest", lambda *args, **kwargs: nullcontext())
            yield

    @contextmanager
    def setting_up(self, fixture: pytest.FixtureDef[Any]) -> Iterator[None]:
        original = fixture.func
        is_async = inspect.iscoroutinefunction(original) or inspect.isasyncgenfunction(original)
        with ExitStack() as undo:
            if self._run and self._explores_fixtures and is_async and fixture.scope == "function":
                # pytest binds a method again, to each test's own instance.
                function = getattr(original, "__func__", original)
                wrapped = self._run.wrap_fixture(fixture.argname, function)
                if self._needs_loop:
                    wrapped = self._on_own_loop(wrapped)
                if inspect.ismethod(original):
                    wrapped = MethodType(wrapped, original.__self__)
                replace(undo, fixture, "func", wrapped)
            yield

    def call_on_own_loop(self) -> None:
        """For a marked test that no other plugin has taken."""
        test, fixtures = self._item.obj, self._item.funcargs
        names = [name for name in inspect.signature(test).parameters if name in fixtures]
        self._runner.run(test(**{name: fixtures[name] for name in names}))

    def _on_own_loop(self, fixture: Callable[..., Any]) -> Callable[..., Iterator[Any]]:
        async def advance(generator: Any) -> Any:
            return await anext(generator, None)

        @functools.wraps(fixture)
        def run(*args: Any, **kwargs: Any) -> Iterator[Any]:
            generator = fixture(*args, **kwargs)
            yield self._runner.run(advance(generator))
            self._runner.run(advance(generator))

        return run

    def _timed(self, test: AsyncFunction) -> AsyncFunction:
        @functools.wraps(test)
        async def run(*args: Any, **kwargs: Any) -> None:
            with anyio.move_on_after(PLAIN_SECONDS) as scope:
                await test(*args, **kwargs)
            self._has_timed_out = scope.cancel_called

        return run if self._is_timed else test

    # Reports.

    def _error_of(self, finding: Finding, note: str) -> AssertionError:
        item = self._item
        path = os.path.relpath(item.path, item.config.invocation_params.dir)
        command = ["pytest", f"{path}::{item.nodeid.partition('::')[2]}"]
        command += [] if self._is_marked else ["--explore-all"]
        command.append(f"--explore-seed={finding.seed}")
        parts = (
            report(finding, self._exploration.page),
            note,
            f"Replay it with: {shlex.join(command)}",
        )
        error = AssertionError("\n\n".join(str(part) for part in parts if part))
        error.__cause__ = finding.found.raised
        return error

    def _failed(self, error: BaseException) -> Reports:
        def fail() -> None:
            __tracebackhide__ = True
            raise error

        pytest_items.captured_output(self._item)[:] = self._failing_output or []
        return [
            self._report("setup", int),
            self._report("call", fail),
            self._report("teardown", int),
        ]

    def _report(
        self, when: Literal["setup", "call", "teardown"], action: Callable[[], object]
    ) -> pytest.TestReport:
        item, call = self._item, pytest.CallInfo.from_call(action, when, KeyboardInterrupt)
        made: pytest.TestReport = item.ihook.pytest_runtest_makereport(item=item, call=call)
        if made.failed:  # That is where --pdb opens.
            item.ihook.pytest_exception_interact(node=item, call=call, report=made)
        return made
