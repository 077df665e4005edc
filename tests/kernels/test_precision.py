"""Each level of precision, against NumPy in float64 and against the highest level."""

import numpy as np
import pytest

import timelane as tl
from helpers.onnx_models import normal, peer, single
from helpers.precision import BOUNDS, error_of, is_quantized
from helpers.waiting import closed_fence
from timelane.kernels.cpu.quantization import ROTATION

each_level = pytest.mark.parametrize("level", ["high", "medium", "low"])


def by_weight(weight, level, device):
    return tl.compile(
        lambda x: x @ weight, tl.Spec(("m", len(weight))), precision=level, device=device
    )


def assert_rows_within(level, x, weight, device):
    result, exact = by_weight(weight, level, device)(x), x.astype("f8") @ weight.astype("f8")
    assert error_of(result, exact, axis=1).max() < BOUNDS[level]


@each_level
@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.models) for n in range(6, 60))]
)
def test_random_matmuls(cpu, level, seed):
    random = np.random.default_rng(seed)
    depth, columns = (2 ** random.uniform((6, 6), (12.5, 9))).astype(int).tolist()
    weight = normal(depth, columns, seed=seed)
    module = by_weight(weight, level, cpu)
    assert "quantized" in module.ir()
    for rows in (0, 1, 2, 3, 7, *random.integers(8, 400, 2)):
        x = normal(rows, depth, seed=rows)
        result = module(x)
        assert result.dtype == np.float32
        assert (error_of(result, x.astype("f8") @ weight, axis=1) < BOUNDS[level]).all()


@pytest.mark.parametrize(
    ("level", "name", "least"),
    [("high", "i16", 2e-5), ("medium", "bf16", 1e-3), ("low", "i8", 5e-3)],
)
def test_a_level_is_used_where_the_cpu_gains_by_it(cpu, level, name, least):
    x, weight = normal(9, 256), normal(256, 96)
    error = error_of(by_weight(weight, level, cpu)(x), x.astype("f8") @ weight)
    assert (error > least) == is_quantized(name)


@each_level
def test_what_would_gain_nothing_keeps_its_bits(cpu, level):
    wide, small = normal(256, 96), normal(256, 8)

    def products(x):
        whole = (x * 9).astype("int32") @ (wide * 9).astype("int32")
        return x.astype("f8") @ wide.astype("f8"), whole, x @ small, x @ x.T, np.tanh(x)

    x = normal(9, 256)
    exact, lower = (tl.compile(products, x, precision=p, device=cpu)(x) for p in ("highest", level))
    for wanted, result in zip(exact, lower, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


def test_a_sigmoid_after_an_exact_product_is_right_to_four_digits(cpu):
    limits = [0, 88.5, -88.5, 1e30, -1e30, np.inf, -np.inf, np.nan]
    x = np.repeat(np.append(np.linspace(-87, 87, 9001), limits)[:, None], 8, 1).astype("f4")
    weight = np.full((8, 16), 1 / 8, "f4")

    def sigmoid(x):
        return 1 / (1 + np.exp(-(x @ weight)))

    result, exact = (
        tl.compile(sigmoid, x, precision=p, device=cpu)(x) for p in ("high", "highest")
    )
    np.testing.assert_allclose(result, exact, rtol=1e-4, atol=1e-42)
    assert not np.array_equal(result, exact, equal_nan=True)


@each_level
def test_sums_cannot_overflow(cpu, level):
    """A row that is a column of the weight gives the largest sum that the two norms allow."""
    random, depth = np.random.default_rng(0), 512
    signs = random.choice([-1, 1], (depth, 32))
    signs[:, 0] = 1
    runs = np.repeat(random.choice([-1, 1], (depth // ROTATION, 32)), ROTATION, 0)
    weight = np.hstack([signs, runs, np.eye(depth)[:, ::16], normal(depth, 32)]).astype("f4")
    assert_rows_within(level, np.vstack([weight.T, -weight.T]), weight, cpu)


@each_level
def test_outliers_and_channels_of_any_scale(cpu, level):
    random, x, weight = np.random.default_rng(0), normal(40, 640), normal(640, 96, seed=1)
    units = (10 ** random.uniform(-6, 6, 640)).astype("f4")
    assert_rows_within(level, x * units, weight / units[:, None], cpu)
    result = by_weight(weight * units[:96], level, cpu)(x)
    assert error_of(result, x.astype("f8") @ (weight * units[:96]), axis=0).max() < BOUNDS[level]
    x[:, 7] *= 3000
    x[::3, 500] = -1e6
    weight[9] *= 100
    assert_rows_within(level, x, weight, cpu)


@each_level
@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_tiny_and_huge_scales(cpu, level, scale):
    powers = np.arange(-30, 36, 5)
    powers = powers[np.abs(powers + np.log10(scale) - 2) < 33]
    x = (normal(len(powers), 256) * 10.0 ** powers[:, None]).astype("f4")
    assert_rows_within(level, x, normal(256, 96) * np.float32(scale), cpu)


@each_level
def test_zeros_stay_zeros(cpu, level):
    x, weight = normal(9, 256), normal(256, 96)
    x[4], x[5, :200], weight[:, 3], weight[200:] = 0, 0, 0, 0
    result = by_weight(weight, level, cpu)(x)
    assert not result[4:6].any() and not result[:, 3].any()
    assert error_of(result, x @ weight) < BOUNDS[level]
    assert not by_weight(weight * 0, level, cpu)(x).any()


def assert_special_alike(result, exact, level):
    is_finite = np.isfinite(exact)
    assert not is_finite.all()
    np.testing.assert_array_equal(result[~is_finite], exact[~is_finite])
    assert error_of(result[is_finite], exact[is_finite]) < BOUNDS[level]


@each_level
@pytest.mark.parametrize("stored", ["f4", "f2"])
def test_nan_and_infinity_go_where_float32_takes_them(cpu, level, stored):
    x, weight = normal(11, 700), normal(700, 96).astype(stored).astype("f4")
    clean = by_weight(weight, level, cpu)(x)
    x[1, 3], x[2, 699], x[6, [5, 600]], x[9, 0] = np.nan, np.inf, np.inf, -np.inf
    result = by_weight(weight, level, cpu)(x)
    assert_special_alike(result, by_weight(weight, "highest", cpu)(x), level)
    np.testing.assert_array_equal(result[[0, 3, 4, 5, 7]], clean[[0, 3, 4, 5, 7]])
    weight[5, 1], weight[650, 90] = -np.inf, np.nan
    assert_special_alike(*(by_weight(weight, p, cpu)(x) for p in (level, "highest")), level)


CONVOLUTIONS = {
    "Winograd": ((48, 9, 11), (40, 48, 3, 3), {"pads": [1] * 4}),
    "Winograd in blocks": ((272, 6, 5), (130, 272, 3, 3), {"pads": [0, 1, 1, 2]}),
    "strided": ((50, 9, 9), (70, 50, 3, 3), {"strides": [2, 2], "pads": [1] * 4}),
    "few channels": ((5, 23, 20), (64, 5, 7, 7), {"strides": [2, 2], "pads": [3] * 4}),
    "many taps": ((17, 12, 12), (48, 17, 5, 5), {"dilations": [2, 1], "pads": [2] * 4}),
    "deep": ((601, 13), (40, 601, 3), {"pads": [1, 1]}),
    "pointwise": ((200, 7, 7), (120, 200, 1, 1), {}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("level", ["high", "low"])
def test_convolutions(cpu, reference, name, level):
    """They have 16 bits even at the lowest level."""
    shape, weight, attributes = CONVOLUTIONS[name]
    x = normal(2, *shape)
    model, feeds = single("Conv", x, normal(*weight, seed=1), **attributes)
    convolve, x = tl.compile(model, device=reference), np.moveaxis(x, 1, -1).copy()
    lower, exact = (
        tl.compile(lambda x: convolve(np.moveaxis(x, -1, 1)), x, precision=each, device=cpu)
        for each in (level, "highest")
    )
    assert '"i16"]' in lower.ir() and '"i8"' not in lower.ir()
    level = "high" if level == "high" else "medium"
    assert error_of(lower(x), peer(model).run(None, feeds)[0]) < BOUNDS[level] / 4
    x.flat[[5, x.size // 2 + 100]] = np.inf, np.nan
    assert_special_alike(lower(x), exact(x), level)


@pytest.mark.parametrize("channels", [48, 128])
def test_winograd_tiles_of_any_scale_cannot_overflow(cpu, reference, channels):
    """A transform of four equal pixels, by a weight of their signs, gives the largest sum."""
    random = np.random.default_rng(0)
    signs = random.choice([-1, 1], (24, channels))
    features = np.vstack([signs, np.eye(channels)[:8]]).astype("f4")
    weight = np.broadcast_to(features[..., None, None], (32, channels, 3, 3)).copy()
    flat = np.broadcast_to(features[:, None, None], (32, 6, 6, channels))
    checkered = flat * (-1.0) ** np.add.outer(range(6), range(6))[..., None]
    scaled = normal(13, 6, 6, channels) * 10.0 ** np.arange(-30, 35, 5)[:, None, None, None]
    x = np.vstack([flat, checkered, scaled]).astype("f4")
    model, _ = single("Conv", np.moveaxis(x, -1, 1), weight, pads=[1] * 4)
    convolve = tl.compile(model, device=reference)
    lower = tl.compile(lambda x: convolve(np.moveaxis(x, -1, 1)), x, precision="high", device=cpu)
    assert '"i16"]' in lower.ir()
    exact = convolve(np.moveaxis(x, -1, 1)).astype("f8").reshape(len(x), -1)
    assert error_of(lower(x).reshape(len(x), -1), exact, axis=1).max() < BOUNDS["high"]
    assert not lower(x * 0).any()


def test_the_gate_of_a_pooled_image_stays_exact(cpu):
    x, weight = normal(2, 1, 1, 120), normal(120, 480)
    exact, lower = (
        tl.compile(
            lambda x: np.tanh(x) @ weight, tl.Spec(("n", 1, 1, 120)), precision=p, device=cpu
        )
        for p in ("highest", "high")
    )
    np.testing.assert_array_equal(lower(x), exact(x))


@pytest.mark.parametrize(
    ("heads", "depth", "width", "options"),
    [
        (4, 64, 64, {}),
        (2, 75, 33, {"causal": True}),
        (1, 256, 200, {"window": 100}),
    ],
)
def test_attention(cpu, heads, depth, width, options):
    def attend(q, k, v, mask):
        return tl.attention(q, k, v, mask, **options)

    shapes = (4, "n", depth), (heads, "n", depth), (heads, "n", width)
    specs = *map(tl.Spec, shapes), tl.Spec("n", "bool")
    module = tl.compile(attend, *specs, precision="high", device=cpu)
    assert "quantized" in module.ir()
    for count in (0, 1, 3, 50, 241, 530):
        q, k, v = (normal(h, count, d, seed=d + h) for h, _, d in shapes)
        mask = np.arange(count) % 7 != 5
        result = module(q, k, v, mask)
        assert not count or error_of(result, attend(q.astype("f8"), k, v, mask)) < BOUNDS["high"]
    k[:, ~mask], v[:, ~mask] = 1e6, -1e9
    np.testing.assert_array_equal(module(q, k, v, mask), result)
    q[1, 9, 0] = np.inf
    assert np.argwhere(np.isnan(module(q, k, v, mask)).any(-1)).tolist() == [[1, 9]]


def test_flat_attention_to_equal_values_cannot_overflow(cpu):
    q, v = np.zeros((1, 480, 64), "f4"), np.zeros((1, 480, 64), "f4")
    v[..., 3] = -7
    result = tl.compile(lambda *x: tl.attention(*x), q, q, v, precision="high", device=cpu)(q, q, v)
    assert error_of(result, v) < BOUNDS["high"]


@each_level
@pytest.mark.anyio
async def test_a_result_has_the_same_bits_in_any_batch_and_on_any_lanes(make_device, level):
    up, down, other = normal(192, 768), normal(768, 192), normal(192, 768, seed=1)

    def layer(x):
        return (np.tanh(x @ up) * (x @ other)) @ down

    inputs = [normal(rows, 192, seed=rows) for rows in (1, 2, 5, 150, 1, 33, 300)]
    inputs[2][3, 3] = np.nan
    spec = tl.Spec(("m", 192))
    alone = tl.compile(layer, spec, precision=level, device=make_device(lanes=1))
    expected = [await alone.invoke(x) for x in inputs]
    np.testing.assert_array_equal(await alone.invoke(np.vstack(inputs)), np.vstack(expected))
    for lanes in (2, 5):
        module = tl.compile(layer, spec, precision=level, device=make_device(lanes=lanes))
        gate = closed_fence()
        calls = [module.submit(x, wait=gate) for x in inputs * 3]
        gate.signal()
        for call, wanted in zip(calls, expected * 3, strict=True):
            np.testing.assert_array_equal(await call, wanted)


@each_level
def test_rows_that_a_lane_has_quantised_are_not_taken_for_those_of_a_later_call(cpu, level):
    weight = normal(256, 1024)
    module = by_weight(weight, level, cpu)
    for seed, rows in enumerate((1, 1, 1, 40, 40, 40)):
        x = normal(rows, 256, seed=seed)
        assert error_of(module(x), x @ weight) < BOUNDS[level]
