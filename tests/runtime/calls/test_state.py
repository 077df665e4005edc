"""Calls that share state take effect in order, and wholly or not at all."""

import pickle
import random
from contextlib import suppress

import anyio
import numpy as np
import pytest

import timelane as tl
from helpers.waiting import at_rest, closed_fence, outcome, turns, until

pytestmark = pytest.mark.anyio

NUMBER = tl.Spec((), "int64")


def digits(device, check=None):
    """A module that appends a digit to its state, so that the state tells the order of calls."""
    state = tl.State(np.zeros((), np.int64))

    def push(digit):
        state.set(state.get() * 10 + digit)
        return state.get() if check is None else tl.host_call(check, state.get(), result=NUMBER)

    return tl.compile({"main": (push, [NUMBER]), "read": (state.get, [])}, device=device)


def refuse_nines(value):
    if value % 10 == 9:
        raise KeyError
    return value


async def test_calls_take_effect_in_the_order_of_submission(any_device):
    module, start = digits(any_device), closed_fence()
    calls = [module.submit(1, wait=start), module.submit(2, priority=9), module.submit(3)]
    assert await module.instance().invoke(7) == 7
    start.signal()
    assert await module.invoke(4) == 1234
    assert [await call for call in calls] == [1, 12, 123]


async def test_invocations_take_effect_in_the_order_in_which_they_first_ran(any_device):
    module, order = digits(any_device), []

    async def call(digit):
        order.append(str(digit))
        await module.invoke(digit)

    async with anyio.create_task_group() as tasks:
        for digit in range(1, 10):
            tasks.start_soon(call, digit)
    assert module(function="read") == int("".join(order))


async def test_a_call_that_fails_or_is_cancelled_leaves_the_state_as_it_was(any_device):
    module, start, broken = digits(any_device, refuse_nines), closed_fence(), closed_fence()
    calls = [
        module.submit(1, wait=start),
        module.submit(9),
        module.submit(5),
        module.submit(6, wait=broken),
        module.submit(2),
    ]
    calls[2].cancel()
    broken.fail(ValueError())
    await turns()
    assert not calls[4].fence.reached
    start.signal()
    kinds = [type(await outcome(call)) for call in calls]
    assert kinds == [np.ndarray, KeyError, tl.Cancelled, tl.ExecutionError, np.ndarray]
    assert await calls[4] == 12


async def test_a_cancelled_invoke_either_returns_or_changes_nothing(any_device):
    module, expected = digits(any_device), 0
    for delay in range(18):
        returned = []

        async def call(returned=returned):
            returned.append(await module.invoke(1))

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(call)
            await turns(delay)
            tasks.cancel_scope.cancel()
        expected = expected * 10 + 1 if returned else expected
        assert await module.invoke(function="read") == expected


async def test_a_slice_is_updated_in_place_and_put_back_on_failure(any_kind, make_device):
    device = make_device(any_kind)
    cache = tl.State(np.zeros((1000, 256), np.int64))

    def write(row, value):
        table = cache.get()
        table[row] = value
        cache.set(table)
        return tl.host_call(refuse_nines, cache.get()[row, 0], result=NUMBER)

    functions = {"main": (write, [NUMBER, NUMBER]), "sum": (lambda: cache.get()[:, 7].sum(), [])}
    module = tl.compile(functions, device=device)
    await module.invoke(3, 5)
    for row in (3, 4):
        with pytest.raises(KeyError):
            await module.invoke(row, 9)
    with pytest.raises(tl.InputError, match="out of range"):
        await module.invoke(1000, 1)
    assert await module.invoke(function="sum") == 5
    await at_rest(device)
    assert device.stats().peak_bytes < 16 * 256 * 8 and device.stats().live_bytes == 0


async def test_a_blocking_call_does_not_wait_for_a_task_on_its_own_loop(any_device):
    module = digits(any_device)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(module.invoke, 1)
        await until(lambda: any_device.stats().submissions)
        assert module(2) == 12


async def test_a_pickled_module_has_the_state_so_far_and_goes_its_own_way(any_device):
    module = digits(any_device)
    module.submit(1)
    module.submit(2)
    copy = pickle.loads(pickle.dumps(module))
    assert (await copy.invoke(3), await module.invoke(4)) == (123, 124)


async def test_state_holds_exactly_the_calls_that_returned(device):
    weight, table = np.eye(512, dtype=np.float32), tl.State(np.zeros((4, 512), np.float32))

    def bump(row):
        def lap(count):
            rows = table.get()
            rows[row] = (rows[row][None] @ weight)[0] + 1
            table.set(rows)
            return count + 1

        return tl.while_loop(lambda count: count < 3, lap, row * 0)

    module = tl.compile({"main": (bump, [NUMBER]), "read": (table.get, [])}, device=device)
    expected = np.zeros((4, 512))

    async def client(chance):
        for _ in range(30):
            row, limit = chance.randrange(5), chance.choice([None, chance.random() / 200])
            timeout, deadline = chance.sample([None, limit], 2)
            with anyio.move_on_after(deadline), suppress(TimeoutError, tl.InputError):
                await module.invoke(row, timeout=timeout)
                expected[row] += 3

    async with anyio.create_task_group() as tasks:
        for seed in range(3):
            tasks.start_soon(client, random.Random(seed))
    np.testing.assert_array_equal(await module.invoke(function="read"), expected)
