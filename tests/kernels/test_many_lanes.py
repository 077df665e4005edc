"""Devices with far more lanes than this machine has cores, which they are told that it has."""

import random
import threading

import anyio
import numpy as np
import psutil
import pytest

import timelane as tl
from helpers.call_stress import stress_calls
from helpers.onnx_models import normal
from helpers.topologies import pretend_to_be
from timelane.kernels.cpu.executor.spans import SpanLog

pytestmark = pytest.mark.linux

UP, DOWN = normal(256, 1024) / 16, normal(1024, 256) / 32
SPEC = tl.Spec(("n", 256))


def block(x):
    for _ in range(2):
        x = x + np.tanh(x @ UP) @ DOWN
        x = tl.attention(x, x, x) - x.mean(0)
    return x


@pytest.fixture(params=[("Core i9-12900K", 16), ("two Xeons of 24 cores", 64)], ids=str)
def lanes(request, monkeypatch, tmp_path):
    pretend_to_be(request.param[0], monkeypatch, tmp_path)
    return request.param[1]


@pytest.mark.anyio
@pytest.mark.parametrize("precision", ["highest", "high"])
async def test_results_have_the_bits_of_one_lane_under_cancellation(make_device, lanes, precision):
    inputs = [normal(rows, 256, seed=rows) for rows in (1, 7, 40, 130, 500)]
    narrow, wide = (
        tl.compile(block, SPEC, precision=precision, device=make_device(lanes=count))
        for count in (1, lanes)
    )
    expected = [await narrow.invoke(x) for x in inputs]

    async def caller(chance):
        for number in chance.choices(range(len(inputs)), k=8):
            with anyio.move_on_after(chance.choice([None, None, 0.001, 0.004])):
                result = await wide.invoke(inputs[number], priority=chance.choice([0, 0, 1]))
                np.testing.assert_array_equal(result, expected[number])

    with anyio.fail_after(120):
        for callers in (1, 12):
            async with anyio.create_task_group() as tasks:
                for seed in range(callers):
                    tasks.start_soon(caller, random.Random(seed))
    np.testing.assert_array_equal(await anyio.to_thread.run_sync(wide, inputs[-1]), expected[-1])


@pytest.mark.anyio
async def test_random_calls(lanes):
    with anyio.fail_after(120):
        tally, _ = await stress_calls(300, lanes=lanes)
    assert tally.total() >= 300


def lanes_of(module, x):
    log = SpanLog()
    module(x)
    return {span.lane for span in log.close()}


@pytest.mark.parametrize(("name", "near"), [("Core i9-12900K", 8), ("two Xeons of 24 cores", 24)])
def test_one_call_has_no_help_from_slow_cores_or_another_node(name, near, monkeypatch, tmp_path):
    pinned, x = pretend_to_be(name, monkeypatch, tmp_path), normal(1000, 256)
    with tl.Device() as device:
        module = tl.compile(block, SPEC, device=device)
        calls = [lanes_of(module, x) for _ in range(7)]
        scratches = {device.backend.submitter._scratches[n].address for n in range(near)}
    # Any lane may take up a group that all others have left, as they do when they lose their cores.
    assert sum(len(used) > 1 and used <= scratches for used in calls) >= 3
    assert len(pinned) == 2 * near and len(set(pinned)) == 2


def test_a_small_wave_wakes_few_lanes_and_an_idle_device_none(make_device, lanes):
    before = set(threading.enumerate())
    module = tl.compile(lambda x: x @ UP, SPEC, device=make_device(lanes=lanes))
    for _ in range(50):
        module(normal(300, 256))
    threads = [psutil.Process(each.native_id) for each in set(threading.enumerate()) - before]
    while not all(thread.status() == psutil.STATUS_SLEEPING for thread in threads):
        pass
    switches = [thread.num_ctx_switches() for thread in threads]
    for _ in range(20):
        module(normal(2, 256))
    woken = sum(t.num_ctx_switches() != old for t, old in zip(threads, switches, strict=True))
    assert len(threads) > lanes and woken <= 2
