"""Linear algebra, statistics, sets, SciPy and the array API, against the same code on arrays."""

import numpy as np
import pytest
import scipy.special
from scipy import special
from scipy.special import logsumexp

import timelane as tl
from helpers.oracle import agree, floats

ROWS = tl.Spec(("n", 4))


def segment_sums(x):
    sums = np.zeros((4, 4), np.float32)
    np.add.at(sums, x.argmax(1), x)
    np.subtract.at(sums, x.argmin(1), 1)
    return sums, np.float32(x > 0), np.int64(len(x)), x.dtype.type is np.float32


def written(x):
    y, ratios = x @ x.T, np.zeros_like(x)
    np.fill_diagonal(y, 7)
    np.put_along_axis(x, x.argmax(1)[:, None], 0, 1)
    return x, y, np.divide(1, x, out=ratios, where=x > 0), np.exp(x, where=x < 99, out=None)


def by_the_standard(x):
    xp = x.__array_namespace__()
    totals = xp.zeros((x.shape[0], 4), dtype=x.dtype, device=x.device)
    totals[...] = xp.cumulative_sum(x, axis=0, include_initial=True)[:-1]
    table = xp.asarray([1.0, 2.0], dtype=xp.float32)[xp.astype(x > 0, xp.int64)]
    counted = xp.unique_counts(xp.round(x))
    assert xp.isdtype(x.dtype, "real floating") and xp.can_cast(x, xp.float64)
    spread = xp.std(x.to_device(x.device), axis=1, correction=1) + xp.finfo(x.dtype).eps
    return totals, table, counted.values, counted.counts, spread, xp.arange(x.shape[0])


FUNCTIONS = {
    "len": lambda x: (x.sum(0) / len(x), x[: len(x) // 2], len([x, x])),
    "plain arrays and casts": segment_sums,
    "writes": written,
    "array API": by_the_standard,
    "scipy": lambda x: (
        scipy.special.softmax(x, axis=1),
        special.log_softmax(x, 0),
        logsumexp(x),
        logsumexp(np.where(x > 0, x, -np.inf), axis=1, keepdims=True),
        logsumexp(x, 0, b=abs(x)),
    ),
    "quantiles": lambda x: (
        np.percentile(x, [25, 75]),
        np.percentile(x, 90, axis=1),
        np.quantile(x, [[0.1], [0.5]], 0, keepdims=True),
        np.quantile(x, abs(np.tanh(x[0])), 1),
        *(
            np.quantile(x, [0, 0.3], 1, method=m)
            for m in ("lower", "higher", "nearest", "midpoint")
        ),
    ),
    "statistics": lambda x: (
        np.cov(x, rowvar=False),
        np.cov(x[:, 0], x[:, 1], bias=True),
        np.cov(x[:, 0]),
        np.corrcoef(x),
        np.nanstd(np.where(x > 1, np.nan, x), 1, ddof=1),
    ),
    "stacking": lambda x: (
        np.c_[x, x[:, 0]],
        np.r_[0, x[:, 0], 1.5, 1:3],
        np.r_[: len(x)],
        np.dstack([x, x]),
        np.block([[x, x[:, :1]], [x[0], 1]]),
        np.kron(x, x[0]),
        np.rot90(x, -1),
    ),
    "editing": lambda x: (
        np.delete(x, -1, axis=0),
        np.delete(x, [0, 2], 1),
        np.delete(x, np.s_[::2], 0),
        np.insert(x, 1, x[:, 0], axis=1),
        np.insert(x, -1, [5, 6]),
        np.compress(x[:, 0] > 0, x, 0),
        np.diff(x, axis=0, prepend=0, append=x[:1]),
        *np.unravel_index(x.argmax(), x.shape),
        np.ravel_multi_index((x.argmax(0), x.argmax(1)[:1]), x.shape),
        np.lexsort((x[:, 0], x[:, 1] > 0)),
    ),
    "signals": lambda x: (
        *np.gradient(x, 0.5),
        np.trapezoid(x, axis=0),
        np.polyval([2, 0, 1], x),
        np.sinc(x),
        np.cross(x[:, :3], x[0, 1:]),
        np.linalg.multi_dot([x[0], x.T, x]),
    ),
    "sets": lambda x: (
        np.union1d(x.round(), [7]),
        np.intersect1d(x[0].round(), x[1:].round()),
        np.setdiff1d(x.round(), [0]),
    ),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_function_is_like_numpys(function, reference):
    agree(function, [ROWS], [(floats(rows, 4, seed=rows),) for rows in (9, 2, 5)], reference)


def test_linear_algebra_is_like_numpys(device):
    def solved(a, b):
        positive = a.astype("float64") @ a.mT + np.eye(a.shape[-1])
        return (
            *(np.linalg.solve(a, b), np.linalg.solve(a, b[:, 0]), np.linalg.det(a)),
            *(np.linalg.cholesky(positive), np.linalg.cholesky(positive, upper=True)),
            *(*np.linalg.slogdet(a), np.linalg.matrix_power(positive, -3)),
        )

    calls = [(floats(k, n, n), floats(n, 2)) for k, n in [(3, 5), (1, 1), (2, 24), (0, 3), (2, 0)]]
    calls.append((np.float32([[[0, 1], [1, 0]]]), floats(2, 2)))
    agree(solved, [tl.Spec(("k", "n", "n")), tl.Spec(("n", 2))], calls, device)


def test_a_matrix_that_numpy_refuses_is_an_error(reference):
    singular = np.array([[1.0, 2], [2, 4]])
    assert tl.compile(np.linalg.det, singular, device=reference)(singular) == 0
    for function, problem in [(np.linalg.inv, "singular"), (np.linalg.cholesky, "not positive")]:
        with pytest.raises(tl.InputError, match=problem):
            tl.compile(function, singular, device=reference)(singular)


@pytest.mark.parametrize("taps", ["m", 4])
def test_convolutions_take_either_vector_as_the_longer(taps, reference):
    def convolved(a, v):
        modes = "full", "same", "valid"
        return [slide(a, v, mode) for slide in (np.convolve, np.correlate) for mode in modes]

    lengths = [(n, m) for n in (1, 2, 3, 4, 9) for m in ((1, 2, 4, 5) if taps == "m" else (4,))]
    calls = [(floats(n), floats(m, seed=1)) for n, m in lengths]
    calls.append((np.float32([np.inf, 1, 2]), np.float32([1, 2, 3, np.inf])))
    agree(convolved, [tl.Spec("n"), tl.Spec(taps)], calls, reference)


@pytest.mark.parametrize("dtypes", ["int64 int64", "int64 uint64", "float32 int8"])
def test_isin_finds_near_and_far_values(dtypes, device):
    random, dtypes = np.random.default_rng(0), dtypes.split()
    calls = []
    for n, m, scale in [(50, 20, 1), (50, 20, 2**58), (5, 0, 1), (0, 5, 1), (0, 0, 1)]:
        drawn = (random.integers(-30, 30, count) * scale for count in (n, m))
        calls.append([x.astype(dtype) for x, dtype in zip(drawn, dtypes, strict=True)])
    module = tl.compile(np.isin, *map(tl.Spec, "nm", dtypes), device=device)
    for x, tests in calls:
        assert module(x, tests).tolist() == [each in tests.tolist() for each in x.tolist()]


def test_einsum_contracts_in_an_order_that_needs_little_memory(make_device):
    inputs = floats(5000, 8), floats(5000, 8, seed=1), floats(5000)
    project = lambda u, v, x: np.einsum("ir,jr,j->i", u, v, x, optimize=True)  # noqa: E731
    module = tl.compile(project, *inputs, device=make_device("reference", memory_limit=4 << 20))
    np.testing.assert_allclose(module(*inputs), project(*inputs), atol=1e-2)
