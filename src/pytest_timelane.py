"""The pytest plugin: `@pytest.mark.explore` and `--explore-all` run tests under many schedules.

Every run of pytest loads this. So it stands outside the package, and imports that, and NumPy with
it, only for a test that is to be explored.
"""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Generator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from timelane.testing.pytest_runner import ItemExplorer

EXPLORED = "explored"
MAX_LISTED = 3
"""The summary names this many tests for each reason, or all of them with -v."""

_explorer: pytest.StashKey[ItemExplorer] = pytest.StashKey()
_outcome = pytest.StashKey[str]()
"""`EXPLORED`, or else why the test ran plainly."""
_timeout_settings = pytest.StashKey[Any]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("timelane", "exploring the schedules of async tests")
    group.addoption("--explore-all", action="store_true", help="explore every async test")
    group.addoption("--explore-seeds", type=int, metavar="N", help="try N seeds for each test")
    group.addoption("--explore-seed", type=int, metavar="SEED", help="replay this one seed")
    group.addoption(
        "--explore-trace",
        type=Path,
        metavar="FOLDER",
        help="write a trace page there for each test that fails",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "explore(seeds=100, **options): run this async test under many schedules, with "
        "timelane.testing.explore",
    )
    config.addinivalue_line("markers", "no_explore: always run this test plainly")
    if (count := config.getoption("explore_seeds")) is not None and count < 1:
        raise pytest.UsageError(f"--explore-seeds must be at least 1, but got {count}")


@pytest.fixture
def sim_device(request: pytest.FixtureRequest) -> None:
    """The `SimDevice` of the current seed, for a test that is explored."""
    if _explorer not in request.node.stash:
        pytest.fail("`sim_device` is only for tests with `@pytest.mark.explore`", pytrace=False)


# Which tests are explored.


def _closest_marker(item: pytest.Item) -> str | None:
    names = (mark.name for mark in item.iter_markers())
    return next((name for name in names if name in ("explore", "no_explore")), None)


def _is_async(item: pytest.Item) -> bool:
    return isinstance(item, pytest.Function) and inspect.iscoroutinefunction(item.obj)


def _reason_to_run_plainly(item: pytest.Function) -> str | None:
    """For an async test that only `--explore-all` asks for."""
    if _closest_marker(item) == "no_explore":
        return "it is marked no_explore"
    if item.get_closest_marker("xfail") or hasattr(item.obj, "__unittest_expecting_failure__"):
        return "it is expected to fail"
    return "it has subtests" if "subtests" in item.fixturenames else None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    is_marked = _closest_marker(item) == "explore"
    if not (is_marked or item.config.getoption("explore_all")) or not _is_async(item):
        return None
    assert isinstance(item, pytest.Function)
    if item.config.getoption("setuponly", False):
        return None
    if not is_marked and (reason := _reason_to_run_plainly(item)):
        item.stash[_outcome] = reason
        return None
    from timelane.testing.pytest_runner import ItemExplorer

    explorer = ItemExplorer(item, is_marked, functools.partial(_restart_timeout, item))
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    item.stash[_explorer] = explorer
    try:
        reports = explorer.run(functools.partial(_options, item), nextitem)
    finally:
        del item.stash[_explorer]
    for report in reports:
        if report.when == "call":
            outcome = EXPLORED if explorer.is_explored else explorer.plain_reason
            vars(report)["explore_outcome"] = outcome
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def _options(item: pytest.Function) -> dict[str, Any]:
    """The command line goes before the test's marker, and that before its class's or file's."""
    from timelane import InputError

    options: dict[str, Any] = {}
    for mark in reversed(list(item.iter_markers("explore"))):
        if len(mark.args) > 1:
            raise InputError("`explore` takes only `seeds` by position")
        options.update(zip(["seeds"], mark.args, strict=False), **mark.kwargs)
    if (seed := item.config.getoption("explore_seed")) is not None:
        options["seeds"] = [seed]
    elif (count := item.config.getoption("explore_seeds")) is not None:
        options["seeds"] = count
    if (folder := item.config.getoption("explore_trace")) is not None:
        folder = item.config.invocation_params.dir / folder
        folder.mkdir(parents=True, exist_ok=True)
        options["trace"] = folder / (re.sub(r"[^\w.]+", "-", item.nodeid)[-200:] + ".html")
    return options


# During each run. These come before pytest-asyncio or anyio's plugin takes a function, to run it.


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_fixture_setup(
    fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
) -> Generator[None, object, object]:
    __tracebackhide__ = True
    explorer = request.node.stash.get(_explorer, None)
    with explorer.setting_up(fixturedef) if explorer else nullcontext():
        return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    __tracebackhide__ = True
    if (explorer := item.stash.get(_explorer, None)) is not None:
        with explorer.calling_test():
            return (yield)
    if any(mark.name == "explore" for mark in item.own_markers) and not _is_async(item):
        pytest.fail("`@pytest.mark.explore` is for `async def` tests", pytrace=False)
    hypothesis = getattr(getattr(item, "obj", None), "hypothesis", None)
    if inspect.iscoroutinefunction(getattr(hypothesis, "inner_test", None)):
        if _closest_marker(item) == "explore":
            pytest.fail("this test cannot be explored, as Hypothesis runs it", pytrace=False)
        item.stash[_outcome] = "Hypothesis runs it"
    with pytest.MonkeyPatch.context() as patch:
        if item.config.getoption("explore_all") and _outcome not in item.stash:
            _notice_loops(item, patch)
        return (yield)


def _notice_loops(item: pytest.Item, patch: pytest.MonkeyPatch) -> None:
    """asyncio, uvloop and trio all set these hooks as they start."""
    set_hooks = sys.set_asyncgen_hooks

    def notice(*args: Any, **kwargs: Any) -> None:
        item.stash[_outcome] = "it runs its own loop"
        set_hooks(*args, **kwargs)

    patch.setattr(sys, "set_asyncgen_hooks", notice)


def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    """A marked test that no other plugin has taken runs on asyncio."""
    explorer = pyfuncitem.stash.get(_explorer, None)
    if explorer is None or _closest_marker(pyfuncitem) is None or not _is_async(pyfuncitem):
        return None
    explorer.call_on_own_loop()
    return True


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    explorer = item.stash.get(_explorer, None)
    if explorer is not None and report.failed and call.excinfo is not None:
        explorer.outside_error = explorer.outside_error or call.excinfo.value
    if report.when == "call" and _outcome in item.stash:
        vars(report)["explore_outcome"] = item.stash[_outcome]
    return report


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_timeout_set_timer(item: pytest.Item, settings: Any) -> None:
    item.stash[_timeout_settings] = settings


def _restart_timeout(item: pytest.Item) -> None:
    """pytest-timeout's limit is for one run of the test."""
    settings = item.stash.get(_timeout_settings, None)
    if settings is not None and not settings.func_only:
        item.config.hook.pytest_timeout_cancel_timer(item=item)
        item.config.hook.pytest_timeout_set_timer(item=item, settings=settings)


# The summary. It reads the reports, which also arrive from xdist's workers.


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if not config.getoption("explore_all"):
        return
    tests: dict[str, list[str]] = defaultdict(list)
    for reports in terminalreporter.stats.values():
        for report in reports:
            if outcome := getattr(report, "explore_outcome", None):
                tests[outcome].append(report.nodeid)
    explored, plain = len(tests.pop(EXPLORED, ())), sum(map(len, tests.values()))
    terminalreporter.section(f"explore: {explored} explored, {plain} ran plainly")
    for reason, names in tests.items():
        terminalreporter.line(f"{len(names)} ran plainly, as {reason}:")
        shown = names if config.getoption("verbose") > 0 else names[:MAX_LISTED]
        for name in shown:
            terminalreporter.line(f"    {name}")
        if len(shown) < len(names):
            terminalreporter.line("    ... (-v lists all)")
