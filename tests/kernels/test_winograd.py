"""3x3 convolutions, against the direct sums of the reference device."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import timelane as tl
from helpers.oracle import floats


def convolution(channels, features, sides, **attributes):
    weight = floats(features, channels, 3, 3) / np.float32(3 * channels**0.5)
    constants = [
        numpy_helper.from_array(weight, "w"),
        numpy_helper.from_array(floats(features), "b"),
    ]
    node = helper.make_node("Conv", ["x", "w", "b"], ["y"], **({"pads": [1] * 4} | attributes))
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", channels, *sides])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    return helper.make_model(helper.make_graph([node], "conv", [x], [y], constants))


def both(model, cpu, make_device):
    return [tl.compile(model, device=device) for device in (cpu, make_device("reference"))]


@pytest.mark.parametrize(
    ("channels", "features", "sides", "attributes", "fewer_products"),
    [
        (32, 32, (4, 4), {}, True),
        (48, 101, (7, 9), {}, True),
        (272, 160, (13, 6), {"pads": [0, 1, 0, 2]}, True),
        (304, 48, (5, 5), {"strides": [2, 2]}, False),
        (3, 64, (9, 9), {}, False),
        (64, 64, (9, 9), {"strides": [1, 2]}, False),
        (64, 64, (9, 9), {"dilations": [2, 2]}, False),
    ],
)
def test_it_matches(cpu, make_device, channels, features, sides, attributes, fewer_products):
    fast, direct = both(convolution(channels, features, sides, **attributes), cpu, make_device)
    assert ("winograd" in fast.ir("flow")) == fewer_products
    for batch in (0, 1, 9):
        x = floats(batch, channels, *sides)
        np.testing.assert_allclose(fast(x), direct(x), rtol=0, atol=1e-5)


def test_a_nan_reaches_only_the_windows_that_hold_it(cpu, make_device):
    fast, direct = both(convolution(32, 32, (7, 7)), cpu, make_device)
    x = floats(49, 32, 7, 7)
    x.reshape(49, 32, 49)[range(49), 5, range(49)] = np.nan
    np.testing.assert_array_equal(np.isnan(fast(x)), np.isnan(direct(x)))


@pytest.mark.parametrize("seed", range(3))
def test_infinities_and_huge_inputs_give_what_onnxruntime_gives(cpu, seed):
    rng, model = np.random.default_rng(seed), convolution(32, 40, (9, 8))
    weight = numpy_helper.to_array(model.graph.initializer[0]).copy()
    weight[rng.random(weight.shape) < 0.1] = 0
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(weight, "w"))
    model.ir_version, model.opset_import[0].version = 9, 18
    x = rng.standard_normal((3, 32, 9, 8), "float32")
    x[0].flat[rng.choice(x[0].size, 4)] = np.inf, -np.inf, np.inf, np.nan
    x[1, 3] = rng.choice([-3e38, 3e38], (9, 8))
    (wanted,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    got = tl.compile(model, device=cpu)(x)
    assert np.isinf(wanted[0]).any() and np.isfinite(wanted[1]).all()
    np.testing.assert_allclose(got[::2], wanted[::2], rtol=0, atol=1e-5)
    np.testing.assert_allclose(got[1], wanted[1], rtol=0, atol=1e33)


def test_batched_calls_equal_solo_ones_at_any_size(cpu, make_device):
    model, gate = convolution(64, 64, ("height", "width")), tl.Semaphore()
    module, direct = both(model, cpu, make_device)
    assert "winograd" in module.ir("flow")
    sizes = (1, 9, 11), (3, 1, 1), (0, 4, 4), (2, 2, 15), (5, 20, 7)
    inputs = [floats(batch, 64, *sides) for batch, *sides in sizes]
    together = [module.submit(x, wait=gate.at(1)) for x in inputs]
    gate.signal(1)
    for x, pending in zip(inputs, together, strict=True):
        np.testing.assert_array_equal(pending.result(), module(x))
        np.testing.assert_allclose(pending.result(), direct(x), rtol=0, atol=1e-5)
