"""Every supported function against NumPy, with extreme values and awkward shapes and dtypes.

A call that NumPy takes must give NumPy's answer or be refused. One that NumPy rejects for its
values or sizes must fail too. `TIMELANE_TEST_ROUNDS` makes the search longer.
"""

import os
import random
import re
import warnings
from collections import Counter

import numpy as np
import pytest

import timelane as tl
from helpers.oracle import agree
from timelane.frontends.capture.traced import HANDLERS
from timelane.frontends.capture.tracer import Tracer
from timelane.frontends.numpy_api.ufuncs import COMPOSITES
from timelane.scheduler.ir.elementwise import ELEMENTWISE

ROUNDS = int(os.environ.get("TIMELANE_TEST_ROUNDS", "1"))
DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "i8", "u8", "u8", "f2", "f4", "f8"]
TOLERANCES = {2: 4e-3, 4: 2e-5, 8: 1e-12}
PYTHON_INTS = [0, 1, -1, 2, 127, 128, -129, 255, 256, 2**31, 2**53 + 1, 2**63 - 1, 2**63]
PYTHON_INTS += [-(2**63), -(2**63) - 1, 2**64 - 1, 2**64, 10**30]
PYTHON_FLOATS = [0.0, 0.5, -1.5, 2.0, 1e10, 2.0**63, 1e300, np.inf, np.nan]
BENIGN = "C long|C int|than m..imum|division by zero|float (modulo|floor|divi)|0.0 cannot|vsplit"
"""Where NumPy meets a limit of its own, or Python divides floats by zero, a module may answer."""

# A is traced. B is an array that suits it, traced or not, and V a vector. P is a Python number.
# I holds indices, K is one, N is a count, X is an axis and D is a dtype.
EXACT = {
    "(A)": """all any amax amin argmax argmin argwhere around atleast_1d atleast_2d copy
        count_nonzero diag diagonal diff flatnonzero flip fliplr flipud imag matrix_transpose max
        min nan_to_num nanmax nanmin ndim nonzero ones_like ptp ravel real round size sort squeeze
        transpose tril triu unique unstack zeros_like angle fft.fftshift fft.ifftshift shape""",
    "(A, X)": """all any max min argmax argmin count_nonzero flip nanmax nanmin ptp sort squeeze
        expand_dims size fft.fftshift maximum.accumulate minimum.reduce logical_or.reduce""",
    "(A, X, keepdims=True)": "max argmin any ptp nanmax",
    "(A, X, initial=P)": "max min",
    "(A, X, kind='stable')": "argsort",
    "(A, N, X)": "diff repeat array_split split",
    "(A, X, -1)": "moveaxis swapaxes",
    "(A)[..., None][..., :0]": "empty_like",
    "(A, B)": "allclose append broadcast_arrays isclose isin meshgrid outer add.outer",
    "(A, P)": "append full_like isclose isin dot",
    "(A, [P, 1])": "append isin",
    "(P, A)": "isin isclose",
    "(A, B, X)": "append",
    "(A, P, B)": "where clip",
    "(A, P, None)": "clip",
    "(A, None, P)": "clip",
    "(B, A, P)": "where",
    "([A, B])": "column_stack concatenate hstack stack vstack",
    "([A, B], X)": "concatenate stack",
    "(A, K)": "take roll tril triu diag diagonal round",
    "(A, N)": "repeat tile pad hsplit vsplit broadcast_to lib.stride_tricks.sliding_window_view",
    "(A, (N, 2))": "tile pad reshape broadcast_to",
    "(A, (N, -1))": "reshape",
    "(A, [K, N], X)": "split",
    "(A, I)": "take",
    "(A, I, X)": "take take_along_axis",
    "(A, K, X)": "take roll",
    # NumPy wraps by a loop, which never ends on an empty axis and hardly for a large index.
    "(np.append(A, A.size), (I % 100).astype(int) - 50, mode='wrap')": "take",
    "(A, I, X, mode='clip')": "take",
    "(A, I % 3, X)": "repeat",
    "(A, N, 'edge')": "pad",
    "(A, N, 'reflect')": "pad",
    "(A, N, 'symmetric')": "pad",
    "(A, N, 'wrap')": "pad",
    "(A, 1, constant_values=P)": "pad",
    "(A, D)": "astype",
    "(A, nan=P, posinf=P)": "nan_to_num",
    "(A, True, True, True)": "unique",
    "(A != 0, axis=X, return_counts=True)": "unique",
    "(np.sort(V), A)": "searchsorted",
    "(np.sort(np.ravel(A)), P, 'right')": "searchsorted",
    "(A, np.unique(V[V == V]))": "digitize histogram",
    "(A, np.unique(V[V == V])[::-1], True)": "digitize",
    "(A, N + 1)": "histogram",
    "(A, N + 1, (-1, 200))": "histogram",
    "(I % 5 + K % 3 - 1, minlength=N)": "bincount",
    "([np.greater(A, 2), B != 0], [A, B], P)": "select",
    "(np.ravel(A), K)[K]": "partition",
    "(np.arange(3) + np.size(A), K)[K]": "argpartition",
    "(A, B).itemsize": "result_type",
    "(A, P).itemsize": "result_type",
    "(np.copy(A))": "atleast_3d rot90 unique_counts linalg.diagonal linalg.matrix_transpose",
    "(np.nan_to_num(A))": "unique_all unique_inverse",  # NumPy numbers NaNs in any order.
    "((V, V[::-1] != 0))": "lexsort",
    "(A).size": "unique_values",
    "(A, D) + np.size(A)": "can_cast",
    "(A, np.copy(B))": "union1d kron",
    "(np.ravel(A), V)": "setdiff1d linalg.outer",
    "(I % 5, V)": "intersect1d",
    "([A, np.copy(B)])": "dstack block",
    "(np.atleast_3d(A), N)": "dsplit",
    "(np.copy(A), K, X)": "delete",
    "(np.ravel(A), I)": "delete",
    "(np.copy(A), K, V[0], X)": "insert",
    "(V != 0, A, X)": "compress",
    "(A, N, -1, V[0])": "diff",
    "(np.copy(A), X)": "nanargmax nanargmin packbits logical_or.accumulate logical_and.accumulate",
    "(np.not_equal(A, 0) * np.uint8(77), X, bitorder='little')": "packbits unpackbits",
    "(np.copy(A), B)": "array_equal extract",
    "(A, A + 0)": "array_equal",
    "(np.copy(A), (N, 2))": "resize",
    "(np.copy(A), K % 3)": "diagflat",
    "(np.copy(A) + 0)": "ediff1d",
    "(np.not_equal(A, 0) + N // 4, [A, np.copy(B)])": "choose",
    "([np.greater(A, 2)], [A], np.copy(B))": "select",
    "(np.sort, X, A)": "apply_along_axis",
    "(np.max, X, A)": "apply_along_axis",
    "(I, (N, 3))": "unravel_index",
    "((I, I), (N, 3))": "ravel_multi_index",
}
# The order of a float sum is free, so these get floats that neither overflow nor cancel badly.
SUMMED = {
    "(A)": """average cumprod cumsum mean median nanmean nansum prod std sum trace var linalg.norm
        linalg.vector_norm""",
    "(A, X)": """average cumprod cumsum mean median nanmean nansum prod std sum var add.reduce
        multiply.accumulate""",
    "(A, X, keepdims=True)": "median mean var",
    "(A, X, D)": "sum prod cumsum cumprod mean",
    "(A, X, initial=P)": "sum prod",
    "(A, X, where=B != 0)": "sum mean prod all",
    "(A, X, ddof=N)": "var std",
    "(A, K, X)": "linalg.norm",
    "(A, np.inf, X)": "linalg.norm",
    "(A, K)": "trace",
    "(A, N / 4, X)": "quantile",
    "(A, N % 2)": "quantile nanquantile",
    "(np.copy(A), X)": "nanmedian nancumsum nancumprod",
    # For an empty array, NumPy's nanpercentile drops the axis of the percentages.
    "(np.outer(np.append(A, 1), [1, 2]), [25, N * 25], X, keepdims=True)": "nanpercentile",
    "(A, axis=X, period=2.5)": "unwrap",
    "(np.ravel(A), N)": "vander",
    "(A, N * 25)": "percentile",
    "(A, B)": "dot inner matmul vdot vecdot linalg.matmul linalg.vecdot",
    "(A, B, N % 3)": "tensordot",
    "(A, weights=B)": "average",
    "(A, X, V)": "average",
    "('...,...', A, B)": "einsum",
    "('...i,...i', A, B)": "einsum",
    "('i...->...', A)": "einsum",
    "(A, [-1, 2, 300], [1, 7, -2])": "interp",
    "(A, np.arange(V.shape[0]), V)": "interp",
    "(np.append(A, 1) != 0, np.append(A, 1))": "bincount",
    "(A, [-1, 2, 300], weights=A)": "histogram",
    "(np.copy(A))": """cov corrcoef gradient sinc trapezoid nanprod nanstd nanvar linalg.trace
        linalg.matrix_norm""",
    "(A, axis=X, include_initial=True)": "cumulative_sum cumulative_prod",
    "(A, [0.25, N / 4], X)": "quantile",
    "(np.ravel(A), V)": "convolve correlate",
    "([1, 2, 3], A)": "polyval",
    "(np.ravel(A), V, 'same')": "convolve correlate",
    "(np.stack([A] * 3, -1), [1, 2, 3])": "cross linalg.cross",
    "(A, B, axes=N % 3)": "linalg.tensordot",
    "([V, np.outer(V, V), V])": "linalg.multi_dot",
    "(np.eye(3) * 9 + np.tanh(np.sum(A == 0)))": """linalg.inv linalg.det linalg.slogdet
        linalg.cholesky""",
    "(np.eye(2) + np.size(A), np.stack([V, V]) == 1)": "linalg.solve",
    "(np.outer(V != 0, V != 1).astype(int), N)": "linalg.matrix_power",
    "(A).real": " ".join(
        f"fft.{i}{r}fft{n}" for i in ("", "i") for r in ("", "r") for n in ("", "2", "n")
    ),
}
OPERATORS = "+ - * / // % & | ^ >> < <= == != >"
PAIRS = [("A", "B"), ("A", "P"), ("P", "A"), ("A", "np.size(A) * K"), ("A", "V[0].item()")]
PAIRS += [("np.size(A)", "P"), ("V[0].item()", "K"), ("V[0].item()", "np.ravel(A)[-1].item()")]
# Python would take for ever over a large power of its own ints.
SMALL_POWERS = [*PAIRS[:5], ("V[0].item()", "N"), ("K", "np.size(A) % 70"), ("np.size(A)", "N * 9")]
SUBSCRIPTS = """K; K, ...; ..., K; K:; :K; K:N; K::-1; :K:-2; ::K; I; ..., I; I, K; I, I; B != 0
None, K; V != 0; K:, I; np.size(A) - N; [K, 0]"""
STORES = """A[K] = P; A[...] = P; A[I] = P; A[K:] = B; A[...] = B; A[I] += 1; A += B; A *= P
A[B != 0] = P; A[B != 0] = V; A[:2] = [P, 1]; A[...] = np.size(A) * K; A.fill(P); A //= B
np.add.at(A, I, P); np.add.at(A, I, V[0]); np.maximum.at(A, I, V[0]); np.add(A, B, out=A)
np.add(A, 1, out=A, where=B != 0); np.fill_diagonal(A, V[0]); np.put_along_axis(A, I, V[0], -1)"""


def listed(text):
    return [each.strip() for each in text.replace("\n", ";").split(";")]


def calls_in(forms):
    return [f"np.{name}{form}" for form, names in forms.items() for name in names.split()]


UFUNCS = [getattr(np, name) for name in sorted({*ELEMENTWISE, *COMPOSITES}) if hasattr(np, name)]
SUMS = calls_in(SUMMED)
CALLS = [*calls_in(EXACT), *SUMS, "-A", "abs(A)", "~A", "A.item()", "tl.full(N, P, D) + A.size"]
CALLS += ["tl.arange(K, np.size(A), N - 2)", "tl.arange(P, P + np.size(A))", "A.astype(D) + 0"]
CALLS += ["tl.asarray([np.size(A) * K, P], D)", "tl.arange(np.size(A), dtype=D)"]
CALLS += [f"np.{each.__name__}(A)" for each in UFUNCS if each.nin == 1]
CALLS += [f"np.{f.__name__}({a}, {b})" for f in UFUNCS if f.nin == 2 for a, b in PAIRS[:3]]
CALLS += [f"({a}) {sign} ({b})" for sign in OPERATORS.split() for a, b in PAIRS]
CALLS += [f"({a}) {sign} ({b})" for sign in ("**", "<<") for a, b in SMALL_POWERS]
CALLS += [f"A[{each}]" for each in listed(SUBSCRIPTS)]
CALLS += [f"{each}; A" for each in listed(STORES)]


def values_of(dtype, call):
    if dtype.kind == "b":
        return [False, True]
    if dtype.kind == "f":
        if call in SUMS:  # Whether an infinity ends as NaN depends on how these two are factored.
            special = [] if "fft" in call or "einsum" in call else [np.inf, np.nan]
            return [0, 0.5, 1, 2, -3, 7] * 4 + special
        limits = np.finfo(dtype)
        ends = [limits.max, limits.min, limits.tiny, limits.smallest_subnormal]
        return [0, -0.0, 0.5, 1, -1, 2.5, -3, 100, 2049, np.inf, -np.inf, np.nan, *ends]
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    near = [0, 1, -1, 2, 3, -7, 64, 2**24 + 1, 2**53, 2**53 + 1, 2**63 - 1, 2**63, high // 2 + 1]
    return [low, low + 1, high - 1, high, *(n for n in near if low <= n <= high)]


def drawn(chance, shape, dtype, values):
    count = int(np.prod(shape))
    return np.array(chance.choices(values, k=count), dtype).reshape(shape)


def arguments(chance, call):
    def array(shape, like=None):
        dtype = np.dtype(like if like and chance.random() < 0.4 else chance.choice(DTYPES))
        return drawn(chance, shape, dtype, values_of(dtype, call))

    sizes = [0, 1, 1, 2, 3, 3, 3, 19]
    shape = [chance.choice(sizes) for _ in range(chance.choice([0, 1, 1, 1, 2, 2, 2, 3]))]
    a = array(shape)
    other = chance.choice([shape, shape, shape[::-1], shape[1:], [min(n, 1) for n in shape]])
    index = np.dtype(chance.choice(["i1", "u1", "i4", "i8", "i8", "u8"]))
    near = [n for n in (0, 0, 0, 1, -1, 2, -3) if n >= 0 or index.kind == "i"]
    near += values_of(index, call) if chance.random() < 0.2 else []
    return {
        "A": a,
        "B": array(other, a.dtype.str),
        "V": array([chance.choice([*shape, 1, 4])], a.dtype.str),
        "I": drawn(chance, chance.choice([shape, [2], [0], []]), index, near),
        "P": chance.choice(PYTHON_INTS * 2 + PYTHON_FLOATS + [True]),
        "K": chance.choice([0, 1, 1, -1, -1, 2, -2, 3, -3, -4, 19, 20, -20, 100, 2**40, -(2**63)]),
        "N": chance.choice([0, 1, 1, 2, 3, 4, -1]),
        "X": chance.choice([0, 0, -1, -1, 1, -2, None, 3]),
        "D": chance.choice(DTYPES),
    }


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def assert_same(got, wanted, inputs, is_sum):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"{got!r} is not {wanted!r}"
    if wanted.dtype.kind != "f":
        np.testing.assert_array_equal(got, wanted)
        return
    floats = [each for each in (wanted, *inputs) if each.dtype.kind == "f"]
    tolerance = TOLERANCES[min(each.itemsize for each in (floats if is_sum else [wanted]))]
    margin = 2 * float(np.finfo(wanted.dtype).smallest_subnormal)
    if is_sum:
        sizes = [abs(np.nan_to_num(x.astype(float), posinf=0, neginf=0)) for x in inputs]
        margin = tolerance * np.prod([each.sum() + 1 for each in sizes])
    np.testing.assert_allclose(got.astype(float), wanted.astype(float), tolerance, margin)


def compare(call, seed, device):
    chance = random.Random(f"{call} {seed}")
    values = arguments(chance, call)
    used = [letter for letter in values if re.search(rf"\b{letter}\b", call)]
    arrays = [letter for letter in used if letter in "ABVI"]
    traced = [letter for letter in arrays if letter == arrays[0] or chance.random() < 0.6]
    varies = chance.random() < 0.5
    specs = [
        tl.Spec([None] * values[letter].ndim, values[letter].dtype)
        if varies and values[letter].ndim
        else values[letter]
        for letter in traced
    ]
    *statements, last = call.split("; ")
    names, kinds = {"np": np, "tl": tl, **values}, []
    exec(f"def fn({', '.join(traced)}): {'; '.join([*statements, f'return {last}'])}", names)

    def fn(*given):
        results = as_tuple(names["fn"](*given))
        kinds.append([x.examples() if isinstance(x, Tracer) else None for x in results])
        return results

    inputs = [values[letter] for letter in traced]
    case = f"{call} #{seed} {'varying' if varies else 'fixed'} {traced}: "
    case += " ".join(repr({letter: values[letter] for letter in used}).split())[:300]
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            expected = as_tuple(names["fn"](*map(np.copy, inputs)))
        except Exception as error:  # NumPy raises many kinds for what it does not take.
            expected = error
    said = " ".join(str(each.message) for each in caught)
    if "in cast" in said or ("reciprocal" in said and inputs[0].dtype.kind != "f"):
        return "undefined"  # A float that the integer dtype cannot hold.
    if "Mean of empty" in said and "D" in used:
        return "undefined"
    try:
        with warnings.catch_warnings(action="ignore"):
            results = tl.compile(fn, *specs, device=device)(*inputs)
        if isinstance(expected, Exception) and not inputs[0].ndim and call.startswith("np."):
            return "invalid"  # Many functions want an axis, where none is needed for an answer.
        if isinstance(expected, Exception):
            is_benign = isinstance(expected, TypeError) or re.search(BENIGN, str(expected))
            is_empty = not any(each.size for each in as_tuple(results))
            return "invalid" if is_benign or is_empty else f"ACCEPTED {case}: {expected!r}"[:600]
        results = () if results is None else as_tuple(results)
        for got, wanted, examples in zip(results, expected, kinds[-1], strict=True):
            assert_same(got, np.asarray(wanted), [values[each] for each in arrays], call in SUMS)
            if examples and all(each.ndim for each in inputs):
                is_array = isinstance(wanted, np.ndarray)
                assert is_array in [isinstance(each, np.ndarray) for each in examples], type(wanted)
    except Exception as error:
        if isinstance(expected, Exception):
            return "invalid"
        if isinstance(error, tl.CompileError | tl.InputError):
            return f"REFUSED {case}: {error}" if os.environ.get("SHOW") else "refused"
        return f"WRONG {case}: {' '.join(repr(error).split())[:400]}"
    return "agrees"


def test_every_function_has_a_call():
    covered = {eval(call.partition("(")[0]) for call in CALLS if re.match(r"np\.[\w.]+\(", call)}
    functions = {key for key in HANDLERS if str(getattr(key, "__module__", "")).startswith("numpy")}
    assert {each for each in functions - covered if not isinstance(each, type)} == set()


def search(device, seeds, calls=CALLS):
    tally = Counter(compare(call, seed, device) for call in calls for seed in seeds)
    wrong = tally.keys() - {"agrees", "refused", "invalid", "undefined"}
    assert not wrong, "\n".join(sorted(wrong))
    assert tally["agrees"] > 10 * tally["refused"]


def test_the_lowering_of_every_function(make_device):
    search(make_device("reference"), range(ROUNDS))


def test_some_native_kernels(cpu):
    search(cpu, [ROUNDS], CALLS[::12])


def marks(x):
    x = x.copy()
    np.add.at(x, [0, 0, 1], True)
    return x


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: (x < 2**63, x == 2**63, x > -(2**63) - 1), np.array([2**63 - 1, -(2**63)])),
        (lambda x: (x < 2**64, x == 2**64 - 2, x > -1), np.array([2**64 - 1, 0], "u8")),
        (lambda x: (np.quantile(x, 1), np.quantile(x, 0)), np.array([1, 2**60 + 1])),
        (lambda x: np.clip(x, -x.size, x.size * 100), np.array([0, 7, 255], "u1")),
        (lambda x: (np.roll(x, -(2**63)), np.tril(x, 2**40)), np.arange(3)),
        (lambda x: (x.size > 1) + (x.size > 2) + x.size**-1, np.arange(4)),
        (lambda x: (x**2, x.cumsum(dtype=bool), marks(x)), np.array([False, True, True])),
        (lambda x: x**0.5, np.array([-np.inf, 4])),
    ],
)
def test_corners_that_are_easy_to_get_wrong(fn, x, device):
    agree(fn, [tl.Spec("n", x.dtype)], [(x,)], device)


def long_rows(x):
    totals = x.sum(), x.sum(0), x.prod(1), x.cumsum(1), x.cumprod(0), x.sum(1, x.dtype)
    orders = x.max(1), x.argmin(0), x.argmax(), np.sort(x), np.argsort(x, kind="stable")
    hits = np.zeros_like(x[0])
    np.add.at(hits, tl.arange(x.shape[1]) // 3, x[-1])
    return *totals, *orders, x @ x.T, x.T[:5] @ x, hits


@pytest.mark.parametrize(
    "dtype",
    ["?", "u8", *(pytest.param(each, marks=pytest.mark.models) for each in DTYPES[1:8])],
)
def test_integers_wrap_as_in_numpy_along_long_axes(dtype, cpu):
    chance, values = random.Random(0), values_of(np.dtype(dtype), "")
    odd = [value for value in values if value % 2]  # So that a product is not soon 0.
    cases = [((3, 9001), values), ((70, 67), odd), ((1, 1), values)]
    calls = [(drawn(chance, shape, dtype, pool),) for shape, pool in cases]
    agree(long_rows, [tl.Spec((None, None), dtype)], calls, cpu)


@pytest.mark.models
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("seed", range(100, 110))
def test_every_native_kernel(seed, cpu):
    search(cpu, [seed])
