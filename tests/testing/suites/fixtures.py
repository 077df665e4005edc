"""Marked tests, each of which needs fresh fixtures that take part in its seeds."""

import asyncio
import contextvars
import time
import unittest

import anyio
import numpy as np
import pytest
import pytest_asyncio

import timelane as tl

pytestmark = pytest.mark.explore(seeds=3)
USER = contextvars.ContextVar("user")
MONOTONIC = time.monotonic


@pytest.fixture(params=["asyncio", ("asyncio", {"use_uvloop": True}), "trio"], ids=str)
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="module")
def log():
    yield (lines := [])
    print(f"\nlog: {','.join(lines)}")
    assert time.monotonic is MONOTONIC


@pytest.fixture
async def ticks():
    async def tick():
        while True:
            await anyio.sleep(3600)
            times.append(anyio.current_time())

    times = []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(tick)
        yield times
        await anyio.sleep(3600)
        assert len(times) == 3
        tasks.cancel_scope.cancel()


@pytest.fixture
def stamp(ticks):
    time.sleep(0.005)
    return time.monotonic()


@pytest.mark.anyio
async def test_a_fixtures_task_keeps_virtual_time(ticks, stamp, tmp_path, caplog):
    assert time.monotonic() >= stamp
    (tmp_path / "once").mkdir()
    await anyio.sleep(2.5 * 3600)
    assert len(ticks) == 2


@pytest_asyncio.fixture
async def cache():
    entries = {"key": 1}
    asyncio.get_running_loop().call_later(60, entries.clear)
    return entries


@pytest.fixture
def user(cache):
    token = USER.set("ada")
    yield
    USER.reset(token)


class TestClass:
    @pytest_asyncio.fixture(autouse=True)
    async def prepare(self):
        assert not vars(self)
        self.calls = []

    @pytest.mark.asyncio
    async def test_a_fixtures_timer_expires(self, cache, user):
        assert USER.get() == "ada"
        self.calls.append(cache["key"])
        await asyncio.sleep(60)
        assert not cache and self.calls == [1] and asyncio.all_tasks() == {asyncio.current_task()}


@pytest_asyncio.fixture(loop_scope="module")
async def on_another_loop():
    return []


@pytest.mark.asyncio
async def test_a_fixture_on_another_loop_is_fresh_too(on_another_loop):
    await asyncio.sleep(3600)
    on_another_loop.append(1)
    assert on_another_loop == [1]


@pytest.fixture
async def module():
    return tl.compile(np.negative, np.ones(2))


@pytest.fixture
def warm_module(module):
    module([1, 2])
    return module


async def test_with_no_other_plugin(warm_module, sim_device):
    assert list(await warm_module.invoke([1, 2])) == [-1, -2]
    assert sim_device.stats().submissions == 2


class Case(unittest.IsolatedAsyncioTestCase):
    @pytest.fixture(autouse=True)
    def take_log(self, log):
        self.log = log

    async def asyncSetUp(self):
        self.addAsyncCleanup(self.nap, "cleanup")
        await self.nap("set-up")

    async def nap(self, name):
        await asyncio.sleep(3600)
        self.log.append(name)

    async def test_it(self):
        await self.nap("test")

    async def asyncTearDown(self):
        await self.nap("teardown")
