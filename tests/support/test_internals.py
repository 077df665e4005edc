import importlib.metadata
import platform

import anyio
import pytest

import timelane as tl
from timelane.support.internals import frames
from timelane.testing import explore
from timelane.testing.compatibility import check_compatibility


@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_what_we_take_from_other_projects_internals_still_holds(library):
    check_compatibility.cache_clear()
    assert check_compatibility(library) is None


async def nothing(device):
    pass


@pytest.mark.anyio
async def test_explore_names_the_python_that_it_does_not_know(monkeypatch):
    check_compatibility.cache_clear()
    monkeypatch.setattr(frames, "await_stack", lambda awaited: awaited.cr_renamed)
    with pytest.raises(tl.Error, match=f"Python {platform.python_version()}, whose stacks"):
        await explore(nothing, seeds=1)


def test_explore_names_the_anyio_that_it_does_not_know(monkeypatch):
    async def run_sync(function):
        return function()

    check_compatibility.cache_clear()
    monkeypatch.setattr(anyio.to_thread, "run_sync", run_sync)
    with pytest.raises(tl.Error, match=f"anyio {importlib.metadata.version('anyio')}"):
        anyio.run(explore, nothing)


def test_the_version_is_that_of_the_package():
    assert tl.__version__ == importlib.metadata.version("timelane")
