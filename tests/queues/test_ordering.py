"""What every device promises of the order and the failure of queue operations."""

import contextvars
import gc
import threading
import weakref

import anyio
import numpy as np
import pytest

import timelane as tl
from helpers.kinds import open_device
from helpers.waiting import at_rest, closed_fence, outcome, recorded, turns
from timelane.queues.device import HOST_LANES
from timelane.queues.queue import wrap_affinity

pytestmark = pytest.mark.anyio


def fail(error):
    raise error


async def test_work_starts_when_its_waits_are_met(async_device):
    queue, first, second, ran = async_device.queue(), closed_fence(), closed_fence(), []
    pending = queue.call(ran.append, 1, wait=[first, second])
    first.signal()
    await queue.call(int)
    assert not ran and not pending.fence.reached
    second.signal()
    await pending
    assert ran == [1]


async def test_writes_are_visible_at_the_signal(any_device):
    queue, done = any_device.queue(), closed_fence()
    buffer, ready = queue.alloca(3 << 20)
    queue.execute(recorded(("fill", buffer, 7)), wait=ready, signal=done)
    await done
    assert (buffer.numpy() == 7).all()


def test_a_submission_to_the_blocking_device_returns_when_it_is_done(make_device):
    queue, start = make_device("sync").queue(), closed_fence()
    threading.Thread(target=start.signal).start()
    pending = queue.call(lambda: 7, wait=start)
    assert pending.fence.reached and pending.result() == 7


@pytest.mark.parametrize("lanes", [(1, 1), (1, 2)])
async def test_a_consumer_may_be_submitted_before_its_producer(async_device, lanes):
    consumers, producers = map(async_device.queue, lanes)
    made, order = closed_fence(), []
    done = consumers.execute(recorded(("dispatch", lambda _: order.append("use"))), wait=made)
    producers.execute(recorded(("dispatch", lambda _: order.append("make"))), signal=made)
    await done
    assert order == ["make", "use"]


async def test_a_submission_without_commands_is_a_barrier(any_device):
    queue, ran, passed = any_device.queue(), [], closed_fence()
    await queue.execute(wait=[queue.call(ran.append, n) for n in range(5)], signal=passed)
    assert len(ran) == 5 and passed.reached


async def test_several_command_buffers_run_as_one(any_device):
    queue = any_device.queue()
    buffer, ready = queue.alloca(8)
    first = recorded(("fill", buffer[:4], 1), ("barrier",))
    await queue.execute(first, recorded(("copy", buffer[:4], buffer[4:])), wait=ready)
    assert buffer.numpy().tolist() == [1] * 8


@pytest.mark.parametrize(
    ("affinity", "lanes", "mask"),
    [(0b0101, 4, 0b0101), (0b0101, 2, 0b01), (1 << 70, 4, 0b0100), (-1, 4, -1), (0b11, 2, -1)],
)
def test_affinity_wraps_to_the_number_of_lanes(affinity, lanes, mask):
    assert wrap_affinity(affinity, lanes) == mask


def test_affinity_chooses_the_lanes(make_device):
    device, names = make_device(lanes=4), set()
    commands = tl.CommandBuffer()
    commands.dispatch(lambda _: names.add(threading.current_thread().name[-1]), workgroups=(200,))
    device.queue(0b1010).execute(commands.end()).wait_blocking()
    assert names and names <= {"1", "3"}


def test_an_affinity_of_no_lanes_is_refused(any_device):
    with pytest.raises(tl.InputError, match="names no lane"):
        any_device.queue(0)


async def test_flush_is_allowed_but_never_needed(any_device):
    queue = any_device.queue()
    assert await queue.call(int, "1") == 1
    pending = queue.call(int, "2")
    queue.flush()
    assert await pending == 2


async def test_the_work_keeps_what_it_needs(async_kind):
    start, done, seen = closed_fence(), closed_fence(), []

    def submit():
        queue = open_device(async_kind).queue()
        buffer, ready = queue.alloca(4, wait=start)
        look = ("dispatch", lambda _, b: seen.extend(b.numpy().tolist()), buffer)
        queue.execute(recorded(("fill", buffer, 9), ("barrier",), look), wait=ready, signal=done)

    submit()
    gc.collect()
    start.signal()
    await done
    assert seen == [9] * 4


async def test_finished_work_lets_go_of_its_arguments(any_device):
    argument = np.zeros(1)
    alive = weakref.ref(argument)
    pending = any_device.queue().call(len, argument)
    del argument
    assert await pending == 1
    assert alive() is None


async def test_an_impossible_signal_is_refused(any_device):
    queue, semaphore = any_device.queue(), tl.Semaphore(2)
    with pytest.raises(tl.InputError, match="already at 2"):
        queue.execute(signal=semaphore.at(2))
    for waited in (3, 4):
        with pytest.raises(tl.InputError, match="its own signal"):
            queue.execute(wait=semaphore.at(waited), signal=semaphore.at(3))
    assert any_device.stats().submissions == 0
    await queue.execute(wait=semaphore.at(2), signal=semaphore.at(3))


async def test_two_operations_cannot_promise_one_value(async_device):
    queue, done = async_device.queue(), closed_fence()
    own = queue.execute(wait=closed_fence(), signal=done)
    with pytest.raises(tl.InputError, match="already due"):
        queue.execute(signal=done)
    with pytest.raises(tl.InputError, match="its own fence"):
        own.signal()


async def test_signals_take_effect_in_the_order_of_their_values(async_device):
    queue, semaphore, start = async_device.queue(), tl.Semaphore(), closed_fence()
    slow = queue.call(int, wait=start, signal=semaphore.at(1))
    await queue.call(int, signal=semaphore.at(2))
    assert semaphore.value == 0
    start.signal()
    await slow
    assert semaphore.value == 2


@pytest.mark.parametrize("how", ["fails", "is cancelled"])
async def test_a_semaphore_fails_with_an_operation_that_was_due(async_device, how):
    queue, semaphore, start = async_device.queue(), tl.Semaphore(), closed_fence()
    lower = queue.call(fail, KeyError(), wait=start, signal=semaphore.at(1))
    await queue.call(int, signal=semaphore.at(2))
    start.signal() if how == "fails" else lower.cancel()
    cause = (await outcome(semaphore.wait(2))).__cause__
    assert isinstance(cause, KeyError if how == "fails" else tl.Cancelled)
    assert semaphore.value == 0


async def test_a_failure_skips_all_that_follows_and_nothing_else(any_device):
    queue, root, ran, last = any_device.queue(), KeyError("root"), [], closed_fence()
    buffer, ready = queue.alloca(64)
    failing = queue.call(fail, root, wait=ready)
    skipped = queue.execute(recorded(("dispatch", ran.append)), wait=failing)
    freed = queue.dealloca(buffer, wait=skipped)
    after = queue.call(ran.append, 1, wait=freed, signal=last)
    assert await outcome(failing) is root
    for waitable in (failing.fence, skipped, freed, after, last):
        error = await outcome(waitable)
        assert type(error) is tl.ExecutionError and error.__cause__ is root
    assert not ran and any_device.stats().live_bytes == 0
    assert await queue.call(int, "3") == 3


async def test_a_dispatch_that_raises_fails_its_submission(any_device):
    root, ran = KeyError(), []
    commands = recorded(("dispatch", lambda _: fail(root)), ("barrier",), ("dispatch", ran.append))
    assert (await outcome(any_device.queue().execute(commands))).__cause__ is root
    assert not ran


@pytest.mark.parametrize("kind", [StopIteration, SystemExit, KeyboardInterrupt, GeneratorExit])
async def test_no_kind_of_exception_kills_a_lane(any_device, kind):
    queue = any_device.queue()
    assert isinstance((await outcome(queue.call(fail, kind()).fence)).__cause__, kind)
    assert await queue.call(int) == 0


async def test_a_failure_is_inherited_only_when_every_wait_has_settled(async_device):
    queue, failing, slow = async_device.queue(), closed_fence(), closed_fence()
    pending = queue.call(int, wait=[failing, slow])
    failing.fail(KeyError())
    await turns()
    with pytest.raises(TimeoutError):
        await pending.fence.wait(0)
    slow.signal()
    assert isinstance((await outcome(pending)).__cause__, KeyError)


async def test_a_host_call_may_submit_and_wait(any_device):
    queue = any_device.queue()

    def nest(depth):
        return depth and 1 + queue.call(nest, depth - 1).result()

    depth = 10 if hasattr(any_device, "seed") else HOST_LANES + 5
    assert await queue.call(nest, depth) == depth


async def test_an_async_host_call_runs_on_the_submitters_loop(async_device):
    queue = async_device.queue()

    async def work(value):
        await anyio.lowlevel.checkpoint()
        return threading.get_ident(), await queue.call(int, value)

    assert await queue.call(work, "4") == (threading.get_ident(), 4)
    assert await queue.call(lambda: work("5")) == (threading.get_ident(), 5)
    assert isinstance(await outcome(queue.call(work, "x")), ValueError)


def test_an_async_host_call_needs_a_loop(any_device):
    with pytest.raises(tl.Error, match="needs an event loop"):
        any_device.queue().call(anyio.sleep, 0)


async def test_a_pending_argument_is_replaced_by_its_result(any_device):
    queue = any_device.queue()
    pair = queue.call(lambda: {"a": (1, 2)})
    assert await queue.call(lambda x, y: (x, y), pair["a"][1], pair) == (2, {"a": (1, 2)})


async def test_a_blocking_host_call_does_not_hold_up_commands(make_device, gate):
    queue = make_device(lanes=1).queue()
    calls = [queue.call(gate, n) for n in range(8)]
    await gate.entered(8)
    await queue.execute(recorded(("dispatch", id)))
    gate.open()
    assert [await call for call in calls] == list(range(8))


async def test_host_calls_see_their_callers_context(async_device):
    queue, variable, start = async_device.queue(), contextvars.ContextVar("v"), closed_fence()

    async def read():
        return variable.get()

    calls = []
    for value, fn in enumerate((variable.get, read, variable.get, read)):
        variable.set(value)
        calls.append(queue.call(fn, wait=start))
    start.signal()
    assert [await call for call in calls] == [0, 1, 2, 3]


async def test_past_max_pending_a_submission_is_refused(async_kind, make_device):
    device, start = make_device(async_kind, max_pending=2), closed_fence()
    queue, unused, commands = device.queue(), closed_fence(), recorded(("dispatch", id))
    buffer, ready = queue.alloca(8)
    await ready
    waiting = [queue.call(int, wait=start) for _ in range(2)]
    with pytest.raises(tl.Overloaded, match="max_pending"):
        queue.execute(commands, signal=unused)
    await queue.dealloca(buffer)
    start.signal()
    await tl.Fence.join(waiting)
    await queue.execute(commands, signal=unused)
    await at_rest(device)
    assert (device.stats().pending, device.stats().submissions) == (0, 5)


async def test_blocking_where_the_loop_is_needed_raises(any_device):
    with pytest.raises(tl.Error, match="await fence"):
        closed_fence().wait_blocking()
    with pytest.raises(tl.Error, match="use `await"):
        any_device.queue().call(anyio.sleep, 0).result()
    assert any_device.queue().call(int, "2").result() == 2
