"""Normalisations."""

from typing import Any

import numpy as np

from ...numpy_api.registry import axis_of
from ..node import Node, NoLowering, along, operator
from ..windows import Sliding, channels_first, channels_last, windows
from .pooling import MAX_WINDOW


def standardized(x: Any, axes: Any, epsilon: float) -> tuple[Any, Any, Any]:
    """The result, the mean, and the reciprocal of the standard deviation."""
    mean = np.mean(x, tuple(axes), keepdims=True)
    centred = x - mean
    factor = 1 / np.sqrt(np.mean(centred * centred, tuple(axes), keepdims=True) + epsilon)
    return centred * factor, mean, factor


def _per_channel(x: Any, scale: Any, bias: Any) -> Any:
    return x * along(scale, 1, x.ndim) + along(bias, 1, x.ndim)


@operator("BatchNormalization")
def batch_normalization(node: Node, x: Any, scale: Any, bias: Any, mean: Any, variance: Any) -> Any:
    if node.opset < 14 and node.outputs > 1:
        raise NoLowering("this form of it was withdrawn from the standard")
    if not node.get("spatial", 1):  # Each element of an example has statistics of its own.
        return (x - mean) * (scale / np.sqrt(variance + node["epsilon"])) + bias
    wide = x if x.ndim > 1 else x[:, None]
    running = []
    if node.get("training_mode"):
        axes, kept = (0, *range(2, wide.ndim)), node["momentum"]
        pairs = (mean, np.mean(wide, axes)), (variance, np.var(wide, axes))
        running = [(old * kept + new * (1 - kept)).astype(old.dtype) for old, new in pairs]
        mean, variance = (new for _, new in pairs)
    # With constant statistics this leaves one multiply and one add, in the kernel before it.
    factor = scale / np.sqrt(variance + node["epsilon"])
    result = _per_channel(wide, factor, bias - mean * factor)
    return [result.astype(x.dtype).reshape(x.shape), *running]


@operator("InstanceNormalization")
def instance_normalization(node: Node, x: Any, scale: Any, bias: Any) -> Any:
    result, _, _ = standardized(x, range(2, x.ndim), node["epsilon"])
    return _per_channel(result, scale, bias).astype(x.dtype)


@operator("GroupNormalization")
def group_normalization(node: Node, x: Any, scale: Any, bias: Any) -> Any:
    groups = node["num_groups"]
    grouped = x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    result, _, _ = standardized(grouped, range(2, grouped.ndim), node["epsilon"])
    # Before opset 21 there is one scale for each group, and after it one for each channel.
    result = result if node.opset < 21 else result.reshape(x.shape)
    return _per_channel(result, scale, bias).astype(x.dtype).reshape(x.shape)


@operator("LayerNormalization")
def layer_normalization(node: Node, x: Any, scale: Any, bias: Any = None) -> Any:
    axes = range(axis_of(node["axis"], x.ndim), x.ndim)
    result, *statistics = standardized(x, axes, node["epsilon"])
    result = result * scale if bias is None else result * scale + bias
    return [result.astype(x.dtype), *(each.astype(np.float32) for each in statistics)]


@operator("LpNormalization")
def lp_normalization(node: Node, x: Any) -> Any:
    norm = np.linalg.norm(x, node["p"], node["axis"], keepdims=True)
    return np.where(norm == 0, 0, x / norm).astype(x.dtype)


@operator("LRN")
def local_response_normalization(node: Node, x: Any) -> Any:
    size, inner = node["size"], channels_last(x)
    if not 1 <= size <= MAX_WINDOW:
        raise ValueError(f"its size must be from 1 to {MAX_WINDOW}")
    across = Sliding(x.value.shape[1], size, before=(size - 1) // 2, after=size // 2)
    squares = (inner * inner).reshape(-1, inner.shape[-1], 1)
    sums = np.sum(windows(squares, [across]).transpose(0, 2, 3, 1), (1, 2)).reshape(inner.shape)
    level = node["bias"] + node["alpha"] / size * sums
    return channels_first(inner * np.exp(-node["beta"] * np.log(level))).astype(x.dtype)
