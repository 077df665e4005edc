import contextlib
import contextvars
import itertools
import os
import signal
import subprocess
import sys
import threading
from collections import namedtuple

import anyio
import numpy as np
import pytest

import timelane as tl
from helpers.pipelines import collect_async
from helpers.waiting import script
from helpers.workloads import IDS, SCALES, VOCABULARY, encoder, request
from timelane.testing import explore

pytestmark = pytest.mark.anyio

VECTOR = tl.Spec(("n",), "float32")


@pytest.fixture(scope="module")
def shared():
    with tl.Device(lanes=2) as device:
        yield device


@pytest.fixture(scope="module")
def double(shared):
    return tl.compile(lambda x: x * 2, VECTOR, device=shared)


@pytest.fixture(scope="module")
def encode(shared):
    return tl.compile(encoder, IDS, SCALES, device=shared)


@pytest.fixture(scope="module")
def total(shared):
    return tl.compile(lambda x: x.sum(), tl.Spec(("n", "width"), "float32"), device=shared)


def vector(value):
    return np.full(2, value, "float32")


async def count_up(stop):
    for number in range(stop):
        await anyio.lowlevel.checkpoint()
        yield number


async def negate(value):
    await anyio.lowlevel.checkpoint()
    return -value


def refuse_three(number):
    if number == 3:
        raise KeyError(number)
    return number


@pytest.mark.parametrize("source", [range, count_up])
async def test_every_kind_of_stage(collect, source, double):
    stages = (vector, double, negate, lambda x: negate(x), tl.stage(lambda x: x[0], workers=3))
    assert await collect(source(100), *stages) == list(range(0, 200, 2))


async def test_no_items_and_no_stages(collect, double):
    assert await collect([], double) == []
    assert await collect([None, 1, None]) == [None, 1, None]
    assert await collect("ab", str.upper, with_source=True) == [("a", "A"), ("b", "B")]


async def test_a_module_takes_a_tuple_or_a_mapping(collect, encode):
    ids, scales = request(7)
    results = await collect([(ids, scales), {"scales": scales, "ids": ids}], encode)
    assert [r.tobytes() for r in results] == [(await encode.invoke(ids, scales)).tobytes()] * 2


@pytest.mark.parametrize("priority", [0, 1], ids=["inline", "queued"])
async def test_outputs_go_to_the_next_module_by_name_or_position(cpu, priority):
    split = tl.compile(lambda x: {"b": x + 1, "a": x * 10}, VECTOR, device=cpu)
    named = tl.compile(lambda a, b: a - b, VECTOR, VECTOR, device=cpu)
    placed = tl.compile(lambda p, q: p - q, VECTOR, VECTOR, device=cpu)
    first = tl.stage(split, priority=priority)
    assert (await collect_async([vector(1)], first, named))[0][0] == 8
    assert (await collect_async([vector(1)], first, placed))[0][0] == -8


@pytest.mark.parametrize("priority", [0, 1], ids=["inline", "queued"])
async def test_names_count_before_positions(cpu, priority):
    def subtract(a, b, total):
        return {"difference": a - b, "next": total + a}

    stream = tl.compile(subtract, VECTOR, VECTOR, VECTOR, carry={"total": "next"}, device=cpu)
    split = tl.compile(lambda x: {"b": x + 1, "a": x * 10}, VECTOR, device=cpu)
    crossed = tl.compile(lambda a, other: a - other, VECTOR, VECTOR, device=cpu)
    first = tl.stage(split, priority=priority)
    assert (await collect_async([vector(1)], first, stream))[0][0] == 8
    pair = namedtuple("Pair", "b a")(vector(2), vector(10))
    assert (await collect_async([pair], stream))[0][0] == 8
    with pytest.raises(tl.InputError, match="'a' would go to the input 'other'"):
        await collect_async([vector(1)], first, crossed)


async def test_adjacent_modules_are_both_submitted_before_the_first_ends(cpu):
    submitted = tl.Semaphore()

    async def hold(x):
        await submitted.wait(1)
        return x

    first = tl.compile(lambda x: tl.host_call(hold, x, result=VECTOR), VECTOR, device=cpu)
    second = tl.compile(lambda x: x + 1, VECTOR, device=cpu)

    async def source():
        yield vector(1)
        assert cpu.stats().pending == 2
        submitted.signal(1)

    assert (await collect_async(source(), first, second))[0][0] == 2


async def test_stages_overlap_and_plain_ones_are_off_the_loop(collect):
    meeting, threads = threading.Barrier(3), set()

    def meet_at(wanted):
        def step(number):
            threads.add(threading.get_ident())
            if number == wanted:
                meeting.wait(60)
            return number

        return step

    assert await collect(range(5), meet_at(2), meet_at(1), meet_at(0)) == list(range(5))
    assert threading.get_ident() not in threads


def last_first(count):
    """A stage, for `count` workers, whose items finish in reverse."""
    turn = tl.Semaphore()

    def step(number):
        turn.at(count - 1 - number).wait_blocking(60)
        turn.signal(count - number)
        return number

    return tl.stage(step, workers=count)


async def test_a_narrow_stage_sees_the_source_order_after_a_wide_one(collect):
    seen = []
    await collect(range(8), last_first(8), seen.append)
    assert seen == list(range(8))


async def test_a_module_with_state_sees_the_source_order(collect, cpu):
    state = tl.State(np.int64(0))

    def digits(digit):
        state.set(state.get() * 10 + digit)
        return state.get()

    module = tl.compile(digits, tl.Spec((), "int64"), device=cpu)
    assert (await collect(range(6), last_first(6), module))[-1] == 12345


async def test_unordered_results_do_not_wait_for_a_slow_one():
    release = anyio.Event()

    async def step(number):
        if number == 0:
            await release.wait()
        return number

    seen = []
    async with tl.pipeline(range(50), tl.stage(step, 2), abs, ordered=False, window=4) as results:
        async for number in results:
            seen.append(number)
            if len(seen) == 49:
                release.set()
    assert seen == [*range(1, 50), 0]


async def test_workers_bound_a_stage():
    running, most = 0, 0

    async def step(number):
        nonlocal running, most
        running += 1
        most = max(most, running)
        for _ in range(20):
            await anyio.lowlevel.checkpoint()
        running -= 1

    await collect_async(count_up(30), tl.stage(step, workers=3))
    assert most == 3


async def test_the_window_bounds_how_far_the_source_is_read():
    read = tl.Semaphore()

    def source():
        for number in itertools.count():
            read.signal(number + 1)
            yield number

    async with tl.pipeline(source(), abs, window=5) as results:
        for taken in range(50):
            await read.wait(taken + 5)
            await anyio.wait_all_tasks_blocked()
            assert read.value == taken + 5
            assert await anext(results) == taken


async def test_a_source_may_depend_on_the_results():
    answered = tl.Semaphore()

    def source():
        for number in range(10):
            yield number
            answered.at(number + 1).wait_blocking(60)

    async with tl.pipeline(source(), abs) as results:
        async for number in results:
            answered.signal(number + 1)
    assert answered.value == 10


async def test_the_source_and_a_stage_may_reuse_their_arrays(collect, double):
    Pair = namedtuple("Pair", "name parts")
    first, second = vector(0), vector(0)

    def source():
        for number in range(100):
            first[:] = number
            yield Pair("a", {"x": [first]})

    def step(pair):
        return np.add(pair.parts["x"][0], 1, out=second)

    results = await collect(source(), step, double, with_source=True)
    assert [(pair.parts["x"][0][0], result[0]) for pair, result in results] == [
        (number, 2 * number + 2) for number in range(100)
    ]


async def test_an_error_is_raised_in_its_place_and_later_items_stop():
    seen, written = [], []
    with pytest.raises(KeyError):
        async with tl.pipeline(range(100), refuse_three, written.append) as results:
            async for result in results:
                seen.append(result)
    assert (len(seen), written) == (3, [0, 1, 2])


@pytest.mark.parametrize("ordered", [True, False])
async def test_a_returned_error_harms_only_its_own_item(collect, ordered, encode, total):
    def prepare(number):
        ids, scales = request(4, refuse_three(number))
        return {5: (ids + VOCABULARY, scales), 7: "text"}.get(number, (ids, scales))

    async def check(value):
        if np.array_equal(value[0], request(4, 9)[0]):
            raise OSError
        return value

    options = {"on_error": "return", "with_source": True, "ordered": ordered}
    results = dict(await collect(range(20), prepare, check, encode, total, float, **options))
    kinds = {number: type(result) for number, result in results.items()}
    bad = {3: KeyError, 5: tl.InputError, 7: tl.InputError, 9: OSError}
    assert kinds == {number: bad.get(number, float) for number in range(20)}


@pytest.mark.parametrize("on_error", ["raise", "return"])
@pytest.mark.parametrize("is_async", [False, True])
async def test_an_error_of_the_source_comes_after_its_items(on_error, is_async):
    source = (
        (refuse_three(n) async for n in count_up(9)) if is_async else map(refuse_three, range(9))
    )
    seen = []
    with pytest.raises(KeyError):
        async with tl.pipeline(source, abs, on_error=on_error) as results:
            async for number in results:
                seen.append(number)
    assert seen == [0, 1, 2]


async def test_stop_iteration_in_a_stage_is_not_taken_for_the_end(collect):
    with pytest.raises(RuntimeError, match="StopIteration"):
        await collect(range(3), lambda _: next(iter(())))


def test_system_exit_is_never_returned():
    with pytest.raises(SystemExit), tl.pipeline([1], sys.exit, on_error="return") as results:
        list(results)


@pytest.mark.parametrize("how", ["break", "raise", "cancel"])
async def test_leaving_early_cancels_what_is_in_flight(cpu, how):
    started, ended = tl.Semaphore(), []

    async def stall(x):
        if x[0]:
            started.signal(started.value + 1)
            try:
                await anyio.sleep_forever()
            finally:
                ended.append("stage")
        return x

    async def source():
        try:
            for number in itertools.count():
                yield vector(number)
        finally:
            ended.append("source")

    async def stall_some(x):
        return await stall(x) if x[0] % 2 else x

    module = tl.compile(lambda x: tl.host_call(stall, x, result=VECTOR), VECTOR, device=cpu)
    flow = tl.pipeline(source(), tl.stage(stall_some, 8), module, window=8)
    with anyio.CancelScope() as scope, contextlib.suppress(KeyError):
        async with flow as results:
            async for _ in results:
                await started.wait(8)
                if how == "break":
                    break
                if how == "raise":
                    raise KeyError
                scope.cancel()
    assert cpu.stats().pending == 0
    assert ended.count("source") == 1
    assert ended.count("stage") >= 4
    assert [item async for item in results] == []
    await module.close()
    assert (ended.count("stage"), cpu.stats().live_bytes) == (8, 0)


def test_leaving_closes_the_source_and_ends_the_threads():
    before, closed = set(threading.enumerate()), threading.Event()

    def source():
        try:
            yield from itertools.count()
        finally:
            closed.set()

    with tl.pipeline(source(), tl.stage(abs, workers=4), negate) as results:
        assert next(results) == 0
    assert closed.wait(60)
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
        assert not thread.is_alive()


def test_a_stage_that_blocks_does_not_hold_up_leaving():
    entered, release = threading.Event(), threading.Event()
    with tl.pipeline([1], lambda _: (entered.set(), release.wait())) as results:
        entered.wait(60)
    release.set()
    assert list(results) == []


async def test_a_cancelled_wait_loses_no_result():
    async with tl.pipeline(count_up(20), negate) as results:
        seen = []
        while len(seen) < 20:
            with anyio.CancelScope() as scope:
                scope.cancel()
                seen.append(await anext(results))
            if len(seen) < 20:
                seen.append(await anext(results))
    assert seen == [-number for number in range(20)]


async def test_several_consumers_share_the_results():
    seen = []

    async def consume():
        seen.extend([number async for number in results])

    async with tl.pipeline(range(300), abs) as results, anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(consume)
    assert sorted(seen) == list(range(300))


async def test_everything_sees_the_callers_context_variables(collect, cpu):
    tenant, seen = contextvars.ContextVar("tenant"), []

    def look(value):
        seen.append(tenant.get())
        tenant.set("changed")
        return value

    async def look_async(value):
        return look(value)

    def source():
        yield look(vector(1))
        yield vector(2)

    def traced(x):
        return tl.host_call(look_async, tl.host_call(look, x, result=VECTOR), result=VECTOR)

    module = tl.compile(traced, VECTOR, device=cpu)
    tenant.set("mine")
    await collect(source(), look, look_async, module)
    assert seen == ["mine"] * 9
    assert tenant.get() == "mine"


async def test_a_pipeline_waits_for_memory(collect, make_device):
    device = make_device(memory_limit=3 << 20)
    module = tl.compile(lambda x: np.cumsum(x * 2)[-1], VECTOR, device=device)
    source = (np.full(1 << 18, number, "float32") for number in range(30))
    assert await collect(source, module) == [number << 19 for number in range(30)]
    assert 0 < device.stats().peak_bytes <= 3 << 20


async def test_copies_of_the_source_stay_within_the_memory_limit(make_device):
    module = tl.compile(lambda x: x[0], VECTOR, device=make_device(memory_limit=4 << 20))
    read = 0

    async def source():
        nonlocal read
        while True:
            read += 1
            yield np.zeros(1 << 18, "float32")

    async with tl.pipeline(source(), module, window=100):
        await anyio.wait_all_tasks_blocked()
        assert read == 4


async def test_a_pipeline_waits_when_the_device_is_full(collect, make_device):
    device = make_device(max_pending=2)
    module = tl.stage(tl.compile(encoder, IDS, SCALES, device=device))
    last = tl.compile(np.sum, tl.Spec(("n", "m"), "float32"), device=device)
    assert len(await collect((request(30, n) for n in range(20)), module, last)) == 20


async def test_the_options_of_a_module_stage(cpu):
    functions = {"up": (lambda x: x + 1, VECTOR), "down": (lambda x: x - 1, VECTOR)}
    module = tl.compile(functions, device=cpu)
    (down,) = await collect_async([vector(5)], tl.stage(module, function="down"))
    assert down[0] == 4
    with pytest.raises(TimeoutError):
        await collect_async([vector(5)], tl.stage(module, function="up", timeout=0))
    with pytest.raises(tl.InputError, match="function="):
        tl.pipeline([], module)


async def test_every_schedule_gives_the_same_results():
    async def run(device):
        module = tl.compile(lambda x: x * 2, VECTOR, device=device)
        results = await collect_async(count_up(6), vector, module, module, negate)
        assert [result[0] for result in results] == [0, -4, -8, -12, -16, -20]

    await explore(run, seeds=5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tl.pipeline(5), "must be an iterable"),
        (lambda: tl.pipeline(count_up), "call it"),
        (lambda: tl.pipeline([], "abs"), "a module or a function"),
        (lambda: tl.pipeline([], window=0), "window"),
        (lambda: tl.pipeline([], on_error="ignore"), "on_error"),
        (lambda: tl.stage(abs, workers=0), "workers"),
        (lambda: tl.stage(abs, timeout=1), "only for a stage that is a module"),
        (lambda: tl.filter(abs, timeout=1), "abs.* cannot be stopped"),
        (lambda: tl.stage(abs, priority=1), "only for a stage that is a module"),
        (lambda: tl.stage(abs, retries=-1), "retries"),
        (lambda: tl.stage(negate, processes=True), "plain function"),
        (lambda: tl.flat_map(count_up, processes=True), "plain function"),
        (lambda: tl.flat_map(tl.filter(abs)), "takes a function"),
        (lambda: tl.filter(None), "a module or a function"),
        (lambda: tl.batch(0), "size"),
        (lambda: tl.batch(2, timeout="1"), "timeout"),
        (lambda: tl.stage(tl.batch(2), workers=2), "runs no function"),
        (lambda: tl.pipeline([], tl.batch), "call it"),
        (lambda: tl.pipeline([], checkpoint=True), "takes a path"),
        (lambda: tl.pipeline([], checkpoint="job"), "needs commit=.*file.flush.*commit=None"),
        (lambda: tl.pipeline([], checkpoint="job", commit=True), "a function or None"),
        (lambda: tl.pipeline([], commit=print), "needs checkpoint="),
        (lambda: tl.pipeline([], key=str), "key= .* needs checkpoint="),
        (lambda: tl.pipeline([], key="id"), "key= takes a function"),
        (lambda: tl.stage(abs, take=0), "take= takes a field's name"),
        (lambda: tl.stage(abs, take=[]), "take= takes a field's name"),
        (lambda: tl.stage(abs, into=["a", "a"]), "twice"),
        (lambda: tl.filter(tl.stage(abs, into="a")), "no into="),
        (lambda: tl.pipeline([], tl.unbatch), "call it"),
        (lambda: tl.stage(tl.unbatch()), "runs no function"),
        (lambda: tl.pipeline([], tl.batch(2), tl.unbatch(), tl.unbatch()), "of its own"),
        (lambda: tl.pipeline([], tl.batch(2), tl.flat_map(iter), tl.unbatch()), "no flat_map"),
        (lambda: list(tl.pipeline([])), "with tl.pipeline"),
        (lambda: aiter(tl.pipeline([])), "async with tl.pipeline"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(tl.InputError, match=message):
        make()


@pytest.mark.parametrize(("source", "shown"), [(range(7), "7/7"), (iter(range(7)), "7/?")])
def test_the_progress_bar_counts_results(capsys, source, shown):
    with tl.pipeline(source, abs, progress="[red]rows") as results:
        list(results)
    output, drawn = capsys.readouterr()
    assert output == ""
    assert "[red]rows" in drawn
    assert shown in drawn


@pytest.mark.posix
def test_ctrl_c_ends_a_script_whose_stage_blocks():
    code = """
        import signal, threading, timelane as tl
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def step(_):
            print(flush=True)
            threading.Event().wait()
        with tl.pipeline(range(100), step) as results:
            list(results)
    """
    with subprocess.Popen(script(code), stdout=-1, stderr=-1) as child:
        child.stdout.readline()
        os.kill(child.pid, signal.SIGINT)
        assert b"KeyboardInterrupt" in child.communicate(timeout=60)[1]
