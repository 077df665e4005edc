"""Each expression runs traced, with sizes that vary, and as plain NumPy."""

import itertools

import numpy as np
import pytest
import scipy.special

import timelane as tl
from helpers.oracle import agree, floats
from timelane.frontends.capture import shaping
from timelane.scheduler.ir import dims

NAMES = {"np": np, "tl": tl, "scipy": scipy, "W": floats(6, 50, seed=1), "V": floats(6, seed=2)}
NAMES["windows"] = np.lib.stride_tricks.sliding_window_view

# x is float32 (n, m, 6), y is float32 (m, 6), and i is int64 (m,) with values from -1 to 0.
EXPRESSIONS = """
x + y, x * 2, 1 - x, x / (abs(y) + 1), -x, x**2, abs(x) ** 0.5, x // 0.5, x % 2
(x > y) & (x < 1) | ~(y == 0), x + i[:, None], i / 2, i * 1.5, i.astype(np.uint8) + 1
x.astype(np.float16) * 2, x + np.float64(1), i.astype(np.int8) * np.uint8(3)
scipy.special.erf(x), scipy.special.expit(x), np.round(x * 10, 1), np.isclose(x, y)
x.sum(), x.sum(0), x.sum(1, keepdims=True), x.sum(-1), x.sum((0, 2)), (x > 0).sum(1)
x.max(), x.min(1), x.max(-1, keepdims=True), x.prod(2), (x > 0).any(1), (x > -2).all()
x.mean(1), x.var(-1), x.std(0), np.linalg.norm(x, axis=-1), np.count_nonzero(x > 0)
x.argmax(), x.argmax(1), x.argmin(-1, keepdims=True), np.add.reduce(x), np.maximum.reduce(x, 1)
x.cumsum(1), np.cumsum(x, -1), np.cumprod(y, 1), i.cumsum()
np.sort(x), np.sort(x, 1), np.argsort(x, 0), np.argsort(i, kind="stable")
x @ W, x @ V, V @ W, y @ y.T, y.T @ y, x @ x.mT, x.mT @ x, x @ y.T, W.T @ x.mT, y @ W + 1
np.dot(y, W), np.inner(y, y), np.outer(i, V), np.tensordot(x, y, 2), i @ i
y.astype(np.float64) @ W, (y * 9).astype(np.int32) @ (W * 9).astype(np.int32)
np.einsum("nmk,mk->nm", x, y), np.einsum("nmk,jk->njm", x, y), np.einsum("...k,kj", x, W)
np.einsum("ii->i", y.T @ y), np.einsum("nmk->kn", x), np.einsum("mk,kj,j->m", y, W, W[0])
x.reshape(-1, 6), x.reshape(x.shape[0], -1), x.reshape(*x.shape[:2], 2, 3), x.ravel() * 2
x.T, x.transpose(1, 0, 2) + 1, np.moveaxis(x, 0, -1), x.swapaxes(0, 2).reshape(6, -1)
x[:, None], np.expand_dims(y, (0, 3)).squeeze(0), np.broadcast_to(y, x.shape), np.atleast_2d(i)
np.concatenate([x, y[None]]), np.concatenate([x, x * 2, x], -1), np.concatenate([y] * 20, 0)
np.stack([y, y + 1], 1), np.stack([i, -i], -1), np.hstack([y, y]), np.vstack([y, V])
*np.split(x, 3, -1), *np.split(x, [1, 4], 2), *np.array_split(y, 3), *np.unstack(y, axis=1)
np.pad(x, 1), np.pad(y, ((0, 2), (3, 0)), constant_values=7), np.pad(y, 2, "edge")
np.pad(y, ((0, 0), (4, 9)), "reflect"), np.pad(y, 3, "wrap"), np.pad(y, 2, "symmetric")
np.where(x > 0, x, y), np.where(i < 0, 1, 2.5), np.clip(x, -0.5, y * y), x.clip(max=0)
np.take(x, i, 1), np.take(y, [0, 5, -1], 1), np.take(y, i + 100, 0, mode="wrap"), y.take(i)
np.take_along_axis(x, np.argsort(x, 1), 1), tl.asarray(W)[i], tl.asarray(W)[:, i]
x[0], x[-1, -1], x[:, 0, 1], x[..., ::2], x[::-1], x[:, 1:], x[:, -2:, 5:0:-2], x[1:100:3]
x[:, i], x[:, i, i], x[i, :, i], x[0, i], x[:, i[:, None], [0, 3]], y[i, 1:3]
x[x > 0], y[i < 0], np.nonzero(x > 0)[1], x[:, :, V > 0]
np.flip(x, 1), np.roll(x, 2, 1), np.tile(y, (2, 2)), np.repeat(y, 3, 0), np.diff(x, axis=1)
np.tril(y @ y.T), np.triu(x, 1), np.diagonal(x, 0, 1, 2), np.trace(y)
x / x.shape[1], tl.arange(x.shape[1]) * 2, tl.full((x.shape[0] + 1, 2), 3.0), x[: x.shape[0] // 2]
tl.arange(1, x.shape[1] * 2, 3), np.zeros_like(x), np.full_like(i, 4), tl.asarray(x.size)
(x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * V
np.exp(x @ W) / np.exp(x @ W).sum(1, keepdims=True), (x @ W).max(-1), (x @ W).transpose(2, 0, 1)
x.sum(1, where=x > 0), np.mean(x, where=y < 1), x.max(where=x > 0, initial=-9), x.all(where=y > 0)
x.mean(-1, out=None), x.sum(None, None, None, True), np.dot(x, W, out=None), x.astype(int, "C")
np.median(x, -1), np.median(x, (0, 1), keepdims=True), np.median(i), np.percentile(x, 30, 1)
np.quantile(i, 0.4), np.ptp(x, 1), np.average(y, 0, i + 2), np.average(x, weights=x * x)
np.nansum(np.log(x)), np.nanmean(np.log(x), 1), np.nanmax(np.log(x), 0), np.nanmin(i)
np.partition(x, 2)[..., 2], np.argpartition(x, 2)[..., 2], np.median(np.log(x), 0)
np.bincount(i + 1), np.bincount(i + 1, y[:, 0], 4), np.argwhere(x > 0), np.isin(i, [0, 3])
np.select([x > 1, y > 0], [x, -1], 3), np.diag(y[0], 1), np.diag(y, -1), np.allclose(x, x + 1e-9)
np.column_stack([i, y]), np.append(y, y, 0), np.append(i, 1), *np.meshgrid(i, y[0], i)
*np.hsplit(y, 2), *np.vsplit(y.T, [1]), np.fliplr(y), np.flipud(y), x[0, 0, 0].item() * x.nbytes + y
windows(x, 3, -1).max(-1), windows(x, (1, 1, 4)), windows(x, (2, 2), (2, 2))
np.abs(np.fft.rfft(x)), np.fft.irfft(np.fft.rfft(x, 9) * 1j, 9), np.fft.fft(y, 4, 0, "ortho").imag
np.fft.ifft2(np.fft.fft2(x, (3, 6)).conj()).real, np.fft.fftshift(x)
*np.unique(i, True, True, True), *np.unique(x > 0, return_counts=True, axis=1)
np.unique(np.log(y)), np.abs(np.exp(1j * x) / (y - 2j)), np.digitize(x, [1, 0])
np.searchsorted(np.sort(y[:, 0]), x), np.searchsorted(np.sort(V), y, "right")
np.interp(x, np.sort(V), y[0]), np.interp(i, [-0.5, 2], [1, 2], 7), *np.histogram(x, 4)
np.histogram(i)[0], np.angle(x), np.repeat(y, i + 2, 0)
*np.histogram(x, 3, (-1, 1), True), *np.histogram(y, [-1, 0, 0.5], weights=y * y)
x.flatten("F"), x.reshape((6, -1), order="F"), np.roll(x, (1, 2)), np.roll(x, [1, 2, 4], (0, 2, 2))
np.vdot(y, y), np.vecdot(x, y), np.linalg.matmul(x, W), np.linalg.vector_norm(x, ord=1)
""".strip().splitlines()

STATEMENTS = """
a[0] = 1
a[:, 1:] = a[:, :-1]
a[..., ::-2] *= 3
a[:, i] = 5
a[:, :, [1, 4]] = y[:, :2]
a[a > 0] = 0
a += y; a -= a.mean()
b = a[0]; a[0, 0] = 9; a = b
b = a.T; b[1] = 4
b = a[:, :, 1:][..., ::2]; b[...] = 8
np.add.at(a, (0, i), 1.5)
np.multiply(a, a, out=a)
a.sort(1)
import copy; b = copy.copy(a); c = copy.deepcopy([a]); a[0] = 1; a += b - c[0] * 3
k = i[0]; a[k] += 1; a[:, k] *= 2; a[k, :, 1:] -= a[0, :, :-1].copy()
b = a + 0; a[0] = 3; a = a + b
""".strip().splitlines()


def arguments(n, m):
    indices = np.random.default_rng(m).integers(-1, 1, m)
    return floats(n, m, 6, seed=n), floats(m, 6, seed=m + 50), indices


SPECS = [tl.Spec(("n", "m", 6)), tl.Spec(("m", 6)), tl.Spec("m", "int64")]
CALLS = [arguments(1, 1), arguments(3, 5), arguments(2, 37)]


@pytest.mark.filterwarnings("ignore:Mean of empty slice", "ignore:All-NaN slice")
@pytest.mark.parametrize("text", EXPRESSIONS)
def test_expression(text, device):
    agree(eval(f"lambda x, y, i: ({text},)", NAMES), SPECS, CALLS, device)


@pytest.mark.parametrize("text", STATEMENTS)
def test_write_to_an_intermediate(text, device):
    names = dict(NAMES)
    exec(f"def fn(x, y, i):\n a = x * 2\n {text}\n return a", names)
    agree(names["fn"], SPECS, CALLS, device)


def test_empty_arrays(device):
    def fn(x):
        return x.sum(0), x @ NAMES["W"], x.T @ x, np.sort(x, 0), x[1:], np.concatenate([x, x])

    agree(fn, [tl.Spec(("n", 6))], [(floats(0, 6),)], device)


def test_every_slice_of_a_size_that_varies():
    n, ends = dims.symbol("n"), [None, -(2**63), -4, -1, 0, 1, 3, 2**63]
    for start, stop, step in itertools.product(ends, ends, [1, 2, -1, -3]):
        span = shaping.span(n, start, stop, step)
        for size in range(7):
            first, length = (dims.evaluate(dim, {dims.Symbol("n"): size}) for dim in span)
            assert range(first, first + length * step, step) == range(size)[start:stop:step]


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x[2:] + x[:-2] - x[1:-1],
        lambda x: np.pad(np.maximum(x[:-1:2], x[1::2]), 3),
        lambda x: np.pad(x, 1)[: x.shape[0]] + x[::-1][-x.shape[0] :],
        lambda x: np.concatenate([x[: x.shape[0] // 2], x[x.shape[0] // 2 :]]),
    ],
)
def test_sizes_stay_short_through_many_slices(step, make_device):
    def fn(x):
        def layers(carry, _):
            y = x
            for _ in range(12):
                y = step(y)
            return carry, y

        return tl.scan(layers, 0, np.zeros(2))[1]

    calls = [(np.arange(n),) for n in (0, 1, 5, 40)]
    assert len(agree(fn, [tl.Spec("n", "int64")], calls, make_device("sim")).ir("input")) < 200_000


def test_a_size_that_is_too_complicated_is_refused():
    with pytest.raises(tl.CompileError, match="more than 4096 terms"):
        tl.compile(lambda x: np.pad(x, 1).ravel(), tl.Spec([None] * 16))


@pytest.mark.parametrize("size", [0, 1, 8191, 8193, 300_001])
def test_long_reductions(size, device):
    def fn(x):
        return x.sum(), x.max(initial=-1), (x > 0).sum()

    x = np.random.default_rng(0).integers(-9, 9, size).astype(np.float32)
    agree(fn, [tl.Spec("n")], [(x,)], device)


def test_a_module_keeps_the_weights_that_it_was_compiled_with(device):
    weight = np.ones(40, np.float32)
    module = tl.compile(lambda x: x * weight, weight, device=device)
    weight[:] = 5
    assert module(weight)[0] == 5


def branches_in_python(x):
    return x if x.sum() > 0 else -x


def calls_an_unsupported_function(x):
    return np.linalg.pinv(x)


def indexes_a_plain_array(x):
    return NAMES["V"][x.argmax()]


def writes_under_a_doubtful_view(x):
    flat = (a := x.reshape(2, 3).T * 1).reshape(-1)
    a[0] = 1
    return flat + 1


def writes_a_row_that_may_be_a_view(x):
    row = (a := x.reshape(2, 3) * 1)[x.argmax() % 2]
    row += 1
    return a + 1


def writes_into_a_plain_array(x):
    NAMES["V"][0] = x[0]


def multiplies_wrong_shapes(x):
    return x @ NAMES["W"].T


@pytest.mark.parametrize(
    ("fn", "line", "way_out"),
    [
        (branches_in_python, 1, "tl.cond"),
        (calls_an_unsupported_function, 1, "tl.host_call"),
        (indexes_a_plain_array, 1, r"tl.asarray\(array\)\[index\]"),
        (writes_under_a_doubtful_view, 3, r"\.copy\(\)"),
        (writes_a_row_that_may_be_a_view, 3, r"\.copy\(\)"),
        (writes_into_a_plain_array, 1, r"tl.asarray\(array\)\[index\]"),
        (multiplies_wrong_shapes, 1, "transposing the right would fit"),
    ],
)
def test_an_error_gives_the_users_line_and_the_way_out(fn, line, way_out):
    place = f"test_numpy.py:{fn.__code__.co_firstlineno + line}: "
    with pytest.raises(tl.CompileError, match=f"{place}.*{way_out}"):
        tl.compile(fn, tl.Spec(6))


@pytest.mark.parametrize("length", [400, 1024, 1031, 3000])
def test_long_fourier_transforms(length, cpu):
    def fn(x):
        spectrum = np.fft.rfft(x, norm="ortho")
        return spectrum.real, spectrum.imag, np.fft.irfft(spectrum, length, norm="ortho")

    agree(fn, [tl.Spec(("n", length))], [(floats(2, length),)], cpu)
