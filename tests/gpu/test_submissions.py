"""What reaches the GPU's queue, and when. Nothing here is timed."""

import functools
import pickle

import numpy as np
import pytest

import timelane as tl
from helpers.call_stress import stress_calls
from helpers.models import tokens
from helpers.oracle import floats
from helpers.streams import ROW, history, rows
from helpers.waiting import at_rest, closed_fence, outcome, until
from helpers.workloads import together
from timelane.queues.loops import wakers
from timelane.queues.timeline.critical_section import run_locked

pytestmark = pytest.mark.anyio

VECTOR = tl.Spec("n")
FIRST, SECOND = floats(40, 70, seed=1), floats(70, 5, seed=2)


def network(x):
    hidden = np.tanh(x @ FIRST)
    return (hidden - hidden.mean(1, keepdims=True)) @ SECOND


def look_up(indices):
    return tl.asarray(np.arange(4, dtype=np.float32))[indices]


@pytest.fixture
def double(gpu):
    return tl.compile(lambda x: x * 2, VECTOR, device=gpu)


def test_a_minilm_call_is_one_submission_and_one_read_back(gpu, counts, minilm, minilm_path):
    feed = tokens(1, 5)
    np.testing.assert_allclose(tl.compile(minilm_path, device=gpu)(feed), minilm(feed), atol=1e-4)
    assert (counts["submissions"], counts["read_backs"]) == (1, 1)


async def test_a_chain_makes_no_host_copy_and_no_trip_through_the_host(double, counts):
    last = double.submit([1.0, 2.0], wait=(start := closed_fence()))
    for _ in range(9):
        last = double.submit(last)
    start.signal()
    await last.fence
    assert (counts["submissions"], counts["read_backs"]) == (1, 0)
    assert (await last).tolist() == [1024, 2048]
    assert counts["read_backs"] == 1


async def test_a_call_is_submitted_while_what_it_waits_for_still_runs(double, counts, busy_gpu):
    first = double.submit([1.0], signal=(done := closed_fence()))
    await until(lambda: counts["submissions"] == 1)
    second = double.submit([3.0], wait=done)
    await until(lambda: counts["submissions"] == 2)
    assert not (first.fence.reached or second.fence.reached)
    busy_gpu.set()
    assert (await second).tolist() == [6]


async def test_64_calls_together_take_the_dispatches_of_one_and_keep_their_bits(
    gpu, counts, monkeypatch
):
    # A patrol that fell among the calls would send those before it on their own.
    monkeypatch.setattr(wakers, "PATROL_SECONDS", 600)
    module = tl.compile(network, tl.Spec(("rows", 40)), device=gpu)
    inputs = [floats(size % 9, 40, seed=size) for size in range(1, 65)]
    alone = [await module.invoke(x) for x in inputs]
    counts.clear()
    await module.invoke(inputs[0])
    of_one = counts.copy()
    results = await together(*(functools.partial(module.invoke, x) for x in inputs))
    assert counts == of_one + of_one
    for result, expected, x in zip(results, alone, inputs, strict=True):
        np.testing.assert_array_equal(result, expected)
        np.testing.assert_allclose(result, network(x), atol=1e-4)


async def test_a_bad_index_or_a_nan_stays_in_its_own_call(gpu):
    module = tl.compile(lambda x, i: network(x)[i], tl.Spec((2, 40)), np.int64(0), device=gpu)
    x = floats(2, 40)
    calls = [(x, 1), (x, -(2**40)), (x * np.nan, 0), (x, 0)]
    good, bad, nan, last = await together(*(functools.partial(module.invoke, *c) for c in calls))
    assert isinstance(bad, tl.InputError) and f"index {-(2**40)} is out of range" in str(bad)
    assert np.isnan(nan).all()
    np.testing.assert_allclose([last, good], network(x), atol=1e-4)


def test_a_new_shape_compiles_nothing(gpu):
    module = tl.compile(lambda a, b: np.sort(a @ b), *[tl.Spec(("n", "n"))] * 2, device=gpu)
    pipelines = gpu.backend.queue.gpu.pipeline
    before = pipelines.cache_info()
    for size in (0, 1, 70):
        x = floats(size, size)
        np.testing.assert_allclose(module(x, x), np.sort(x @ x), atol=1e-4)
    assert pipelines.cache_info() == before


async def test_a_call_that_ran_ahead_of_a_failure_fails_and_leaves_its_state(gpu, counts):
    table = tl.State(np.zeros((100, 3), np.float32))

    def add(x):
        values = table.get()
        values[x.astype(np.int64) + 7] += 1
        table.set(values)
        return table.get().sum()

    lookup = tl.compile(look_up, tl.Spec("n", "int64"), device=gpu)
    module, start = tl.compile(add, VECTOR, device=gpu), closed_fence()
    assert await module.invoke([1.0]) == 3
    counts.clear()
    follower = module.submit(lookup.submit([2, 9], wait=start))
    start.signal()
    error = await outcome(follower)
    assert isinstance(error, tl.ExecutionError) and "index 9" in str(error.__cause__)
    assert counts["dispatches"] > 1, "it did not run ahead"
    assert await module.invoke([1.0]) == 6
    await at_rest(gpu)
    assert gpu.stats().live_bytes == 0


async def test_a_host_call_never_sees_what_a_failed_call_has_left(gpu):
    seen = []
    lookup = tl.compile(look_up, tl.Spec("n", "int64"), device=gpu)
    note = tl.compile(
        lambda x: tl.host_call(lambda y: seen.append(y) or y, x, result=VECTOR), VECTOR, device=gpu
    )
    assert isinstance(await outcome(note.submit(lookup.submit([9]))), tl.ExecutionError)
    assert not seen


async def test_a_cancelled_call_ends_at_once_and_keeps_its_memory_while_it_runs(
    gpu, double, counts, busy_gpu
):
    running = double.submit(np.ones(1000, np.float32))
    await until(lambda: counts["submissions"])
    follower = double.submit(running)
    assert running.cancel()
    assert isinstance(await outcome(running), tl.Cancelled)
    assert isinstance((await outcome(follower)).__cause__, tl.Cancelled)
    assert gpu.stats().live_bytes >= 8000
    busy_gpu.set()
    await at_rest(gpu)
    assert gpu.stats().live_bytes == 0


async def test_an_urgent_call_overtakes_those_that_are_not_submitted_yet(
    double, counts, busy_gpu, monkeypatch
):
    monkeypatch.setattr("timelane.kernels.gpu.batch.MAX_WORK", 1)
    order, calls = [], [double.submit([1.0]) for _ in range(5)]
    await until(lambda: counts["submissions"] == 2)
    calls.append(double.submit([1.0], priority=1))
    for number, call in enumerate(calls):
        watch = functools.partial(call.operation.watch, 1, lambda error, n=number: order.append(n))
        run_locked(watch)
    busy_gpu.set()
    await calls[4]
    assert order == [0, 1, 5, 2, 3, 4]


async def test_a_loop_that_never_ends_can_be_stopped(gpu, double):
    def spin(x):
        return tl.while_loop(lambda y: y.sum() > 0, lambda y: y + 1, x)

    module = tl.compile(spin, tl.Spec(3), device=gpu)
    assert isinstance(await outcome(module.invoke([1, 1, 1], timeout=0.05)), TimeoutError)
    assert await double.invoke([1.0]) == 2
    await at_rest(gpu)


async def test_results_cross_between_devices_and_dtypes(make_device):
    last = np.ones(4, np.float32)
    for number, kind in enumerate(("cpu", "gpu", "gpu", "cpu", "gpu")):
        device, spec = make_device(kind), tl.Spec("n", ["float32", "float64"][number % 2])
        module = tl.compile(lambda x: x * 2, spec, device=device)
        last = module.submit(module.submit(last))
    narrow = tl.compile(np.negative, tl.Spec("n", "float16"), device=device)
    assert await make_device().queue().call(np.sum, narrow.submit(last)) == -4096


async def test_a_cache_stays_on_the_gpu_and_counts_by_its_capacity(gpu, counts):
    module = history(gpu)
    for length in range(10, 100, 10):
        assert await module.invoke(rows(10)) == length
        await at_rest(gpu)
        assert gpu.stats().live_bytes == (64 if length < 64 else 105) * ROW
    assert counts["submissions"] == counts["read_backs"] == 9
    assert await module.fork(15).invoke(rows(1, 100)) == 115
    assert pickle.loads(pickle.dumps(module))(rows(1)) == 91


def test_a_pipeline_reads_back_only_what_leaves_it(double, counts):
    stages = [tl.stage(double, take=name, into=name * 2) for name in ("x", "xx")]
    with tl.pipeline([{"x": np.ones(1, np.float32)}], *stages) as results:
        assert list(results) == [{"x": 1, "xx": 2, "xxxx": 4}]
    counts.clear()
    with tl.pipeline([[1.0]], double, double, double) as results:
        assert list(results) == [8]
    assert counts["read_backs"] == 1


def test_a_trace_shows_the_submissions(double):
    with tl.trace(None) as traced:
        double([1.0])
    assert [(each.name, each.runs) for each in traced.dispatches] == [("GPU submission", 1)]


async def test_random_calls_leave_exact_state_and_no_leak():
    tally, _ = await stress_calls(300, kind="gpu")
    assert all(tally[outcome] for outcome in ("returned", "chained", "cancelled task"))
