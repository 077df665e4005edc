"""`flat_map`, `filter` and `batch`, retries and timeouts, and the stats of stages."""

import dataclasses
import itertools
import sqlite3
from collections import Counter

import anyio
import numpy as np
import pytest

import timelane as tl
from helpers.pipelines import collect_async, run_blocking
from helpers.waiting import turns, until
from timelane.testing import explore

pytestmark = pytest.mark.anyio

VECTOR = tl.Spec(("n",), "float32")


async def count_up(stop):
    for number in range(stop):
        await anyio.lowlevel.checkpoint()
        yield number


async def listed(stop):
    return list(range(stop))


def inverse(number):
    return 1 / number


def kinds(results):
    return [type(each) if isinstance(each, Exception) else each for each in results]


async def test_flat_map_takes_whatever_gives_an_iterable(collect):
    for function in (range, count_up, listed, lambda n: count_up(n), lambda n: listed(n)):
        assert await collect([2, 0, 3], tl.flat_map(function), window=1) == [0, 1, 0, 1, 2]


async def test_sources_follow_the_shape_of_batches(collect):
    stages = tl.flat_map(range), tl.filter(bool), tl.batch(2), tl.batch(2)
    assert await collect([3, 1, 4], *stages, with_source=True, window=1) == [
        ([[3, 3], [4, 4]], [[1, 2], [1, 2]]),
        ([[4]], [[3]]),
    ]
    stages = tl.batch(2), tl.flat_map(iter)
    assert await collect("abc", *stages, with_source=True) == [
        (["a", "b"], "a"),
        (["a", "b"], "b"),
        (["c"], "c"),
    ]


async def test_a_returned_error_goes_on_alone_and_batches_stay_full(collect):
    results = await collect([1, 1, 1, 0, 1, 1], inverse, tl.batch(2), sum, on_error="return")
    assert kinds(results) == [2, ZeroDivisionError, 2, 1]


@pytest.mark.parametrize("failing", ["source", "stage", "generator"])
def test_a_raised_error_follows_all_that_came_before_it(failing):
    numbers, seen = [1, 1, 1, 0, 1, 1], []
    start = {
        "source": (map(inverse, numbers),),
        "stage": (numbers, tl.stage(inverse, workers=3)),
        "generator": ([numbers, numbers], tl.flat_map(lambda n: map(inverse, n), workers=2)),
    }
    with pytest.raises(ZeroDivisionError), tl.pipeline(*start[failing], tl.batch(2)) as results:
        seen.extend(results)
    assert seen == [[1, 1], [1]]


async def test_an_item_that_never_ends_is_read_a_window_ahead_and_closed():
    read, closed = Counter(), []

    async def endless(name):
        try:
            for number in itertools.count():
                read[name] += 1
                yield number
        finally:
            closed.append(name)

    async with tl.pipeline("abc", tl.flat_map(endless, workers=2), window=5) as results:
        for taken in range(20):
            await until(lambda taken=taken: read["a"] >= taken + 5 and read["b"] >= 5)
            await turns(40)
            assert read == {"a": taken + 5, "b": 5}
            assert await anext(results) == taken
    assert sorted(closed) == ["a", "b"]


def test_a_generator_stays_on_one_thread_until_it_is_closed():
    closed = []

    def rows(count):
        connection = sqlite3.connect(":memory:")  # It refuses any other thread.
        try:
            for number in range(count):
                yield connection.execute("SELECT ?", (number,)).fetchone()[0]
        finally:
            connection.close()
            closed.append(count)

    with tl.pipeline([50, 50, 10**9], tl.flat_map(rows, workers=3), window=4) as results:
        assert list(itertools.islice(results, 101)) == [*range(50), *range(50), 0]
    assert sorted(closed) == [50, 50, 10**9]


async def test_batches_count_as_their_members_in_the_window():
    read = 0

    async def source():
        nonlocal read
        while True:
            read += 1
            yield read

    async with tl.pipeline(source(), tl.batch(100), window=8):
        await turns(40)
        assert read == 100 + 100 + 8  # One batch for the consumer, one to follow it, and a window.


async def test_a_batch_goes_on_when_its_time_is_up():
    answered = anyio.Event()

    async def source():
        yield 1
        await answered.wait()
        yield 2

    async with tl.pipeline(source(), tl.batch(10, timeout=0.01)) as results:
        assert await anext(results) == [1]
        answered.set()
        assert [batch async for batch in results] == [[2]]


def failing(times):
    tries = Counter()

    def step(item):
        tries[str(item)] += 1
        if tries[str(item)] <= times:
            raise OSError(tries[str(item)])
        return item

    return step


async def test_retries_are_counted_for_each_item(cpu):
    def in_module(step):
        return tl.compile(lambda x: tl.host_call(step, x, result=VECTOR), VECTOR, device=cpu)

    def awaited(step):
        async def call(item):
            return step(item)

        return call

    items, last = [np.full(1, n, "float32") for n in range(3)], in_module(abs)
    for wrap in (lambda step: step, awaited, in_module):
        async with tl.pipeline(items, tl.stage(wrap(failing(2)), 3, retries=2), last) as results:
            assert [result[0] async for result in results] == [0, 1, 2]
        assert (results.stats()[0].retries, results.stats()[0].errors) == (6, 0)
        with pytest.raises(OSError, match="2"):
            await collect_async(items, tl.stage(wrap(failing(2)), retries=1))


def test_a_retry_keeps_the_order_of_calls_on_state(cpu):
    state, flaky, digit = tl.State(np.int64(0)), failing(1), tl.Spec((), "int64")

    def digits(new):
        state.set(state.get() * 10 + tl.host_call(flaky, new, result=digit))
        return state.get()

    module = tl.compile(digits, digit, device=cpu)
    assert run_blocking(range(6), tl.stage(module, retries=1))[-1] == 12345


def test_a_generator_that_is_retried_repeats_no_value():
    flaky = failing(1)
    stage = tl.flat_map(lambda n: (flaky(k) if k % 2 else k for k in range(n)), retries=2)
    assert run_blocking([5], stage) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("second_try", ["ba", "bac", "a", ""])
def test_a_retry_that_gives_other_values_fails(second_try):
    tries = iter([itertools.chain("ab", map(inverse, [0])), second_try, "abc"])
    stage = tl.flat_map(lambda _: next(tries), retries=2)
    *values, error = run_blocking([0], stage, on_error="return")
    assert values == ["a", "b"]
    assert type(error) is tl.ExecutionError and "did not begin with the 2 values" in str(error)
    assert type(error.__cause__) is ZeroDivisionError


def test_a_generator_whose_values_cannot_be_compared_is_not_started_again():
    flaky = failing(1)
    stage = tl.flat_map(lambda n: (flaky(k) if k else object() for k in range(n)), retries=1)
    assert kinds(run_blocking([2], stage, on_error="return"))[1:] == [OSError]


async def test_a_timeout_cancels_an_async_stage(collect):
    cancelled = []

    async def stall(number):
        try:
            await (anyio.sleep_forever() if number == 1 else anyio.lowlevel.checkpoint())
        except anyio.get_cancelled_exc_class():
            cancelled.append(number)
            raise
        return number

    async def stall_later(number):
        await stall(number)
        yield number

    for stage in (tl.stage(stall), tl.flat_map(stall_later)):
        cancelled.clear()
        (error,) = await collect([1], tl.stage(stage, timeout=0.01, retries=1), on_error="return")
        assert isinstance(error, TimeoutError) and "stall" in str(error)
        assert cancelled == [1, 1]
        assert await collect([0, 2], tl.stage(stage, timeout=60)) == [0, 2]


def test_stats_count_what_each_stage_did(cpu):
    lookup = tl.compile(lambda n: tl.asarray(np.arange(3))[n], tl.Spec((), "int64"), device=cpu)
    queued = tl.stage(lookup, priority=1, timeout=60)
    stages = tl.flat_map(range), tl.filter(bool), queued, queued, tl.batch(2)
    with tl.pipeline([4, 5, "x"], *stages, on_error="return") as results:
        list(results)
    stats = results.stats()
    assert [(each.name, each.items, each.outputs, each.errors) for each in stats.rows] == [
        ("source", 3, 3, 0),
        ("flat_map(range)", 3, 9, 1),
        ("filter(bool)", 9, 7, 0),
        ("module(n)", 7, 4, 3),
        ("module(n) #4", 4, 4, 0),
        ("batch", 4, 2, 0),
        ("consumer", 6, 0, 0),
    ]
    assert len(stats) == 5 and stats == results.stats()
    for each in stats.rows:
        assert each.busy + each.starved + each.blocked == pytest.approx(stats.seconds)
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats[0].items = 0


@pytest.mark.parametrize("slow", range(5))
async def test_stats_name_the_bottleneck_and_who_waits_for_it(slow, monkeypatch):
    """Time passes only in the slow part, and only once all the others have come to rest."""
    now = 0.0

    async def work(place):
        nonlocal now
        if place == slow:
            await turns(40)
            now += 1

    async def source():
        for number in range(20):
            await work(0)
            yield number

    async def first(item):
        await work(1)
        return item

    async def cut(item):
        await work(2)
        yield item

    async def last(item):
        await work(3)
        return item

    with monkeypatch.context() as patch:
        patch.setattr("time.monotonic", lambda: now)
        flow = tl.pipeline(source(), first, tl.flat_map(cut), last, window=4)
        results = await flow.__aenter__()
    async for _ in results:
        await work(4)
    await flow.__aexit__(None)
    stats = results.stats()
    assert stats.bottleneck == ["source", "first", "flat_map(cut)", "last", "consumer"][slow]
    assert f"{stats.bottleneck} " in next(row for row in str(stats).split("\n") if "<-" in row)
    for place, row in enumerate(stats.rows):
        assert (row.blocked, row.busy, row.starved)[1 + np.sign(place - slow)] == 20, row


def test_the_progress_display_counts_source_items_and_shows_the_stages(capsys):
    run_blocking([3, 0, 4], tl.flat_map(range), inverse, on_error="return", progress=True)
    drawn = capsys.readouterr().err
    assert "3/3" in drawn and "<- bottleneck" in drawn
    assert next(line for line in drawn.split("\n") if "inverse" in line).split()[1:3] == ["7", "2"]


async def test_one_seed_gives_one_order():
    orders = {}

    async def run(device):
        stages = (
            tl.flat_map(range, workers=2),
            tl.filter(bool, workers=2),
            tl.stage(failing(1), workers=2, retries=1),
            tl.batch(2, timeout=3600),
        )
        order = await collect_async(range(6), *stages, ordered=False)
        assert orders.setdefault(device.seed, order) == order

    await explore(run, seeds=[*range(6)] * 2)
    assert len({str(order) for order in orders.values()}) > 1


async def test_time_is_virtual_under_explore():
    async def hourly():
        for number in range(3):
            yield number
            await anyio.sleep(3600)

    async def stall(batch):
        await anyio.sleep(7200 * (batch == [2]) + 1)
        return batch

    async def run(device):
        stages = tl.batch(5, timeout=5400), tl.stage(stall, timeout=60, retries=12)
        async with tl.pipeline(hourly(), *stages, on_error="return") as results:
            assert kinds([each async for each in results]) == [[0, 1], TimeoutError]
        backoff = sum(min(0.01 * 2**n, 1) for n in range(11))
        assert results.stats()[1].busy == pytest.approx(1 + 13 * 60 + backoff, abs=0.1)

    await explore(run, seeds=3)
