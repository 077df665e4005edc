"""The GPU's kernels against NumPy. `make test-gpu` also runs the CPU's own tests of kernels."""

import random
import re

import numpy as np
import pytest
import scipy.special

import timelane as tl
from helpers.node_cases import eligible_cases, outcome
from helpers.oracle import agree, floats
from helpers.programs import Case
from timelane.kernels.gpu.wgsl import library
from timelane.kernels.gpu.wgsl.numbers import apply
from timelane.scheduler.ir.elementwise import ELEMENTWISE
from timelane.scheduler.ir.program import DTYPES

VECTOR, MATRIX = tl.Spec("n"), tl.Spec(("rows", "columns"))
generator = np.random.default_rng


def beyond(count, more):
    return [*range(count), *(pytest.param(n, marks=pytest.mark.gpu) for n in range(count, more))]


@pytest.mark.parametrize("seed", beyond(4, 60))
def test_a_random_program_agrees_with_numpy(seed):
    Case(seed).on("gpu")


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("count", [30, pytest.param(400, marks=pytest.mark.gpu)])
def test_a_sample_of_onnx_node_cases_fares_as_on_the_reference_device(count, gpu, reference):
    for case in random.Random(count).sample(eligible_cases(), count):
        assert outcome(case, gpu) == outcome(case, reference), case.name


def test_every_elementwise_operation_has_a_function_for_each_of_its_types():
    for name, entry in ELEMENTWISE.items():
        for dtype in (each for each in DTYPES.values() if each.kind in entry.kinds):
            code = library.with_functions(apply(name, dtype, ["x"] * entry.arity))
            assert not re.search(r"\b[A-Z]+\b", code)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("function", "highest"),
    [
        *((f, 1e30) for f in (np.sin, np.cos, np.log, np.log1p, np.arcsinh, np.arctan, np.rint)),
        *((f, 10) for f in (np.exp, np.expm1, np.tanh, np.sinh, scipy.special.erf)),
    ],
)
def test_functions_keep_their_digits_at_every_scale(function, highest, dtype, gpu):
    sizes = np.geomspace(1e-30, highest, 4000)
    x = np.concatenate([sizes, -sizes, np.linspace(-9, 9, 2000)]).astype(dtype)
    with np.errstate(all="ignore"):
        expected = function(x.astype(np.float64))
    result = tl.compile(lambda x: function(x), x, device=gpu)(x)
    np.testing.assert_allclose(result, expected, rtol=16 * np.finfo(dtype).eps)


def test_a_float16_is_the_nearest(gpu):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    x = x[np.isfinite(x)]
    between = np.concatenate([x, (x[1:] + x[:-1]) / 2, np.nextafter(x, 0), [65520, 1e9, np.nan]])
    with np.errstate(over="ignore"):
        expected = between.astype(np.float32).astype(np.float16)
    result = tl.compile(lambda x: x.astype("float16"), VECTOR, device=gpu)(between)
    np.testing.assert_array_equal(result, expected)


def test_widened_integers_compare_with_constants(gpu):
    def fn(x):
        wide = x.astype(np.int64)
        return wide < 10, wide >= -3, np.arange(x.shape[0]) <= 2, np.argsort(x) > 1

    agree(fn, [tl.Spec("n", "int32")], [(np.array([0, 10, -4, -(2**31), 9], np.int32),)], gpu)


def test_reductions_of_every_shape(gpu):
    def fn(x):
        return x.sum(), x.max(0, initial=-9), x.mean(1), x - x.min(1, keepdims=True, initial=9)

    shapes = [(1, 1), (3, 70_000), (5000, 3), (130, 129), (0, 4)]
    inputs = [(generator(0).integers(-4, 5, shape).astype(np.float32),) for shape in shapes]
    agree(fn, [MATRIX], inputs, gpu)


def test_the_error_of_a_long_sum_stays_small(gpu):
    def fn(x):
        return x.T @ x, x.sum(0), x.sum()

    x = np.full((30_000, 1), 0.1, np.float32)
    results = tl.compile(fn, MATRIX, device=gpu)(x)
    for result, expected in zip(results, fn(x.astype(np.float64)), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["int8", "int64", "float32"])
def test_long_scans_and_sorts_with_many_equal_keys(dtype, gpu):
    def fn(x):
        return np.cumsum(x, 1), np.argsort(x, 1, kind="stable"), np.sort(x, 0)

    shapes = [(1, 0), (2, 31), (3, 33), (70, 65), (2, 9001)]
    inputs = [(generator(1).integers(-9, 9, shape).astype(dtype),) for shape in shapes]
    agree(fn, [tl.Spec(("rows", "columns"), dtype)], inputs, gpu)


def test_colliding_writes_take_effect_in_order(gpu):
    def fn(x, indices):
        last, sums, totals = x[:7].astype(np.int8), x[:7].copy(), np.zeros_like(x[:7], np.int64)
        last[indices] = x
        np.add.at(sums, indices, x / 3)
        np.add.at(totals, indices, x.astype(np.int64) << 29)
        return last, sums, totals

    specs = tl.Spec(("n", 3)), tl.Spec("n", "int64")
    values = generator(2).integers(-9, 9, (3000, 3)).astype(np.float32)
    agree(fn, specs, [(values, generator(3).integers(-7, 6, 3000))], gpu)


@pytest.mark.parametrize("depth", [16, 77])
def test_medium_precision_multiplies_in_float16_at_any_scale(depth, gpu):
    weight = floats(depth, 67, seed=1) * np.geomspace(1e-9, 1e9, 67, dtype=np.float32)
    x = floats(70, depth) * np.geomspace(1e-20, 1e20, 70, dtype=np.float32)[:, None]
    x[3], x[4, 5], x[5, 0], x[6, 2] = 0, np.inf, np.nan, x[6, 2] * 1e4
    spec = tl.Spec(("rows", depth))
    module = tl.compile(lambda x: x @ weight, spec, device=gpu, precision="medium")
    result = module(x)
    assert not np.isfinite(result[4:6]).any() and not result[3].any()
    np.testing.assert_array_equal(module(x[9:10]), result[9:10])
    result, x = (np.delete(each, [3, 4, 5], 0).astype(np.float64) for each in (result, x))
    scales = np.linalg.norm(x, axis=1)[:, None] * np.linalg.norm(weight, axis=0) / depth**0.5
    assert 1e-5 < (np.abs(result - x @ weight) / scales).max() < 1e-2


def test_a_query_has_the_same_bits_in_a_prompt_as_in_a_decoding_step(gpu):
    specs = tl.Spec((6, "new", 24)), tl.Spec((2, "all", 24)), tl.Spec((2, "all", 70))

    def attend(q, k, v):
        return tl.attention(q, k, v, causal=True, window=100)

    q, k, v = floats(6, 150, 24), floats(2, 150, 24, seed=1), floats(2, 150, 70, seed=2)
    module = agree(attend, specs, [(q, k, v)], gpu)
    whole = module(q, k, v)
    for end in (1, 64, 65, 150):
        step = module(q[:, end - 1 : end], k[:, :end], v[:, :end])
        np.testing.assert_array_equal(step, whole[:, end - 1 : end])


def test_a_loop_that_the_driver_cuts_short_is_an_error_and_no_wrong_answer(gpu):
    module, x = tl.compile(np.cumprod, VECTOR, device=gpu), np.ones(70_000, np.float32)
    if gpu.backend.queue.gpu.target.limits_loops:
        with pytest.raises(tl.InputError, match="65,535 steps"):
            module(x)
        x = x[:60_000]
    np.testing.assert_array_equal(module(x), x)
