"""float16 graphs, quantised graphs, and positions that rounding decides."""

import ml_dtypes
import numpy as np
import pytest

import timelane as tl
from helpers.onnx_models import assert_matches, normal, parse, single

pytestmark = pytest.mark.filterwarnings("error:no native kernels")


@pytest.mark.parametrize(
    "body",
    [
        "s = Mul(h, h) m = ReduceMean(s) r = Sqrt(m) u = Div(h, r) y = Cast<to=1>(u)",
        "s = Mul(h, h) y = Sqrt(s)",
        "s = Mul(h, h) y = Cast<to=1>(s)",
        "y = Cast<to=1>(h)",
        "g = Gelu(h) y = com.microsoft.QuickGelu(g)",
    ],
)
def test_float16_is_rounded_only_where_onnxruntime_rounds_it(body, device):
    model = parse(f"g (float[n] x) => (y) {{ h = Cast<to=10>(x) {body} }}")
    assert_matches(model, {"x": np.array([1000.3, 1.0001, -3], "f4")}, device=device)


def test_a_float16_table_is_not_widened(cpu):
    table = normal(500, 8).astype(np.float16)
    model = parse("g (int64[n] ids) => (y) { r = Gather(table, ids) y = Exp(r) }", table=table)
    assert_matches(model, {"ids": np.array([3, 499])}, device=cpu, tolerance=1e-3)
    assert "f32[500, 8]" not in tl.compile(model, device=cpu).ir()


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("product", ["MatMul(a, b)", "Gemm<transB=1>(a, b)"])
def test_a_product_between_qdq_pairs_multiplies_bytes(product, dtype, cpu):
    model = parse(
        f"""g (float[n, 64] x) => (y) {{
            q = QuantizeLinear(x, scale, zero) a = DequantizeLinear(q, scale, zero)
            b = DequantizeLinear<axis={int("Mat" in product)}>(w, scales) y = {product}
        }}""",
        scale=np.float32(0.05),
        zero=dtype(40),
        w=(normal(64, 64) * 15).astype(np.int8),
        scales=abs(normal(64)),
    )
    assert_matches(model, {"x": normal(5, 64)}, device=cpu)
    assert "f32[64, 64]" not in tl.compile(model, device=cpu).ir()


@pytest.mark.parametrize("depth", [64, 72])
def test_blocks_of_4_bits_are_decoded_once_and_saved_narrow(depth, cpu, tmp_path):
    levels = np.random.default_rng(0).integers(-8, 8, (depth, 256))
    scales, x = abs(normal(-(-depth // 32), 256)), normal(3, depth)
    model = parse(
        f"""g (float[n, {depth}] x) => (y) {{
            w = DequantizeLinear<axis=0, block_size=32>(q, s) y = MatMul(x, w) }}""",
        q=levels.astype(ml_dtypes.int4),
        s=scales,
    )
    module = tl.compile(model, device=cpu)
    np.testing.assert_allclose(module(x), x @ (levels * scales.repeat(32, 0)[:depth]), atol=1e-3)
    assert "i8[" not in module.ir()
    module.save(tmp_path / "saved.tlm")
    assert (tmp_path / "saved.tlm").stat().st_size < 2 * levels.size


@pytest.mark.parametrize("mode", ["asymmetric", "half_pixel"])
@pytest.mark.parametrize("rounding", ["floor", "round_prefer_floor", "round_prefer_ceil"])
def test_nearest_neighbours_by_an_inexact_scale(mode, rounding, make_device):
    device = make_device("reference")
    for scale in (1 / 3, 0.6, 2 / 7):
        model, _ = single(
            "Resize",
            normal(1, 1, 1, 9),
            None,
            np.array([1, 1, 1, scale], np.float32),
            varying=(3,),
            mode="nearest",
            nearest_mode=rounding,
            coordinate_transformation_mode=mode,
        )
        assert_matches(model, *({"x0": normal(1, 1, 1, n)} for n in (12, 35)), device=device)


def test_a_slice_along_axes_that_are_given_in_the_call(device):
    text = "g (float[4, 3] x, int64[1] axes) => (y) { y = Slice(x, start, end, axes, step) }"
    model = parse(text, start=[-9], end=[-100], step=[-1])
    calls = ({"x": normal(4, 3), "axes": np.array([axis])} for axis in (0, -1))
    assert_matches(model, *calls, device=device)
