import numpy as np
import pytest

import timelane as tl
from helpers.oracle import agree, floats


def softmax(x):
    raised = np.exp(x - x.max(axis=-1, keepdims=True))
    return raised / raised.sum(axis=-1, keepdims=True)


def test_it_is_one_dispatch_for_any_number_of_keys(cpu):
    def attend(q, k, v):
        return softmax(q @ k.swapaxes(1, 2) / np.float32(5.0)) @ v

    specs = [tl.Spec((3, length, 40)) for length in ("queries", "keys", "keys")]
    calls = [
        (floats(3, queries, 40), floats(3, keys, 40, seed=1), floats(3, keys, 40, seed=2))
        for queries, keys in [(1, 1), (1, 70), (0, 3), (12, 12), (300, 515), (30, 5000)]
    ]
    text = agree(attend, specs, calls, cpu).ir("flow")
    assert text.count("dispatch(") == text.count("attention(") == 1


@pytest.mark.parametrize("filtered", [False, True])
def test_masks_and_scores_that_are_not_finite(device, filtered):
    def attend(q, k, v, bias):
        shares = softmax(q @ k.T + bias)
        return (np.where(np.isnan(shares), 0, shares) if filtered else shares) @ v

    bias = np.zeros((7, 500), np.float32)
    bias[0], bias[1, :450], bias[2, 5:] = -np.inf, -np.inf, -np.inf
    bias[3], bias[4, 300], bias[5, 7] = np.finfo(np.float32).min, np.nan, np.inf
    bias[6] = np.linspace(-300, 0, 500)
    arrays = floats(7, 8), floats(500, 8, seed=1), floats(500, 3, seed=2), bias
    assert "attention(" in agree(attend, arrays, [arrays], device).ir("flow")


def test_scores_that_come_from_memory(cpu):
    calls = [(floats(5, keys), floats(keys, 16)) for keys in (1, 200)]
    specs = [tl.Spec((5, "keys")), tl.Spec(("keys", 16))]
    agree(lambda scores, v: np.tanh(softmax(scores) @ v).T, specs, calls, cpu)


def test_a_product_in_another_dtype_stays_a_kernel_of_its_own(cpu):
    arrays = floats(5, 8).astype("float64"), floats(20, 8).astype("float64"), floats(20, 4)
    agree(lambda q, k, v: softmax((q @ k.T).astype("float32")) @ v, arrays, [arrays], cpu)


@pytest.mark.parametrize(("depth", "columns"), [(64, 32), (16, 80)])
def test_a_few_queries_read_shared_keys_where_they_lie(cpu, depth, columns):
    def attend(q, k, v, bias):
        keys, values = (x.transpose(1, 0, 2)[:, None] for x in (k, v))
        return softmax(q @ keys.swapaxes(2, 3) * np.float32(0.2) + bias) @ values

    shapes = (2, 3, "queries", depth), ("keys", 2, depth), ("keys", 2, columns), ("keys",)
    calls = []
    for queries, keys in [(1, 1), (1, 15), (2, 193), (3, 17), (1, 1000)]:
        sizes = {"queries": queries, "keys": keys}
        arrays = [floats(*(sizes.get(n, n) for n in s), seed=i) for i, s in enumerate(shapes)]
        arrays[3][1:200] = -np.inf
        calls.append(arrays)
    agree(attend, [tl.Spec(shape) for shape in shapes], calls, cpu)
