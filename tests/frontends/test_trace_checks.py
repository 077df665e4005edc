"""Plain NumPy that a capture cannot see, and the advice that warnings and errors give."""

import contextvars
import math
import sys
import threading

import numpy as np
import pytest
from numpy import zeros

import timelane as tl
from helpers.oracle import agree, floats

TABLE = floats(9)
SPEC, CALLS = tl.Spec(("n", 3)), [(floats(4, 3),), (floats(2, 3, seed=1),)]


def unrolls(x):
    for _ in range(700):
        x = x * 0.5
    return x


def test_a_loop_that_unrolls_far_gets_a_warning(make_device):
    place = f"test_trace_checks.py:{unrolls.__code__.co_firstlineno + 2}: "
    with pytest.warns(RuntimeWarning, match=f"{place}.*tl.scan") as caught:
        tl.compile(unrolls, SPEC, device=make_device("reference"))
    assert len(caught) == 1


def fills_a_new_array(x):
    out = np.zeros((2, 3), "float32")
    row = out[1]
    out[0], out[1, 1:] = x[0], x.sum(0)[1:]
    out += row
    return out


class Filler:
    def blank(self, x):
        return zeros(x.shape)

    def __call__(self, x):
        out = self.blank(x)
        out[::2] = x[::2]
        return out


@pytest.mark.parametrize(
    "fn",
    [
        fills_a_new_array,
        Filler(),
        lambda x: np.ascontiguousarray(x.T) * np.arange(x.shape[0]),
        lambda x: np.array([x.min(), x.max()]) + np.asarray(x, np.float64).sum(),
        lambda x: np.eye(x.shape[0], k=1) @ x + np.linspace(0, 1, x.shape[0])[:, None],
        lambda x: np.full((x.shape[0], 2), x[0, 0]) + np.ones(2, int) + np.zeros_like(TABLE)[:2],
    ],
)
def test_numpys_own_constructors(fn, cpu):
    agree(fn, [SPEC], CALLS, cpu)


def test_numpy_is_unchanged_for_other_code(cpu):
    seen, numpy = [], sys.modules["numpy"]

    def look():
        seen.append((np.zeros is numpy.zeros, type(np.zeros(1)), type(zeros(1))))

    def fn(x):
        # On free-threaded Python a new thread shares its starter's context, and so the capture.
        (thread := threading.Thread(target=contextvars.Context().run, args=[look])).start()
        thread.join()
        return fills_a_new_array(x)

    tl.compile(fn, SPEC, device=cpu)
    assert seen == [(True, np.ndarray, np.ndarray)] * 2
    assert np is numpy and zeros is numpy.zeros


def grows(x):
    while x.sum() < 20:
        x = np.append(x, abs(x[-1:]) + 1, 0)
    return x


def counts(x):
    total = 0
    for at in range(x.shape[0]):
        total = total + x[at] * at
    return total


def follows_scan(x):
    steps = tl.arange(x.shape[0])
    return tl.scan(lambda total, at: (total + x[at] * at.item(), None), x[0] * 0, steps)[0]


def common(x):
    return np.setxor1d(np.rint(x), [0, 1])


ADVICE = [
    (
        grows,
        "tl.while_loop",
        lambda x: tl.while_loop(
            lambda x: x.sum() < 20, lambda x: np.append(x, abs(x[-1:]) + 1, 0), x
        ),
    ),
    (counts, r"tl.scan` over `tl.arange", follows_scan),
    (common, "None for a size", lambda x: tl.host_call(common, x, result=tl.Spec([None], "f8"))),
    (
        lambda x: np.linalg.pinv(x[:2, :2]),
        "tl.host_call",
        lambda x: tl.host_call(np.linalg.pinv, x[:2, :2], result=tl.Spec((2, 2))),
    ),
    (
        lambda x: x if x[0, 0] > 0 else x[1:],
        "tl.cond",
        lambda x: tl.cond(x[0, 0] > 0, lambda: x, lambda: x[1:]),
    ),
    (lambda x: TABLE[x.argmax(1)], "tl.asarray", lambda x: tl.asarray(TABLE)[x.argmax(1)]),
    (lambda x: x * math.exp(x[0, 0]), "and NumPy", lambda x: x * np.exp(x[0, 0])),
    (lambda x: x / x.__len__(), r"x.shape\[0\]", lambda x: x / x.shape[0]),
    (lambda x: abs(np.fft.fft(x.T))[:, :1], "`n=`", lambda x: abs(np.fft.fft(x.T, n=8))[:, :1]),
]


@pytest.mark.parametrize(("refused", "advice", "followed"), ADVICE)
def test_the_advice_of_an_error_works(refused, advice, followed, device):
    with pytest.raises(tl.CompileError, match=advice):
        tl.compile(refused, SPEC, device=device)
    module = tl.compile(followed, SPEC, device=device)
    for (x,) in CALLS:
        np.testing.assert_allclose(module(x), refused(x), rtol=1e-5)


@pytest.mark.anyio
async def test_an_async_host_call_whose_sizes_depend_on_the_data_runs_once(cpu):
    calls = []

    async def positive(x):
        calls.append(x)
        return {"rows": x[x[:, 0] > 0], "count": len(calls)}

    specs = {"rows": tl.Spec((None, 3)), "count": tl.Spec((), "int64")}
    module = tl.compile(lambda x: tl.host_call(positive, x, result=specs), SPEC, device=cpu)
    for count, (x,) in enumerate(CALLS, 1):
        result = await module.invoke(x)
        np.testing.assert_array_equal(result["rows"], x[x[:, 0] > 0])
        assert result["count"] == count
