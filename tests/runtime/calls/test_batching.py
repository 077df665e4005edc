"""Calls that run in lock-step give, bit for bit, what they give alone."""

from functools import partial

import anyio
import numpy as np
import pytest

import timelane as tl
from helpers.models import tokens
from helpers.workloads import (
    IDS,
    SCALES,
    VOCABULARY,
    WIDTH,
    encoder,
    recurrent,
    request,
    together,
    workgroups,
)

pytestmark = pytest.mark.anyio

LENGTHS = [1, 2, 3, 5, 6, 7, 12, 13, 1, 31, 64, 1, 17]


@pytest.fixture(scope="module", params=[1, 3], ids="{} lanes".format)
def lanes(request):
    with tl.Device(lanes=request.param) as device:
        yield device


@pytest.fixture(scope="module")
def module(lanes):
    return tl.compile(encoder, IDS, SCALES, device=lanes)


@pytest.fixture(scope="module")
def looping(lanes):
    return tl.compile(
        recurrent, tl.Spec(("rows", WIDTH), "float32"), tl.Spec((), "int64"), device=lanes
    )


@pytest.fixture(scope="module")
def solo():
    """Each request's result when it has a device with one lane to itself."""
    with tl.Device(lanes=1) as device:
        alone = tl.compile(encoder, IDS, SCALES, device=device)
        return [alone(*request(length, seed)) for seed, length in enumerate(LENGTHS)]


def calls(module):
    return [partial(module.invoke, *request(length, seed)) for seed, length in enumerate(LENGTHS)]


def assert_same_bits(results, expected):
    assert [(r.shape, r.tobytes()) for r in results] == [(e.shape, e.tobytes()) for e in expected]


def count_groups(ran):
    return len({workgroup.group for workgroup in ran})


def test_solo_results_are_numpys(solo):
    for seed, length in enumerate(LENGTHS):
        np.testing.assert_allclose(solo[seed], encoder(*request(length, seed)), atol=1e-4)


async def test_calls_of_any_shapes_share_groups_and_equal_solo(module, lanes, solo):
    with workgroups() as ran:
        results = await together(*calls(module))
    assert_same_bits(results, solo)
    assert 1 <= count_groups(ran) <= lanes.stats().lanes


async def test_instances_share_groups(module, lanes):
    starts = [partial(module.instance().invoke, *request(4, seed)) for seed in range(12)]
    with workgroups() as ran:
        await together(*starts)
    assert 1 <= count_groups(ran) <= lanes.stats().lanes


async def test_a_lone_call_waits_for_no_company(module, solo):
    with workgroups() as ran:
        results = [await start() for start in calls(module)]
    assert_same_bits(results, solo)
    assert count_groups(ran) == len(LENGTHS)


def poisoned(value):
    ids, scales = request(9)
    return ids, np.full_like(scales, value)


NEIGHBOURS = {
    "large": request(300),
    "huge": request(2200),
    "empty": request(0),
    "NaN": poisoned(np.nan),
    "infinite": poisoned(np.inf),
}


@pytest.mark.parametrize("inputs", NEIGHBOURS.values(), ids=NEIGHBOURS)
async def test_a_strange_neighbour_changes_nothing(module, solo, inputs):
    starts = calls(module)
    starts.insert(4, partial(module.invoke, *inputs))
    results = await together(*starts)
    strange = results.pop(4)
    assert_same_bits(results, solo)
    assert strange.shape == (len(inputs[0]), WIDTH)
    assert np.isfinite(strange).all() == np.isfinite(inputs[1]).all()


@pytest.mark.parametrize("index", [VOCABULARY, -VOCABULARY - 1, 2**62])
@pytest.mark.parametrize("place", [0, 5, len(LENGTHS)])
async def test_only_the_call_with_an_index_out_of_range_raises(module, solo, index, place):
    ids, scales = request(8)
    ids[5] = index
    starts = calls(module)
    starts.insert(place, partial(module.invoke, ids, scales))
    results = await together(*starts)
    error = results.pop(place)
    assert isinstance(error, tl.InputError)
    assert str(index) in str(error)
    assert_same_bits(results, solo)


@pytest.mark.parametrize("turns", [0, 1, 3, 30, 300])
async def test_a_cancelled_neighbour_drops_out(module, solo, turns):
    scope = anyio.CancelScope()

    async def doomed():
        with scope:
            await module.invoke(*request(400))

    async def cancel():
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
        scope.cancel()

    starts = calls(module)
    results = await together(*starts[:6], doomed, *starts[6:], cancel)
    assert_same_bits(results[:6] + results[7:-1], solo)


async def test_loop_bodies_share_groups_and_equal_solo(looping, lanes):
    random = np.random.default_rng(1)
    inputs = [(random.standard_normal((1 + n % 3, WIDTH), "float32"), 10 + n) for n in range(16)]
    alone = [await looping.invoke(*each) for each in inputs]
    np.testing.assert_allclose(alone[0], recurrent(*inputs[0]), atol=1e-3)
    with workgroups() as ran:
        results = await together(*(partial(looping.invoke, *each) for each in inputs))
    assert_same_bits(results, alone)
    assert 1 <= count_groups(ran) <= lanes.stats().lanes


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_minilm_in_company_equals_solo(minilm, anyio_backend):
    shapes = [(1, 4), (1, 12), (2, 7), (1, 1), (1, 33), (3, 12), (1, 64), (1, 5)]
    inputs = [tokens(*shape, seed=seed, padded=True) for seed, shape in enumerate(shapes)]
    alone = [await minilm.invoke(each) for each in inputs]
    assert_same_bits(await together(*(partial(minilm.invoke, each) for each in inputs)), alone)
