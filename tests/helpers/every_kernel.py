"""Small programs that between them need every kind of kernel, and every kind of tile."""

import functools
from typing import NamedTuple

import numpy as np
import onnx

import timelane as tl
from helpers.cpus import near
from helpers.onnx_models import normal, parse
from helpers.precision import BOUNDS


class Case(NamedTuple):
    source: object
    inputs: tuple
    precision: str = "highest"

    def compile(self, device):
        specs = self.inputs if callable(self.source) else ()
        return tl.compile(self.source, *specs, precision=self.precision, device=device)


def integers(low, high, *shape):
    return np.random.default_rng(0).integers(low, high, shape, np.int32)


def floats_by_weights():
    exact = normal(37, 13).astype(np.float16).astype(np.float32)

    def products(x, row):
        return np.tanh(x @ normal(37, 13)), x @ exact, row @ exact, x @ x.T

    return Case(products, (normal(29, 37), normal(1, 37)))


def integers_by_weights():
    """Bytes whose depth is a multiple of 8, and of 4 alone, and int16."""
    weights = [integers(-128, 128, depth, 13) for depth in (88, 84, 86)]

    def products(usual, anywhere, zero):
        rows = [x.astype("int32") - zero.astype("int32") for x in (usual, anywhere)]
        rows.append((usual // 3).astype("int32"))
        return [x[:, : len(weight)] @ weight for x in rows for weight in weights]

    anywhere = integers(0, 256, 3, 88).astype(np.uint8)
    return Case(products, (near(130, 29, 88), anywhere, np.uint8(130)))


def blocks(bits, accuracy):
    sizes = f"K=96, N=13, bits={bits}, block_size=32, accuracy_level={accuracy}"
    node = f"com.microsoft.MatMulNBits<{sizes}>(x, w, s)"
    levels = integers(0, 256, 13, 3, 4 * bits).astype(np.uint8)
    model = parse(f"g (float[n, 96] x) => (y) {{ y = {node} }}", w=levels, s=normal(13, 3))
    return Case(model, (normal(11, 96),))


def convolutions():
    model = parse(
        """g (float[1, 3, 66, 66] x) => (y, pooled) {
            pooled = MaxPool<kernel_shape=[2, 2]>(x)
            a = Conv(x, widening)
            b = Conv<group=32, pads=[1, 1, 1, 1]>(a, depthwise)
            c = Conv(b, mixing)
            d = MaxPool<kernel_shape=[8, 8], strides=[8, 8]>(c)
            y = Conv(d, dense)
        }""",
        widening=normal(32, 3, 1, 1),
        depthwise=normal(32, 1, 3, 3),
        mixing=normal(32, 32, 1, 1),
        dense=normal(32, 32, 3, 3),
    )
    return Case(model, (normal(1, 3, 66, 66),))


def attention():
    def attend(q, k):
        scores = q @ k.swapaxes(1, 2)
        usual, other = np.exp(scores - scores.max(-1, keepdims=True)), np.exp(k @ k.swapaxes(1, 2))
        return [each / each.sum(-1, keepdims=True) @ k for each in (usual, other)]

    return Case(attend, (normal(2, 9, 16) / 4, normal(2, 515, 16) / 4))


def quantised(precision):
    def products(x, row):
        return x @ normal(600, 77), row @ normal(190, 110)

    return Case(products, (normal(29, 600), normal(1, 190)), precision)


def rough_attention():
    def attend(x):
        return tl.attention(x, x[:, ::-1], x[..., :59], causal=True)

    return Case(attend, (normal(1, 263, 66),), "high")


def orders():
    def each(x):
        return np.sort(x), np.argsort(x > 0, kind="stable"), np.cumsum(x, 0), x.T + 1

    return Case(each, (normal(35, 70),))


def functions():
    """Vector code, calls of the C library, and float16."""

    def each(x):
        half = x.astype(np.float16)
        return np.exp(x), np.sin(x), np.floor(x), np.hypot(x, 2), np.arcsinh(x), x % 0.3, half + 1

    return Case(each, (normal(21),))


def tree():
    model = parse("g (float[n, 2] x) => (y) { y = ai.onnx.ml.TreeEnsembleRegressor(x) }")
    attributes = {
        "n_targets": 1,
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_featureids": [1, 0, 0],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_values": [0.0, 0.0, 0.0],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        "target_treeids": [0, 0],
        "target_nodeids": [1, 2],
        "target_ids": [0, 0],
        "target_weights": [3.0, 5.0],
    }
    model.graph.node[0].attribute.extend(onnx.helper.make_attribute(*a) for a in attributes.items())
    return Case(model, (normal(21, 2),))


CASES = {
    "floats": floats_by_weights(),
    "integers": integers_by_weights(),
    "4 bits by floats": blocks(4, accuracy=0),
    "4 bits by bytes": blocks(4, accuracy=4),
    "8 bits by bytes": blocks(8, accuracy=4),
    "convolutions": convolutions(),
    "attention": attention(),
    "high precision": quantised("high"),
    "medium precision": quantised("medium"),
    "low precision": quantised("low"),
    "convolutions at high precision": convolutions()._replace(precision="high"),
    "attention at high precision": rough_attention(),
    "orders": orders(),
    "functions": functions(),
    "tree": tree(),
}


@functools.cache
def reference_of(name):
    """The scheduled program of a case, and what NumPy makes of it."""
    with tl.Device("reference") as device:
        module = CASES[name].compile(device)
        return module.loaded.compiled.artifacts.scheduled, module(*CASES[name].inputs)


def assert_agrees(name, device):
    results, expected = CASES[name].compile(device)(*CASES[name].inputs), reference_of(name)[1]
    if isinstance(expected, np.ndarray):
        results, expected = [results], [expected]
    for result, wanted in zip(results, expected, strict=True):
        tolerance = (
            BOUNDS[CASES[name].precision] * abs(wanted).max() if wanted.dtype.kind == "f" else 0
        )
        np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance)
