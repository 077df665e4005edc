"""What every device promises of a module's calls."""

import contextvars
import gc
import threading
import weakref
from functools import partial

import anyio
import numpy as np
import pytest

import timelane as tl
from helpers.kinds import REMOTE
from helpers.waiting import at_rest, closed_fence, outcome, turns, until, watchers
from timelane.queues.timeline.critical_section import run_locked

pytestmark = pytest.mark.anyio

VECTOR = tl.Spec(("n",), "float32")
SCALAR = tl.Spec((), "float32")
ONES = np.ones(4, np.float32)
LARGE = np.ones(1 << 18, np.float32)
"""Too large to run inline."""


def double(x):
    return x * 2


def room_for_one(kind):
    """For one call that doubles `LARGE`. A device with memory of its own holds the input too."""
    return LARGE.nbytes * (2 if kind in REMOTE else 1)


def hosted(fn):
    return lambda x: tl.host_call(fn, x * 2, result=VECTOR) + 1


def forever(x):
    return tl.while_loop(lambda x: x.sum() > 0, lambda x: x * 1, x)


async def test_the_three_ways_to_call_agree(any_device):
    module = tl.compile(double, VECTOR, device=any_device)
    for x in (ONES, LARGE, ONES[:0]):
        for result in (await module.invoke(x), await module.submit(x), module(x)):
            np.testing.assert_array_equal(result, x * 2)
    await at_rest(any_device)
    assert (any_device.stats().live_bytes, any_device.stats().submissions) == (0, 9)


async def test_a_thousand_calls_get_their_own_answers_with_no_thread_each(cpu):
    weight = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    module = tl.compile(lambda x: x @ weight, tl.Spec(("n", 256), "float32"), device=cpu)
    before, most, right, sums = threading.active_count(), 0, [], weight.sum(0)

    async def call(number):
        nonlocal most
        result = await module.invoke(np.full((32 + number % 7, 256), number, np.float32))
        most = max(most, threading.active_count())
        right.append(np.abs(result - number * sums).max() <= 1e-4 * number)

    async with anyio.create_task_group() as tasks:
        for number in range(1000):
            tasks.start_soon(call, number)
    assert right == [True] * 1000
    assert most - before <= cpu.stats().lanes + 1


TABLE = np.arange(40, dtype=np.float32).reshape(10, 4)
IDS, SCALE = np.array([[1, 2]]), np.ones(2, np.float32)
BAD_INPUTS = {
    r"'scale' is missing.*expected \['ids', 'scale'\].*got \['ids'\]": {"ids": IDS},
    "there is no input 'extra'": {"ids": IDS, "scale": SCALE, "extra": IDS},
    r"'ids' must have shape \(1, 'n'\).*has shape \(2,\)": {"ids": IDS[0], "scale": SCALE},
    r"'ids' must have shape \(1, 'n'\).*has shape \(2, 1\)": {"ids": IDS.T, "scale": SCALE},
    r"'scale'.*n is 2 in input 'ids'.*has shape \(4,\)": {"ids": IDS, "scale": ONES},
    "'ids' must be int64, but is float32": {"ids": SCALE[None], "scale": SCALE},
    r"test_calls.py.*index 10 is out of range.*size 10": {"ids": IDS + 8, "scale": SCALE},
}


async def test_a_bad_input_is_named_and_the_next_call_works(any_device):
    def embed(ids, scale):
        return tl.asarray(TABLE)[ids] * scale[:, None]

    module = tl.compile(embed, tl.Spec((1, "n"), "int64"), VECTOR, device=any_device)
    for message, inputs in BAD_INPUTS.items():
        with pytest.raises(tl.InputError, match=message):
            await module.invoke(inputs)
        with pytest.raises(tl.InputError, match=message):
            await module.submit(inputs)
        np.testing.assert_array_equal(await module.invoke(IDS, SCALE), TABLE[IDS])
    await at_rest(any_device)
    assert any_device.stats().live_bytes == 0


async def test_a_suspended_call_holds_up_nothing_else_and_resumes_intact(any_device):
    gates, seen = {1: closed_fence(), 2: tl.Fence()}, []

    async def host(x):
        seen.append(float(x))
        await gates[int(x)]
        return x + 10

    def step(x):
        return tl.cond(x > 0, lambda x: tl.host_call(host, x, result=SCALAR), lambda x: -x, x)

    inner = tl.compile(step, SCALAR, device=any_device)
    module = tl.compile(
        lambda x: tl.cond(inner(x) > 11, lambda x: x * 100, lambda x: x * 7, x) + x * 2,
        SCALAR,
        device=any_device,
    )
    slow = module.submit(np.float32(1))
    await until(lambda: seen)
    assert await module.invoke(np.float32(2)) == 204
    assert not slow.fence.reached
    gates[1].signal()
    assert await slow == 9 and seen == [1, 2]


async def test_a_call_waits_for_wait_and_signals_signal(any_device):
    module = tl.compile(double, VECTOR, device=any_device)
    start, done, x = closed_fence(), closed_fence(), ONES.copy()
    pending = module.submit(x, wait=start, signal=done)
    x[:] = 0
    await module.invoke(LARGE)
    assert not done.reached
    start.signal()
    await done
    assert pending.result(timeout=0).tolist() == [2] * 4


async def test_a_call_that_ignores_its_inputs_still_waits(any_device):
    for function in (lambda x: x, lambda x: tl.full((2,), 1.0), lambda x: x[:0]):
        start = closed_fence()
        pending = tl.compile(function, VECTOR, device=any_device).submit(ONES, wait=start)
        await turns()
        assert not pending.fence.reached
        start.fail(KeyError())
        assert isinstance((await outcome(pending)).__cause__, KeyError)


@pytest.mark.parametrize("how", ["wait fails", "cancel", "timeout", "poll"])
async def test_a_call_that_does_not_succeed_fails_its_signal(any_device, how):
    module = tl.compile(double, VECTOR, device=any_device)
    start, done, root = closed_fence("start"), closed_fence(), KeyError()
    timeout = {"timeout": 0.001, "poll": 0}.get(how)
    pending = module.submit(ONES, wait=start, signal=done, timeout=timeout)
    if how == "wait fails":
        start.fail(root)
    elif how == "cancel":
        pending.cancel()
    error = await outcome(pending)
    if how == "wait fails":
        assert type(error) is tl.ExecutionError and error.__cause__ is root
    else:
        root = error
        assert type(error) is (tl.Cancelled if how == "cancel" else TimeoutError)
        assert how == "cancel" or "nobody is due to signal semaphore 'start'" in str(error)
    assert (await outcome(done)).__cause__ is root
    await at_rest(any_device)
    assert any_device.stats().live_bytes == 0 and not watchers(start)


async def test_pendings_chain_with_no_host_wait(any_device):
    module = tl.compile(lambda x: {"up": x + 1, "down": x - 1}, VECTOR, device=any_device)
    start = closed_fence()
    last = first = module.submit(ONES, wait=start)
    for _ in range(1200):
        last = module.submit(last["up"])
    start.signal()
    assert (await last["down"]).tolist() == [1200] * 4
    assert (await module.invoke(first[1]))["up"].tolist() == [1] * 4
    for wrong in (first, first["sideways"], first[2]):
        with pytest.raises(tl.InputError, match="input 'x'"):
            await module.invoke(wrong)


async def test_results_are_the_callers_for_good(any_device):
    module, x = tl.compile(lambda x: (x, x + 1, x + 1), VECTOR, device=any_device), LARGE.copy()
    results = await module.invoke(x)
    results[2][:] = 5
    x[:] = 9
    await module.invoke(x)
    await any_device.aclose()
    assert [result.max() for result in results] == [1, 2, 5]


@pytest.mark.parametrize("how", ["scope", "timeout", "pending", "blocking"])
async def test_an_endless_call_can_be_stopped(any_device, how):
    module = tl.compile(forever, VECTOR, device=any_device)
    if how == "scope":
        with anyio.move_on_after(0.01):
            await module.invoke(ONES)
    elif how == "pending":
        with module.submit(ONES):
            await turns()
    else:
        with pytest.raises(TimeoutError):
            module(ONES, timeout=0.01) if how == "blocking" else await module.invoke(
                ONES, timeout=0.01
            )
    await at_rest(any_device)
    assert any_device.stats().live_bytes == 0
    assert not (await module.invoke(ONES * 0)).any()


async def test_a_cancelled_call_keeps_its_memory_until_its_kernels_stop(cpu):
    weight = np.eye(512, dtype=np.float32)

    def heavy(x):
        for _ in range(8):
            x = np.maximum(x @ weight, 0)
        return x

    module = tl.compile(heavy, tl.Spec(("n", 512), "float32"), device=cpu)
    x = np.ones((512, 512), np.float32)
    for _ in range(5):
        doomed = module.submit(x * 7)
        await turns()
        doomed.cancel()
        # If this reused the memory of kernels that still run, they would write sevens into it.
        assert (await module.invoke(x[:500]) == 1).all()
    await at_rest(cpu)
    assert cpu.stats().live_bytes == 0


async def test_calls_that_run_inline_let_other_tasks_run_and_can_be_cancelled(cpu):
    module = tl.compile(double, VECTOR, device=cpu)

    async def spin():
        while True:
            await module.invoke(ONES)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(spin)
        await until(lambda: cpu.stats().submissions > 3)
        tasks.cancel_scope.cancel()


async def test_a_host_call_sees_its_own_callers_context(any_device):
    variable, results = contextvars.ContextVar("caller"), {}
    module = tl.compile(hosted(lambda x: x * variable.get()), VECTOR, device=any_device)

    async def call(number):
        variable.set(number)
        results[number] = (await module.invoke(ONES))[0]

    async with anyio.create_task_group() as tasks:
        for number in range(5):
            tasks.start_soon(call, number)
    assert results == {number: 2 * number + 1 for number in range(5)}


async def test_calls_that_share_no_state_overlap(cpu, gate):
    module = tl.compile(hosted(gate), VECTOR, device=cpu)
    calls = [module.submit(ONES * number) for number in range(4)]
    await gate.entered(4)
    gate.open()
    assert [(await call)[0] for call in calls] == [1, 3, 5, 7]


async def test_a_higher_priority_gets_memory_first(async_kind, make_device):
    device = make_device(async_kind, memory_limit=room_for_one(async_kind))
    module, order = tl.compile(double, VECTOR, device=device), []
    held, _ = device.queue().alloca(room_for_one(async_kind))

    done = {priority: closed_fence() for priority in (0, 2, -1, 1)}

    async with anyio.create_task_group() as tasks:
        for priority, fence in done.items():
            run_locked(fence.points[0][0].watch, 1, lambda _, each=priority: order.append(each))
            tasks.start_soon(partial(module.invoke, LARGE, priority=priority, signal=fence))
        await until(lambda: device.stats().pending == 4)
        device.queue().dealloca(held)
    await at_rest(device)
    assert order == [2, 1, 0, -1]


async def test_invoke_waits_for_room_and_submit_is_refused(any_kind, make_device):
    device = make_device(any_kind, memory_limit=3 * LARGE.nbytes)
    module, right = tl.compile(double, VECTOR, device=device), []

    async def call():
        right.append((await module.invoke(LARGE) == 2).all())

    async with anyio.create_task_group() as tasks:
        for _ in range(20):
            tasks.start_soon(call)
    assert right == [True] * 20 and device.stats().peak_bytes <= 3 * LARGE.nbytes
    with pytest.raises(tl.OutOfMemory, match=f"{4 * LARGE.nbytes} bytes.*{3 * LARGE.nbytes} bytes"):
        await module.invoke(np.tile(LARGE, 4))
    start = closed_fence()
    waiting = [module.submit(LARGE, wait=start) for _ in range(2)]
    with pytest.raises(tl.Overloaded, match="memory_limit"):
        module.submit(np.tile(LARGE, 2))
    start.signal()
    await tl.Fence.join(waiting)


async def test_snapshots_leave_room_to_run_the_calls_that_hold_them(any_kind, make_device):
    device, start = make_device(any_kind, memory_limit=3 * LARGE.nbytes), closed_fence()
    module = tl.compile(double, VECTOR, device=device)
    calls = [module.submit(LARGE, wait=start) for _ in range(2)]
    with pytest.raises(tl.Overloaded, match="too little"):
        module.submit(LARGE, wait=start)
    start.signal()
    assert [(await call)[0] for call in calls] == [2, 2]
    assert device.stats().live_bytes == 0


async def test_max_pending_counts_calls_and_not_their_parts(any_kind, make_device):
    device, start = make_device(any_kind, max_pending=1), closed_fence()
    module = tl.compile(hosted(np.negative), VECTOR, device=device)
    pending = module.submit(ONES, wait=start)
    with pytest.raises(tl.Overloaded):
        await module.invoke(ONES)
    with pytest.raises(tl.Overloaded):
        module.submit(ONES)
    start.signal()
    assert (await pending)[0] == -1
    await at_rest(device)
    assert device.stats().live_bytes == 0


async def test_closing_a_module_drains_it_and_frees_its_weights(any_device):
    module, start = tl.compile(lambda x: x * ONES.cumsum(), ONES, device=any_device), closed_fence()
    code = weakref.ref(module.loaded.compiled)
    pending = module.submit(ONES, wait=start)
    closed = module.close()
    with pytest.raises(tl.DeviceClosed):
        await module.invoke(ONES)
    assert not closed.reached and "call of 'main'" in closed.explain()
    start.signal()
    await closed
    await module.close()
    gc.collect()
    assert (await pending).tolist() == [1, 2, 3, 4] and code() is None


async def test_closing_a_device_finishes_or_cancels_its_calls(any_device):
    module = tl.compile(hosted(np.negative), VECTOR, device=any_device)
    small = tl.compile(double, VECTOR, device=any_device)
    async with any_device:
        able, blocked = module.submit(LARGE), module.submit(ONES, wait=closed_fence())
    assert able.result(timeout=0)[0] == -1
    assert isinstance(await outcome(blocked), tl.Cancelled)
    for each in (module, small):
        assert isinstance(await outcome(each.invoke(ONES)), tl.DeviceClosed)
    assert any_device.stats().live_bytes == 0


async def test_a_blocking_call_that_needs_the_loop_raises(any_device):
    async def negate(x):
        return -x

    module = tl.compile(hosted(negate), VECTOR, device=any_device)
    plain = tl.compile(double, VECTOR, device=any_device)
    for blocked in (
        lambda: module(ONES),
        lambda: module.submit(ONES).result(),
        lambda: plain(ONES, wait=closed_fence()),
    ):
        with pytest.raises(tl.Error, match="await "):
            blocked()
    assert (await module.invoke(ONES))[0] == -1


async def test_blocking_on_memory_that_only_the_loop_can_free_raises(any_kind, make_device):
    device = make_device(any_kind, memory_limit=room_for_one(any_kind))
    module, queue = tl.compile(double, VECTOR, device=device), device.queue()
    held, _ = queue.alloca(1)
    with pytest.raises(tl.Error, match=r"await module\.invoke"):
        module(LARGE)
    with pytest.raises(tl.Error, match="await "):
        queue.alloca(room_for_one(any_kind))[1].wait_blocking()
    queue.dealloca(held)
