"""Loops and branches on the lanes can be stopped and overtaken, take turns, and batch.

Nothing here reads a clock. A loop that must still be running never ends, and is cancelled.
"""

import contextlib
from functools import partial

import numpy as np
import pytest

import timelane as tl
from helpers.oracle import floats
from helpers.workloads import together, workgroups

pytestmark = pytest.mark.anyio

NUMBER, FOREVER = tl.Spec((), "int64"), 2**62
WEIGHTS = [floats(256, 256, seed=seed) / 16 for seed in range(3)]


def count_up(steps):
    return tl.while_loop(lambda count: count < steps, lambda count: count + 1, steps * 0)


def wander(x, steps):
    """The steps take their arms as the data has it."""

    def step(carry):
        left, v = carry
        v = tl.cond(v[0, 0] > 0, lambda: v @ WEIGHTS[0], lambda: np.sin(v) @ WEIGHTS[1])
        return left - 1, np.tanh(v) * 2

    return tl.while_loop(lambda carry: carry[0] > 0, step, (steps, x))[1] @ WEIGHTS[2]


@pytest.fixture(scope="module", params=[1, 2], ids="{} lanes".format)
def lanes(request):
    with tl.Device(lanes=request.param) as device:
        yield device


@pytest.fixture(scope="module")
def counters(lanes):
    return [tl.compile(count_up, NUMBER, device=lanes) for _ in range(2)]


@pytest.fixture(scope="module")
def wanderer(lanes):
    return tl.compile(wander, tl.Spec(("rows", 256)), NUMBER, device=lanes)


@pytest.fixture
def submit():
    """`module.submit`, cancelled at the end of the test."""
    with contextlib.ExitStack() as stack:
        yield lambda module, *inputs, **how: stack.enter_context(module.submit(*inputs, **how))


@pytest.mark.parametrize("kind", ["cpu", "sync", "reference", "opaque"])
@pytest.mark.parametrize(
    "endless",
    [
        count_up,
        lambda k: tl.while_loop(lambda flag: flag, lambda flag: flag, k > 0),
        lambda k: tl.scan(lambda c, _: (c, None), k, np.broadcast_to(k, (2**47, 0)))[0],
    ],
    ids=["counting", "standing still", "with no kernel"],
)
async def test_a_timeout_stops_any_loop(endless, kind, make_device):
    device = make_device(kind)
    module = tl.compile(endless, NUMBER, device=device)
    with pytest.raises(TimeoutError):
        await module.invoke(FOREVER, timeout=0.01)
    await module.close()
    assert device.stats().live_bytes == 0


@pytest.mark.parametrize("crowd", [1, 300], ids=["one", "more than two groups hold"])
@pytest.mark.parametrize("priority", [0, 1, -1])
async def test_endless_loops_keep_no_other_call_waiting(counters, submit, crowd, priority):
    endless = [submit(counters[0], FOREVER) for _ in range(crowd)]
    for module in counters:
        assert await module.invoke(1000, priority=priority) == 1000
    assert not any(call.fence.reached for call in endless)


async def test_a_long_loop_gets_on_among_endless_ones_in_other_groups(counters, submit):
    long = submit(counters[0], 20_000)
    for module in (*counters, *counters):
        submit(module, FOREVER)
    assert await long == 20_000


async def test_calls_at_different_steps_and_in_different_arms_equal_solo(wanderer):
    inputs = [(floats(1 + n % 3, 256, seed=n), n % 7) for n in range(24)]
    with workgroups() as apart:
        alone = [await wanderer.invoke(*each) for each in inputs]
    np.testing.assert_allclose(alone[3], wander(*inputs[3]), atol=1e-3)
    with workgroups() as ran:
        results = await together(*(partial(wanderer.invoke, *each) for each in inputs))
    assert [each.tobytes() for each in results] == [each.tobytes() for each in alone]
    assert len(ran) < len(apart) / 2


async def test_a_newcomer_joins_a_loop_that_is_under_way(wanderer, submit):
    x = floats(2, 256)
    alone = await wanderer.invoke(x, 5)
    submit(wanderer, x, FOREVER)
    for _ in range(10):
        assert (await wanderer.invoke(x, 5)).tobytes() == alone.tobytes()


async def test_a_cancelled_loop_leaves_the_state_as_it_was(device):
    total = tl.State(np.zeros(3, np.int64))

    def step(count):
        total.set(total.get() + 1)
        return count - 1

    def run(steps):
        tl.while_loop(lambda count: count > 0, step, steps)
        return total.get()

    module = tl.compile(run, NUMBER, device=device)
    with pytest.raises(TimeoutError):
        await module.invoke(FOREVER, timeout=0.01)
    assert (await module.invoke(2)).tolist() == [2, 2, 2]
