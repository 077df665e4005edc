import asyncio
import threading

import anyio
import pytest

import timelane as tl
from helpers.systems import RUNS
from helpers.waiting import at_rest, closed_fence, outcome, recorded, turns, until, watchers

pytestmark = pytest.mark.anyio
on_asyncio = pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)


async def test_cancelled_work_never_runs(async_device):
    queue, start, done, ran = async_device.queue(), closed_fence(), closed_fence(), []
    pending = queue.call(ran.append, 1, wait=start, signal=done)
    follower = queue.call(ran.append, 2, wait=pending)
    assert pending.cancel() and not pending.cancel()
    assert isinstance(await outcome(pending), tl.Cancelled)
    for waitable in (done, follower):
        assert isinstance((await outcome(waitable)).__cause__, tl.Cancelled)
    assert not watchers(start)
    start.signal()
    await at_rest(async_device)
    assert not ran


async def test_leaving_a_with_block_cancels_only_unfinished_work(async_device):
    queue = async_device.queue()
    with queue.call(int, wait=closed_fence()) as unfinished, queue.call(int, "1") as finished:
        await finished
    assert isinstance(await outcome(unfinished), tl.Cancelled)
    assert await finished == 1


async def test_cancelling_a_wait_leaves_the_work_alone(async_device):
    start = closed_fence()
    pending = async_device.queue().call(int, "1", wait=start)
    with anyio.move_on_after(0.001) as scope:
        await pending
    assert scope.cancelled_caught and not pending.operation.watchers
    with pytest.raises(TimeoutError):
        pending.result(timeout=0.001)
    start.signal()
    assert await pending == 1


async def test_cancelling_releases_the_caller_of_a_running_host_call(cpu, gate):
    pending = cpu.queue().call(gate)
    await gate.entered()
    pending.cancel()
    assert isinstance(await outcome(pending), tl.Cancelled)
    assert cpu.stats().pending == 0


async def test_cancelling_an_async_host_call_cancels_its_task(async_device):
    started, unwound = closed_fence(), closed_fence()

    async def work():
        started.signal()
        try:
            await anyio.sleep_forever()
        finally:
            unwound.signal()

    pending = async_device.queue().call(work)
    await started
    pending.cancel()
    await unwound
    await at_rest(async_device)


async def test_running_work_stops_at_its_next_workgroup_and_only_then_frees(make_device, gate):
    device = make_device(lanes=1)
    queue, commands = device.queue(), tl.CommandBuffer()
    buffer, ready = queue.alloca(64)
    commands.dispatch(gate, buffer, workgroups=(100,))
    running = queue.execute(commands.end(), wait=ready)
    freed = queue.dealloca(buffer, wait=running)
    await gate.entered()
    running.fail(tl.Cancelled("no longer wanted"))
    assert isinstance((await outcome(freed)).__cause__, tl.Cancelled)
    assert device.stats().live_bytes == 64
    gate.open()
    await at_rest(device)
    assert (gate.count, device.stats().live_bytes) == (1, 0)


async def test_a_wake_up_that_meets_a_cancellation_resumes_the_task_once():
    for order in ("signal first", "cancel first"):
        fence, ends = closed_fence(), []

        async def wait(fence=fence, ends=ends):
            try:
                await fence
                await anyio.sleep_forever()
            finally:
                ends.append(1)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(wait)
            await turns(3)
            steps = [fence.signal, tasks.cancel_scope.cancel]
            for step in steps if order == "signal first" else reversed(steps):
                step()
        await turns(3)
        assert ends == [1]


async def test_a_shielded_wait_outlasts_its_scope(cpu):
    with anyio.CancelScope() as outer:
        outer.cancel()
        with anyio.CancelScope(shield=True):
            assert await cpu.queue().call(int, "1") == 1
        await closed_fence()
    assert outer.cancelled_caught


@on_asyncio
def test_asyncio_can_cancel_time_out_and_gather_waits(run, cpu):
    async def main():
        fence, queue = closed_fence(), cpu.queue()
        task = asyncio.ensure_future(fence)
        await turns(2)
        assert "wait_for" in repr(task)
        task.cancel("enough")
        task.cancel()
        with pytest.raises(asyncio.CancelledError, match="enough"):
            await task
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.001):
                await fence
        assert asyncio.current_task().cancelling() == 0
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(queue.call(int, wait=fence), 0.001)
        assert await asyncio.gather(queue.call(int, "1"), tl.Fence()) == [1, None]
        asyncio.current_task().cancel()
        with pytest.raises(asyncio.CancelledError):
            await fence

    run(main())


@on_asyncio
def test_a_loop_that_ends_cancels_its_async_host_calls(run, cpu):
    start = closed_fence()

    async def main():
        queue = cpu.queue()
        running = queue.call(asyncio.sleep, 100)
        await turns()
        return running, queue.call(asyncio.sleep, 0, wait=start)

    calls = run(main())
    start.signal()
    for pending in calls:
        with pytest.raises(tl.Cancelled):
            pending.result()


async def test_closing_finishes_what_can_run_and_cancels_the_rest(async_kind, make_device):
    ran, done = [], closed_fence()
    async with make_device(async_kind) as device:
        queue, last = device.queue(), None
        for step in range(20):
            last = queue.call(ran.append, step, wait=last)
        slow = queue.call(anyio.sleep, 0, wait=last)
        blocked = queue.call(ran.append, "never", wait=closed_fence(), signal=done)
        buffer, ready = queue.alloca(64)
        queue.dealloca(buffer, wait=[ready, blocked])
    assert ran == list(range(20)) and slow.fence.reached
    assert isinstance(await outcome(blocked), tl.Cancelled)
    assert isinstance(await outcome(done), tl.ExecutionError)
    assert (device.stats().live_bytes, device.stats().idle_bytes) == (0, 0)


def test_a_closed_device_refuses_work(any_device):
    with any_device:
        queue = any_device.queue()
        pending = queue.call(lambda: queue.call(int, "3").result())
    assert pending.result() == 3
    for submit in (lambda: queue.call(int), queue.execute, lambda: queue.alloca(1)):
        with pytest.raises(tl.DeviceClosed):
            submit()
    any_device.close()


async def test_leaving_by_an_exception_cancels_at_once(cpu, gate):
    with pytest.raises(KeyError):
        async with cpu:
            running = cpu.queue().call(gate)
            follower = cpu.queue().execute(recorded(("dispatch", gate)), wait=running)
            await gate.entered()
            raise KeyError
    assert isinstance(await outcome(running), tl.Cancelled)
    assert isinstance(await outcome(follower), tl.ExecutionError)


async def test_cancelling_a_close_cancels_the_work(cpu, gate):
    running = cpu.queue().call(gate)
    with anyio.move_on_after(0.001):
        await cpu.aclose()
    assert isinstance(await outcome(running), tl.Cancelled)


async def test_closing_waits_for_work_that_another_device_feeds(make_device, gate):
    first, second = make_device(), make_device()
    fed = second.queue().call(int, first.queue().call(gate, "7"))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(second.aclose)
        await until(lambda: "draining" in repr(second))
        threading.Thread(target=gate.open).start()
    assert await fed == 7


async def test_a_close_that_would_wait_for_itself_raises(make_device):
    device = make_device()
    assert isinstance(await outcome(device.queue().call(device.close)), tl.Error)
    with pytest.raises(tl.Error, match="async with device"), make_device() as device:
        device.queue().call(anyio.sleep, 0)
