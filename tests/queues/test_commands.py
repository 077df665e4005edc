"""Command buffers that users record."""

import itertools
import threading

import numpy as np
import pytest

import timelane as tl
from helpers.waiting import closed_fence, recorded

pytestmark = pytest.mark.anyio


async def test_transfers_match_numpy(any_device):
    queue, size = any_device.queue(), (2 << 20) + 24
    (a, a_ready), (b, b_ready) = queue.alloca(size), queue.alloca(size)
    data = np.arange(size // 8, dtype=np.int64)[::-1]
    expected = data.copy()
    expected[1:3], expected[-1] = -5, 0x0201020102010201
    commands = tl.CommandBuffer()
    commands.update(a, data)
    data[:] = 0
    commands.barrier()
    commands.fill(a[8:24], np.int64(-5))
    commands.fill(a[-8:], b"\1\2")
    commands.barrier()
    commands.copy(a, b)
    await queue.execute(commands.end(), wait=[a_ready, b_ready])
    np.testing.assert_array_equal(b.numpy("int64"), expected)


@pytest.mark.parametrize("grid", [(5,), (2, 3), (2, 1, 3), (4, 0)])
async def test_a_dispatch_runs_each_workgroup_once(any_device, grid):
    commands, seen = tl.CommandBuffer(), []
    commands.dispatch(seen.append, workgroups=grid)
    await any_device.queue().execute(commands.end())
    assert sorted(seen) == list(itertools.product(*map(range, grid)))


def test_commands_without_a_barrier_overlap(cpu):
    both = threading.Barrier(2, timeout=100)
    commands = recorded(*[("dispatch", lambda _: both.wait())] * 2)
    cpu.queue().execute(commands).wait_blocking()
    assert not both.broken


BAD = {
    "out of bounds": lambda c, b: c.fill(b[8:17], 0),
    "update of 17 bytes": lambda c, b: c.update(b, bytes(17)),
    "copy of 12 bytes": lambda c, b: c.copy(b[:12], b[12:]),
    "overlap": lambda c, b: c.copy(b[:8], b[4:]),
    "fill pattern is": lambda c, b: c.fill(b, 256),
    "1, 2, 4 or 8": lambda c, b: c.fill(b, b"abc"),
    "does not tile": lambda c, b: c.fill(b[:6], np.float32(0)),
    "read-only": lambda c, b: c.fill(b.readonly(), 0),
    "one to three counts": lambda c, b: c.dispatch(id, workgroups=(1, 1, 1, 1)),
    "reusable=True": lambda c, b: c.fill(0, 0),
    "expected a Buffer": lambda c, b: c.copy(np.zeros(4), b),
    "bytes or an array": lambda c, b: c.update(b, "text"),
    "Python objects": lambda c, b: c.update(b, np.array([None])),
    "has ended": lambda c, b: c.end().barrier(),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_command_is_refused_when_it_is_recorded(cpu, message):
    buffer, _ = cpu.queue().alloca(16, wait=closed_fence())
    with pytest.raises(tl.InputError, match=message):
        BAD[message](tl.CommandBuffer(), buffer)


@pytest.mark.parametrize("reusable", [False, True])
def test_nothing_runs_before_the_end_of_recording(any_device, reusable):
    commands, ran = tl.CommandBuffer(reusable), []
    commands.dispatch(ran.append)
    with pytest.raises(tl.InputError, match="before its end"):
        any_device.queue().execute(commands)
    assert not ran


async def test_a_one_shot_buffer_is_submitted_once(any_device):
    queue, commands = any_device.queue(), recorded(("dispatch", id))
    with pytest.raises(tl.InputError, match="runs once"):
        queue.execute(commands, commands)
    await queue.execute(commands)
    with pytest.raises(tl.InputError, match="runs once"):
        queue.execute(commands)


async def test_a_reusable_buffer_is_in_flight_many_times(async_device):
    def double(group, source, target):
        target.numpy()[:] = 2 * source.numpy()

    queue, start, runs = async_device.queue(), closed_fence(), []
    commands = recorded(("dispatch", double, 0, 1), reusable=True)
    for value in range(10):
        buffer, ready = queue.alloca(2)
        filled = queue.execute(recorded(("fill", buffer, value)), wait=ready)
        halves = buffer[:1].readonly(), buffer[1:]
        runs.append((buffer, queue.execute(commands, bindings=halves, wait=[filled, start])))
    with pytest.raises(tl.InputError, match="slot 1 is used"):
        queue.execute(commands, bindings=[buffer])
    start.signal()
    for value, (buffer, done) in enumerate(runs):
        await done
        assert buffer.numpy().tolist() == [value, 2 * value]


async def test_bindings_are_checked_at_submission(any_device):
    queue, commands = any_device.queue(), recorded(("copy", 0, 1), reusable=True)
    buffer, ready = queue.alloca(16)
    with pytest.raises(tl.InputError, match="overlap"):
        queue.execute(commands, bindings=[buffer[:8], buffer[4:]], wait=ready)
    await ready
    assert not buffer.readonly().numpy().flags.writeable
    with pytest.raises(tl.InputError, match="cannot view 16 bytes"):
        buffer.numpy("float32", (5,))
