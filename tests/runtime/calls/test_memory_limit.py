"""Calls under a memory limit: all that fit alone succeed, and none waits for ever."""

from functools import partial

import anyio
import numpy as np
import pytest

import timelane as tl
from helpers.kinds import REMOTE
from helpers.waiting import at_rest, closed_fence, outcome, until
from helpers.workloads import together

pytestmark = pytest.mark.anyio

VECTOR = tl.Spec(("n",), "float32")
X = np.ones(20_000, np.float32)


def loop(x):
    def body(carry):
        return carry[0] + 1, np.cumsum(carry[1]) * 0 + 1

    return tl.while_loop(lambda carry: carry[0] < 3, body, (np.int64(0), x + 1))[1].sum()


def branches(x):
    y = np.tanh(x)
    return tl.cond(y.sum() > 0, lambda v: np.cumsum(np.cumsum(v) * 0 + 1)[-1], np.sum, y)


def scanned(x):
    rows = x.reshape(-1, 1)[:5]
    return tl.scan(lambda carry, row: (np.cumsum(carry) * 0 + row, None), x * 2, rows)[0].sum()


def hosted(x):
    first, second = (tl.host_call(np.sign, x * k, result=VECTOR) for k in (2, 3))
    return tl.host_call(np.abs, first * second, result=VECTOR).sum()


@pytest.mark.parametrize("function", [loop, branches, scanned, hosted])
async def test_calls_that_each_fit_alone_all_succeed(any_kind, make_device, function):
    scheduled_alike = make_device("gpu" if any_kind == "gpu" else "reference")
    module = tl.compile(function, VECTOR, device=scheduled_alike)
    claim = module.loaded.entry(None).bind([X])[1].plan.claim
    assert claim <= 8 * X.nbytes
    for limit in (claim, claim * 5 // 2):
        device = make_device(any_kind, memory_limit=limit + X.nbytes * (any_kind in REMOTE))
        module = tl.compile(function, VECTOR, device=device)
        assert await together(*[partial(module.invoke, X)] * 8) == [len(X)] * 8
        await at_rest(device)
        assert device.stats().live_bytes == 0


COPIED = {
    "float64": lambda device: X.astype("float64"),
    "strided": lambda device: X.repeat(2)[::2],
    "list": lambda device: X.tolist(),
    "host call": lambda device: device.queue().call(X.copy),
}


@pytest.mark.parametrize("given", COPIED)
async def test_a_copy_of_an_input_is_charged_and_not_made_while_waiting(
    async_kind, make_device, given
):
    device = make_device(async_kind, memory_limit=2 * X.nbytes)
    module, queue = tl.compile(np.sum, VECTOR, device=device), device.queue()
    item, (held, ready) = COPIED[given](device), queue.alloca(X.nbytes + 1)
    await ready
    results = []

    async def call():
        results.append(await module.invoke(item))

    async with anyio.create_task_group() as tasks:
        for _ in range(4):
            tasks.start_soon(call)
        await until(lambda: len(device.device_state.budget.waiting) == 4)
        assert device.stats().live_bytes == X.nbytes + 1 and not results
        queue.dealloca(held)
    assert results == [len(X)] * 4
    assert X.nbytes <= device.stats().peak_bytes <= 2 * X.nbytes


async def test_snapshots_leave_room_for_the_copies_of_a_call_that_is_waiting(make_device):
    device, start = make_device(memory_limit=3 * X.nbytes + 1000), closed_fence()
    module = tl.compile(np.negative, VECTOR, device=device)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(partial(module.invoke, X.astype("float64"), wait=start))
        await until(lambda: device.stats().pending)
        module.submit(X, wait=start)
        with pytest.raises(tl.Overloaded, match="too little"):
            module.submit(X, wait=start)
        start.signal()


async def test_the_arguments_of_a_host_call_are_charged(make_device, gate):
    device = make_device(memory_limit=3 * X.nbytes + 100)
    head = tl.Spec(())
    module = tl.compile(
        lambda x: tl.host_call(lambda v: gate(v)[0], x, result=head), VECTOR, device=device
    )
    async with anyio.create_task_group() as tasks:
        for _ in range(5):
            tasks.start_soon(module.invoke, X)
        await gate.entered(3)
        await until(lambda: len(device.device_state.budget.waiting) == 2)
        assert gate.count == 3
        gate.open()


def calling(inner, is_async):
    async def awaited(value):
        return await inner.invoke(value)

    def outer(x):
        y = np.tanh(x)
        return (y * 0 + tl.host_call(awaited if is_async else inner, y, result=VECTOR)).sum()

    return outer


@pytest.mark.parametrize("is_async", [False, True])
async def test_calls_whose_host_calls_need_memory_never_deadlock(any_kind, make_device, is_async):
    device = make_device(any_kind, memory_limit=int(8.5 * X.nbytes))
    inner = tl.compile(lambda v: np.cumsum(v) * 0 + 1, VECTOR, device=device)
    outer = tl.compile(calling(inner, is_async), VECTOR, device=device)
    first = await together(*[partial(outer.invoke, X)] * 6)
    assert all(isinstance(each, tl.OutOfMemory) or each == len(X) for each in first)
    assert any(not isinstance(each, Exception) for each in first)
    # By now the device knows what such a call needs, its host call included.
    assert await together(*[partial(outer.invoke, X)] * 6) == [len(X)] * 6
    await at_rest(device)
    assert device.stats().live_bytes == 0


async def test_the_youngest_fails_whatever_else_is_running(async_kind, make_device):
    device, arrived = make_device(async_kind, memory_limit=4 * X.nbytes + 100), []
    inner = tl.compile(lambda n: tl.full(X.shape, n), tl.Spec(()), device=device)
    both = closed_fence()

    async def meet_then_call(n):
        arrived.append(None)
        if len(arrived) == 2:
            both.signal()
        await both
        return np.stack([await inner.invoke(n)] * 2)

    result = tl.Spec((2, len(X)))
    outer = tl.compile(
        lambda n: tl.host_call(meet_then_call, n, result=result)[1, 1], tl.Spec(()), device=device
    )
    with device.queue().call(anyio.sleep_forever):
        older, younger = outer.submit(1), outer.submit(2)
        assert isinstance(await outcome(younger), tl.OutOfMemory)
        assert await older == 1
    await at_rest(device)
    assert device.stats().live_bytes == 0


async def test_a_pipeline_charges_its_copies_and_gives_way_to_its_calls(make_device):
    device = make_device(memory_limit=4 * X.nbytes)
    module = tl.compile(lambda x: np.cumsum(np.cumsum(x) * 0 + 1)[-1], VECTOR, device=device)
    async with tl.pipeline([X] * 20, module) as results:
        assert [result async for result in results] == [len(X)] * 20
    async with tl.pipeline([X] * 2, tl.compile(np.max, VECTOR, device=device)):
        await until(lambda: device.stats().live_bytes == 2 * X.nbytes)
    await at_rest(device)
    assert device.stats().live_bytes == 0 and device.stats().peak_bytes <= 4 * X.nbytes
