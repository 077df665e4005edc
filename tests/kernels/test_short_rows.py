"""Rows too short for a vector, which get loops of their own, on either side of each limit."""

import numpy as np
import pytest

import timelane as tl
from helpers.oracle import agree, floats


def softmax(x):
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


FUNCTIONS = {
    "moves": lambda x: (x.T + 1, np.concatenate([x, x[::-1, :1]], 1), x[::3] - x[0]),
    "pads": lambda x: (np.pad(x, [(2, 9), (0, 0)]), np.concatenate([x[1:], -x[:1], x])[1:-1]),
    "bytes": lambda x: (x > 0).astype("uint8").T[::-1].T,
    "reductions": lambda x: (x.sum(1), softmax(x)),
    "products": lambda x: (x.T @ x / x.shape[0], x @ x[:1].T, x[:2, :1] @ x[:, :1].T),
}


@pytest.mark.parametrize("columns", [3, "n"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_they_match_numpy(cpu, name, columns):
    widths = [1, 4, 5, 12, 13] if columns == "n" else [columns]
    calls = [(floats(rows, width),) for rows in (2, 17, 9001) for width in widths]
    agree(FUNCTIONS[name], [tl.Spec(("m", columns))], calls, cpu)


JOINED = {
    "pad": lambda x: np.pad(x, [(1, 2), (3, 0), (0, 0)]),
    "roll": lambda x: (np.roll(x, (-7, 3), (0, 1)), np.roll(np.roll(x, 1, 1), 2, 1)),
    "cut": lambda x: np.concatenate([x, x * 2], 1)[:, 1:] + 1,
    "shifted": lambda x: np.diff(np.concatenate([x, -x[:, :1]], 1), axis=1),
    "take": lambda x: np.concatenate([x[[0, -1, 0]], x[:1, ::-1]]),
    "gradient": lambda x: np.gradient(x, axis=(0, 1)),
}


@pytest.mark.parametrize("shape", [("m", "n", "k"), ("m", 50, 3)])
@pytest.mark.parametrize("name", JOINED)
def test_rows_that_lie_together_share_a_loop(cpu, name, shape):
    shapes = [(2, 50, 3), (9, 50, 3)] + [(2, 2, 1), (3, 30_001, 5), (2, 3, 0)] * (shape[1] == "n")
    agree(JOINED[name], [tl.Spec(shape)], [(floats(*each),) for each in shapes], cpu)


def test_running_totals_down_many_rows_and_columns(cpu):
    calls = [(floats(*shape).round(),) for shape in [(1, 1), (17, 3), (2100, 300)]]
    agree(lambda x: np.cumsum(x, 0), [tl.Spec(("m", "n"))], calls, cpu)


def test_a_reshape_keeps_the_layout_of_a_transposed_operand(cpu):
    def tokens(x):
        image = x.transpose(0, 3, 1, 2)
        return image.reshape(-1, 20, 35).transpose(0, 2, 1) + 1, image.reshape(-1, 4, 5, 1, 35)

    agree(tokens, [tl.Spec(("n", 5, 7, 20))], [(floats(2, 5, 7, 20),)], cpu)
    module = tl.compile(lambda x: tokens(x)[0], tl.Spec(("n", 5, 7, 20)), device=cpu)
    assert "transpose" not in module.ir("flow")


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "int64", "bool"])
def test_writes_to_one_place_from_one_vector_keep_their_order(cpu, dtype):
    def scattered(target, places, values):
        last, summed, rows = target.copy(), target.copy(), np.stack([target, target])
        last[places] = values
        np.add.at(summed, places, values)
        np.maximum.at(rows, (slice(None), places), values)
        return last, summed, rows

    random = np.random.default_rng(0)
    specs = tl.Spec("m", dtype), tl.Spec("n", "int64"), tl.Spec("n", dtype)
    module = tl.compile(scattered, *specs, device=cpu)
    for size, count in [(1, 1), (1, 40), (3, 15), (7, 16), (50, 1001), (0, 0)]:
        target, values = (random.uniform(-9, 9, n).astype(dtype) for n in (size, count))
        given = target, random.integers(-size, max(size, 1), count), values
        for ours, theirs in zip(module(*given), scattered(*given), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_pixels_of_any_number_of_channels_are_turned_into_planes(cpu, dtype):
    sizes = [(3, width, channels) for width in (5, 37) for channels in (1, 2, 3, 4, 5, 17)]
    calls = [((abs(floats(*size)) * 40).astype(dtype),) for size in sizes]
    agree(lambda x: x.transpose(2, 0, 1) + 1, [tl.Spec(("h", "w", "c"), dtype)], calls, cpu)
