"""Pools."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....scheduler.ir.elementwise import identity
from ....scheduler.ir.ops import MAX_POOL
from ...capture.tracer import as_size
from ..node import Node, along, count_up, operator, widened
from ..windows import Sliding, channels_first, channels_last, slide, slidings, windows
from .reductions import highest

MAX_WINDOW = 2**24
"""Padding takes no memory, so nothing else bounds the work for one element of a result."""


def _slidings(node: Node, x: Any) -> list[Sliding]:
    if math.prod(node["kernel_shape"]) > MAX_WINDOW:
        raise ValueError(f"a window has at most {MAX_WINDOW} elements")
    return slidings(node, x.value.shape[2:], node["kernel_shape"])


def _patches(x: Any, axes: Sequence[Sliding], filling: Any) -> tuple[Any, tuple[int, ...]]:
    """The windows over `x`, and the axes that lie within one."""
    within = tuple(range(1 + len(axes), 1 + 2 * len(axes)))
    return windows(channels_last(x), axes, filling), within


def _pool(x: Any, axes: Sequence[Sliding], combine: str) -> Any:
    """The sum or the maximum of each window, with channels last."""
    lengths = tuple(each.length for each in axes)
    if math.prod(lengths) > MAX_POOL:
        patches, within = _patches(x, axes, identity(combine, x.dtype))
        return np.sum(patches, within) if combine == "add" else highest(patches, within)
    source = channels_last(x).value
    return slide("pool", [source], axes, source.shape[-1], lengths=lengths, combine=combine)


def _starts(each: Sliding) -> Any:
    return count_up(as_size(each.count)) * each.step - as_size(each.before)


@operator("MaxPool")
def max_pool(node: Node, x: Any) -> Any:
    axes = _slidings(node, x)
    if node.outputs == 1:
        return channels_first(_pool(x, axes, "maximum"))
    patches, within = _patches(x, axes, identity("maximum", x.dtype))
    best = highest(patches, within, keepdims=True)
    order = count_up(x.size).reshape(x.shape)
    places, _ = _patches(order, axes, x.size)
    hit = (patches == best) | (patches != patches)
    indices = channels_first(np.min(np.where(hit, places, x.size), within))
    if node.get("storage_order"):
        indices = _column_major(indices, x.shape[2:])
    return [channels_first(np.squeeze(best, within)), indices]


def _column_major(indices: Any, sizes: Sequence[Any]) -> Any:
    offset = 0
    for size in reversed(sizes):
        indices, position = divmod(indices, size)
        offset = offset * size + position
    return indices * math.prod(sizes) + offset


def _members(each: Sliding, with_padding: bool) -> Any:
    """How many elements each window counts along one axis."""
    low, high = (-each.before, each.size + each.after) if with_padding else (0, each.size)
    first, last = (-((_starts(each) - as_size(end)) // each.dilation) for end in (low, high))
    return np.minimum(last, each.length) - np.maximum(first, 0)


def window_sums(node: Node, x: Any) -> Any:
    return channels_first(_pool(x, _slidings(node, x), "add"))


@operator("AveragePool")
def average_pool(node: Node, x: Any) -> Any:
    axes = _slidings(node, x)
    sums = _pool(widened(x), axes, "add")
    padded = bool(node.get("count_include_pad"))
    counts = [
        each.length
        if not each.rounds_up and (padded or each.before == each.after == 0)
        else along(_members(each, padded).astype(sums.dtype), axis, x.ndim)
        for axis, each in enumerate(axes, 1)
    ]
    divisor = functools.reduce(lambda a, b: a * b, counts)
    return channels_first(sums / divisor).astype(x.dtype)


@operator("LpPool")
def lp_pool(node: Node, x: Any) -> Any:
    return (window_sums(node, abs(widened(x)) ** node["p"]) ** (1 / node["p"])).astype(x.dtype)


def _over_space(reduce: Any, x: Any) -> Any:
    inner = channels_last(widened(x))
    return channels_first(reduce(inner, tuple(range(1, x.ndim - 1)), keepdims=True))


@operator("GlobalAveragePool")
def global_average_pool(node: Node, x: Any) -> Any:
    return _over_space(np.mean, x).astype(x.dtype)


@operator("GlobalMaxPool")
def global_max_pool(node: Node, x: Any) -> Any:
    return _over_space(highest, x).astype(x.dtype)


@operator("GlobalLpPool")
def global_lp_pool(node: Node, x: Any) -> Any:
    return (_over_space(np.sum, abs(widened(x)) ** node["p"]) ** (1 / node["p"])).astype(x.dtype)
