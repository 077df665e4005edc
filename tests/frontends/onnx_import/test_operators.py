"""What the node cases leave out: constant weights, sizes that vary, and older opsets."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import timelane as tl
from helpers.onnx_models import assert_matches, normal, parse, single

pytestmark = pytest.mark.filterwarnings("error:no native kernels")


def ints(*items):
    return np.array(items, np.int64)


def floats(*items):
    return np.array(items, np.float32)


def levels(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, True)


def case(operator, *inputs, **options):
    shown = [f"{key}={value}" for key, value in options.items()]
    label = "-".join([operator, "x".join(map(str, inputs[0].shape)), *shown]).replace(" ", "")
    return pytest.param(operator, inputs, options, id=label)


IMAGE, SIGNAL, VOLUME = normal(2, 20, 11, 9), normal(2, 6, 23), normal(1, 4, 6, 7, 5)
STEPS, LENGTHS = normal(5, 3, 4), np.array([5, 2, 0], np.int32)
U8, SCALE = levels(np.uint8, 2, 8, 7, 7), np.float32(0.03)

# Convolutions and pools are compiled once for every batch and every length of each axis.
SLIDING = [
    case("Conv", IMAGE, normal(24, 20, 3, 3), normal(24), pads=[1, 1, 1, 1]),
    case("Conv", IMAGE, normal(7, 20, 1, 1), strides=[2, 2]),
    case("Conv", IMAGE, normal(8, 20, 3, 2), strides=[2, 1], dilations=[2, 3], pads=[2, 0, 1, 3]),
    case("Conv", IMAGE, normal(8, 20, 4, 3), strides=[3, 2], auto_pad="SAME_LOWER"),
    case("Conv", IMAGE, normal(6, 10, 3, 3), group=2, auto_pad="VALID"),
    case("Conv", IMAGE, normal(30, 2, 3, 3), normal(30), group=10),
    case("Conv", IMAGE, normal(20, 1, 3, 3), group=20, strides=[2, 2], pads=[1, 1, 1, 1]),
    case("Conv", IMAGE, normal(40, 1, 5, 3), group=20, auto_pad="SAME_UPPER"),
    case("Conv", SIGNAL, normal(5, 6, 7), normal(5), dilations=[2], pads=[6, 6]),
    case("Conv", VOLUME, normal(5, 4, 2, 3, 2), strides=[1, 2, 1], pads=[1, 0, 0, 0, 1, 1]),
    case("ConvTranspose", IMAGE, normal(20, 5, 4, 4), normal(5), strides=[2, 2], pads=[1] * 4),
    case("ConvTranspose", IMAGE, normal(20, 3, 3, 2), strides=[2, 3], dilations=[2, 1], group=4),
    case(
        "ConvTranspose", IMAGE, normal(20, 1, 3, 3), strides=[2, 2], group=20, output_padding=[1, 0]
    ),
    case("ConvTranspose", SIGNAL, normal(6, 4, 16), strides=[8], pads=[4, 4]),
    case("ConvTranspose", SIGNAL, normal(6, 4, 5), strides=[2], auto_pad="SAME_LOWER"),
    case("ConvTranspose", VOLUME, normal(4, 2, 2, 3, 1), strides=[2, 1, 2]),
    case("MaxPool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    case("MaxPool", IMAGE, kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1, outputs=2),
    case("MaxPool", VOLUME, kernel_shape=[2, 2, 2], storage_order=1, outputs=2),
    case("AveragePool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 0, 2]),
    case(
        "AveragePool", IMAGE, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1, count_include_pad=1
    ),
    case("LpPool", SIGNAL, kernel_shape=[4], p=3, auto_pad="SAME_UPPER"),
    case("GlobalAveragePool", IMAGE),
    case("LRN", IMAGE, size=5, alpha=0.5),
    case("InstanceNormalization", SIGNAL, normal(6), normal(6, seed=1)),
    case("GroupNormalization", IMAGE, normal(20), normal(20, seed=1), num_groups=4),
    case(
        "Resize",
        IMAGE,
        None,
        floats(1, 1, 2, 2),
        nearest_mode="floor",
        coordinate_transformation_mode="asymmetric",
    ),
    case("Resize", IMAGE, None, floats(1, 1, 1.7, 0.6), mode="linear"),
    case("Resize", IMAGE, None, None, ints(5, 20), axes=[2, 3], mode="cubic"),
    case("Resize", IMAGE, None, None, ints(4, 4), axes=[2, 3], mode="linear", antialias=1),
    case("Resize", IMAGE, floats(1, 1, 0.5, 3), opset=10),
    case("Upsample", IMAGE, floats(1, 1, 2, 3), mode="linear", opset=9),
    case("Pad", IMAGE, ints(0, 0, 2, -1, 0, 0, -3, 4), mode="reflect"),
    case("Pad", SIGNAL, pads=[0, 1, 2, 0, 0, 3], value=1.5, opset=10),
    case("ConvInteger", U8, levels(np.uint8, 5, 8, 3, 3), np.uint8(9), np.uint8(200), pads=[1] * 4),
]
OTHERS = [
    case("LayerNormalization", SIGNAL, normal(23), normal(23, seed=1), opset=12),
    case("OneHot", ints(2, -7, 12), np.int64(10), floats(1, 5), axis=0, opset=10),
    case("STFT", normal(2, 99, 1), np.int64(5), abs(normal(20)), varying=(0, 1)),
    case("DFT", normal(2, 9, 3, 2), np.int64(12), np.int64(1), inverse=1, varying=(0, 1, 2)),
    case("GridSample", IMAGE, normal(2, 5, 4, 2)),
    case("GridSample", IMAGE, normal(2, 5, 4, 2), mode="cubic", padding_mode="reflection"),
    case("GridSample", VOLUME, normal(1, 2, 5, 4, 3), padding_mode="border", align_corners=1),
    case("Gemm", normal(5, 33), normal(17, 33), normal(17), transB=1, alpha=0.5, beta=2.0),
    case(
        "MatMulInteger",
        levels(np.uint8, 2, 9, 64),
        levels(np.uint8, 64, 40),
        np.uint8(131),
        np.uint8(3),
    ),
    case("MatMulInteger", levels(np.int8, 9, 33), levels(np.int8, 33, 5), np.int8(-7)),
    case("DynamicQuantizeLinear", np.zeros((2, 3), np.float32), outputs=3),
    case("DequantizeLinear", U8, abs(normal(8)), levels(np.uint8, 8)),
    case("QuantizeLinear", IMAGE, SCALE, np.int8(-3)),
    case("QuantizeLinear", IMAGE, np.float16(0.03), np.int8(-3), opset=23),
    case("Softmax", IMAGE, axis=2, opset=11),
    case("LogSoftmax", IMAGE, opset=11),
    case("Hardmax", SIGNAL, opset=11),
    case("Clip", SIGNAL, min=-0.5, opset=9),
    case("Slice", IMAGE, starts=[1, -4], ends=[99, -1], axes=[0, 3], opset=9),
    case("Slice", IMAGE, ints(-99, 2**63 - 1), ints(-(2**63), -99), ints(2, 0), ints(-1, -2)),
    case("Split", SIGNAL, axis=2, num_outputs=4, outputs=4),
    case("Split", SIGNAL, axis=1, split=[2, 4], outputs=2, opset=11),
    case("TopK", np.round(SIGNAL), ints(7), outputs=2),
    case("TopK", SIGNAL, k=2, axis=1, outputs=2, opset=9),
    case("ReduceL2", IMAGE, axes=[0, -1], keepdims=0, opset=13),
    case("CumSum", SIGNAL, np.int64(-1), exclusive=1, reverse=1),
    case("NonZero", SIGNAL > 0.5),
    case("Flatten", IMAGE, axis=-2),
    case("Tile", SIGNAL, ints(2, 1, 3)),
    case("Trilu", IMAGE, np.int64(-2)),
    case("Elu", SIGNAL, alpha=0.3, opset=9),
    case("HardSigmoid", SIGNAL, opset=9),
    case("Selu", SIGNAL, opset=9),
    case("Shrink", SIGNAL, bias=0.1, opset=9),
    case("MeanVarianceNormalization", IMAGE, opset=9),
    case("Dropout", SIGNAL, ratio=0.2, opset=10),
    case(
        "RNN",
        STEPS,
        normal(1, 6, 4),
        normal(1, 6, 6),
        hidden_size=6,
        direction="reverse",
        outputs=2,
    ),
    case(
        "GRU",
        STEPS,
        normal(2, 18, 4),
        normal(2, 18, 6),
        normal(2, 36),
        LENGTHS,
        hidden_size=6,
        direction="bidirectional",
        linear_before_reset=1,
        outputs=2,
    ),
    case(
        "LSTM",
        STEPS,
        normal(2, 24, 4),
        normal(2, 24, 6),
        normal(2, 48),
        LENGTHS,
        normal(2, 3, 6),
        None,
        normal(2, 18),
        hidden_size=6,
        direction="bidirectional",
        outputs=3,
    ),
    case(
        "LSTM",
        STEPS,
        normal(1, 24, 4),
        normal(1, 24, 6),
        hidden_size=6,
        activations=["HardSigmoid", "LeakyRelu", "Softsign"],
        activation_alpha=[0.3, 0.1],
        activation_beta=[0.4],
        outputs=3,
    ),
]


@pytest.mark.parametrize(("operator", "inputs", "options"), SLIDING)
def test_for_every_batch_and_extent(operator, inputs, options, cpu):
    x = inputs[0]
    model, feeds = single(operator, *inputs, varying=(0, *range(2, x.ndim)), **options)
    smaller = x[(slice(1), slice(None), *[slice(1, None)] * (x.ndim - 2))]
    assert_matches(model, feeds, {"x0": smaller}, device=cpu)


@pytest.mark.parametrize(("operator", "inputs", "options"), SLIDING[:10:3] + SLIDING[10:12])
def test_convolutions_of_fixed_size(operator, inputs, options, device):
    assert_matches(*single(operator, *inputs, **options), device=device)


@pytest.mark.parametrize(("operator", "inputs", "options"), OTHERS)
def test_with_sizes_that_vary(operator, inputs, options, cpu):
    options = {"varying": range(inputs[0].ndim), **options}
    assert_matches(*single(operator, *inputs, **options), device=cpu)


def test_a_crop_of_integers_truncates_the_value_for_what_lies_outside(cpu):
    box = floats(0, 0, -0.3, 0.2, 1, 1, 0.8, 1.4)
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 6.7}
    assert_matches(*single("Resize", U8, box, None, ints(2, 8, 9, 5), **options), device=cpu)


@pytest.mark.parametrize(
    ("mode", "opset"), [("tf_half_pixel_for_nn", 11), ("half_pixel_symmetric", 19)]
)
def test_rounding_up_moves_no_element_that_lies_on_an_old_one(mode, opset, cpu):
    options = {"coordinate_transformation_mode": mode, "nearest_mode": "ceil", "opset": opset}
    model, feeds = single("Resize", normal(2, 4, 5, 6), floats(), floats(1, 1, 0.6, 1), **options)
    assert_matches(model, feeds, device=cpu)


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("extents", [(3, 7), (2, 5, 4)])
def test_a_grid_whose_size_is_an_input(extents, corners, cpu):
    rank = len(extents)
    inputs = f"float[n, {rank}, {rank + 1}] theta, int64[{rank + 2}] size"
    model = parse(f"g ({inputs}) => (y) {{ y = AffineGrid<align_corners={corners}>(theta, size) }}")
    feeds = {"theta": normal(2, rank, rank + 1), "size": ints(2, 1, *extents)}
    assert_matches(model, feeds, device=cpu)


def test_a_block_may_be_far_longer_than_its_axis(cpu):
    x, w, scales = normal(3, 5), levels(np.int8, 3, 5), abs(normal(3, 1))
    body = f"v = DequantizeLinear<axis = 1, block_size = {2**62}>(w, scales) y = Mul(x, v)"
    model = parse(f"g (float[3, 5] x) => (y) {{ {body} }}", w=w, scales=scales)
    np.testing.assert_allclose(tl.compile(model, device=cpu)(x), x * (w * scales), rtol=1e-6)


def test_an_image_smaller_than_the_window_is_refused(cpu):
    model, _ = single("Conv", IMAGE, normal(4, 20, 5, 5), varying=(2, 3))
    with pytest.raises(tl.InputError, match="window of 5 does not fit in 3"):
        tl.compile(model, device=cpu)(IMAGE[:, :, :3])


def test_a_shape_that_is_an_input_may_hold_zero_and_minus_one(device):
    model = parse("g (float[a, 4, 3] x, int64[3] shape) => (y) { y = Reshape(x, shape) }")
    shapes = ([0, -1, 2], [-1, 0, 1], [3, 2, 4], [1, 1, -1])
    assert_matches(
        model, *({"x": normal(2, 4, 3), "shape": ints(*s)} for s in shapes), device=device
    )
    module = tl.compile(model, device=device)
    for shape in ([-1, -1, 2], [5, -1, 1], [-2, 4, 3], [2**62, 4, 3], [2**62, 2**62, -1]):
        with pytest.raises(tl.InputError):
            module(normal(2, 4, 3), ints(*shape))


@pytest.mark.parametrize("steps", ["", ", axis, step"], ids=["unit", "any"])
def test_slice_bounds_that_are_inputs_are_clamped(steps, device):
    signature = "float[n] x, int64[1] start, int64[1] end, int64[1] step"
    model = parse(f"g ({signature}) => (y) {{ y = Slice(x, start, end{steps}) }}", axis=ints(0))
    ends = (-(2**63), -9, -2, 0, 3, 9, 2**63 - 2)
    calls = [
        {"x": normal(6), "start": ints(start), "end": ints(end), "step": ints(step)}
        for start in ends
        for end in ends
        for step in (2, -1)
    ]
    assert_matches(model, *calls, device=device)


def test_four_bit_weights_are_dequantised_at_import(cpu):
    model = parse(
        """g (float[n, 8] x) => (y) {
            dense = DequantizeLinear<axis=0, block_size=4>(packed, scales)
            y = MatMul(x, dense)
        }""",
        scales=abs(normal(2, 3)),
    )
    values = np.arange(24) % 16 - 8
    model.graph.initializer.append(helper.make_tensor("packed", TensorProto.INT4, (8, 3), values))
    dense = values.reshape(8, 3) * np.repeat(abs(normal(2, 3)), 4, 0)
    result = tl.compile(model, device=cpu)(normal(5, 8))
    np.testing.assert_allclose(result, normal(5, 8) @ dense, atol=1e-4)
