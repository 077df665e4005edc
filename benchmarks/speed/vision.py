"""The row for a batch of images."""

import numpy as np

import timelane as tl

from .contest import OURS, Result, close_to, closed_loop, hold
from .peers import EXPORTS, iree_peer, onnxruntime_peers

OPERATIONS = 2 * 1.814e9
"""For one 224x224 image, with every convolution done directly."""


async def resnet(rounds):
    path = EXPORTS / "resnet18.onnx"
    serves = {OURS: tl.compile(path).invoke} | onnxruntime_peers(path) | iree_peer(path, "resnet18")
    batch, count = 8, 4
    images = np.random.default_rng(0).standard_normal((count, batch, 3, 224, 224), "float32")
    requests = [{"pixel_values": each} for each in images]
    result = Result(f"ResNet-18, batch {batch}", 1.0, "images", count * batch, {})
    result.operations = result.items * OPERATIONS
    contenders = {name: closed_loop(serve, requests, 1) for name, serve in serves.items()}
    yield await hold(result, contenders, lambda a, b: close_to(1e-4)(a, b[0]), 2 * rounds)
