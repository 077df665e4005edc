"""Forks of an instance, and the memory that they share."""

import pickle

import numpy as np
import pytest

import timelane as tl
from helpers import decoders
from helpers.accounts import bookkeeping_module, total_of
from helpers.kinds import PAGED
from helpers.streams import ROW, counter, decoder, history, rows
from helpers.waiting import at_rest, closed_fence, outcome

pytestmark = pytest.mark.anyio


async def test_a_fork_sees_the_earlier_calls_that_succeed_and_no_others(any_device):
    module, start, broken = counter(any_device), closed_fence(), closed_fence()
    calls = [module.submit([1], wait=start), module.submit([10], wait=broken), module.submit([100])]
    branch = module.fork()
    twig = branch.fork()
    later = module.submit([1000]), branch.submit([5]), twig.submit([0])
    broken.fail(KeyError())
    start.signal()
    assert isinstance(await outcome(calls[1]), tl.Error)
    assert [(await each).item() for each in later] == [101, 101, 101]
    assert [(await each.invoke([0])).item() for each in (module, branch, twig)] == [1101, 106, 101]


@pytest.mark.parametrize("function", ["one", "loop", "hosted"])
async def test_state_that_is_written_in_place_is_copied_first(function, any_device):
    module = bookkeeping_module(any_device)
    await module.invoke(0, 1, function=function)
    branches = [module.fork() for _ in range(2)]
    await branches[0].invoke(1, 2, function=function)
    await module.invoke(2, 4, function=function)
    reads = [await each.invoke(function="read") for each in (module, *branches)]
    assert [total_of(each) for each in reads] == [5, 3, 1]


def counters(device):
    """A module with 1 MiB of state."""
    table = tl.State(np.zeros(1 << 18, "float32"))

    def add(row):
        rows = table.get()
        rows[row] += 1
        table.set(rows)
        return rows[row]

    return tl.compile(add, tl.Spec((), "int64"), device=device)


def test_the_copies_of_a_state_that_only_forks_hold_count_against_the_limit(make_device):
    module = counters(device := make_device(memory_limit=7 << 19))
    module(0)
    branches = [module.fork() for _ in range(3)]
    assert device.stats().live_bytes == 0
    assert [each(0) for each in (module, *branches[:2])] == [2, 2, 2]
    assert device.stats().live_bytes == 3 << 20
    with pytest.raises(tl.OutOfMemory):
        module.fork()(0)
    for branch in branches:
        branch.close()
    assert (device.stats().live_bytes, module(0)) == (0, 3)


def test_a_state_that_is_left_to_a_fork_does_not_take_the_count_over_the_limit(make_device):
    module = counters(device := make_device(memory_limit=7 << 19))
    module(0)
    heir, *others = [module.fork() for _ in range(4)]
    assert [each(0) for each in others] == [2, 2, 2]
    module.close()
    assert device.stats().peak_bytes == 7 << 19
    for branch in others:
        branch.close()
    assert heir(0) == 2


@pytest.mark.parametrize("first", [0, 1])
async def test_either_may_be_closed_first_even_before_the_fork_is_made(first, any_device):
    module, start = history(any_device), closed_fence()
    module.submit(rows(20), wait=start)
    pair = [module, module.fork()]
    closed = pair.pop(first).close()
    start.signal()
    await closed
    assert await pair[0].invoke(rows(1)) == 21
    await pair[0].close()
    assert any_device.stats().live_bytes == 0


@pytest.mark.parametrize("any_kind", PAGED)
async def test_the_common_part_is_charged_once(any_device):
    module = history(any_device)
    await module.invoke(rows(200))
    branches = [module.fork() for _ in range(16)]
    assert any_device.stats().live_bytes == 200 * ROW
    for number, branch in enumerate(branches):
        assert await branch.invoke(rows(4, number)) == 200 + 4 * number
    await at_rest(any_device)
    assert any_device.stats().live_bytes == (200 + 16 * 4) * ROW
    assert await module.invoke(rows(0)) == 200


async def test_forks_of_forks_keep_their_own_past_at_any_depth(any_device):
    line = [history(any_device)]
    for depth in range(1, 9):
        await line[-1].invoke(rows(10))
        line.append(line[-1].fork())
        await line[-2].invoke(rows(1, 1000 * depth))
    totals = [(await each.invoke(rows(0))).item() for each in line]
    assert totals == [*(1010 * depth for depth in range(1, 9)), 80]


async def test_a_fork_can_be_cut_back(any_device):
    module = history(any_device)
    for value in (1, 10, 100):
        await module.invoke(rows(12, value))
    for length, total in ((0, 0), (13, 22), (36, 1332)):
        assert await module.fork(length).invoke(rows(1, 5000)) == total + 5000
    assert await module.invoke(rows(0)) == 1332
    assert pickle.loads(pickle.dumps(module)).fork(13)(rows(0)) == 22


@pytest.mark.linux
def test_what_is_cut_off_is_given_back_once_nobody_sees_it(cpu):
    module = history(cpu)
    module(rows(400))
    branch = module.fork(8)
    module.close()
    assert cpu.stats().live_bytes == 8 * ROW
    assert branch(rows(1)) == 9


async def test_a_length_that_the_cache_does_not_reach_is_refused(any_device):
    module, start = history(any_device), closed_fence()
    await module.invoke(rows(3))
    await at_rest(any_device)
    with pytest.raises(tl.InputError, match="length=4: the cache holds 3 positions"):
        module.fork(4)
    module.submit(rows(1), wait=start)
    fits, too_long = module.fork(4), module.fork(5)
    start.signal()
    assert await fits.invoke(rows(0)) == 4
    with pytest.raises(tl.InputError, match="length=5: the cache holds 4 positions"):
        await too_long.invoke(rows(0))


def test_only_a_cache_can_be_cut_back(cpu):
    for module, problem in (
        (counter(cpu), r"cannot cut back \['total'\]"),
        (bookkeeping_module(cpu), "cannot cut back a `tl.State`"),
        (tl.compile(np.tanh, tl.Spec(3), device=cpu), "carries none"),
    ):
        with pytest.raises(tl.InputError, match=problem):
            module.fork(0)
    for length in (-1, 1.5, "2"):
        with pytest.raises(tl.InputError, match="length"):
            history(cpu).fork(length)


def test_a_closed_module_cannot_be_forked(cpu):
    module = history(cpu)
    module.close()
    with pytest.raises(tl.DeviceClosed):
        module.fork()


@pytest.mark.parametrize("form", [decoders.plain, decoders.grouped])
def test_a_stream_has_the_same_bits_however_its_past_was_made(form):
    model, (ids,) = form(), decoders.tokens([90])

    def logits(stream, start, stops):
        pieces = np.split(ids, [start, *stops], 1)[:-1]
        feeds = list(decoders.feeds(model, pieces))[1:]
        return np.concatenate([stream(feed) for feed in feeds], 1)

    whole = logits(decoder(form).instance(), 0, [90])
    stream = decoder(form).instance()
    np.testing.assert_array_equal(logits(stream, 0, [1, 9, 18, 50]), whole[:, :50])
    branch, cut = stream.fork(), stream.fork(23)
    np.testing.assert_array_equal(logits(stream, 50, [51, 90]), whole[:, 50:])
    np.testing.assert_array_equal(logits(branch, 50, [61, 62]), whole[:, 50:62])
    np.testing.assert_array_equal(logits(cut, 23, [31, 70]), whole[:, 23:70])
    twig = cut.fork(65)
    np.testing.assert_array_equal(logits(twig, 65, range(66, 91)), whole[:, 65:])
