"""A suite that knows nothing of `explore`, but for the last few tests."""

import asyncio
import time
import unittest
from time import monotonic

import anyio
import hypothesis
import pytest
import pytest_asyncio
import time_machine


async def lose_an_update():
    account = {"balance": 0}

    async def deposit(trips):
        for _ in range(trips):
            await asyncio.sleep(0)
        balance = account["balance"]
        await asyncio.sleep(0)
        account["balance"] = balance + 1

    await asyncio.gather(deposit(0), deposit(2))
    return account["balance"]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.asyncio
async def test_race_asyncio():
    print("output of one run")
    assert await lose_an_update() == 2


@pytest.mark.anyio
async def test_race_anyio():
    assert await lose_an_update() == 2


class Case(unittest.IsolatedAsyncioTestCase):
    async def test_race_unittest(self):
        with self.subTest("one"):
            self.assertEqual(await lose_an_update(), 2)

    async def test_skipped(self):
        self.skipTest("not today")


@pytest.fixture
def balances():
    yield (seen := [])
    assert seen == [2]


@pytest.mark.asyncio
async def test_race_in_teardown(balances):
    balances.append(await lose_an_update())


OPEN = []


@pytest_asyncio.fixture
async def connection():
    assert not OPEN, "an earlier run was not torn down"
    OPEN.append(True)
    yield
    await asyncio.sleep(0.001)
    OPEN.clear()


@pytest.mark.asyncio
async def test_race_to_a_deadlock(connection):
    if await lose_an_update() != 2:
        await asyncio.Event().wait()


@pytest.mark.asyncio
async def test_explored_after_a_deadlock(connection):
    pass


@pytest.mark.asyncio
async def test_explored_with_a_lost_error():
    asyncio.get_running_loop().create_future().set_exception(KeyError())


@pytest.mark.asyncio
async def test_broken():
    raise KeyError


def test_not_async():
    pass


def test_plain_own_loop():
    asyncio.run(asyncio.sleep(0))


@pytest.fixture
def frozen():
    with time_machine.travel(0, tick=False):
        yield


@pytest.mark.asyncio
async def test_plain_frozen(frozen):
    assert time.time() == 0


@pytest.mark.asyncio
async def test_plain_patched(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", lambda: 5)


@pytest.mark.asyncio
async def test_plain_real_clock():
    start = monotonic()
    await asyncio.sleep(0.2)
    assert monotonic() - start > 0.19


RUNS = []


@pytest.mark.asyncio
async def test_plain_once():
    RUNS.append(1)
    assert RUNS == [1]


@pytest.mark.asyncio
@hypothesis.settings(database=None)
@hypothesis.given(hypothesis.strategies.none())
async def test_plain_hypothesis(value):
    pass


@pytest.mark.no_explore
@pytest.mark.asyncio
async def test_plain_opted_out():
    assert await lose_an_update() == 2


@pytest.mark.explore
async def test_marked_frozen(frozen):
    pass


@pytest.mark.timeout(1.5)
@pytest.mark.anyio
async def test_explored_within_its_timeout_each_time(slow):
    await anyio.sleep(3600)


@pytest.fixture
def slow():
    time.sleep(0.2)
