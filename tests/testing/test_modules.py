"""Every module joins in, starts each seed with the same state, and is usable afterwards."""

import functools

import numpy as np
import pytest

import timelane as tl
from helpers.exploring import outcomes
from timelane.testing import InjectedFailure, SimDevice, explore

pytestmark = pytest.mark.anyio
ONE = np.int64(1)


def counter(**options):
    total = tl.State(np.zeros(2, np.int64))

    def add(amount):
        total.set(total.get() + amount)
        return total.get()[0]

    return tl.compile(add, ONE, **options)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("kind", ["cpu", "sync", "reference", "sim", "opaque"])
async def test_a_module_from_before_starts_each_seed_as_it_was(anyio_backend, kind, make_device):
    module = counter(device=make_device(kind))
    module(5)
    children = []

    async def test(device):
        assert [await module.invoke(ONE), module(ONE), await module.submit(ONE)] == [6, 7, 8]
        children.append(module.instance())
        assert [await child.invoke(ONE) for child in children] == [1] * len(children)
        assert device.stats().submissions == 3 + len(children)
        await module.close()

    await explore(test, seeds=3)
    assert await module.invoke(ONE) == 6 and await children[0].invoke(ONE) == 1


async def test_a_module_that_a_seed_makes_is_usable_by_later_seeds_and_afterwards():
    singleton = functools.cache(counter)

    async def test(device):
        assert await singleton().invoke(ONE) == 1 and device.stats().submissions == 1

    await explore(test, seeds=3)
    assert await singleton().invoke(ONE) == 1 and singleton()(ONE) == 2
    assert await outcomes(lambda: singleton().invoke(ONE), 2) == [3, 3]


async def test_a_module_keeps_its_own_kernels_and_fails_on_demand(cpu):
    rng = np.random.default_rng(0)
    weights, rows = rng.standard_normal((2, 200, 200), "float32")
    module = tl.compile(lambda x: np.tanh(x @ weights), rows, device=cpu)
    expected = module(rows)

    async def test():
        try:
            return np.array_equal(await module.invoke(rows), expected)
        except InjectedFailure:
            return "failed"

    assert set(await outcomes(test, 10, failure_rate=0.5)) == {True, "failed"}


async def test_a_failed_call_leaves_the_state_of_a_stand_in_alone(cpu):
    table = tl.State(np.zeros((4, 64), np.int64))

    def bump(row, column):
        rows = table.get()
        rows[row] = rows[row] + 1
        table.set(rows)
        return table.get().sum(axis=0)[column]

    module = tl.compile(bump, ONE, ONE, device=cpu)

    async def test():
        with pytest.raises(tl.InputError):
            await module.invoke(0, 99)
        return await module.invoke(0, 0)

    assert await outcomes(test, 2) == [1, 1]


async def test_loading_is_part_of_the_schedule():
    async def test(device):
        module = await tl.load(np.negative, ONE)
        assert await module.invoke(ONE) == -1 and device.now < 1e-4
        raise ValueError

    with pytest.raises(AssertionError, match="ValueError") as raised:
        await explore(test)
    assert "unrepeatable" not in str(raised.value)


async def test_a_simulator_that_the_test_makes_keeps_its_modules():
    async def test():
        async with SimDevice(cost=3) as own:
            module = tl.compile(np.negative, np.ones(2), device=own)
            await module.invoke([1, 2])
            module([1, 2])
            return own.stats().submissions

    assert await outcomes(test, 2) == [2, 2]
