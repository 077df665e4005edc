"""Queue-ordered memory and the memory limit."""

import gc

import numpy as np
import pytest

import timelane as tl
from helpers.waiting import at_rest, closed_fence, outcome, recorded, turns
from timelane.queues.timeline.critical_section import run_locked

pytestmark = pytest.mark.anyio


def address(buffer):
    return buffer.numpy().ctypes.data


async def test_alloca_takes_storage_only_when_its_waits_are_met(async_device):
    queue, start = async_device.queue(), closed_fence()
    buffer, ready = queue.alloca(100, wait=start)
    filled = queue.execute(recorded(("fill", buffer, 3)), wait=ready)
    assert async_device.stats().live_bytes == 0
    with pytest.raises(tl.InputError, match="no contents yet"):
        buffer.numpy()
    start.signal()
    await filled
    assert async_device.stats().live_bytes == 100 and buffer.numpy().sum() == 300


async def test_a_buffers_whole_life_needs_no_host_wait(any_device):
    queue, seen = any_device.queue(), []
    buffer, ready = queue.alloca(8)
    filled = queue.execute(recorded(("fill", buffer, np.float32(1.5))), wait=ready)
    read = queue.call(lambda: seen.extend(buffer.numpy("float32").tolist()), wait=filled)
    await queue.dealloca(buffer, wait=read)
    assert seen == [1.5, 1.5]
    assert (any_device.stats().live_bytes, any_device.stats().peak_bytes) == (0, 8)


async def test_a_freed_buffer_has_no_contents(any_device):
    queue = any_device.queue()
    buffer, ready = queue.alloca(8)
    with pytest.raises(tl.InputError, match="whole buffer"):
        queue.dealloca(buffer[:4])
    await queue.dealloca(buffer, wait=ready)
    with pytest.raises(tl.InputError, match="dealloca has run"):
        buffer.numpy()
    with pytest.raises(tl.InputError, match="already has a dealloca"):
        queue.dealloca(buffer)
    late = await outcome(queue.execute(recorded(("fill", buffer, 0))))
    assert isinstance(late.__cause__, tl.InputError)


async def test_a_refused_dealloca_can_be_made_again(any_device):
    queue = any_device.queue()
    buffer, ready = queue.alloca(8)
    with pytest.raises(tl.InputError):
        queue.dealloca(buffer, signal=tl.Semaphore(1).at(1))
    await queue.dealloca(buffer, wait=ready)
    assert any_device.stats().live_bytes == 0


async def test_a_view_keeps_its_storage_from_reuse(any_device):
    queue = any_device.queue()
    buffer, ready = queue.alloca(64)
    await queue.execute(recorded(("fill", buffer, 1)), wait=ready)
    view = buffer.numpy("int32", (4, 4))[1:]
    other, ready = queue.alloca(64, wait=queue.dealloca(buffer))
    await queue.execute(recorded(("fill", other, 2)), wait=ready)
    assert (view == 0x01010101).all()


async def test_storage_is_reused_within_a_pool_after_its_dealloca(async_device):
    queue, start = async_device.queue(), closed_fence()

    async def taken(pool=0):
        buffer, ready = queue.alloca(4096, pool)
        await ready
        return buffer

    first = await taken()
    place, freed = address(first), queue.dealloca(first, wait=start)
    early = await taken()
    start.signal()
    await freed
    elsewhere, late = await taken(pool=1), await taken()
    assert address(late) == place not in (address(early), address(elsewhere))


async def test_alloca_waits_its_turn_and_large_requests_are_not_starved(async_kind, make_device):
    device = make_device(async_kind, memory_limit=100, lanes=1)
    queue = device.queue()
    held, _ = queue.alloca(60)
    large, large_ready = queue.alloca(100)
    _small, small_ready = queue.alloca(10)
    await queue.execute(recorded(("dispatch", id)))
    assert not large_ready.reached and not small_ready.reached
    assert "waiting for memory (60 of 100 bytes" in device.explain()
    queue.dealloca(held)
    await large_ready
    assert not small_ready.reached
    queue.dealloca(large)
    await small_ready
    assert device.stats().peak_bytes == 100


def test_a_request_that_can_never_fit_is_refused_at_once(any_kind, make_device):
    with pytest.raises(tl.OutOfMemory, match=r"101 bytes.*100 bytes") as raised:
        make_device(any_kind, memory_limit=100).queue().alloca(101, wait=closed_fence())
    assert isinstance(raised.value, MemoryError)


async def test_a_cancelled_request_leaves_the_line(async_kind, make_device):
    queue = make_device(async_kind, memory_limit=100).queue()
    _held, _ = queue.alloca(60)
    _large, large_ready = queue.alloca(100)
    _small, small_ready = queue.alloca(10)
    large_ready.fail(tl.Cancelled())
    await small_ready


async def test_a_request_overtakes_if_memory_can_only_come_back_through_it(async_kind, make_device):
    queue = make_device(async_kind, memory_limit=100).queue()
    held, _ = queue.alloca(60)
    _large, large_ready = queue.alloca(100)
    scratch, ready = queue.alloca(30)
    queue.dealloca(held, wait=queue.dealloca(scratch, wait=ready))
    await large_ready


async def test_a_request_overtakes_once_a_later_signal_shows_the_need(async_kind, make_device):
    queue, used = make_device(async_kind, memory_limit=100).queue(), closed_fence()
    held, _ = queue.alloca(60)
    queue.dealloca(held, wait=used)
    _large, large_ready = queue.alloca(70)
    _scratch, ready = queue.alloca(30)
    queue.execute(wait=ready, signal=used)
    await large_ready


async def test_a_way_out_is_found_among_many_holders(make_device):
    queue, used = make_device(memory_limit=1001).queue(), closed_fence()
    for _ in range(1000):
        buffer, ready = queue.alloca(1)
        queue.dealloca(buffer, wait=[ready, used])
    _large, large_ready = queue.alloca(2)
    line = [queue.alloca(1) for _ in range(1000)]
    queue.execute(wait=line[-1][1], signal=used)
    await large_ready


async def test_if_all_who_hold_memory_wait_for_more_the_youngest_fails(async_kind, make_device):
    device = make_device(async_kind, memory_limit=100)
    queue, ends = device.queue(), []
    for held, _ in [queue.alloca(40), queue.alloca(40)]:
        more, ready = queue.alloca(40)
        ends.append((held, more, ready))
    ends = [queue.dealloca(a, wait=queue.dealloca(b, wait=ready)) for a, b, ready in ends]
    await ends[0]
    assert isinstance((await outcome(ends[1])).__cause__, tl.OutOfMemory)
    assert device.stats().live_bytes == 0


async def test_a_stream_of_buffers_stays_within_the_limit(async_kind, make_device):
    device = make_device(async_kind, memory_limit=1000)
    queue, start, ends = device.queue(), closed_fence(), []
    for number in range(200):
        buffer, ready = queue.alloca(100 + number)
        done = queue.execute(recorded(("fill", buffer, number)), wait=[ready, start])
        ends.append(queue.dealloca(buffer, wait=done))
    start.signal()
    await tl.Fence.join(ends)
    assert device.stats().peak_bytes <= 1000 and device.stats().live_bytes == 0


async def test_a_forgotten_buffer_is_freed_with_its_last_reference(async_kind, make_device):
    device = make_device(async_kind, memory_limit=100)
    queue = device.queue()
    buffer, ready = queue.alloca(100)
    await queue.execute(recorded(("fill", buffer, 0)), wait=ready)
    await at_rest(device)
    _next, ready = queue.alloca(70)
    await turns()
    del buffer
    gc.collect()
    await ready
    assert device.stats().live_bytes == 70


def test_a_buffer_that_is_dropped_inside_a_step_comes_back_once(cpu):
    buffers = [cpu.queue().alloca(4096)[0]]
    run_locked(buffers.clear)
    assert (cpu.stats().live_bytes, cpu.stats().idle_bytes) == (0, 4096)


async def test_trim_gives_idle_memory_back(any_device):
    queue = any_device.queue()
    buffer, ready = queue.alloca(1 << 20)
    await queue.dealloca(buffer, wait=ready)
    assert any_device.stats().idle_bytes == 1 << 20
    any_device.trim()
    assert any_device.stats().idle_bytes == 0
    with pytest.raises(AttributeError):
        any_device.stats().live_bytes = 1
