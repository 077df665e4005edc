"""A hang explains itself."""

import sys

import pytest

import timelane as tl
from helpers.waiting import closed_fence

pytestmark = pytest.mark.anyio


async def test_it_names_who_is_due_and_where_that_was_submitted(async_device):
    queue, frames, camera = (
        async_device.queue(),
        tl.Semaphore(name="frames"),
        closed_fence("camera"),
    )
    queue.call(print, wait=camera, signal=frames.at(2))
    line = sys._getframe().f_lineno - 1
    with pytest.raises(TimeoutError) as raised:
        await frames.wait(1, timeout=0)
    for text in (frames.at(2).explain(), async_device.explain(), str(raised.value)):
        assert f"call print submitted at {__file__}:{line}" in text
        assert "nobody is due to signal semaphore 'camera' >= 1 (now 0)" in text


def test_it_names_a_cycle(async_device):
    queue, a, b = async_device.queue(), closed_fence("a"), closed_fence("b")
    queue.call(min, wait=a, signal=b)
    queue.call(max, wait=b, signal=a)
    for text in (a.explain(), async_device.explain()):
        cycle = text[text.index("cycle:") :]
        assert all(part in cycle for part in ("'a'", "'b'", "call min", "call max"))


def test_it_names_a_cycle_through_the_order_of_signals(async_device):
    queue, steps = async_device.queue(), tl.Semaphore(name="steps")
    between = closed_fence()
    queue.execute(wait=between, signal=steps.at(1))
    queue.execute(signal=steps.at(2))
    queue.execute(wait=steps.at(2), signal=between)
    assert "cycle:" in async_device.explain()


def test_it_stays_short_but_gives_the_cause_of_a_long_chain(cpu):
    last = closed_fence("start")
    for _ in range(30_000):
        last = cpu.queue().execute(wait=last)
    for text in (last.explain(), cpu.explain()):
        assert len(text.splitlines()) < 100
    assert "nobody is due to signal semaphore 'start'" in cpu.explain()
    with pytest.raises(TimeoutError, match=r"further up: `device\.explain"):
        last.wait_blocking(0)


def test_it_says_when_nothing_is_wrong(any_device):
    failed = closed_fence()
    failed.fail(KeyError("why"))
    assert any_device.explain() == "nothing is pending"
    assert tl.Semaphore(1).at(1).explain().endswith("reached")
    assert "failed with KeyError('why')" in failed.explain()
