"""Operators that draw random numbers. The numbers are not those of onnxruntime."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...capture.builder import current
from ...numpy_api.arranging import full
from ...numpy_api.random import normal, uniform
from ..node import Node, dtype_of, known, operator, widened
from .reductions import softmax_over


def _drawn(node: Node, draw: Callable[..., Any], shape: Any, dtype: Any) -> Any:
    """The first node that has a seed gives the module its own."""
    if current().seed is None and "seed" in node.attributes:
        current().seed = int(np.float32(node["seed"]).view(np.uint32))
    return draw(shape, np.float64 if dtype == np.float64 else np.float32)


def _result_type(node: Node, like: Any) -> tuple[Any, Any]:
    dtype = dtype_of(node["dtype"]) if node.get("dtype") else like.dtype
    return node["shape"] if like is None else like.shape, dtype


@operator("RandomUniform", "RandomUniformLike")
def random_uniform(node: Node, like: Any = None) -> Any:
    shape, dtype = _result_type(node, like)
    fractions = _drawn(node, uniform, shape, dtype)
    return (fractions * (node["high"] - node["low"]) + node["low"]).astype(dtype)


@operator("RandomNormal", "RandomNormalLike")
def random_normal(node: Node, like: Any = None) -> Any:
    shape, dtype = _result_type(node, like)
    return (_drawn(node, normal, shape, dtype) * node["scale"] + node["mean"]).astype(dtype)


@operator("Bernoulli")
def bernoulli(node: Node, chances: Any) -> Any:
    shape, dtype = _result_type(node, chances)
    return (_drawn(node, uniform, shape, chances.dtype) < widened(chances)).astype(dtype)


@operator("Multinomial")
def multinomial(node: Node, scores: Any) -> Any:
    totals = np.cumsum(softmax_over(scores, 1), 1)
    draws = _drawn(node, uniform, (scores.shape[0], node["sample_size"], 1), scores.dtype)
    passed = totals[:, None, :-1] <= draws * totals[:, None, -1:]
    return np.sum(passed, 2).astype(dtype_of(node["dtype"]))


@operator("Dropout")
def dropout(node: Node, x: Any, ratio: Any = None, training: Any = None) -> Any:
    switches = (known(each) for each in (ratio, training) if each is not None)
    if training is None or not all(each is None or each.any() for each in switches):
        return [x, full(x.shape, True, bool if node.opset >= 10 else x.dtype)]
    share = np.where(training, np.float32(0.5) if ratio is None else ratio, 0).reshape(())
    kept = _drawn(node, uniform, x.shape, x.dtype) >= share
    return [np.where(kept, x / (1 - share), 0).astype(x.dtype), kept]
