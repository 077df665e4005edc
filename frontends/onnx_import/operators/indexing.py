"""Operators that read or write elements by position."""

import math
from typing import Any

import numpy as np

from ....scheduler.ir import dims
from ...capture.builder import require
from ...capture.shaping import conform, piece
from ...capture.tracer import Tracer, as_dim, as_size
from ...numpy_api.arranging import full
from ...numpy_api.registry import axes_of, axis_of
from ...numpy_api.searching import distinct
from ..node import Node, along, count_up, known, operator
from ..quantized import take_dequantized
from ..sizes import checked_sizes, named
from ..values import Dequantized

_COMBINERS: dict[str, np.ufunc] = {
    "add": np.add,
    "mean": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


@operator("Slice")
def slice_(
    node: Node, x: Any, starts: Any = None, ends: Any = None, axes: Any = None, steps: Any = None
) -> Any:
    if axes is not None and known(axes) is None:
        return _slice_by_any_axes(x, starts, ends, axes, steps)
    chosen = node.integers("axes", axes)
    if starts is not None and not isinstance(starts.size + ends.size, int):
        if chosen is None:
            return _slice_by_any_axes(x, starts, ends, count_up(starts.size), steps)
        starts, ends = starts.reshape(len(chosen)), ends.reshape(len(chosen))
    if steps is not None and known(steps) is None:
        for number, axis in enumerate(axes_of(chosen or range(len(starts)), x.ndim)):
            x = _slice_by_any_step(x, axis, starts[number], ends[number], steps[number])
        return x
    firsts, lasts = node.sizes("starts", starts), node.sizes("ends", ends)
    strides = node.integers("steps", steps) or [1] * len(firsts)
    key = [slice(None)] * x.ndim
    for axis, first, last, step in zip(
        axes_of(chosen or range(len(firsts)), x.ndim), firsts, lasts, strides, strict=True
    ):
        if step < 0 and not dims.nonnegative(first):  # ONNX clamps to 0 where Python gives nothing.
            first = dims.maximum(first, -dims.maximum(x.value.shape[axis], 1))
        key[axis] = slice(as_size(first), as_size(last), step)
    return x[tuple(key)]


def _slice_by_any_axes(x: Any, starts: Any, ends: Any, axes: Any, steps: Any) -> Any:
    bounds: Any = full((3, x.ndim), np.array([[0], [2**62], [1]]))
    for row, given in enumerate((starts, ends, steps)):
        if given is not None:
            bounds[row, axes] = given
    for axis in range(x.ndim):
        x = _slice_by_any_step(x, axis, *bounds[:, axis])
    return x


def _slice_by_any_step(x: Any, axis: int, *bounds: Any) -> Any:
    size = x.shape[axis]
    start, end, step = (each.astype(np.int64) for each in bounds)
    start, end = (np.where(each < 0, each + size, each) for each in (start, end))
    backward = (step < 0).astype(np.int64)
    start, end = np.clip(start, 0, size - backward), np.clip(end, -backward, size - backward)
    count = np.where(step == 0, -1, np.maximum(-((start - end) // step), 0))
    length = as_size(named(as_dim(count), "a step cannot be 0"))
    return np.take(x, start + count_up(length) * step, axis)


@operator("Gather")
def gather(node: Node, x: Any, indices: Any) -> Any:
    if isinstance(x, Dequantized) and x.dtype == np.float32:
        return take_dequantized(x.source, indices, axis_of(node["axis"], x.ndim))
    if not indices.ndim and (index := known(indices)) is not None:
        size = x.shape[node["axis"]]
        # A view costs nothing, but only a gather can put off a bad index until it is reached.
        if not isinstance(size, int) or -size <= index < size:
            return np.take(x, int(index), node["axis"])
    return np.take(x, indices, node["axis"])


def element_key(indices: Any, axis: int) -> tuple[Any, ...]:
    at, rank = axis_of(axis, indices.ndim), indices.ndim
    return tuple(
        indices if other == at else along(count_up(size), other, rank)
        for other, size in enumerate(indices.shape)
    )


@operator("GatherElements")
def gather_elements(node: Node, x: Any, indices: Any) -> Any:
    at = axis_of(node["axis"], x.ndim)
    for axis, (have, want) in enumerate(zip(x.value.shape, indices.value.shape, strict=True)):
        if axis != at and have != want:
            require(have - want, ">=", f"the indices are longer than the data along axis {axis}")
            x = Tracer(piece(x.value, axis, 0, want))
    return np.take_along_axis(x, indices, at)


def _tuple_key(indices: Any) -> tuple[Any, ...]:
    return tuple(np.moveaxis(indices, -1, 0))


@operator("GatherND")
def gather_nd(node: Node, x: Any, indices: Any) -> Any:
    shared = indices.shape[: node.get("batch_dims", 0)]
    batch = (along(count_up(size), axis, indices.ndim - 1) for axis, size in enumerate(shared))
    return x[(*batch, *_tuple_key(indices))]


def _scatter(x: Any, key: tuple[Any, ...], updates: Any, reduction: str) -> Any:
    result: Any = Tracer(x.value)
    if reduction == "none":
        result[key] = updates
        return result
    _COMBINERS[reduction].at(result, key, updates)
    if reduction != "mean":
        return result
    counts = _scatter(full(x.shape, 1, np.int64), key, 1, "add")
    return (result / counts if x.dtype.kind == "f" else result // counts).astype(x.dtype)


@operator("Scatter", "ScatterElements")
def scatter_elements(node: Node, x: Any, indices: Any, updates: Any) -> Any:
    require(x.ndim - indices.ndim, "==", "the indices need as many axes as the data")
    updates = Tracer(conform(updates.value, indices.value.shape, "the updates"))
    return _scatter(x, element_key(indices, node["axis"]), updates, node.get("reduction", "none"))


@operator("ScatterND")
def scatter_nd(node: Node, x: Any, indices: Any, updates: Any) -> Any:
    reduction = node.get("reduction", "none")
    if indices.shape[-1] == 0:  # Each empty tuple names the whole tensor.
        return _scatter(x[None], (full(indices.shape[:-1], 0),), updates, reduction)[0]
    return _scatter(x, _tuple_key(indices), updates, reduction)


@operator("TensorScatter")
def tensor_scatter(node: Node, cache: Any, update: Any, starts: Any = None) -> Any:
    axis = axis_of(node["axis"], cache.ndim)
    positions = count_up(update.shape[axis]) + (0 if starts is None else starts[:, None])
    if node["mode"] == "circular":
        positions = positions % cache.shape[axis]
    key = (count_up(cache.shape[0])[:, None], *[slice(None)] * (axis - 1), positions)
    return _scatter(cache, key, np.moveaxis(update, axis, 1), "none")


@operator("OneHot")
def one_hot(node: Node, indices: Any, depth: Any, values: Any) -> Any:
    (count,) = checked_sizes(depth.astype(np.int64))
    chosen = np.expand_dims(indices.astype(np.int64), node["axis"])
    chosen = np.where(chosen < 0, chosen + count, chosen)
    hot = chosen == along(count_up(count), node["axis"], chosen.ndim)
    return np.where(hot, values[1], values[0])


@operator("NonZero")
def non_zero(node: Node, x: Any) -> Any:
    return np.stack(np.nonzero(x)) if x.ndim else np.stack(np.nonzero(x[None]))[:0]


@operator("Compress")
def compress(node: Node, x: Any, condition: Any) -> Any:
    return np.take(x, np.flatnonzero(condition), node.get("axis"))


@operator("ReverseSequence")
def reverse_sequence(node: Node, x: Any, lengths: Any) -> Any:
    axis = node["time_axis"]
    if {axis, node["batch_axis"]} != {0, 1}:
        raise ValueError("its axes must be 0 and 1")
    times = along(count_up(x.shape[axis]), axis, x.ndim)
    ends = along(lengths, node["batch_axis"], x.ndim)
    return np.take_along_axis(x, np.where(times < ends, ends - 1 - times, times), axis)


@operator("Unique")
def unique(node: Node, x: Any) -> Any:
    axis = node.get("axis")
    x = x.reshape(-1) if axis is None else x
    first, inverse, counts = distinct(np.moveaxis(x, axis or 0, 0))
    if not node["sorted"]:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return [np.take(x, first, axis or 0), first, inverse, counts]


@operator("MaxUnpool")
def max_unpool(node: Node, x: Any, indices: Any, shape: Any = None) -> Any:
    rank = x.ndim - 2
    steps, pads = node.get("strides", [1] * rank), node.get("pads", [0] * 2 * rank)
    sizes = [
        (size - 1) * step + length - sum(pads[at::rank])
        for at, (size, step, length) in enumerate(
            zip(x.shape[2:], steps, node["kernel_shape"], strict=True)
        )
    ]
    sizes = [*x.shape[:2], *sizes] if shape is None else checked_sizes(shape)
    return _scatter(full(math.prod(sizes), 0, x.dtype), (indices,), x, "none").reshape(sizes)
