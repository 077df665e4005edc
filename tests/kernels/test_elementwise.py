import itertools
import math

import numpy as np
import pytest
import scipy.special

import timelane as tl
from helpers.oracle import agree
from timelane.frontends.numpy_api.ufuncs import COMPOSITES
from timelane.kernels.codegen import arithmetic, elements
from timelane.scheduler.ir.elementwise import ELEMENTWISE
from timelane.scheduler.ir.ops import ALONG_AXIS, CONTRACTIONS, IN_PLACE, TENSOR_OPS, VIEWS
from timelane.scheduler.ir.program import DTYPES

UFUNCS = [
    getattr(np, name, None) or getattr(scipy.special, name)
    for name in (*ELEMENTWISE, *COMPOSITES)
    if name != "clone"
]


def edge_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        ordinary = [0.0, -0.0, 1, -1, 0.5, -2.5, 3, 7.25, 1e-3, 40, -100]
        return np.array([*ordinary, np.inf, -np.inf, np.nan], dtype)
    limits = np.iinfo(dtype)
    small = [0, 1, 2, 3, 7, 65, *([-1, -2, -7] if dtype.kind == "i" else [])]
    return np.array([*small, limits.min, limits.max], dtype)


def test_every_operation_has_a_lowering():
    assert set(arithmetic.LOWERINGS) == set(ELEMENTWISE)
    elsewhere = {*VIEWS, *IN_PLACE, *ALONG_AXIS, *CONTRACTIONS, "constant", "cache.write"}
    assert set(elements.LOWERINGS) | elsewhere == set(TENSOR_OPS)


@pytest.mark.parametrize(
    "name", ["bool", "i8", "u8", "i32", "u32", "i64", "u64", "f16", "f32", "f64"]
)
def test_ufuncs_match_numpy_on_edge_values(name, device):
    dtype = DTYPES[name]
    left, right = (grid.ravel() for grid in np.meshgrid(*[edge_values(dtype)] * 2))

    def applies(ufunc):
        if ufunc is np.reciprocal and dtype.kind != "f":
            return False  # For 0 NumPy's result is unspecified.
        try:
            ufunc.resolve_dtypes((*[dtype] * ufunc.nin, None))
        except TypeError:
            return False
        return True

    def everything(x, y):
        exponent = y if dtype.kind != "i" else y & 7
        operands = {ufunc: (x, exponent if ufunc is np.power else y) for ufunc in UFUNCS}
        return [ufunc(*operands[ufunc][: ufunc.nin]) for ufunc in filter(applies, UFUNCS)]

    agree(everything, [tl.Spec("n", dtype)] * 2, [(left, right)], device)


def test_casts_between_all_dtypes(device):
    values = np.array([0, 1, 2.5, 77, 100.9])

    def casts(x):
        pairs = itertools.product(DTYPES.values(), repeat=2)
        by_target = sorted(pairs, key=lambda pair: pair[1].str)
        groups = itertools.groupby(by_target, lambda pair: pair[1])
        return [np.stack([x.astype(a).astype(b) for a, b in group]) for _, group in groups]

    agree(casts, [tl.Spec(5, "float64")], [(values,)], device)


@pytest.mark.parametrize(
    ("ufunc", "exact", "low", "high"),
    [
        (np.exp, np.exp, -103, 88.7),
        (lambda x: 1 + np.exp(x), lambda x: 1 + np.exp(x), -103, 88.7),
        (np.log, np.log, 1e-44, 50),
        (np.expm1, np.expm1, -30, 88.7),
        (np.log1p, np.log1p, -0.999999, 50),
        (np.sin, np.sin, -3000, 3000),
        (np.cos, np.cos, -3e6, 3e6),
        (np.tanh, np.tanh, -12, 12),
        (np.exp2, np.exp2, -149, 127.9),
        (np.log10, np.log10, 1e-44, 50),
        (np.arctan, np.arctan, -30, 30),
        (lambda x: np.arctan2(2, x), lambda x: np.arctan2(2, x), -30, 30),
        (lambda x: x**x, lambda x: x**x, 0, 26),
        (scipy.special.erf, np.vectorize(math.erf), -6, 6),
    ],
)
def test_vector_functions_are_within_a_few_units_in_the_last_place(ufunc, exact, low, high, cpu):
    x = np.concatenate([np.linspace(low, high, 200_001), np.geomspace(1e-30, 1, 1000)])
    x = x.astype(np.float32)
    result = tl.compile(lambda x: ufunc(x), x, device=cpu)(x)
    expected = exact(x.astype(np.float64))
    assert np.max(np.abs(result - expected) / np.spacing(np.abs(expected).astype(np.float32))) < 4


@pytest.mark.parametrize("ufunc", [np.tanh, scipy.special.erf])
def test_the_tails_that_gelu_cancels_against_are_rounded_almost_correctly(ufunc, cpu):
    x = np.linspace(-10, -2.5, 100_001, dtype=np.float32)
    result = tl.compile(lambda x: ufunc(x), x, device=cpu)(x)
    assert np.max(np.abs(result - ufunc(x.astype(np.float64)))) < 0.75 * 2.0**-24


@pytest.mark.parametrize(
    ("ufunc", "low", "high"), [(np.exp, -745, 709.7), (np.log, 5e-324, 50), (np.tanh, -21, 21)]
)
def test_float64_functions_are_within_a_few_units_in_the_last_place(ufunc, low, high, cpu):
    x = np.concatenate([np.linspace(low, high, 200_001), np.geomspace(1e-310, 2, 9000)])
    result, expected = tl.compile(lambda x: ufunc(x), x, device=cpu)(x), ufunc(x)
    assert np.max(np.abs(result - expected) / np.spacing(np.abs(expected))) <= 4


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_other_functions_are_within_a_few_units_over_their_whole_range(dtype, cpu):
    names = "exp2 expm1 log2 log10 log1p cbrt sin cos tan sinh cosh"
    names += " arcsin arccos arctan arcsinh arccosh arctanh"

    def everything(x):
        return [*(getattr(np, name)(x) for name in names.split()), np.arctan2(x, x[::-1] - 1)]

    random, limits = np.random.default_rng(0), np.finfo(dtype)
    sizes = [
        np.exp(random.uniform(np.log(limits.smallest_subnormal), np.log(limits.max), 5000)),
        *(random.uniform(0, high, 10_000) for high in (1, 4, 1100, 2e6)),
        *(1 + sign * np.geomspace(1e-16, 0.1, 500) for sign in (1, -1)),
        np.arange(2000) * (np.pi / 2),
    ]
    x = np.concatenate([*sizes, *map(np.negative, sizes)]).astype(dtype)
    results = tl.compile(everything, x, device=cpu)(x)
    with np.errstate(all="ignore"):
        exact = [each.astype(dtype) for each in everything(x.astype(np.float64))]
        exact[-1] = np.arctan2(x, x[::-1] - 1, dtype=np.float64).astype(dtype)
        for name, result, expected in zip([*names.split(), "arctan2"], results, exact, strict=True):
            usual = np.isfinite(expected)
            np.testing.assert_array_equal(result[~usual], expected[~usual], name)
            units = np.abs(result - expected) / np.spacing(np.abs(expected))
            assert np.max(units[usual]) <= 4, name


@pytest.mark.parametrize(("dtype", "count"), [("float32", 11), ("float64", 23)])
def test_whole_powers_and_their_logarithms_are_exact(dtype, count, cpu):
    def powers(n):
        roots = (n * n) ** 0.5, np.cbrt(n * n * n)
        return 10**n, np.log10(10**n), np.exp2(n), np.log2(np.exp2(n)), *roots

    n = np.arange(count, dtype=dtype)
    expected = [[float(10**k) for k in range(count)], n, 2.0 ** np.arange(count), n, n, n]
    np.testing.assert_array_equal(tl.compile(powers, n, device=cpu)(n), expected)


def test_powers_of_float64_keep_their_digits_over_the_whole_range(cpu):
    random = np.random.default_rng(0)
    near_one = 1 + random.normal(0, 1e-9, 5000)
    x = np.array([*random.uniform(0.7, 1.5, 5000), *np.exp(random.uniform(-740, 709, 5000))])
    x = np.concatenate([x, near_one])
    y = random.uniform(-744, 709, len(x)) / np.log(x)
    power = tl.compile(np.power, tl.Spec("n", "float64"), tl.Spec("n", "float64"), device=cpu)
    np.testing.assert_array_max_ulp(power(x, y), np.array(list(map(math.pow, x, y))), 1)
    whole = [(a, b, a**b) for a in range(2, 500) for b in range(54) if a**b < 2**53]
    x, y, exact = np.array(whole, "float64").T
    np.testing.assert_array_equal(power(x, y), exact)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32"])
def test_quotients_next_to_a_whole_number_are_exact(cpu, dtype):
    limits, random = np.iinfo(dtype), np.random.default_rng(0)
    y = random.integers(limits.min, limits.max, 3000) >> random.integers(0, limits.bits, 3000)
    y[y == 0] = 1
    multiples = np.array([[limits.min], [limits.max]]) // y * y
    x = (multiples + np.array([-1, 0, 1])[:, None, None]).astype(dtype)
    y = y.astype(dtype)
    quotients, rests = tl.compile(lambda x, y: (x // y, x % y), x, y, device=cpu)(x, y)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal([quotients, rests], [x // y, x % y])
