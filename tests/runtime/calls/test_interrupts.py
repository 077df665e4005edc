"""Ctrl-C at any point of a call reaches the caller, and leaves all usable with nothing leaked."""

import contextlib
import itertools
import math
import mmap

import anyio
import numpy as np
import pytest

import timelane as tl
from helpers.accounts import bookkeeping_module, total_of
from helpers.interrupts import interrupted
from helpers.waiting import at_rest, closed_fence
from timelane.queues.timeline.critical_section import holds_lock
from timelane.testing import SimDevice

LARGE = np.ones(70_000, np.float64)
"""Too large to run, or to be converted, on the caller's thread."""
CALLS = {
    "one": (1, 3),
    "heavy": (2, 3, LARGE),
    "loop": (3, 3),
    "hosted": (4, 3),
}
PATIENCE = 30
MOST_POINTS = 24
"""The usual run tries a spread of this many, and every point of a small call on the CPU. The
others take minutes, so `make test-models` tries them."""
MOST_SIMULATED_POINTS = 600
"""The simulator does the device's work on the caller's thread, so its calls have up to 30,000."""


@pytest.fixture(
    params=[MOST_POINTS, pytest.param(None, marks=[pytest.mark.models, pytest.mark.timeout(1800)])]
)
def most(request):
    return request.param


def limit_on(device, most):
    return most or (MOST_SIMULATED_POINTS if isinstance(device, SimDevice) else None)


def points(count, most):
    return itertools.count(1, 1 if most is None else count // most + 1)


class Books:
    """Checks that an interrupted call has taken effect wholly or not at all."""

    def __init__(self, device):
        self.device, self.module, self.total = device, bookkeeping_module(device), 0

    def check(self, place, was_interrupted):
        assert was_interrupted == (place is not None), f"the interrupt at {place} was lost"
        assert not holds_lock(), place
        try:
            before, self.total = (
                self.total,
                total_of(self.module(function="read", timeout=PATIENCE)),
            )
        except TimeoutError as error:
            pytest.fail(f"a hang after an interrupt at {place}: {error}", pytrace=False)
        assert self.total - before in ((0, 3) if was_interrupted else (3,)), place

    def check_nothing_is_left(self):
        budget, stats = self.device.device_state.budget, self.device.stats()
        assert (stats.live_bytes, stats.pending) == (0, 0)
        assert not budget.accounts and not budget.under_way and not budget.waiting
        assert not self.module.loaded.calls


def blocking(module, function):
    module(*CALLS[function], function=function, timeout=60)


def submitted(module, function):
    module.submit(*CALLS[function], function=function, signal=closed_fence()).result()


@pytest.mark.parametrize("way", [blocking, submitted])
@pytest.mark.parametrize("function", CALLS)
def test_a_blocking_caller_is_interrupted_at_each_point(any_device, function, way, most):
    books, most = Books(any_device), limit_on(any_device, most)
    if function == "one" and "'cpu'" in repr(any_device):
        most = None
    for at in itertools.chain([0, 0], spread := []):
        was_interrupted = False
        try:
            with interrupted(at) as interrupter:
                way(books.module, function)
        except KeyboardInterrupt:
            was_interrupted = True
        books.check(interrupter.place, was_interrupted)
        if not at:
            count = interrupter.count
            spread[:] = itertools.takewhile(count.__ge__, points(count, most))
    assert len(spread) > 10
    anyio.run(at_rest, any_device)
    books.check_nothing_is_left()


@pytest.mark.anyio
@pytest.mark.parametrize("function", CALLS)
async def test_a_task_is_interrupted_at_each_point(any_device, function, most):
    books, most = Books(any_device), limit_on(any_device, most)

    class OnlyInTheTask:
        """The loop's own callbacks are left alone: what Ctrl-C does there is up to the loop."""

        def __init__(self, at):
            self.at, self.count, self.place = at, 0, None

        def __await__(self):
            call = books.module.invoke(*CALLS[function], function=function, timeout=60)
            sent = None
            while True:
                try:
                    with interrupted(self.at - self.count) as interrupter:
                        waited_for = call.send(sent)
                except StopIteration:
                    return
                finally:
                    self.count += interrupter.count
                    self.place = self.place or interrupter.place
                sent = yield waited_for

    for at in itertools.chain([0, 0], spread := []):
        was_interrupted, run = False, OnlyInTheTask(at)
        try:
            await run
        except KeyboardInterrupt:
            was_interrupted = True
        books.check(run.place, was_interrupted)
        if not at:
            spread[:] = itertools.takewhile(run.count.__ge__, points(run.count, most and most // 3))
    await at_rest(any_device)
    books.check_nothing_is_left()


@pytest.mark.parametrize("kind", ["cpu", "opaque"])
def test_an_interrupted_step_of_a_stream_counts_wholly_or_not_at_all(kind, make_device, most):
    def step(row, past):
        present = np.concatenate([past, row])
        return {"total": present.sum(), "present": present}

    device, specs = make_device(kind), (tl.Spec(("new",)), tl.Spec(("old",)))
    module = tl.compile(step, *specs, device=device, carry={"past": "present"})
    for held in (0, 1):  # The first step makes the cache, and the second appends to it.
        for at in points(900, most):
            stream = module.instance()
            for _ in range(held):
                stream([1])
            with contextlib.suppress(KeyboardInterrupt), interrupted(at) as interrupter:
                stream([1])
            length = stream([], timeout=PATIENCE)
            assert length in (held + 1, held + (interrupter.place is None)), interrupter.place
            anyio.run(at_rest, device)
            page = mmap.PAGESIZE
            assert device.stats().live_bytes == math.ceil(4 * length / page) * page, (
                interrupter.place
            )
            stream.close()
            if interrupter.place is None:
                break


def test_an_interrupted_signal_strands_nobody(async_device, most):
    books = Books(async_device)
    for at in points(1500, limit_on(async_device, most)):
        start = closed_fence()
        calls = [
            books.module.submit(*CALLS[name], function=name, wait=start) for name in ("one", "loop")
        ]
        try:
            with interrupted(at) as interrupter:
                start.signal()
        except KeyboardInterrupt:
            if not start.reached:
                start.signal()
        for call in calls:
            try:
                call.result(30)
                books.total += 3
            except tl.Cancelled:
                assert interrupter.place is not None
        assert total_of(books.module(function="read")) == books.total, interrupter.place
        if interrupter.place is None:
            break
    anyio.run(at_rest, async_device)
    books.check_nothing_is_left()
