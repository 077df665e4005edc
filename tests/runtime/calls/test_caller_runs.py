"""A caller that blocks on an idle device does a lane's work, and others are none the worse."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import timelane as tl
from timelane.kernels.cpu.executor.lanes import NativeLanes

X = np.arange(1 << 20, dtype=np.float32)


def count_up(limit):
    return tl.while_loop(lambda n: n < limit, lambda n: n + 1, np.int64(0))


@pytest.fixture(params=[1, 2, 5])
def device(request, make_device):
    return make_device("cpu", lanes=request.param)


def test_a_short_call_needs_no_other_thread_to_retire_it(make_device, monkeypatch):
    retired, real = [], NativeLanes._retire
    monkeypatch.setattr(NativeLanes, "_retire", lambda *args: retired.append(1) or real(*args))
    module = tl.compile(count_up, np.int64(0), device=make_device("cpu", lanes=1))
    assert (module(3), retired) == (3, [])
    assert (module.submit(3).result(), retired) == (3, [1])


def test_the_lanes_take_over_a_long_call_which_can_then_time_out(device):
    module = tl.compile(count_up, np.int64(0), device=device)
    with pytest.raises(TimeoutError):
        module(2**62, timeout=0.05)
    assert module(2_000_000) == 2_000_000


def test_blocking_and_other_callers_take_turns(device):
    double = tl.compile(lambda x: x * 2, tl.Spec("n"), device=device)
    count = tl.compile(count_up, np.int64(0), device=device)

    def blocking(number):
        return (double(part := X[: 200_000 * (1 + number % 5)]) == part * 2).all()

    def submitting(number):
        return count.submit(number).result() == number

    def expiring(number):
        with pytest.raises(TimeoutError):
            count(2**62, timeout=1e-6 * number + 1e-6)
        return True

    callers = itertools.cycle([blocking, blocking, submitting, blocking, expiring])
    with ThreadPoolExecutor(2) as threads:
        assert all(threads.map(lambda call, number: call(number), callers, range(300)))
