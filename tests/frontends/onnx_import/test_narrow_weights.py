"""Weights that stay in their stored form, against onnxruntime and against plain NumPy."""

import math
import re
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import timelane as tl
from helpers.cpus import near
from helpers.kinds import with_cpu_passes
from helpers.onnx_models import assert_matches, normal, parse
from helpers.oracle import agree

pytestmark = pytest.mark.filterwarnings("error:no native kernels")

ROWS = (1, 3, 8, 21)
slow = partial(pytest.param, marks=pytest.mark.models)
"""Each further encoding has tiles of its own to compile."""


def n_bits(depth, columns, bits, block, zeros=None, accuracy=0, shape="n"):
    random, blocks = np.random.default_rng(0), -(-depth // block)
    weights = {
        "w": random.integers(0, 256, (columns, blocks, block * bits // 8), np.uint8),
        "s": normal(columns, blocks),
    }
    if zeros == "packed":
        weights["z"] = random.integers(0, 256, (columns, -(-blocks * bits // 8)), np.uint8)
    elif zeros == "float":
        weights["z"] = normal(columns, blocks, seed=1) + 2 ** (bits - 1)
    sizes = f"K={depth}, N={columns}, bits={bits}, block_size={block}, accuracy_level={accuracy}"
    node = f"com.microsoft.MatMulNBits<{sizes}>(x, {', '.join(weights)})"
    return parse(f"g (float[{shape}, {depth}] x) => (y) {{ y = {node} }}", **weights)


def assert_rows_are_independent(module, x):
    np.testing.assert_array_equal(module(x), np.concatenate([module(row[None]) for row in x]))


@pytest.mark.parametrize(
    ("depth", "columns", "bits", "block", "zeros", "accuracy"),
    [
        (608, 100, 4, 32, None, 0),
        slow(70, 32, 4, 16, "float", 0),
        slow(128, 16, 2, 64, "packed", 0),
        (608, 100, 4, 32, None, 4),
        (4400, 16, 4, 128, "packed", 4),
        slow(48, 30, 8, 16, "packed", 4),
        slow(64, 9, 2, 32, None, 4),
    ],
)
def test_blocks_of_a_few_bits(depth, columns, bits, block, zeros, accuracy, cpu, make_device):
    model = n_bits(depth, columns, bits, block, zeros, accuracy)
    module, x = tl.compile(model, device=cpu), normal(max(ROWS), depth)
    assert ("quantize_rows" in module.ir("flow")) == (accuracy == 4)
    assert f"f32[{depth}, {columns}]" not in module.ir("flow")
    expected = tl.compile(model, device=make_device("reference"))(x)
    np.testing.assert_allclose(module(x), expected, rtol=0, atol=1e-5 * abs(expected).max())
    assert_rows_are_independent(module, x)
    calls = [{"x": x[:count]} for count in ROWS]
    assert_matches(model, *calls, device=cpu, tolerance=2e-2 if accuracy else 1e-5)


def test_reordered_groups_take_their_own_zero_points(cpu):
    """onnxruntime ignores packed zero points where there is a `g_idx`."""
    random = np.random.default_rng(0)
    levels, zeros = (random.integers(0, 16, (5, count), np.uint8) for count in (64, 4))
    groups, scales, x = random.integers(0, 4, 64, np.int32), normal(5, 4), normal(3, 64)
    w, z = (each[:, ::2] | each[:, 1::2] << 4 for each in (levels, zeros))
    node = "com.microsoft.MatMulNBits<K=64, N=5, block_size=16>(x, w, s, z, g)"
    text = f"g (float[n, 64] x) => (y) {{ y = {node} }}"
    model = parse(text, w=w.reshape(5, 4, 8), s=scales, z=z, g=groups)
    weight = (levels.astype(np.float32) - zeros[:, groups]) * scales[:, groups]
    np.testing.assert_allclose(tl.compile(model, device=cpu)(x), x @ weight.T, atol=1e-4)


@with_cpu_passes
def test_rounding_to_bytes_keeps_zeros_and_what_is_not_finite(device):
    x = np.zeros((2, 2, 608), np.float32)
    x[0, 1, 5], x[1, 0, 40], x[1, 1, 0] = np.nan, np.inf, 1e-42
    y = tl.compile(n_bits(608, 100, 4, 32, accuracy=4, shape="a, b"), device=device)(x)
    assert np.isnan(y[0, 1]).all() and np.isnan(y[1, 0]).all()
    assert not y[0, 0].any() and not y[1, 1].any()


@pytest.mark.parametrize(
    ("dtype", "low", "high", "scales", "zeros", "attributes", "bits"),
    [
        (ml_dtypes.int4, -8, 8, (3, 40), False, "axis=0, block_size=32", 4),
        slow(ml_dtypes.uint4, 0, 16, (2, 40), True, "axis=0, block_size=48", 4),
        (np.int8, -128, 128, (40,), False, "axis=1", 8),
        slow(np.uint8, 0, 256, (), True, "axis=1", 8),
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_dequantised_weight(dtype, low, high, scales, zeros, attributes, bits, transposed, cpu):
    random = np.random.default_rng(0)
    weights = {"q": random.integers(low, high, (72, 40)).astype(dtype), "s": normal(*scales)}
    if zeros:
        weights["z"] = random.integers(low, high, scales).astype(dtype)
    if transposed:
        weights = {name: each.T for name, each in weights.items()}
        attributes = attributes.translate(str.maketrans("01", "10"))
    model = parse(
        f"""g (float[n, 72] x) => (y) {{
            w = DequantizeLinear<{attributes}>({", ".join(weights)})
            y = Gemm<transB={int(transposed)}>(x, w) }}""",
        **weights,
    )
    identity = parse("g () => (w) { w = Identity(q) }", **weights)
    identity.graph.node[0].CopyFrom(model.graph.node[0])
    real, module, x = tl.compile(identity)(), tl.compile(model, device=cpu), normal(11, 72)
    expected = x @ (real.T if transposed else real)
    np.testing.assert_allclose(module(x), expected, rtol=0, atol=1e-5 * abs(expected).max())
    assert f"bits = {bits}" in module.ir("flow")


@pytest.mark.parametrize(("dtype", "stored"), [(np.float16, "f16"), (ml_dtypes.bfloat16, "bf16")])
@with_cpu_passes
def test_a_weight_that_is_exact_in_16_bits_is_stored_so(dtype, stored, device):
    weight = (normal(301, 100) / 16).astype(dtype).astype(np.float32)
    calls = [(normal(count, 301),) for count in ROWS]
    module = agree(lambda x: x @ weight, [tl.Spec(("n", 301))], calls, device)
    assert f"{stored}[301, 100]" in module.ir("flow")
    if device.backend.name != "reference":
        assert_rows_are_independent(module, normal(21, 301))
    weight[-1, -1] = 0.1
    assert "f32[301, 100]" in tl.compile(lambda x: x @ weight, calls[0][0]).ir("flow")


@pytest.mark.parametrize("side", [2, 9])
def test_a_float16_convolution_keeps_its_weight(side, cpu):
    model = parse(
        "g (float16[1, 41, h, h] x) => (y) { y = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(x, w) }",
        w=normal(200, 41, 3, 3).astype(np.float16),
    )
    assert_matches(model, {"x": normal(1, 41, side, side).astype("f2")}, device=cpu, tolerance=1e-3)
    assert "f16[3, 3, 41, 200]" in tl.compile(model, device=cpu).ir("flow")


def assert_convolution_is_exact(channels, attributes, weight_dtype, cpu, reference):
    low = np.iinfo(weight_dtype).min
    weight = np.random.default_rng(0).integers(low, low + 256, (50, channels, 3, 3))
    model = parse(
        f"""g (uint8[n, {channels}, h, 9] x, uint8 zero) => (y) {{
            y = ConvInteger<{attributes}>(x, w, zero, weight_zero) }}""",
        w=weight.astype(weight_dtype),
        weight_zero=weight_dtype(low + 120),
    )
    module = tl.compile(model, device=cpu)
    assert "int8_gemm" in module.ir("flow")
    # In float64, as onnxruntime's sums saturate on some CPUs.
    plain = parse(
        f"g (double[n, {channels}, h, 9] x) => (y) {{ y = Conv<{attributes}>(x, w) }}",
        w=weight - (low + 120.0),
    )
    exact = tl.compile(plain, device=reference)
    anywhere = np.random.default_rng(0).integers(0, 256, (1, channels, 5, 9), np.uint8)
    for x, zero in [
        (near(0, 2, channels, 21, 9), 0),
        (near(140, 1, channels, 7, 9), 140),
        (anywhere, 99),
    ]:
        np.testing.assert_array_equal(module(x, np.uint8(zero)), exact(x - np.float64(zero)))


@pytest.mark.parametrize(
    ("channels", "attributes", "dtype"),
    [(92, "pads=[1, 2, 0, 1]", np.uint8), (4, "strides=[2, 3], dilations=[2, 1]", np.int8)],
)
@with_cpu_passes
def test_a_convolution_of_bytes_is_exact(channels, attributes, dtype, device, make_device):
    assert_convolution_is_exact(channels, attributes, dtype, device, make_device("reference"))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("side", [1, 3])
def test_a_convolution_between_qdq_pairs_multiplies_bytes(side, dtype, cpu):
    model = parse(
        f"""g (float[n, 16, 6, 6] x) => (y) {{
            q = QuantizeLinear(x, scale, zero) a = DequantizeLinear(q, scale, zero)
            b = DequantizeLinear<axis=0>(w, scales)
            y = Conv<strides=[2, 2], pads=[{side // 2}, 0, 0, 0]>(a, b, bias)
        }}""",
        scale=np.float32(0.05),
        zero=dtype(40),
        w=(normal(24, 16, side, side) * 15).astype(np.int8),
        scales=abs(normal(24)),
        bias=normal(24, seed=1),
    )
    assert_matches(model, {"x": normal(2, 16, 6, 6)}, device=cpu)
    assert "int8_gemm" in tl.compile(model, device=cpu).ir("flow")


@pytest.mark.parametrize(
    ("dtype", "scales", "attributes"),
    [
        slow(ml_dtypes.int4, (300, 2), "axis=1, block_size=32"),
        (ml_dtypes.uint4, (10, 64), "axis=0, block_size=32"),
        (np.int8, (300,), "axis=0"),
        (np.uint8, (64,), "axis=1"),
    ],
)
def test_a_dequantised_table_is_looked_up_narrow(dtype, scales, attributes, cpu):
    random, limits = np.random.default_rng(0), ml_dtypes.iinfo(dtype)
    levels, zeros = (random.integers(limits.min, limits.max + 1, n) for n in ((300, 64), scales))
    is_tied = scales[0] == 300
    ending = "t = Transpose(w) y = MatMul(rows, t)" if is_tied else "y = Identity(rows)"
    model = parse(
        f"""g (int64[a, b] ids) => (y) {{
            w = DequantizeLinear<{attributes}>(q, s, z) rows = Gather(w, ids) {ending} }}""",
        q=levels.astype(dtype),
        s=normal(*scales),
        z=zeros.astype(dtype),
    )
    assert_matches(model, {"ids": np.array([[0, 299, -1], [-33, 31, 32]])}, device=cpu)
    weights = re.findall(r"weight @\w+ : (\w+)\[(.*)\]", tl.compile(model, device=cpu).ir("flow"))
    sizes = [int(kind[1:]) * math.prod(map(int, shape.split(","))) for kind, shape in weights]
    assert max(sizes) == limits.bits * levels.size
