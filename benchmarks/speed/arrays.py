"""The rows for traced NumPy: a tiny network, and a chain that only memory should limit."""

import asyncio

import numpy as np
import onnx
from onnx import helper, numpy_helper

import timelane as tl

from .contest import OURS, Result, close_to, closed_loop, hold
from .peers import WORK, Batching, direct_peers, iree_peer, onnxruntime_peers

ROWS = Batching(
    length=lambda feed: 1,
    merge=lambda feeds: {"x": np.concatenate([feed["x"] for feed in feeds])},
    split=lambda feeds, outputs: [[row] for row in outputs[0][:, None]],
    sizes=(32, 64),
)


def write_network():
    generator = np.random.default_rng(0)
    shapes = {"w1": (64, 128), "b1": (128,), "w2": (128, 10), "b2": (10,)}
    weights = [
        numpy_helper.from_array(generator.standard_normal(shape, "float32") / 8, name)
        for name, shape in shapes.items()
    ]
    nodes = [
        helper.make_node("Gemm", ["x", "w1", "b1"], ["a"]),
        helper.make_node("Relu", ["a"], ["hidden"]),
        helper.make_node("Gemm", ["hidden", "w2", "b2"], ["scores"]),
        helper.make_node("Softmax", ["scores"], ["y"]),
    ]
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", width])
        for name, width in (("x", 64), ("y", 10))
    )
    graph = helper.make_graph(nodes, "mlp", [x], [y], weights)
    WORK.mkdir(parents=True, exist_ok=True)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, WORK / "mlp.onnx")
    return WORK / "mlp.onnx"


async def tiny(rounds):
    path = write_network()
    serves = (
        {OURS: tl.compile(path).invoke} | onnxruntime_peers(path, ROWS) | iree_peer(path, "mlp")
    )
    direct = {OURS: serves[OURS]} | direct_peers(path)
    for who, callers, count, chosen in (
        ("64 callers", 64, 12_800, serves),
        ("one caller", 1, 3_000, serves),
        ("one caller, the peer called directly", 1, 12_800, direct),
    ):
        rows = np.random.default_rng(1).standard_normal((count, 1, 64), "float32")
        requests = [{"x": row} for row in rows]
        result = Result(f"64-128-10 MLP, one row, {who}", 1.0, "calls", count, {})
        contenders = {name: closed_loop(s, requests, callers) for name, s in chosen.items()}
        yield await hold(result, contenders, lambda a, b: close_to(1e-5)(a, b[0]), 2 * rounds)


def ten_steps(x, y):
    mixed = (x * 1.5 + y) * (x - y * 0.25)
    return np.sum(np.minimum(np.sqrt(np.abs(mixed) + 1.0), 3.0))


async def chain(rounds):
    pair = tuple(np.random.default_rng(0).standard_normal((2, 16_000_000), "float32"))
    module = tl.compile(ten_steps, *[tl.Spec(("n",), "float32")] * 2)
    serves = {
        OURS: lambda pair: module.invoke(*pair),
        "NumPy in to_thread": lambda pair: asyncio.to_thread(ten_steps, *pair),
    }
    result = Result("Ten elementwise ops and a sum, 16M floats", 5, "calls", 5, {})
    result.traffic = result.items * sum(array.nbytes for array in pair)
    contenders = {name: closed_loop(s, [pair] * result.items, 1) for name, s in serves.items()}
    yield await hold(
        result, contenders, lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), rounds
    )
