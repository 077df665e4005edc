"""Kernels on operands that have a forbidden page on either side, so that a stray access crashes."""

import ctypes
import itertools
import mmap

import numpy as np
import pytest

import timelane as tl
from helpers.onnx_models import single
from helpers.oracle import assert_close, floats
from helpers.precision import BOUNDS, error_of
from helpers.systems import WINDOWS

PAGE = mmap.PAGESIZE


def forbid(address, size):
    if WINDOWS:
        no_access, before = 1, ctypes.c_uint32()
        assert ctypes.windll.kernel32.VirtualProtect(address, size, no_access, ctypes.byref(before))
    else:
        assert ctypes.CDLL(None).mprotect(address, size, 0) == 0


def fenced(array, at_end):
    pages = -(-array.nbytes // PAGE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * PAGE), np.uint8)
    for page in (0, pages + 1):
        forbid(ctypes.c_void_p(memory.ctypes.data + page * PAGE), ctypes.c_size_t(PAGE))
    start = (pages + 1) * PAGE - array.nbytes if at_end else PAGE
    placed = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    placed[...] = array
    return placed


FUNCTIONS = {
    "transposes": lambda x: (x.T + 1, x.T.astype("float64") * x.T[::-1], (x > 0).T),
    "concats": lambda x: (
        np.concatenate([-x, x[:, ::-1], x], 1) * 2,
        np.concatenate([x, np.concatenate([x[:, 1:], x[:, :1]], 1)], 0),
        np.pad(x, ((1, 2), (3, 1))).sum(1),
    ),
    "reductions": lambda x: (x.sum(0), x.max(1), x - x.mean(1, keepdims=True)),
    "products": lambda x: (
        x @ x.T / 64,
        x.T @ x / 64,
        x[:2] @ x.T / 64,
        x.T[:2] @ x / 64,
        x @ x[:3].T / 64,
    ),
    "attention": lambda x: (
        tl.attention(x[:2], x, x),
        tl.attention(x, x, x, causal=True, window=9),
    ),
    "orders": lambda x: (np.sort(x), np.cumsum(x, 0) / 64),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_numpy_functions(cpu, name):
    module = tl.compile(FUNCTIONS[name], tl.Spec(("m", "n")), device=cpu)
    for shape in [(1, 1), (3, 5), (17, 16), (35, 150), (150, 67)]:
        x = floats(*shape)
        for at_end in (False, True):
            for result, expected in zip(module(fenced(x, at_end)), FUNCTIONS[name](x), strict=True):
                assert_close(result, expected)


@pytest.mark.parametrize("weight", [(20, 1, 5, 5), (8, 20, 3, 3)], ids=["depthwise", "dense"])
def test_convolutions_that_read_their_input_in_place(cpu, make_device, weight):
    x = floats(1, 20, 6, 11)
    model, _ = single("Conv", x, floats(*weight), group=20 // weight[1], pads=[2] * 4)
    convolve, x = tl.compile(model, device=make_device("reference")), x.transpose(0, 2, 3, 1)
    module = tl.compile(lambda x: convolve(x.transpose(0, 3, 1, 2)), x, device=cpu)
    for at_end in (False, True):
        assert_close(module(fenced(x, at_end)), convolve(x.transpose(0, 3, 1, 2)))


@pytest.mark.parametrize("level", ["high", "low"])
def test_rows_that_are_quantised(cpu, level):
    weight = floats(251, 99)

    def products(x):
        return x @ weight, tl.attention(x, x, x)

    module = tl.compile(products, tl.Spec(("m", 251)), precision=level, device=cpu)
    for x, at_end in itertools.product((floats(1, 251), floats(35, 251)), (False, True)):
        for result, expected in zip(module(fenced(x, at_end)), products(x), strict=True):
            assert error_of(result, expected) < BOUNDS[level]
