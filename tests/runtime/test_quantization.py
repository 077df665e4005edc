"""`tl.quantize`."""

import ml_dtypes
import numpy as np
import pytest

import timelane as tl
from timelane.runtime import quantization

ERRORS = {"int8": 0.006, "int4": 0.085}
"""For normal numbers, as a share of their size. Plain rounding to 4 bits gives 0.086 or more."""


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, "float32")


def relative_error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("width", ERRORS)
@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_the_error_is_small_at_any_scale(width, size):
    matrix = normal(300, 512)
    matrix[7] = 0
    rounded = np.asarray(tl.quantize({"w": matrix * size}, width)["w"])
    assert relative_error(rounded / size, matrix) < ERRORS[width]
    assert not rounded[7].any()


@pytest.mark.parametrize("width", ERRORS)
@pytest.mark.parametrize("shape", [(64, 96), (9, 33), (3, 5)], ids=str)
def test_a_traced_product_is_that_of_the_rounded_matrix(device, width, shape):
    matrix = tl.quantize({"w": normal(*shape).astype(ml_dtypes.bfloat16)}, width)["w"]
    module = tl.compile(lambda x: x @ matrix.T @ matrix, tl.Spec(("n", shape[1])), device=device)
    x = normal(5, shape[1], seed=1)
    assert relative_error(module(x), x @ matrix.T @ matrix) < 0.01
    assert ("block_matmul" in module.ir("input")) == (shape[0] >= 8)


def test_the_result_is_cached_by_its_contents_and_checked(cache, monkeypatch):
    def rounded(seed):
        return np.asarray(tl.quantize({"w": normal(16, 64, seed=seed)}, "int4")["w"])

    first = rounded(0)
    (entry,) = (cache / "quantized").iterdir()
    assert relative_error(rounded(1), first) > 1
    entry.write_bytes(b"\x55" + entry.read_bytes()[:-1])
    np.testing.assert_array_equal(rounded(0), first)
    monkeypatch.delattr(quantization, "_rounded")
    np.testing.assert_array_equal(rounded(0), first)


def test_it_needs_no_cache(cache):
    cache.write_text("a file, where the folder should be")
    matrix = normal(8, 32)
    assert relative_error(tl.quantize({"w": matrix}, "int8")["w"], matrix) < 0.01
    assert tl.quantize({}, "int8") == {}


@pytest.mark.parametrize(
    ("matrices", "width", "message"),
    [
        ({"w": normal(2, 2)}, "int3", "one of"),
        (normal(2, 2), "int8", "by name"),
        ({"bias": normal(2)}, "int8", "bias is not one"),
        ({"w": np.array([[1, np.nan]])}, "int4", "w cannot be quantised"),
    ],
)
def test_refusals(matrices, width, message):
    with pytest.raises(tl.Error, match=message):
        tl.quantize(matrices, width)
