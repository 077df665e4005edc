"""Convolutions and pools against onnxruntime, on sizes that fill no tile and no vector."""

import numpy as np
import pytest
from onnx import helper

import timelane as tl
from helpers.onnx_models import assert_matches, normal, parse, single
from helpers.oracle import assert_close
from timelane.frontends.onnx_import.windows import Sliding, windows

# The input's shape, the weight's, and the attributes.
CONVOLUTIONS = {
    "depthwise": ((2, 40, 14, 14), (40, 1, 5, 5), {"group": 40, "pads": [2] * 4}),
    "depthwise, strided": (
        (1, 136, 19, 45),
        (136, 1, 3, 3),
        {"group": 136, "strides": [2, 2], "pads": [0, 1, 1, 0]},
    ),
    "depthwise, dilated": ((1, 3, 50), (3, 1, 11), {"group": 3, "dilations": [3], "pads": [15, 9]}),
    "depthwise, in three axes": ((1, 9, 4, 5, 6), (9, 1, 2, 3, 3), {"group": 9, "pads": [1] * 6}),
    "two features a channel": ((1, 6, 9, 9), (12, 1, 3, 3), {"group": 6}),
    "groups of 8": ((1, 80, 9, 7), (80, 8, 3, 3), {"group": 10, "pads": [1] * 4}),
    "groups of 3": ((2, 10, 9, 7), (15, 2, 1, 3), {"group": 5, "strides": [2, 1]}),
    "few channels": ((2, 3, 21, 30), (20, 3, 7, 7), {"strides": [2, 2], "pads": [3] * 4}),
    "many taps": ((1, 17, 9, 11), (50, 17, 5, 5), {"pads": [4, 0, 1, 3], "dilations": [1, 2]}),
    "many channels": ((1, 1100, 9), (10, 1100, 2), {"pads": [1, 1]}),
    "one tap, strided": ((1, 24, 7, 9), (40, 24, 1, 1), {"strides": [2, 2]}),
    "wide lines": ((1, 2, 23, 1100), (70, 2, 3, 2), {"strides": [1, 2], "pads": [1, 3, 1, 0]}),
    "one tap, padded": ((1, 4, 3, 3), (5, 4, 1, 1), {"pads": [1, 2, 0, 1]}),
}


def calls_for(feeds, varying):
    x = feeds["x0"]
    larger = [size + 9 if axis in varying[1:] else size for axis, size in enumerate(x.shape)]
    return [feeds, {"x0": normal(*larger)}] if varying else [feeds]


def give_channels_last(model, rank):
    """As the next layer of a network would take them."""
    (node,), (output,) = model.graph.node, model.graph.output
    node.output[0], order = "first", [0, *range(2, rank), 1]
    model.graph.node.append(helper.make_node("Transpose", ["first"], [output.name], perm=order))


@pytest.mark.parametrize("form", ["fixed, in a network", "in a network", "alone"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(cpu, name, form):
    shape, weight, attributes = CONVOLUTIONS[name]
    varying = (0, *range(2, len(shape))) if "fixed" not in form else ()
    operands = normal(*shape), normal(*weight), normal(weight[0])
    model, feeds = single("Conv", *operands, varying=varying, **attributes)
    if form != "alone":
        give_channels_last(model, len(shape))
    assert_matches(model, *calls_for(feeds, varying), device=cpu)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_the_reference_with_a_weight_that_is_an_input(make_device, name):
    shape, weight, attributes = CONVOLUTIONS[name]
    model, feeds = single("Conv", normal(*shape), normal(*weight), **attributes)
    assert_matches(model, feeds, device=make_device("reference"))
    model.graph.ClearField("initializer")
    model.graph.input.append(helper.make_tensor_value_info("x1", 1, weight))
    assert_matches(model, feeds | {"x1": normal(*weight)}, device=make_device("reference"))


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("MaxPool", {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}),
        (
            "MaxPool",
            {"kernel_shape": [5, 7], "strides": [1, 2], "dilations": [2, 1], "pads": [3] * 4},
        ),
        ("AveragePool", {"kernel_shape": [2, 9], "strides": [2, 3], "ceil_mode": 1}),
    ],
)
@pytest.mark.parametrize("alone", [False, True])
def test_pools(device, operator, attributes, alone):
    model, feeds = single(operator, normal(2, 21, 11, 28), varying=(0, 2, 3), **attributes)
    if not alone:
        give_channels_last(model, 4)
    assert_matches(model, *calls_for(feeds, (0, 2, 3)), device=device)


def test_a_nan_stays_in_its_own_group_and_windows(cpu, make_device):
    x = normal(1, 24, 6, 6)
    x[0, 9, 0, 5] = np.nan
    model, _ = single("Conv", x, normal(24, 4, 3, 3), group=6, pads=[1] * 4)
    found = np.argwhere(np.isnan(tl.compile(model, device=cpu)(x)))
    assert found.min(0).tolist() == [0, 8, 0, 4] and found.max(0).tolist() == [0, 11, 1, 5]


@pytest.mark.parametrize("rank", [1, 2])
def test_windows_times_a_weight_as_old_files_have_them_become_a_convolution(cpu, rank):
    weight = normal(3**rank * 20, 24)

    def convolve(x):
        axes = [Sliding(size, 3, 2, before=2, after=1) for size in x.value.shape[1:-1]]
        patches = windows(x, axes)
        return patches.reshape(*patches.shape[: 1 + rank], len(weight)) @ weight

    x, spec = normal(2, *(9, 12)[:rank], 20), tl.Spec(("n", *"hw"[:rank], 20))
    module = tl.compile(convolve, spec, device=cpu)
    assert "conv" in module.ir("flow") and "concat" not in module.ir("flow")
    padded = np.pad(x, [(0, 0), *[(2, 1)] * rank, (0, 0)])
    views = np.lib.stride_tricks.sliding_window_view(padded, (3,) * rank, tuple(range(1, rank + 1)))
    views = np.moveaxis(views[:, *[slice(None, None, 2)] * rank], rank + 1, -1)
    assert_close(module(x), views.reshape(*views.shape[: 1 + rank], -1) @ weight)


BLOCK = """block (float[n, 16, h, w] x) => (float[n, 24, a, b] y) {
    wide = Conv(x, expand)
    active = HardSwish(wide)
    spatial = Conv<group = 72, pads = [2, 2, 2, 2], strides = [2, 2]>(active, depthwise)
    positive = Relu(spatial)
    narrow = Conv(positive, project)
    mixed = Conv<pads = [1, 1, 1, 1]>(narrow, dense)
    mean = GlobalAveragePool(mixed)
    scale = Softsign(mean)
    scaled = Mul(mixed, scale)
    y = Conv(scaled, last)
}"""


def test_calls_of_any_size_together_equal_solo_ones_and_profiles_name_their_kernels(cpu):
    shapes = {"expand": (72, 16, 1, 1), "depthwise": (72, 1, 5, 5), "project": (24, 72, 1, 1)}
    weights = {name: normal(*shape) for name, shape in shapes.items()}
    model, gate = (
        parse(BLOCK, **weights, dense=normal(24, 24, 3, 3), last=normal(24, 24, 1, 1)),
        tl.Semaphore(),
    )
    inputs = [normal(n, 16, h, w) for n, h, w in [(1, 9, 11), (3, 1, 1), (2, 70, 45), (1, 9, 900)]]
    assert_matches(model, *({"x": x} for x in inputs), device=cpu)
    module = tl.compile(model, device=cpu)
    assert module.ir("flow").count('kind = "block"') == 2
    together = [module.submit(x, wait=gate.at(1)) for x in inputs]
    gate.signal(1)
    with tl.trace(None) as traced:
        for x, pending in zip(inputs, together, strict=True):
            np.testing.assert_array_equal(pending.result(), module(x))
    names = " | ".join(each[0] for each in traced.dispatches)
    assert "depthwise conv 5x5, stride 2, 72 channels" in names
    assert "conv 3x3, 24 to 24 channels" in names
