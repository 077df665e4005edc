"""Semaphores and fences, which need no device."""

import threading

import anyio
import pytest

import timelane as tl
from helpers.waiting import closed_fence, outcome, recorded, until
from timelane.queues.timeline.critical_section import holds_lock

pytestmark = pytest.mark.anyio


def registered(semaphore):
    return sum(map(len, semaphore._counter._waiting.values()))


@pytest.mark.parametrize("value", [5, 4, 0, -1, 2**64, 6.0, "7", None])
def test_a_value_only_rises(value):
    semaphore = tl.Semaphore(5)
    with pytest.raises(tl.InputError):
        semaphore.signal(value)
    assert semaphore.value == 5
    semaphore.signal(2**64 - 1)
    assert semaphore.value == 2**64 - 1


async def test_a_reached_value_is_waited_for_at_once_and_again():
    semaphore = tl.Semaphore(3)
    for value in (3, 3, 0, 2):
        with pytest.raises(StopIteration):
            semaphore.wait(value).send(None)
        semaphore.at(value).wait_blocking()


@pytest.mark.parametrize("from_thread", [False, True])
async def test_one_signal_wakes_every_waiter_that_it_passes(from_thread):
    semaphore, woken = tl.Semaphore(), []

    async def wait(value):
        await semaphore.wait(value)
        woken.append(value)

    blocked = threading.Thread(target=semaphore.at(2).wait_blocking)
    blocked.start()
    async with anyio.create_task_group() as tasks:
        for value in (1, 2, 2, 5, 6):
            tasks.start_soon(wait, value)
        await until(lambda: registered(semaphore) == 6)
        if from_thread:
            threading.Thread(target=semaphore.signal, args=(5,)).start()
        else:
            semaphore.signal(5)
        await until(lambda: len(woken) == 4)
        blocked.join()
        assert sorted(woken) == [1, 2, 2, 5]
        semaphore.signal(6)
    assert woken[-1] == 6


@pytest.mark.parametrize("timeout", [0, -1, 0.001])
async def test_a_timeout_changes_nothing(timeout):
    semaphore = tl.Semaphore(name="frames")
    with pytest.raises(TimeoutError, match="nobody is due to signal semaphore 'frames' >= 1"):
        await semaphore.wait(1, timeout)
    with pytest.raises(TimeoutError):
        semaphore.at(1).wait_blocking(timeout)
    with pytest.raises(TimeoutError):
        await tl.wait_any(semaphore.at(1), semaphore.at(2), timeout=timeout)
    assert registered(semaphore) == 0
    semaphore.signal(1)
    await semaphore.wait(1, timeout)


@pytest.mark.parametrize("timeout", ["1", float("nan")])
async def test_a_timeout_must_be_a_number(timeout):
    with pytest.raises(tl.InputError, match="timeout"):
        await closed_fence().wait(timeout)


@pytest.mark.parametrize("timeout", [None, 100, float("inf")])
async def test_a_cancelled_waiter_leaves_nothing_registered(timeout):
    first, second = tl.Semaphore(), tl.Semaphore()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(tl.Fence.join(first.at(1), second.at(1)).wait, timeout)
        tasks.start_soon(tl.wait_any, first.at(2), second.at(2))
        await until(lambda: registered(first) == 2)
        tasks.cancel_scope.cancel()
    assert registered(first) == registered(second) == 0
    first.signal(2)


async def test_a_join_keeps_the_highest_value_of_each_semaphore():
    a, b = tl.Semaphore(), tl.Semaphore()
    joined = tl.Fence.join(a.at(1), None, [a.at(3), b.at(2)], a.at(2), tl.Fence())
    assert joined == tl.Fence.join(b.at(2), a.at(3))
    assert len(joined.points) == 2
    assert tl.Fence().reached and tl.Fence.join().reached and tl.Fence.join(None).reached
    await tl.Fence()


def test_signalling_a_fence_signals_every_member_or_none():
    a, b = tl.Semaphore(), tl.Semaphore(2)
    with pytest.raises(tl.InputError, match="already at 2"):
        tl.Fence.join(a.at(1), b.at(2)).signal()
    assert (a.value, b.value) == (0, 2)
    tl.Fence.join(a.at(1), b.at(3)).signal()
    assert (a.value, b.value) == (1, 3)


async def test_failing_a_fence_fails_every_member():
    a, b, error = closed_fence(), closed_fence(), KeyError()
    tl.Fence.join(a, b).fail(error)
    assert (await outcome(a)).__cause__ is (await outcome(b)).__cause__ is error


async def test_failure_is_permanent_and_the_first_error_stays():
    semaphore, first, seen = tl.Semaphore(2), KeyError(), []

    async def wait():
        seen.append(await outcome(semaphore.wait(3)))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(wait)
        await until(lambda: registered(semaphore))
        semaphore.fail(first)
        semaphore.fail(ValueError())
    await wait()
    for attempt in (semaphore.at(9).wait_blocking, semaphore.at(3).signal):
        with pytest.raises(tl.ExecutionError) as raised:
            attempt()
        seen.append(raised.value)
    assert [(type(e), e.__cause__) for e in seen] == [(tl.ExecutionError, first)] * 4


async def test_what_was_reached_stays_reached():
    semaphore = tl.Semaphore(2)
    semaphore.fail(KeyError())
    await semaphore.wait(2)
    assert semaphore.at(2).reached and semaphore.value == 2


async def test_a_wait_on_several_raises_as_soon_as_one_fails():
    failing, other = tl.Semaphore(), tl.Semaphore()

    async def wait():
        with pytest.raises(tl.ExecutionError):
            await tl.Fence.join(other.at(1), failing.at(1))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(wait)
        await until(lambda: registered(other))
        failing.fail(KeyError())
    assert registered(other) == 0
    other.signal(1)


async def test_wait_any_names_one_that_was_reached():
    a, b, c = closed_fence(), closed_fence(), closed_fence()
    threading.Thread(target=b.signal).start()
    assert await tl.wait_any(a, b) == 1
    a.fail(KeyError())
    assert await tl.wait_any(a, b) == 1
    with pytest.raises(tl.ExecutionError):
        await tl.wait_any(c, a)
    with pytest.raises(tl.InputError):
        await tl.wait_any()


async def test_awaiting_a_semaphore_waits_for_the_work_submitted_so_far(async_device):
    semaphore, queue = tl.Semaphore(), async_device.queue()
    await semaphore
    for value in (1, 2, 3):
        queue.call(int, signal=semaphore.at(value))
    await semaphore
    assert semaphore.value == 3


@pytest.mark.parametrize("fails", [False, True])
def test_a_long_chain_takes_no_stack(make_device, fails):
    length = 50_000
    device = make_device(max_pending=length)
    queue = device.queue()
    last = first = closed_fence()
    for _ in range(length):
        last = queue.execute(wait=last)
    first.fail(KeyError()) if fails else first.signal()
    assert last.reached != fails
    assert device.stats().pending == 0


@pytest.mark.models
@pytest.mark.parametrize("fails", [False, True])
def test_a_chain_of_a_million_takes_no_stack(make_device, fails):
    device = make_device(max_pending=10**6)
    queue, steps = device.queue(), tl.Semaphore()
    for step in range(1, 10**6 + 1):
        queue.execute(wait=steps.at(step), signal=steps.at(step + 1))
    steps.fail(KeyError()) if fails else steps.signal(1)
    assert (steps.value, device.stats().pending) == (0 if fails else 10**6 + 1, 0)


def test_no_function_of_a_users_runs_inside_a_step(any_device):
    queue, held = any_device.queue(), []
    queue.call(lambda: held.append(holds_lock())).result()
    queue.execute(recorded(("dispatch", lambda _: held.append(holds_lock())))).wait_blocking()
    assert held == [False, False]


def test_a_bare_semaphore_is_no_fence(make_device):
    queue = make_device().queue()
    for option in ("wait", "signal"):
        with pytest.raises(tl.InputError, match=r"semaphore\.at\(value\)"):
            queue.execute(**{option: tl.Semaphore()})
