"""Virtual time, and what happens where it meets the real world."""

import asyncio
import contextlib
import multiprocessing
import queue
import re
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from time import time as imported_wall_clock

import anyio
import numpy as np
import pytest
from anyio.abc import SocketAttribute

import timelane as tl
from helpers.exploring import ON_ASYNCIO, outcomes, report_of
from helpers.known_bugs import together
from helpers.waiting import closed_fence
from timelane.testing import explore

pytestmark = pytest.mark.anyio
X = np.ones(2, "float32")
real_sleep, real_clock = time.sleep, time.monotonic


async def test_all_clocks_share_the_virtual_time():
    async def test(device):
        clocks = anyio.current_time, time.monotonic, time.time, time.perf_counter
        clocks += imported_wall_clock, lambda: datetime.now(UTC).timestamp()
        starts = [clock() for clock in clocks]
        await anyio.sleep(3600)
        with anyio.move_on_after(60):
            await anyio.sleep_forever()
        with pytest.raises(TimeoutError):
            await closed_fence().wait(timeout=60)
        with pytest.raises(TimeoutError):
            closed_fence().wait_blocking(timeout=60)
        with pytest.raises(TimeoutError):
            await tl.compile(np.negative, X).invoke(X, wait=closed_fence(), timeout=60)
        await anyio.to_thread.run_sync(time.sleep, 60)
        time.sleep(60)
        await device.queue().call(int)
        assert device.now == 3600 + 6 * 60 + 40
        passed = [clock() - start for clock, start in zip(clocks, starts, strict=True)]
        assert passed == pytest.approx([4000] * 6, abs=1e-3)

    start, sleep = anyio.current_time(), time.sleep
    with anyio.fail_after(100):
        await explore(test, seeds=3, cost={"call": 40})
    assert anyio.current_time() - start < 100 and time.sleep is sleep


async def test_a_report_names_a_real_clock_that_the_test_read():
    async def test(clock):
        start = clock()
        await anyio.sleep(60)
        assert clock() - start > 100

    report = await report_of(lambda: test(real_clock))
    assert re.search(r"read a real clock.*: time.monotonic at .*test_time.py:\d+", report)
    assert "real clock" not in await report_of(lambda: test(time.monotonic))


async def test_the_date_is_real_for_other_tasks_and_afterwards():
    async def test():
        await anyio.sleep(86_400)
        return datetime.now(UTC)

    async def bystander():
        while True:
            dates.append(datetime.now(UTC))
            await anyio.sleep(0)

    start, dates = datetime.now(UTC), []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(bystander)
        (inside,) = await outcomes(test, 1)
        tasks.cancel_scope.cancel()
    assert (inside - start).days == 1
    assert {(each - start).days for each in (*dates, datetime.now(UTC))} == {0}


async def test_a_sleep_never_falls_short():
    async def test():
        for seconds in (0.1, 0.3, 1e-4, 1 / 3):
            start = anyio.current_time()
            await anyio.sleep(seconds)
            assert seconds <= anyio.current_time() - start < seconds + 1e-8

    await outcomes(test, 2)


async def test_work_outlasts_a_timer_only_on_demand():
    async def test():
        with anyio.move_on_after(1e-4) as scope:
            await tl.compile(np.negative, X).invoke(X)
            await anyio.to_thread.run_sync(int, abandon_on_cancel=True)
        return scope.cancelled_caught

    assert set(await outcomes(test, 5)) == {False}
    assert set(await outcomes(test, 5, delay_rate=1)) == {True}
    assert set(await outcomes(test, 10, delay_rate=0.3)) == {False, True}


async def test_a_task_that_spins_starves_neither_a_timer_nor_work():
    async def test(device):
        done = []

        async def spin():
            while not done:
                await anyio.sleep(0)

        async def work():
            await device.queue().call(int)
            await anyio.sleep(0.001)
            done.append(True)

        await together(spin, work)

    await explore(test, seeds=3)


async def test_threads_and_tasks_wait_for_each_other():
    async def test(device):
        asked, answers = threading.Event(), []

        def ask():
            asked.wait()
            answers.append(anyio.from_thread.run(anyio.sleep, 3600))
            device.queue().call(answers.append, "call").result()

        async def allow():
            await anyio.sleep(3600)
            asked.set()

        await together(lambda: anyio.to_thread.run_sync(ask), allow)
        assert answers == [None, "call"] and device.now == pytest.approx(7200)

    await explore(test, seeds=3)


async def test_a_task_may_block_on_a_thread_that_needs_the_device():
    async def test(device):
        results = []
        thread = threading.Thread(target=lambda: results.append(device.queue().call(int).result()))
        thread.start()
        thread.join()
        assert results == [0]

    await explore(test, seeds=2)


@ON_ASYNCIO
async def test_an_executor_may_be_shut_down_while_its_calls_wait_for_a_turn(anyio_backend):
    async def test():
        with ThreadPoolExecutor(1) as pool:
            calls = [asyncio.get_running_loop().run_in_executor(pool, abs, -n) for n in range(3)]
        return await asyncio.gather(*calls)

    assert await outcomes(test, 2) == [[0, 1, 2]] * 2


async def wait_for_a_real_thread(start):
    done = tl.Semaphore()
    start(lambda: (real_sleep(0.02), done.signal(1)))
    with anyio.fail_after(60):
        await done.wait(1)


async def test_a_real_thread_is_waited_for_and_named():
    async def test():
        await wait_for_a_real_thread(lambda work: threading.Thread(None, work, "feeder").start())

    async def failing():
        await test()
        raise ValueError

    await outcomes(test, 2, patience=30)
    assert "unrepeatable, as it depended on the real thread 'feeder'" in await report_of(failing)


@pytest.mark.parametrize("inbox", [queue.Queue, queue.SimpleQueue])
async def test_a_thread_of_a_fixture_is_waited_for(inbox):
    jobs = inbox()
    thread = threading.Thread(target=lambda: [job() for job in iter(jobs.get, None)])
    thread.start()
    try:
        await outcomes(lambda: wait_for_a_real_thread(jobs.put), 3, patience=30)
    finally:
        jobs.put(None)
        thread.join()


async def test_a_real_device_is_waited_for(cpu):
    async def test():
        with anyio.fail_after(60):
            await cpu.queue().call(real_sleep, 0.01)

    await outcomes(test, 2, patience=30)


async def test_a_process_is_waited_for():
    async def test():
        with anyio.fail_after(60):
            return (await anyio.run_process([sys.executable, "-SIc", "print(7)"])).stdout

    assert await outcomes(test, 2, patience=30) == [b"7\n"] * 2


def nap():
    start = real_clock()
    time.sleep(0.01)
    return real_clock() - start


@ON_ASYNCIO
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.posix
async def test_a_process_that_a_seed_forks_really_sleeps(anyio_backend):
    async def test():
        ours, theirs = multiprocessing.Pipe()
        child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(nap()))
        child.start()
        child.join()
        return ours.recv() >= 0.01

    assert await outcomes(test, 1) == [True]


async def echo(stream):
    async with stream:
        with contextlib.suppress(anyio.EndOfStream):
            request = await stream.receive()
            await anyio.sleep(0.01)
            await stream.send(request)


@contextlib.asynccontextmanager
async def echo_server():
    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    async with listener, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, echo)
        yield listener.extra(SocketAttribute.local_port)
        tasks.cancel_scope.cancel()


async def ask(port):
    with anyio.fail_after(60):
        async with await anyio.connect_tcp("127.0.0.1", port) as stream:
            await stream.send(b"hello")
            return await stream.receive()


async def test_sockets_work_and_an_hour_still_passes():
    async def test():
        async with echo_server() as port:
            await anyio.sleep(3600)
            return await ask(port)

    assert await outcomes(test, 3) == [b"hello"] * 3


async def test_a_server_of_a_fixture_keeps_real_time():
    async with echo_server() as port:
        assert await outcomes(lambda: ask(port), 3, patience=30) == [b"hello"] * 3
        assert await ask(port) == b"hello"


@ON_ASYNCIO
async def test_a_reader_is_removed_before_the_next_poll(anyio_backend):
    async def test():
        loop = asyncio.get_running_loop()
        ours, theirs = socket.socketpair()
        with ours, theirs:
            loop.add_reader(ours, (readable := loop.create_future()).set_result, None)
            readable.add_done_callback(lambda _: loop.remove_reader(ours))
            theirs.send(b"!")
            await readable

    await outcomes(test, 5)


async def test_a_task_of_a_fixture_joins_in_when_it_is_woken():
    send, receive = anyio.create_memory_object_stream(1)

    async def serve():
        async for reply in receive:
            await anyio.sleep(3600)
            reply.set()

    async def test(device):
        await send.send(reply := anyio.Event())
        await reply.wait()
        assert device.now == 3600

    with receive:
        async with anyio.create_task_group() as tasks, send:
            tasks.start_soon(serve)
            await anyio.wait_all_tasks_blocked()
            await explore(test, seeds=3)


async def test_a_task_that_polls_in_real_time_is_waited_for():
    requests = []

    async def poll():
        while True:
            await anyio.sleep(0.01)
            while requests:
                requests.pop().set()

    async def test():
        requests.append(reply := anyio.Event())
        with anyio.fail_after(60):
            await reply.wait()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(poll)
        await outcomes(test, 3, patience=30)
        await test()
        tasks.cancel_scope.cancel()


async def test_a_sleep_that_the_test_set_off_outside_goes_on_in_real_time():
    asked, woke = anyio.Event(), anyio.Event()

    async def bystander():
        await asked.wait()
        await anyio.sleep(0.02)
        woke.set()

    async def test():
        asked.set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(bystander)
        await anyio.wait_all_tasks_blocked()
        await outcomes(test, 1)
    assert woke.is_set()
