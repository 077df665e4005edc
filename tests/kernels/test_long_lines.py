"""Work that has an order, or many passes, is still cut into workgroups that lanes can stop at."""

import numpy as np
import pytest

import timelane as tl
from helpers.oracle import agree, floats
from helpers.workloads import workgroups


def softmax(x):
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True) * x.shape[1]


def last_of_each_bin(x):
    bins = np.zeros(100, x.dtype) * x[0, 0]
    bins[(abs(x) * 1000).astype("int64") % 100] = x
    return bins


def columns_in_bins(x):
    bins = x[:, :1] * np.zeros(50, x.dtype)
    bins[:, (abs(x[0]) * 1000).astype("int64") % 50] = x
    return bins


FUNCTIONS = {
    "softmax": softmax,
    "standardised": lambda x: (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True),
    "running product": lambda x: np.cumprod(np.where(x > 4, 2, np.where(x < -4, -0.5, 1)), 1),
    "running product of rows": lambda x: np.cumprod(np.where(x.T > 4, -2.0, 1), 0),
    "scatter": last_of_each_bin,
    "scatter of columns": columns_in_bins,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_long_line(cpu, name):
    calls = [(floats(*shape),) for shape in [(3, 5), (40, 70), (2, 300_001)]]
    module = agree(FUNCTIONS[name], [tl.Spec(("m", "n"))], calls, cpu)
    with workgroups() as ran:
        module(floats(1, 1 << 21))
    assert sum(each.dispatch == ran[-1].dispatch for each in ran) >= 8


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "float16", "float64"])
def test_a_row_of_unknown_length_that_is_read_under_a_mask(cpu, dtype):
    def extremes(x):
        joined = np.concatenate([x[:, 1:], x[:, ::2]], 1)
        return joined.max(1), np.pad(x, [(0, 0), (3, 1)]).max(1), (joined > 0).any(1)

    # Each row has one element set, and many of its vectors lie across two pages.
    calls = [(np.eye(n, dtype=dtype),) for n in (1, 63, 300, 1029)]
    agree(extremes, [tl.Spec(("m", "n"), dtype)], calls, cpu)


def test_a_running_product_that_has_overflowed_stays_so(cpu):
    x = np.ones(200_000, np.float32)
    x[[10, 11]], x[[150_000, 150_001]] = 1e30, 1e-30
    agree(np.cumprod, [tl.Spec("n")], [(x,), (x[::-1],), (x[:0],)], cpu)
