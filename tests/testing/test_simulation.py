"""The simulated device, and the search over its schedules."""

import re
import runpy
from pathlib import Path

import anyio
import numpy as np
import pytest

import timelane as tl
from helpers.waiting import closed_fence, outcome, recorded
from timelane.testing import Deadlock, InjectedFailure, Race, SimDevice, explore

ON_EVERY_LOOP = pytest.mark.anyio
VECTOR = tl.Spec(("n",), "float32")


async def schedule(device):
    """The order in which several tasks' calls, commands and async host calls take effect."""
    queue, order = device.queue(), []
    module = tl.compile(lambda x: (x + 1).sum() * x, VECTOR)

    async def note(name):
        order.append((name, "async"))

    async def client(name):
        await queue.call(order.append, (name, "call"))
        await module.invoke(np.ones(3, np.float32))
        await queue.call(note, name)
        await queue.execute(recorded(("dispatch", lambda _: order.append((name, device.now)))))

    async with anyio.create_task_group() as tasks:
        for name in "abcd":
            tasks.start_soon(client, name)
    assert device.stats().submissions == 16, "the device is the default one"
    return tuple(order)


@ON_EVERY_LOOP
async def test_a_seed_replays_exactly_and_seeds_differ():
    orders = []

    async def test(device):
        orders.append(await schedule(device))

    await explore(test, seeds=[*range(8), *range(8)], patience=100)
    assert orders[:8] == orders[8:] and len(set(orders)) == 8


@pytest.mark.parametrize(
    ("cost", "lanes", "end"), [(2, 1, 12), (2, 4, 4), ({"call": 5}, 4, 10), (len, 6, 8)]
)
def test_the_virtual_clock_follows_costs_and_lanes(cost, lanes, end):
    with SimDevice(lanes=lanes, cost=cost) as device:
        tl.Fence.join([device.queue().call(int) for _ in range(6)]).wait_blocking()
        assert device.now == end


def test_injected_failures_follow_the_seed():
    def failed(seed, rate):
        with SimDevice(seed, failure_rate=rate) as device:
            calls = [device.queue().call(int) for _ in range(100)]
        return [isinstance(call.operation.error, InjectedFailure) for call in calls]

    assert failed(1, 0.3) == failed(1, 0.3) != failed(2, 0.3)
    assert 15 < sum(failed(1, 0.3)) < 45 and not any(failed(1, 0)) and all(failed(1, 1))


@ON_EVERY_LOOP
async def test_injected_failures_leave_state_and_memory_sound():
    async def test(device):
        table = tl.State(np.zeros((4, 2), np.int64))

        def bump(row):
            rows = table.get()
            rows[row] = rows[row] + 1
            table.set(rows)
            return table.get().sum()

        module, total = tl.compile(bump, tl.Spec((), "int64")), 0
        for call in [module.submit(step % 4) for step in range(12)]:
            if not isinstance(result := await outcome(call), InjectedFailure):
                assert result == (total := total + 2)
        await module.close()
        assert device.stats().live_bytes == 0

    await explore(test, seeds=10, failure_rate=0.15, patience=100)


def write(queue, target, **order):
    return queue.execute(recorded(("fill", target, 1)), **order)


def read(queue, source, **order):
    return queue.call(lambda: source.readonly().numpy().sum(), **order)


async def through_a_semaphore(queue, buffer):
    done = closed_fence()
    last = read(queue, buffer, wait=done)
    write(queue, buffer, signal=done)
    await last


async def through_the_host(queue, buffer):
    await write(queue, buffer)
    await read(queue, buffer)


async def through_a_signal_of_the_host(queue, buffer):
    go = closed_fence()
    last = read(queue, buffer, wait=go)
    await write(queue, buffer)
    go.signal()
    await last


async def through_a_module(queue, buffer):
    call = tl.compile(lambda x: -x, VECTOR).submit([1.0], wait=write(queue, buffer))
    await read(queue, buffer, wait=call)


async def from_inside_a_host_call(queue, buffer):
    go = closed_fence()

    def produce():
        buffer.numpy()[:] = 1
        go.signal()
        return read(queue, buffer)

    signalled = read(queue, buffer, wait=go)
    await tl.Fence.join(signalled, await queue.call(produce))


async def apart(queue, buffer):
    await tl.Fence.join(write(queue, buffer[:8]), write(queue, buffer[8:]))


async def only_reading(queue, buffer):
    await tl.Fence.join(read(queue, buffer), read(queue, buffer))


async def two_writes(queue, buffer):
    await tl.Fence.join(write(queue, buffer[:9]), write(queue, buffer[8:]))


async def a_read_and_a_write(queue, buffer):
    await tl.Fence.join(read(queue, buffer), write(queue, buffer))


async def without_a_barrier(queue, buffer):
    await queue.execute(recorded(("fill", buffer[:8], 1), ("copy", buffer[:8], buffer[8:])))


async def an_early_dealloca(queue, buffer):
    await tl.Fence.join(write(queue, buffer), queue.dealloca(buffer, wait=queue.call(int)))


async def an_unrelated_signal_of_the_host(queue, buffer):
    go = closed_fence()
    last = read(queue, buffer, wait=[go, queue.call(int)])
    go.signal()
    await tl.Fence.join(write(queue, buffer), last)


def with_buffer(body):
    async def test(device):
        buffer, ready = device.queue().alloca(16)
        await ready
        await body(device.queue(), buffer)

    return test


ORDERED = [through_a_semaphore, through_the_host, through_a_signal_of_the_host, through_a_module]
RACY = [two_writes, a_read_and_a_write, without_a_barrier, an_unrelated_signal_of_the_host]


@ON_EVERY_LOOP
@pytest.mark.parametrize("body", [*ORDERED, from_inside_a_host_call, apart, only_reading])
async def test_ordered_accesses_are_no_race(body):
    await explore(with_buffer(body), seeds=8, patience=100)


@ON_EVERY_LOOP
@pytest.mark.parametrize("body", RACY)
async def test_a_race_is_reported_under_every_seed(body):
    for seed in range(12):
        with pytest.raises(
            AssertionError,
            match=rf"seeds=\[{seed}\].*Race.*{re.escape(__file__)}.*{re.escape(__file__)}",
        ):
            await explore(with_buffer(body), seeds=[seed], patience=100)


@ON_EVERY_LOOP
async def test_a_dealloca_that_does_not_wait_for_a_use_is_reported():
    for seed in range(12):
        with pytest.raises(AssertionError, match=r"dealloca"):
            await explore(with_buffer(an_early_dealloca), seeds=[seed], patience=100)


@ON_EVERY_LOOP
async def test_a_race_is_reported_even_if_the_test_swallows_it():
    with pytest.raises(AssertionError, match="no fence between") as raised:
        await explore(lambda device: outcome(with_buffer(two_writes)(device)), patience=100)
    assert isinstance(raised.value.__cause__, Race)


@ON_EVERY_LOOP
async def test_a_deadlock_is_explained():
    async def cycle(device):
        a, b = closed_fence("a"), closed_fence("b")
        device.queue().call(min, wait=a, signal=b)
        await device.queue().call(max, wait=b, signal=a)

    async def forgotten(device):
        await closed_fence("forgotten")

    with pytest.raises(AssertionError, match=r"(?s)seed 0.*Deadlock.*cycle:.*call min"):
        await explore(cycle, patience=0.02)
    with pytest.raises(
        AssertionError, match=rf"(?s)Deadlock.*was waiting at {re.escape(__file__)}"
    ):
        await explore(forgotten, patience=0.02)


def test_a_blocking_wait_in_a_deadlock_raises():
    with SimDevice(patience=0.02) as device, pytest.raises(Deadlock, match="nobody is due"):
        device.queue().call(int, wait=closed_fence()).result()
    assert len(device.problems) == 1


@ON_EVERY_LOOP
async def test_the_failing_seed_is_named_with_the_tests_own_error():
    async def test(device):
        if device.seed == 3:
            pytest.fail("three")

    with pytest.raises(AssertionError, match=r"seeds=\[3\].*three"):
        await explore(test)
    with pytest.raises(tl.InputError):
        await explore(test, seeds=0)


@pytest.mark.asyncio
async def test_it_works_under_pytest_asyncio():
    with pytest.raises(AssertionError, match="Race"):
        await explore(with_buffer(two_writes), patience=100)


def test_the_example_finds_shrinks_replays_and_mends_a_race(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["stress_test.py"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/stress_test.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "is stale" in printed and "to 1 switch" in printed
    assert "gives the same report" in printed and "all 100 seeds pass" in printed
