"""Which orders `explore` picks, and which it keeps."""

import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import numpy as np
import pytest

import timelane as tl
from helpers.exploring import ON_ASYNCIO, ON_TRIO, outcomes
from helpers.known_bugs import after, together

pytestmark = pytest.mark.anyio


async def order_after(wait):
    order = []

    async def note(name):
        await wait()
        order.append(name)

    await together(*(after(0, note, name) for name in "abc"))
    return "".join(order)


@pytest.mark.parametrize(
    "wait",
    [lambda: anyio.sleep(0), lambda: anyio.to_thread.run_sync(int)],
    ids=["checkpoints", "threads"],
)
async def test_the_seed_decides_the_order(wait):
    orders = await outcomes(lambda: order_after(wait), [*range(30), *range(30)])
    assert orders[:30] == orders[30:] and len(set(orders)) == 6


async def test_anyios_threads_keep_to_their_limiter_and_replay():
    async def test():
        limiter, log = anyio.CapacityLimiter(2), []

        def work(name):
            log.append(name)
            assert limiter.borrowed_tokens <= 2
            time.sleep(1)
            anyio.from_thread.run_sync(log.append, name.upper())

        start = anyio.current_time()
        run = partial(anyio.to_thread.run_sync, work, limiter=limiter)
        await together(*(partial(run, name) for name in "abcde"))
        assert anyio.current_time() - start == pytest.approx(3, abs=0.01)
        return "".join(log)

    orders = await outcomes(test, [*range(15), *range(15)])
    assert orders[:15] == orders[15:] and len(set(orders)) > 5


async def test_a_thread_sees_that_its_scope_is_cancelled():
    def poll():
        while True:
            time.sleep(1)
            anyio.from_thread.check_cancelled()

    async def test():
        start = anyio.current_time()
        with anyio.move_on_after(9.5):
            await anyio.to_thread.run_sync(poll)
        return round(anyio.current_time() - start)

    assert await outcomes(test, 3) == [10] * 3


async def test_timers_that_are_apart_keep_their_order():
    async def test():
        order = []

        async def note(delay):
            await anyio.sleep(delay)
            order.append(delay)

        await together(*(after(0, note, delay) for delay in (3e-4, 1e-4, 2e-4)))
        return order

    assert await outcomes(test, 10) == [[1e-4, 2e-4, 3e-4]] * 10


@ON_ASYNCIO
@pytest.mark.parametrize("naps", [[0.3], [0.1, 0.2], [0.1] * 3], ids=str)
async def test_of_timers_that_are_due_together_the_one_set_first_fires_first(anyio_backend, naps):
    async def test():
        loop, order = asyncio.get_running_loop(), []
        for name in "abc":
            loop.call_later(0.3, order.append, name)
            await asyncio.sleep(0)
        for seconds in naps:
            await asyncio.sleep(seconds)
        return "".join(order)

    assert set(await outcomes(test)) == {"abc"}


@ON_TRIO
async def test_on_trio_a_scope_expires_before_a_later_sleep_of_its_length_ends(anyio_backend):
    async def test():
        with anyio.move_on_after(5) as scope:
            await anyio.sleep(0)
            await anyio.sleep(5)
        return scope.cancelled_caught, await order_after(lambda: anyio.sleep(5))

    expiries, orders = zip(*await outcomes(test), strict=True)
    assert all(expiries) and len(set(orders)) > 1, "trio itself shuffles the tasks that timers wake"


async def test_one_task_may_run_far_ahead_of_another():
    async def test():
        order = []

        async def note(name):
            order.append(name)

        await together(after(40, note, "long"), after(1, note, "short"))
        return order[0]

    assert "long" in await outcomes(test, 20)


async def test_cancelled_tasks_end_in_an_order_that_replays():
    async def test():
        order = []

        async def wait(name):
            try:
                with anyio.CancelScope():
                    await anyio.sleep_forever()
            finally:
                order.append(name)

        async with anyio.create_task_group() as tasks:
            for name in range(6):
                tasks.start_soon(wait, name)
            await anyio.sleep(1)
            tasks.cancel_scope.cancel()
        return tuple(order)

    orders = await outcomes(test, [*range(8), *range(8)])
    assert orders[:8] == orders[8:] and len(set(orders)) > 1


async def test_random_numbers_follow_the_seed_and_are_restored():
    async def test():
        return random.random(), np.random.rand()

    before = random.getstate()
    first, second, again = await outcomes(test, [1, 2, 1])
    assert first == again != second and random.getstate() == before


async def test_a_pipeline_replays():
    module = tl.compile(lambda x: x * 2, tl.Spec(("n",)), device=tl.Device("reference"))

    async def test():
        stages = tl.stage(lambda i: np.full(2, i, "float32"), workers=2), module
        async with tl.pipeline(range(6), *stages, ordered=False) as results:
            return tuple([int(each[0]) async for each in results])

    orders = await outcomes(test, [*range(8), *range(8)])
    assert orders[:8] == orders[8:] and len(set(orders)) > 1


@ON_ASYNCIO
async def test_asyncio_keeps_its_first_in_first_out_order(anyio_backend):
    async def test():
        loop, order = asyncio.get_running_loop(), []
        event, semaphore = asyncio.Event(), asyncio.Semaphore(2)

        async def client(name):
            order.append(f"start {name}")
            await event.wait()
            order.append(f"wake {name}")
            async with semaphore:
                order.append(f"enter {name}")
                await asyncio.sleep(0)

        loop.call_soon(order.append, "first")
        tasks = [asyncio.create_task(client(name)) for name in range(4)]
        loop.call_soon(order.append, "second")
        await asyncio.sleep(0)
        order.append("started")
        event.set()
        await asyncio.sleep(0)
        order.append("woken")
        tasks[3].add_done_callback(lambda _: order.append("done"))
        await tasks[3]
        return order

    assert await outcomes(test) == [await test()] * 30


@ON_ASYNCIO
async def test_a_task_keeps_step_with_those_that_it_started(anyio_backend):
    async def test():
        counts = [0, 0]

        async def count(index):
            while True:
                counts[index] += 1
                await asyncio.sleep(0)

        tasks = [asyncio.create_task(count(index)) for index in range(2)]
        for _ in range(5):
            await asyncio.sleep(0)
        return len(tasks), *counts

    assert set(await outcomes(test)) == {(2, 5, 5)}


@ON_ASYNCIO
async def test_sets_of_tasks_and_futures_replay(anyio_backend):
    async def test():
        order = []

        async def note(name):
            order.append(name)
            return name

        for each in asyncio.as_completed([note(name) for name in "abcd"]):
            await each
        done, _ = await asyncio.wait([asyncio.create_task(note(name)) for name in "efgh"])
        futures = {asyncio.get_running_loop().create_future(): name for name in "ijkl"}
        return *order, *(each.result() for each in done), *map(futures.get, set(futures))

    orders = await outcomes(test, [*range(8), *range(8)])
    assert orders[:8] == orders[8:] and len(set(orders)) > 4


@ON_ASYNCIO
async def test_an_executor_with_one_thread_keeps_its_order(anyio_backend):
    async def test():
        loop, order = asyncio.get_running_loop(), []

        def note(name):
            time.sleep(1)
            order.append(name)

        with ThreadPoolExecutor(1) as pool:
            calls = [loop.run_in_executor(pool, note, name) for name in range(4)]
            calls.pop(2).cancel()
            await asyncio.gather(*calls)
        return order

    assert await outcomes(test, 5) == [[0, 1, 3]] * 5


@ON_TRIO
async def test_trio_starts_tasks_in_any_order_and_finds_its_lulls(anyio_backend):
    async def test():
        order = []

        async def note(name):
            order.append(name)
            await anyio.sleep(1)
            order.clear()

        async with anyio.create_task_group() as tasks:
            for name in "abc":
                tasks.start_soon(note, name)
            await anyio.wait_all_tasks_blocked()
            return "".join(order)

    orders = set(await outcomes(test))
    assert len(orders) == 6 and {len(order) for order in orders} == {3}
