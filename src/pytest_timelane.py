"""The pytest plugin: `@pytest.mark.explore` runs an async test under many schedules.

Every run of pytest loads this. So it stands outside the package, and imports that, and NumPy with
it, only for a test that has the marker.
"""

import functools
import inspect
import os
import re
import shlex
from collections.abc import Awaitable, Callable, Generator
from pathlib import Path
from typing import Any

import pytest

DEVICE = "sim_device"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("timelane", "tests that are marked `explore`")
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
    if (count := config.getoption("explore_seeds")) is not None and count < 1:
        raise pytest.UsageError(f"--explore-seeds must be at least 1, but got {count}")


@pytest.fixture
def sim_device(request: pytest.FixtureRequest) -> None:
    """The `SimDevice` of the current seed, for a test that is marked `explore`."""
    if request.node.get_closest_marker("explore") is None:
        pytest.fail(f"`{DEVICE}` is only for tests with `@pytest.mark.explore`", pytrace=False)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    """This comes before pytest-asyncio or anyio's plugin takes the function, to run it."""
    __tracebackhide__ = True
    if not isinstance(item, pytest.Function) or item.get_closest_marker("explore") is None:
        return (yield)
    test = item.obj
    if not inspect.iscoroutinefunction(test):
        if any(mark.name == "explore" for mark in item.own_markers):
            pytest.fail("`@pytest.mark.explore` is for `async def` tests", pytrace=False)
        return (yield)  # The marker is that of a whole class or file.
    from timelane.testing.report import SeedFailed

    item.obj = _explored(item, test)
    try:
        return (yield)
    except SeedFailed as failure:
        message = f"{failure}\n\nReplay it with: {_command(item, failure.seed)}"
        raise AssertionError(message) from failure.__cause__
    finally:
        item.obj = test


def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    """A marked test that no other plugin has taken runs on asyncio."""
    test = pyfuncitem.obj
    if pyfuncitem.get_closest_marker("explore") is None or not inspect.iscoroutinefunction(test):
        return None
    import asyncio

    names = [name for name in inspect.signature(test).parameters if name in pyfuncitem.funcargs]
    asyncio.run(test(**{name: pyfuncitem.funcargs[name] for name in names}))
    return True


def _explored(item: pytest.Function, test: Callable[..., Awaitable[object]]) -> Callable[..., Any]:
    from timelane.testing import explore

    @functools.wraps(test)
    async def run(**fixtures: object) -> None:
        def one_seed(device: object) -> Awaitable[object]:
            return test(**{**fixtures, DEVICE: device} if DEVICE in fixtures else fixtures)

        await explore(one_seed, **_options(item))

    return run


def _options(item: pytest.Function) -> dict[str, Any]:
    """The command line goes before the test's marker, and that before its class's or file's."""
    options: dict[str, Any] = {}
    for mark in reversed(list(item.iter_markers("explore"))):
        if len(mark.args) > 1:
            pytest.fail("`explore` takes only `seeds` by position", pytrace=False)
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


def _command(item: pytest.Function, seed: int) -> str:
    path = os.path.relpath(item.path, item.config.invocation_params.dir)
    return shlex.join(
        ["pytest", f"{path}::{item.nodeid.partition('::')[2]}", f"--explore-seed={seed}"]
    )
