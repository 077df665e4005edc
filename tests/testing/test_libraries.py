"""Other people's libraries run under `explore` with no false report."""

import asyncio
import contextlib
from unittest import mock

import aiojobs
import async_lru
import fastapi
import httpx
import pytest

from helpers.exploring import ON_ASYNCIO, outcomes
from timelane.testing import explore

pytestmark = [pytest.mark.anyio, ON_ASYNCIO]
SEEDS = pytest.mark.parametrize("seeds", [6, pytest.param(1000, marks=pytest.mark.models)])


@SEEDS
async def test_async_lru_loads_once_for_all_callers_until_it_expires(anyio_backend, seeds):
    async def test():
        loads = []

        @async_lru.alru_cache(ttl=60)
        async def double(key):
            await asyncio.sleep(1)
            loads.append(key)
            return 2 * key

        async def client(key):
            await asyncio.sleep(0)
            assert await double(key) == 2 * key

        ends = await asyncio.gather(*map(client, [1, 2, 1, 2, 1]), return_exceptions=True)
        assert all(end is None or isinstance(end, asyncio.CancelledError) for end in ends)
        await asyncio.sleep(2)
        assert len(loads) == len(set(loads))
        await asyncio.sleep(60)
        assert double.cache_info().currsize == 0

    await outcomes(test, seeds)
    await outcomes(test, seeds, cancel_rate=0.2)


@SEEDS
async def test_aiojobs_keeps_to_its_limit_and_closes(anyio_backend, seeds):
    async def test():
        running, done = set(), []

        async def job(number):
            running.add(number)
            assert len(running) <= 2
            try:
                await asyncio.sleep(number % 2)
                done.append(await asyncio.to_thread(int, number))
            finally:
                running.remove(number)

        async with aiojobs.Scheduler(limit=2, pending_limit=2) as scheduler:
            jobs = await asyncio.gather(*(scheduler.spawn(job(number)) for number in range(5)))
            with contextlib.suppress(TimeoutError):
                await (await scheduler.spawn(asyncio.sleep(3600))).wait(timeout=10)
        assert sorted(done) == [*range(5)] and all(each.closed for each in jobs)

    await outcomes(test, seeds)


async def test_a_fastapi_service_answers_in_an_order_that_replays(anyio_backend):
    app, order = fastapi.FastAPI(), []

    @app.get("/{name}")
    def greet(name: str):
        order.append(name)
        return name

    async def test():
        order.clear()
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            replies = await asyncio.gather(*(client.get(f"/{name}") for name in "abc"))
        assert [reply.json() for reply in replies] == [*"abc"]
        return "".join(order)

    orders = await outcomes(test, [*range(5), *range(5)])
    assert orders[:5] == orders[5:] and len(set(orders)) > 1


async def test_a_mock_of_one_of_the_loops_async_methods_can_be_awaited(anyio_backend):
    async def test(device):
        loop = asyncio.get_running_loop()
        with mock.patch.object(loop, "sock_recv", return_value=b"reply"):
            assert await loop.sock_recv(None, 5) == b"reply"

    await explore(test, seeds=2)
