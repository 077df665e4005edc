"""Every supported function, with each argument traced, a plain array, a list or a Python number.

A call that NumPy takes must give NumPy's answer, or be refused with a `CompileError`.
"""

import os
import random
import re
import warnings
from collections import Counter

import numpy as np

import timelane as tl
from helpers.oracle import TOLERANCES
from timelane.frontends.capture.traced import HANDLERS
from timelane.frontends.numpy_api.ufuncs import COMPOSITES
from timelane.scheduler.ir.elementwise import ELEMENTWISE

ROUNDS = int(os.environ.get("TIMELANE_TEST_ROUNDS", "3"))

# A and B stand for any values, and I for small integers.
FORMS = {
    "(A)": """all any amax amin argmax argmin argsort argwhere around atleast_1d atleast_2d average
        copy count_nonzero cumprod cumsum diag diagonal diff flatnonzero flip fliplr flipud imag
        matrix_transpose max mean median min nan_to_num nanmax nanmean nanmin nansum ndim nonzero
        ones_like prod ptp ravel real round size sort squeeze std sum trace transpose tril triu
        unique unstack var zeros_like angle linalg.norm linalg.vector_norm fft.fftshift
        fft.ifftshift""",
    "(A)[..., None][..., :0]": "empty_like",
    "(A).real": " ".join(
        f"fft.{i}{r}fft{n}" for i in ("", "i") for r in ("", "r") for n in ("", "2", "n")
    ),
    "(A, B)": """allclose append broadcast_arrays dot full_like inner isclose isin matmul meshgrid
        outer vdot vecdot linalg.matmul linalg.vecdot add.outer multiply.outer""",
    "(A, 1, B)": "where clip",
    "([A, B])": "column_stack concatenate hstack stack vstack",
    "(A, I)": """take repeat roll tile pad tril triu diag array_split split hsplit vsplit percentile
        take_along_axis broadcast_to lib.stride_tricks.sliding_window_view""",
    "(A, I, 0)": "take repeat roll",
    "(A, 0)": "expand_dims",
    "(A, 0, -1)": "moveaxis swapaxes",
    "(A, -1)": "reshape",
    "(A, I / 4)": "quantile",
    "(A, 'f4')": "astype",
    "(A, B, 1)": "tensordot",
    "(A, weights=B)": "average",
    "(A, initial=np.ravel(B)[0].item())": "sum prod max min",
    "(A, 1, constant_values=B)": "pad",
    "(A, 3, (-1, 6))": "histogram",
    "(A, [0, 2, 5])": "digitize",
    "(np.sort(A), B)": "searchsorted",
    "(A, [0, 2, 3], B)": "interp",
    "(I, A)": "bincount",
    "([np.greater(A, 2)], [A], B)": "select",
    "('...,...', A, B)": "einsum",
    "(A, 0)[..., 0]": "partition",
    "(np.arange(3) + np.ravel(A)[0] * 0, 0)[0]": "argpartition",
    "(A)[-1]": "shape",
    "(A, B).itemsize": "result_type",
    "(np.copy(A))": """atleast_3d rot90 lexsort unique_all unique_counts unique_inverse cov corrcoef
        gradient sinc trapezoid nanprod nanstd nanvar cumulative_sum cumulative_prod linalg.trace
        linalg.diagonal linalg.matrix_transpose linalg.matrix_norm""",
    "(np.ravel(A))": """nanargmax nanargmin nancumsum nancumprod nanmedian ediff1d diagflat unwrap
        vander packbits""",
    "(np.ravel(A).astype('u1'))": "unpackbits",
    "(A, I / 3)": "nanquantile nanpercentile",
    "(np.copy(A), B)": "array_equal extract",
    "(np.copy(A), I)": "resize",
    "(I, [A, B, 7])": "choose",
    "(np.cumsum, 0, A)": "apply_along_axis",
    "(A).size": "unique_values",
    "(A + np.eye(3) * 999)": "linalg.inv linalg.det linalg.slogdet linalg.cholesky",
    "(A + np.eye(3) * 999, B)": "linalg.solve",
    "(B, A)": """convolve correlate cross intersect1d kron polyval setdiff1d union1d compress
        linalg.cross linalg.outer linalg.tensordot""",
    "([B, A])": "block dstack linalg.multi_dot",
    "(np.atleast_3d(A), 1)": "dsplit",
    "(A, 2)": "linalg.matrix_power",
    "(A, I, axis=0)": "delete",
    "(A, 1, B, 0)": "insert",
    "(I, (2, 2))": "unravel_index",
    "((I, I), (3, 3))": "ravel_multi_index",
    "(A, 'f4') + A": "can_cast",
    "(c := np.copy(A), B) or c": "fill_diagonal",
    "(c := np.copy(A), I, B, 0) or c": "put_along_axis",
}
CALLS = [f"np.{name}{form}" for form, names in FORMS.items() for name in names.split()]
UFUNCS = [getattr(np, name) for name in sorted({*ELEMENTWISE, *COMPOSITES}) if hasattr(np, name)]
CALLS += [f"np.{each.__name__}({'A, B'[: 3 * each.nin - 2]})" for each in UFUNCS]


def argument(chance, letter, traced):
    dtypes = ["u1", "i1", "i4", "i8"] + ([] if letter == "I" else ["f2", "f4", "f8", "?"])
    shape = chance.choice([(), (3,), (3,), (3, 3), (3, 3)][: 3 if letter == "I" else 5])
    numbers = [1, 2] if letter == "I" else [0, 1, 2, 3, 5, 100]
    array = np.array(chance.choices(numbers, k=int(np.prod(shape)))).reshape(shape)
    array = array.astype(chance.choice(dtypes))
    return (
        array
        if traced
        else chance.choice([array, array.tolist(), array.flat[0], array.flat[0].item()])
    )


def compare(call, seed, device):
    chance, letters = random.Random(f"{call} {seed}"), sorted(set(re.findall(r"\b[ABI]\b", call)))
    traced = {chance.choice(letters), *(each for each in letters if chance.random() < 0.2)}
    values = {letter: argument(chance, letter, letter in traced) for letter in letters}
    fn = eval(f"lambda {', '.join(sorted(traced))}: {call}", {"np": np, **values})
    arrays = [values[letter] for letter in sorted(traced)]
    try:
        expected = fn(*arrays)
    except Exception:  # NumPy raises many kinds for what it does not take.
        return "invalid"
    try:
        results = tl.compile(fn, *arrays, device=device)(*arrays)
        many = isinstance(expected, tuple | list)
        results = results if isinstance(results, tuple) else [results]
        for got, wanted in zip(
            results, map(np.asarray, expected if many else [expected]), strict=True
        ):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            sizes = [
                x.itemsize
                for x in map(np.asarray, (wanted, *values.values()))
                if x.dtype.kind == "f"
            ]
            tolerance = TOLERANCES[min(sizes)] if wanted.dtype.kind == "f" else 0
            np.testing.assert_allclose(got, wanted, tolerance, 100 * tolerance)
    except tl.CompileError:
        return "refused"
    except Exception as error:
        return f"{call} with {values}, tracing {traced}: {' '.join(repr(error).split())[:200]}"
    return "agrees"


def test_every_function_has_a_call():
    covered = {eval(call.partition("(")[0]) for call in CALLS}
    functions = {key for key in HANDLERS if str(getattr(key, "__module__", "")).startswith("numpy")}
    assert {each for each in functions - covered if not isinstance(each, type)} == set()


def test_any_kind_of_argument(make_device):
    device = make_device("reference")
    with warnings.catch_warnings(action="ignore"):
        tally = Counter(compare(call, seed, device) for call in CALLS for seed in range(ROUNDS))
    assert not (wrong := tally.keys() - {"agrees", "refused", "invalid"}), "\n".join(sorted(wrong))
    assert tally["agrees"] > 10 * tally["refused"]
