"""How calls share a device: cancellation, priority, timeouts, fairness and swapping a module.

Nothing here reads a clock. Work that must still be running takes many seconds, and is cancelled.
"""

import contextlib
import random

import anyio
import numpy as np
import pytest

import timelane as tl
from helpers.workloads import IDS, SCALES, encoder, heavy, request, workgroups

pytestmark = pytest.mark.anyio

SHORT, MEDIUM, ENDLESS = (np.ones(rows, "float32") for rows in (8, 1000, 100_000))


@pytest.fixture(scope="module")
def one_lane():
    with tl.Device(lanes=1) as device:
        yield device


@pytest.fixture(scope="module")
def compiled(one_lane):
    return [tl.compile(heavy, SCALES, device=one_lane) for _ in range(2)]


@pytest.fixture
def modules(compiled):
    instances = [each.instance() for each in compiled]
    yield instances
    for each in instances:
        each.close().wait_blocking()


@pytest.fixture
def module(modules):
    return modules[0]


@pytest.fixture
def submit():
    """`module.submit`, cancelled at the end of the test."""
    with contextlib.ExitStack() as stack:
        yield lambda module, *inputs, **how: stack.enter_context(module.submit(*inputs, **how))


async def test_cancelling_most_of_a_thousand_calls_harms_no_other(cpu):
    compiled = tl.compile(encoder, IDS, SCALES, device=cpu)
    requests = [request(1 + n % 9, n) for n in range(50)]
    expected = [(await compiled.invoke(*each)).tobytes() for each in requests]
    before, chance = cpu.stats().live_bytes, random.Random(0)
    for doomed in (set(chance.sample(range(1000), 800)), set()):
        module, results = compiled.instance(), {}
        scopes = [anyio.CancelScope() for _ in range(1000)]

        async def call(number, module=module, results=results, scopes=scopes):
            with scopes[number]:
                results[number] = await module.invoke(*requests[number % 50])

        async with anyio.create_task_group() as tasks:
            due = chance.sample(sorted(doomed), len(doomed))
            for number in range(1000):
                tasks.start_soon(call, number)
            while due:
                await anyio.lowlevel.checkpoint()
                for _ in range(min(chance.randrange(60), len(due))):
                    scopes[due.pop()].cancel()
        assert set(range(1000)) - doomed <= set(results)
        assert all(result.tobytes() == expected[n % 50] for n, result in results.items())
        assert any(scope.cancelled_caught for scope in scopes) == bool(doomed)
        await module.close()
        assert (cpu.stats().live_bytes, cpu.stats().pending) == (before, 0)


async def test_calls_cancelled_behind_a_fence_run_no_kernel(module):
    gate = tl.Semaphore()
    with workgroups() as ran:
        calls = [module.submit(SHORT, wait=gate.at(1)) for _ in range(20)]
        assert all(call.cancel() for call in calls)
        gate.signal(1)
        await module.close()
    assert not ran


async def test_calls_cancelled_behind_others_run_no_kernel(modules):
    module, other = modules
    with workgroups() as ran:
        first, *queued = [module.submit(ENDLESS[: 100_000 if n == 0 else 1000]) for n in range(9)]
        await other.invoke(SHORT)
        for call in (*queued, first):
            assert call.cancel()
        await module.close()
    assert len({workgroup.group for workgroup in ran}) in (1, 2)  # The short call, and `first`.


async def test_an_expired_call_does_not_start(module):
    gate = tl.Semaphore()
    with workgroups() as ran:
        with pytest.raises(TimeoutError):
            await module.invoke(SHORT, timeout=0)
        with pytest.raises(TimeoutError):
            await module.invoke(SHORT, wait=gate.at(1), timeout=0.01)
        gate.signal(1)
        await module.close()
    assert not ran


async def test_a_timeout_stops_a_running_call(module, one_lane):
    with workgroups() as whole:
        await module.invoke(MEDIUM)
    with workgroups() as ran:
        with pytest.raises(TimeoutError):
            await module.invoke(ENDLESS, timeout=0.02)
        await module.close()
    assert len(ran) < 10 * len(whole)
    assert one_lane.stats().live_bytes == 0


async def test_an_urgent_call_overtakes_one_that_is_running(module, submit):
    bulk, urgent = submit(module, MEDIUM), submit(module, MEDIUM, priority=1)
    order = []
    async with anyio.create_task_group() as tasks:
        for call in (bulk, urgent):

            async def note(call=call):
                await call
                order.append(call)

            tasks.start_soon(note)
    assert order == [urgent, bulk]
    assert bulk.result().tobytes() == urgent.result().tobytes()


async def test_urgent_work_does_not_starve_the_rest(module, submit):
    urgent = submit(module, ENDLESS, priority=100)
    await module.invoke(SHORT, priority=-100)
    assert not urgent.fence.reached


async def test_a_short_call_does_not_sit_behind_long_ones(module, submit):
    long = [submit(module, ENDLESS[:30_000]) for _ in range(2)]
    await module.invoke(SHORT)
    assert not any(call.fence.reached for call in long)


async def test_a_flooded_module_leaves_room_for_another(modules, submit):
    flood = [submit(modules[0], MEDIUM[:100]) for _ in range(500)]
    await modules[1].invoke(MEDIUM[:100])
    assert sum(call.fence.reached for call in flood) < 250


async def test_a_module_is_swapped_without_dropping_a_call(cpu):
    versions = [tl.compile(encoder, IDS, SCALES, device=cpu)]
    versions.append(tl.compile(lambda ids, scales: -encoder(ids, scales), IDS, SCALES, device=cpu))
    old = await versions[0].invoke(*request(5))
    current, answers, busy = versions[0], [], anyio.Event()

    async def client():
        for _ in range(20):
            asked = current
            answer = await asked.invoke(*request(5))
            assert np.array_equal(answer, old if asked is versions[0] else -old)
            answers.append(versions.index(asked))
            if len(answers) == 50:
                busy.set()

    async with anyio.create_task_group() as tasks:
        for _ in range(16):
            tasks.start_soon(client)
        await busy.wait()
        current = versions[1]
        await versions[0].close()
        with pytest.raises(tl.DeviceClosed):
            await versions[0].invoke(*request(5))
    assert len(answers) == 320
    assert set(answers) == {0, 1}
