"""Pools."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....scheduler.ir.elementwise import identity
from ...capture.builder import require
from ...capture.tracer import as_dim
from ...onnx_import.node import Node, along, count_up
from ...onnx_import.operators.pooling import average_pool, window_sums
from ...onnx_import.operators.reductions import highest
from .table import aten, size_of


def _windows(x: Any, axis: int, count: Any, filling: Any) -> tuple[Any, Any]:
    """`x` with `axis` made into `count` windows and the places in each, and their lengths.

    They differ in length and may overlap, so the shorter ones end in `filling`.
    """
    size, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]
    require(as_dim(size * count) - 1, ">=", "an adaptive pool cannot take or give an empty axis")
    is_fixed = isinstance(size, int) and isinstance(count, int)
    if as_dim(count) == 1 or (is_fixed and count and size % count == 0):
        return x.reshape(*before, count, size // count, *after), size // count
    numbers = count_up(count)
    starts, ends = numbers * size // count, ((numbers + 1) * size + count - 1) // count
    places = starts[:, None] + count_up((size + count - 1) // count + 1)
    inside = (places < ends[:, None]).reshape(*places.shape, *[1] * len(after))
    taken = np.take(x, np.minimum(places, size - 1), axis)
    return np.where(inside, taken, filling), along(ends - starts, axis, x.ndim)


def _pooled_axes(x: Any, sizes: Sequence[Any]) -> list[tuple[int, Any]]:
    """Each with its new size, from the last to the first."""
    return list(enumerate(map(size_of, sizes), x.ndim - len(sizes)))[::-1]


@aten("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
@aten("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_average(x: Any, output_size: Sequence[Any]) -> Any:
    axes = _pooled_axes(x, output_size)
    if all(as_dim(count) == 1 for _, count in axes):
        return np.mean(x, tuple(axis for axis, _ in axes), keepdims=True)
    for axis, count in axes:
        windows, lengths = _windows(x, axis, count, 0)
        x = (np.sum(windows, axis + 1) / lengths).astype(x.dtype)
    return x


@aten("adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d", outputs=2)
def adaptive_maximum(x: Any, output_size: Sequence[Any]) -> Any:
    """With the place of each among the pooled axes. The first of equals wins."""
    area = x.shape[-len(output_size) :]
    places = np.broadcast_to(count_up(math.prod(area)).reshape(area), x.shape)
    nowhere = identity("minimum", places.dtype)
    for axis, count in _pooled_axes(x, output_size):
        windows, _ = _windows(x, axis, count, identity("maximum", x.dtype))
        best = highest(windows, axis + 1, keepdims=True)
        candidates, _ = _windows(places, axis, count, nowhere)
        hits = np.where((windows == best) | (windows != windows), candidates, nowhere)
        x, places = np.squeeze(best, axis + 1), np.min(hits, axis + 1, initial=nowhere)
    return x, places


def _average_pool(rank: int) -> Any:
    def per_axis(given: Any) -> list[Any]:
        sizes = list(given) if isinstance(given, Sequence) else [given]
        return sizes * (rank // len(sizes))

    def pool(
        node: Node,
        x: Any,
        kernel_size: Any,
        stride: Any = (),
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Any:
        node = node.with_attributes(
            auto_pad="NOTSET",
            kernel_shape=per_axis(kernel_size),
            strides=per_axis(stride or kernel_size),
            pads=per_axis(padding) * 2,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
        )
        batch = x if x.ndim == rank + 2 else x[None]
        if divisor_override is None:
            result = average_pool(node, batch)
        else:
            result = (window_sums(node, batch) / divisor_override).astype(x.dtype)
        return result if batch is x else result[0]

    return pool


aten("avg_pool2d", takes_node=True)(_average_pool(2))
aten("avg_pool3d", takes_node=True)(_average_pool(3))
