"""Pipelines of random stages, failures and early exits, with threads switching all the time."""

import contextlib
import random
import sys

import anyio
import numpy as np
import pytest

import timelane as tl

pytestmark = pytest.mark.anyio

VECTOR = tl.Spec(("n",), "int64")
TABLE = np.arange(100)
OUT_OF_RANGE = 1000


def add_one(x):
    return tl.asarray(TABLE)[x] + 1


def add_one_on_the_host(x):
    return tl.host_call(lambda y: y + 1, tl.asarray(TABLE)[x], result=VECTOR)


async def add_one_later(x):
    await anyio.lowlevel.checkpoint()
    return add_one(x)


@pytest.fixture(scope="module")
def modules():
    interval = sys.getswitchinterval()
    with (
        tl.Device(lanes=2) as plain,
        tl.Device(lanes=2, max_pending=3) as full,
        tl.Device("sync") as blocking,
        tl.Device("reference", memory_limit=4096) as small,
    ):
        sys.setswitchinterval(1e-5)
        yield [
            tl.compile(function, VECTOR, device=device)
            for device in (plain, full, blocking, small)
            for function in (add_one, add_one_on_the_host)
        ]
    sys.setswitchinterval(interval)


def random_stage(chance, modules):
    workers = chance.choice([None, 1, 3])
    if chance.random() < 0.5:
        return tl.stage(chance.choice(modules), workers, priority=chance.randrange(2))
    return tl.stage(chance.choice([add_one, add_one_later, lambda x: add_one_later(x)]), workers)


async def take(flow, most, blocking, taken):
    if blocking:
        with flow as results:
            taken.extend(result for _, result in zip(range(most), results, strict=False))
    else:
        async with flow as results:
            async for result in results:
                taken.append(result)
                if len(taken) == most:
                    break


async def check(seed, modules):
    chance = random.Random(seed)
    count, most = chance.randrange(60), chance.choice([100, 100, chance.randrange(1, 60)])
    bad = {number for number in range(count) if chance.random() < 0.025}
    items = [np.array([number + OUT_OF_RANGE * (number in bad)]) for number in range(count)]
    stages = [random_stage(chance, modules) for _ in range(chance.randrange(1, 5))]
    ordered, raises, blocking = (chance.random() < 0.5 for _ in range(3))

    async def source():
        for item in items:
            yield item

    flow = tl.pipeline(
        chance.choice([items, source()]),
        *stages,
        window=chance.choice([None, 1, 2, 7]),
        ordered=ordered,
        on_error="raise" if raises else "return",
        with_source=True,
    )
    taken, raised = [], True
    with contextlib.suppress(IndexError, tl.InputError):
        await take(flow, most, blocking, taken)
        raised = False

    numbers = [int(item[0]) % OUT_OF_RANGE for item, _ in taken]
    for number, (_, result) in zip(numbers, taken, strict=True):
        if number in bad:
            assert isinstance(result, IndexError | tl.InputError), seed
        else:
            assert result[0] == number + len(stages), seed
    assert len(set(numbers)) == len(numbers), seed
    assert not ordered or numbers == list(range(len(numbers))), seed
    if len(taken) < most:
        assert raised == bool(bad and raises), seed
        assert len(taken) == (min(bad) if raised else count) or (raised and not ordered), seed


async def test_every_item_is_right_and_comes_once(modules):
    for seed in range(100):
        await check(seed, modules)
