"""Shortages, stopped loops, closing and forks: nothing hangs, and state stays exact."""

import asyncio
import threading

import anyio
import numpy as np
import pytest

import timelane as tl
from helpers.accounts import bookkeeping_module, total_of
from helpers.shortages import no_mappings, no_threads
from helpers.systems import NEW_LOOPS, RUNS
from helpers.waiting import at_rest, closed_fence, outcome, run_script, turns
from timelane.queues.device import HOST_LANES

pytestmark = pytest.mark.anyio
LARGE = np.ones(300_000, np.float32)
on_asyncio = pytest.mark.parametrize("new_loop", NEW_LOOPS.values(), ids=NEW_LOOPS)


@pytest.mark.parametrize("shortage", [no_threads, no_mappings])
async def test_a_shortage_fails_the_work_that_needed_more_and_no_other(any_device, shortage):
    module, queue, total = bookkeeping_module(any_device), any_device.queue(), 0
    starts = [
        lambda: module.invoke(1, 1, LARGE, function="heavy"),
        lambda: module.invoke(1, 1, function="hosted"),
        lambda: module.invoke(1, 1, function="loop"),
    ]
    with shortage():
        for start in starts:
            result = await outcome(start())
            assert isinstance(result, tl.Overloaded | tl.OutOfMemory | np.ndarray | tuple)
            total += not isinstance(result, Exception)
        result = await outcome(queue.call(int))
        assert result == 0 or isinstance(result, tl.Overloaded)
    for start in starts:
        await start()
    assert total_of(await module.invoke(function="read")) == total + 3
    await at_rest(any_device)
    assert any_device.stats().live_bytes == 0 and await queue.call(int) == 0


def test_timeouts_work_again_after_their_thread_was_refused():
    source = """
        import threading, timelane as tl
        module, never = tl.compile(abs, tl.Spec(()), device=tl.Device("reference")), tl.Semaphore()

        def refuse(thread):
            raise RuntimeError("can't start new thread")

        start, threading.Thread.start = threading.Thread.start, refuse
        for _ in range(2):
            try:
                module(1, wait=never.at(1), timeout=0.01)
            except Exception as error:
                print(type(error).__name__)
            threading.Thread.start = start
    """
    assert run_script(source).split() == ["Overloaded", "TimeoutError"]


def test_host_calls_that_fill_their_lanes_do_not_hold_up_a_loop(cpu, gate):
    module = bookkeeping_module(cpu)
    for _ in range(HOST_LANES):
        cpu.queue().call(gate)
    gate.entered(HOST_LANES).wait_blocking()
    assert module(0, 100, function="loop") == 100


@on_asyncio
@pytest.mark.parametrize("function", ["one", "loop"])
def test_a_stopped_loop_strands_no_state(any_device, new_loop, function):
    module, loop, returned = bookkeeping_module(any_device), new_loop(), []

    async def background():
        while True:
            returned.append(await module.invoke(0, 40, function=function))

    task = loop.create_task(background())
    for count in (1, 2, 5):
        loop.run_until_complete(turns(count))
        assert total_of(module(function="read")) % 40 == 0
    task.cancel()
    loop.run_until_complete(asyncio.wait([task]))
    loop.close()
    assert task.cancelled() and total_of(module(function="read")) == 40 * len(returned)


@on_asyncio
def test_a_closed_loop_fails_the_call_whose_host_call_it_was_running(any_device, new_loop):
    loop, started = new_loop(), asyncio.Event()

    async def forever(value):
        started.set()
        await asyncio.Event().wait()

    async def main():
        pending = module.submit(0, 1, function="hosted")
        await started.wait()
        return pending

    module = bookkeeping_module(any_device, host=forever)
    loop.set_exception_handler(lambda *_: None)
    pending = loop.run_until_complete(main())
    loop.close()
    assert total_of(module(function="read")) == 0
    with pytest.raises(tl.Cancelled, match="event loop"):
        pending.result()


async def test_a_host_call_that_cannot_be_stopped_does_not_hold_the_state(cpu, gate):
    module = bookkeeping_module(cpu, host=gate)
    with module.submit(0, 5, function="hosted"):
        await gate.entered()
    assert await module.invoke(0, 1, function="one") == 1


@pytest.mark.parametrize("waits_for", ["work", "semaphore"])
@pytest.mark.parametrize("is_async", [False, True])
async def test_closing_ends_a_host_call_that_waits_for_blocked_work(
    make_device, async_kind, waits_for, is_async
):
    if async_kind == "sim" and not is_async:
        pytest.skip("the simulator runs a plain host call on the thread that would close it")
    never, ended = closed_fence(), closed_fence()

    def fence():
        return never if waits_for == "semaphore" else queue.call(int, wait=never).fence

    def blocks():
        try:
            fence().wait_blocking()
        finally:
            ended.signal()

    async def awaits():
        try:
            await fence()
        finally:
            ended.signal()

    async with make_device(async_kind) as device:
        queue = device.queue()
        pending = queue.call(awaits if is_async else blocks)
    assert isinstance(await outcome(pending), tl.Cancelled)
    await ended


async def test_closing_waits_for_a_host_call_that_waits_for_running_work(make_device, gate):
    async with make_device() as device:
        queue = device.queue()
        pending = queue.call(lambda: queue.call(gate, 7).result())
        await gate.entered()
        threading.Timer(0.01, gate.open).start()
    assert pending.result(0) == 7


async def test_a_cancellation_that_comes_too_late_strikes_at_the_next_wait(any_device):
    module, start, seen = bookkeeping_module(any_device), closed_fence(), []

    async def call():
        await module.invoke(0, 1, function="one", wait=start)
        seen.append("returned")
        await anyio.sleep_forever()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call)
        await anyio.wait_all_tasks_blocked()
        start.signal()
        assert module(0, 1, function="one") == 2, "another call has seen it"
        tasks.cancel_scope.cancel()
    assert seen == ["returned"]


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_asyncio_can_stop_tasks_that_contend_for_state(cpu, run):
    module, returned = bookkeeping_module(cpu), []

    async def client():
        while True:
            returned.append(await module.invoke(0, 1, function="one"))

    async def timed():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.002):
                await client()
        async with asyncio.timeout(0):
            try:
                returned.append(await module.invoke(0, 1, function="one"))
            except asyncio.CancelledError:
                pytest.fail("the others have seen it")
        await turns()
        return asyncio.current_task().cancelling()

    async def main():
        tasks = [asyncio.create_task(client()) for _ in range(3)]
        assert await timed() == 0
        for task in tasks:
            task.cancel("enough")
        return await asyncio.gather(*tasks, return_exceptions=True)

    assert [type(end) for end in run(main())] == [asyncio.CancelledError] * 3
    assert total_of(module(function="read")) == len(returned)


@pytest.mark.posix
def test_a_fork_during_stateful_calls_gives_the_last_committed_state():
    source = f"""
        import os, signal, sys, threading, warnings, numpy as np
        sys.path.append({__file__.partition("runtime")[0]!r})
        from helpers.accounts import bookkeeping_module, total_of
        warnings.simplefilter("ignore", DeprecationWarning)
        module = bookkeeping_module(None, width=4096)
        stop, x = threading.Event(), np.ones(300_000, "f4")

        def work():
            while not stop.is_set():
                module(1, 40, function="loop")
                module(2, 40, x, function="heavy")
                module(3, 40, function="one")

        thread = threading.Thread(target=work)
        thread.start()
        statuses = set()
        for _ in range(40):
            if not (child := os.fork()):
                signal.alarm(60)
                before = total_of(module(function="read"))
                os._exit(before % 40 or int(module(0, 1, x, function="heavy")[0]) != before + 1)
            statuses.add(os.waitpid(child, 0)[1])
        stop.set()
        thread.join()
        print(statuses)
    """
    assert run_script(source) == "{0}"


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_a_timeout_names_the_users_line_or_else_the_task(cpu, run):
    module = bookkeeping_module(cpu)

    def blocked():
        return module.invoke(0, 1, function="one", wait=closed_fence(), timeout=0.01)

    async def main():
        named = asyncio.create_task(blocked(), name="scorer")
        return await outcome(blocked()), await outcome(named)

    direct, in_task = map(str, run(main()))
    assert "waiting.py" in direct and "task 'scorer'" in in_task and "asyncio" not in in_task


def test_a_first_call_imports_none_of_numpy():
    """A child that is forked during an import waits forever for that import's lock."""
    source = """
        import sys, timelane as tl
        module = tl.compile(lambda x: x + 1, tl.Spec(2))
        before = set(sys.modules)
        module([1.0, 2.0])
        print(sorted(name for name in set(sys.modules) - before if name.startswith("numpy")))
    """
    assert run_script(source) == "[]"
