"""Sums of millions of float32 terms, against float64. One running sum would be off by percents."""

import numpy as np
import pytest

import timelane as tl

COUNT = 6_000_000
FORMS = {
    "dot": (lambda x: x @ x, ("n",), (COUNT,)),
    "rows": (lambda x: x.mean(1), ("b", "n"), (1, COUNT)),
    "columns": (lambda x: x.sum(0), ("n", "m"), (COUNT // 20, 20)),
    "transposed": (lambda x: x.T.sum(0), ("b", "n"), (2, COUNT // 2)),
    "image": (lambda x: x.mean((1, 2)), ("b", "h", "w", 3), (1, 1000, 2000, 3)),
    "centred": (lambda x: (x / x.sum(1, keepdims=True))[:, :9], ("b", "n"), (1, COUNT)),
    "variance": (lambda x: np.concatenate([x, -x], 1).var(1), ("b", "n"), (1, COUNT // 2)),
    "gram": (lambda x: x.T @ x, ("n", 4), (COUNT // 4, 4)),
    "weight": (lambda x: x @ np.ones((30_000, 2), x.dtype), ("b", 30_000), (3, 30_000)),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_error_does_not_grow_with_the_length(cpu, name):
    fn, spec, shape = FORMS[name]
    module = tl.compile(fn, tl.Spec(spec), device=cpu)
    for x in (np.random.default_rng(0).random(shape, "float32"), np.full(shape, 0.1, "float32")):
        np.testing.assert_allclose(module(x), fn(x.astype("float64")), rtol=1e-5)


def test_a_long_product_of_numbers_near_one(cpu):
    x = 1 + (np.random.default_rng(0).random(COUNT, "float32") - 0.5) / 10_000
    result = tl.compile(np.prod, tl.Spec("n"), device=cpu)(x)
    np.testing.assert_allclose(result, x.prod(dtype="float64"), rtol=1e-5)


def test_a_row_has_one_sum_whatever_rows_are_beside_it(cpu):
    module = tl.compile(lambda x: x.sum(1), tl.Spec(("b", "n")), device=cpu)
    x = np.random.default_rng(0).standard_normal((9, 50_001), "float32")
    np.testing.assert_array_equal(module(x), [module(row[None])[0] for row in x])
