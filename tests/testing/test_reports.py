"""What `explore` catches, what it says, and what it leaves behind."""

import asyncio
import contextlib
import gc
import itertools
import json
import re
import threading

import anyio
import pytest

import timelane as tl
from helpers.exploring import ON_ASYNCIO, outcomes, report_of
from helpers.known_bugs import BUGS, together
from helpers.waiting import closed_fence
from timelane.queues.loops import blocking
from timelane.queues.loops.timers import virtual_clocks
from timelane.queues.registry import all_device_states
from timelane.queues.timeline.counter import signal_observers
from timelane.queues.timeline.critical_section import run_locked
from timelane.runtime.calls.instance import redirects
from timelane.testing import SimDevice, explore
from timelane.testing.external_activity import ExternalActivity

pytestmark = pytest.mark.anyio


@pytest.fixture
def no_bystanders(monkeypatch):
    """A thread that an earlier test left ending would have `explore` wait out its `patience`."""
    monkeypatch.setattr(ExternalActivity, "has_bystanders", lambda self: False)


async def test_a_deadlock_names_each_tasks_line_and_wait(no_bystanders):
    async def values():
        yield await anyio.Event().wait()

    async def reader():
        async for _ in values():
            pass

    async def fenced():
        await closed_fence("forgotten")

    report = await report_of(lambda: together(reader, fenced), patience=1000)
    assert re.search(
        rf"reader was waiting at {re.escape(__file__)}:\d+ in anyio.Event.wait\n +yield", report
    )
    assert re.search(r"(?s)fenced was waiting at .* in timelane.Fence.wait.*nobody is due", report)


async def test_a_deadlock_with_a_thread_is_one_too(no_bystanders):
    release = threading.Event()
    try:
        report = await report_of(lambda: anyio.to_thread.run_sync(release.wait), patience=1000)
    finally:
        release.set()
    assert "Deadlock" in report and "thread" in report and "was blocked" in report


def fail():
    raise KeyError("lost")


async def fail_later():
    fail()


@ON_ASYNCIO
@pytest.mark.parametrize(
    ("start", "source"),
    [
        (lambda loop: loop.create_task(fail_later()), "the task fail_later"),
        (lambda loop: loop.call_soon(fail), "a callback"),
        (lambda loop: loop.run_in_executor(None, fail), "a future"),
        (lambda loop: asyncio.gather(fail_later()), "a future"),
    ],
)
async def test_an_exception_that_nobody_retrieves_is_reported(anyio_backend, start, source):
    async def test():
        start(asyncio.get_running_loop())

    assert f"{source} failed with KeyError('lost')" in await report_of(test)


@ON_ASYNCIO
async def test_an_exception_may_be_retrieved_late_or_by_the_tests_handler(anyio_backend):
    async def test():
        loop, task = asyncio.get_running_loop(), asyncio.create_task(fail_later())
        before, handled = loop.get_exception_handler(), []
        loop.set_exception_handler(lambda loop, details: handled.append(details["exception"]))
        loop.call_soon(fail)
        await asyncio.sleep(1)
        loop.set_exception_handler(before)
        return type(task.exception()), type(*handled)

    assert await outcomes(test, 2) == [(KeyError, KeyError)] * 2


@ON_ASYNCIO
async def test_nothing_outlives_its_seed(anyio_backend):
    ended, kept = [], []

    async def background():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(5)
            ended.append("task")

    async def values():
        try:
            yield
        finally:
            await asyncio.sleep(0)
            ended.append("generator")

    async def test():
        assert len(ended) == 2 * len(kept)
        kept.append(asyncio.create_task(background()))
        asyncio.get_running_loop().call_later(10, ended.append, "timer")
        await anext(values())

    before = asyncio.all_tasks()
    await outcomes(test, 3)
    assert sorted(ended) == ["generator"] * 3 + ["task"] * 3 and asyncio.all_tasks() == before
    assert gc.isenabled() and "call_soon" not in vars(asyncio.get_running_loop())


@ON_ASYNCIO
async def test_a_task_that_will_not_end_is_reported_and_ended(anyio_backend):
    async def stubborn():
        while True:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.Event().wait()

    async def test():
        tasks.append(asyncio.create_task(stubborn()))

    tasks = []
    assert re.search(r"(?s)though they were cancelled.*stubborn", await report_of(test))
    assert all(task.done() for task in tasks)


async def test_a_deadlock_behind_a_shield_ends():
    async def test():
        with anyio.CancelScope(shield=True):
            await anyio.Event().wait()

    assert "Deadlock" in await report_of(lambda: together(test))


async def test_cancelling_explore_ends_the_test():
    ended = []

    async def test():
        outer.cancel()
        try:
            while True:
                await anyio.sleep(1)
        finally:
            ended.append(True)

    with anyio.CancelScope() as outer:
        await outcomes(test)
    assert outer.cancelled_caught and ended == [True]


async def test_a_skip_passes_through():
    async def test():
        pytest.skip("not today")

    with pytest.raises(pytest.skip.Exception):
        await outcomes(test)


async def test_devices_do_not_pile_up():
    async def test(device):
        await device.queue().call(int)

    before = len(run_locked(all_device_states))
    await explore(test, seeds=30)
    assert len(run_locked(all_device_states)) < before + 10


async def test_no_hook_outlives_its_use():
    def hooks():
        return {*redirects, *virtual_clocks, *blocking.helpers, *signal_observers}

    async def test(device):
        devices.append(device)
        assert len(hooks() - before) == 4
        raise ValueError

    devices, before = [], hooks()
    with pytest.raises(AssertionError, match="ValueError"):
        await explore(test)
    async with SimDevice() as device:
        await device.queue().call(int)
    assert hooks() <= before


def test_a_simulator_that_is_never_closed_unhooks_itself():
    before = {*blocking.helpers, *signal_observers}
    SimDevice().queue().call(int).result()
    gc.collect()
    assert {*blocking.helpers, *signal_observers} <= before


async def test_calls_of_explore_take_turns_and_do_not_nest():
    async def nap():
        await anyio.sleep(1)

    await together(lambda: outcomes(nap, 3), lambda: outcomes(nap, 3))
    assert "cannot be called by a test that is" in await report_of(lambda: outcomes(nap))


async def test_only_the_tests_own_tasks_are_cancelled_and_not_behind_a_shield():
    class Service:
        async def serve(self, done):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(client, done, "service's")

    async def client(done, name):
        with anyio.CancelScope(shield=True):
            await anyio.sleep(1)
            done.append(f"{name} shielded")
        await anyio.sleep(1)
        await anyio.sleep(1)
        done.append(name)

    async def test():
        done = []
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(client, done, "test's")
            await Service().serve(done)
        return frozenset(done)

    always = {"service's shielded", "service's", "test's shielded"}
    assert set(await outcomes(test, 10, cancel_rate=1)) == {frozenset(always)}
    assert set(await outcomes(test, 3)) == {frozenset({*always, "test's"})}


@ON_ASYNCIO
async def test_awaiting_a_task_that_was_cancelled_on_demand_is_no_failure(anyio_backend):
    async def test():
        await asyncio.shield(asyncio.sleep(1))
        reached.append("shield")
        await asyncio.gather(asyncio.sleep(1))
        reached.append("gather")

    reached = []
    await outcomes(lambda: asyncio.wait_for(test(), 60), 3, cancel_rate=1)
    assert reached == ["shield"] * 3


async def test_the_story_and_the_page_have_the_switch_and_its_source(tmp_path):
    page = tmp_path / "failure.html"
    report = await report_of(lambda: BUGS["lost_update"].program(False), trace=page)
    (switch,) = re.findall(r"(?m)^\* .*", report)
    assert re.search(r"goes ahead of deposit, and runs to known_bugs.py:\d+: await", switch)
    assert 'raises AssertionError: assert account["balance"] == 20' in report
    data = json.loads(re.search(r'application/json">(.*?)</script>', page.read_text())[1])
    assert str(page) in report and "goes ahead of deposit" in str(data["tracks"])
    assert {name for _, name, _ in data["tracks"]} == {"the test", "deposit", "client"}


async def test_state_that_is_kept_from_run_to_run_is_pointed_out():
    once, always = itertools.count(), itertools.count()

    async def fails_once():
        assert next(once) != 2

    async def fails_from_then_on():
        assert next(always) < 2

    assert "went another way the second time" in await report_of(fails_once)
    assert "keeps state from seed to seed" in await report_of(fails_from_then_on)


@pytest.mark.parametrize(
    "options",
    [
        {"seeds": 1.5},
        {"seeds": ["a"]},
        {"delay_rate": 2},
        {"cancel_rate": "0.1"},
        {"max_steps": 0},
        {"patience": -1},
        {"trace": "no/such/folder/page.html"},
        {"lanes": 0},
    ],
    ids=str,
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_bad_option_is_named(anyio_backend, options):
    with pytest.raises(tl.InputError, match=next(iter(options))):
        await outcomes(fail_later, **options)
