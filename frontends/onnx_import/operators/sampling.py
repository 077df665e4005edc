"""Making coordinates, reading an image at them, and adding blocks into one."""

import functools
import itertools
from typing import Any

import numpy as np

from ....scheduler.ir import dims
from ...capture.builder import require
from ...capture.tracer import as_dim, as_size, lift
from ...numpy_api.arranging import full
from ..node import Node, NoLowering, along, count_up, operator, widened
from ..sizes import checked_sizes
from ..windows import channels_first, channels_last
from .resize import cubic_weight

_RADII = {"nearest": 0, "linear": 1, "bilinear": 1, "cubic": 2, "bicubic": 2}


def _reflected(position: Any, low: Any, high: Any) -> Any:
    span = high - low
    folded = span - abs(abs(position - low) % (2 * span) - span)
    return np.where(span > 0, low + folded, low)


def _taps(node: Node, coordinate: Any, size: Any) -> list[tuple[Any, Any]]:
    """The positions along one axis that a coordinate from -1 to 1 reads, and their weights."""
    radius, padding = _RADII[node["mode"]], node["padding_mode"]
    last = np.zeros_like(coordinate, shape=()) + (size - 1)
    margin = 0 if node["align_corners"] else 0.5
    position = (coordinate + 1) / 2 * (last + 2 * margin) - margin

    def padded(at: Any) -> Any:
        if padding == "zeros":
            return at
        inside = {"border": at, "reflection": _reflected(at, -margin, last + margin)}[padding]
        return np.clip(inside, 0, last)

    if radius < 2:
        position = padded(position)
    places = [np.floor(position) + offset for offset in range(1 - radius, 1 + radius)]
    if radius == 0:
        taps = [(np.rint(position), np.ones_like(position))]
    elif radius == 1:
        taps = [(at, 1 - abs(at - position)) for at in places]
    else:
        taps = [(padded(at), cubic_weight(abs(at - position), -0.75)) for at in places]
    return [
        (np.clip(at.astype(np.int64), 0, size - 1), np.where((at >= 0) & (at <= last), weight, 0))
        for at, weight in taps
    ]


@operator("GridSample")
def grid_sample(node: Node, x: Any, grid: Any) -> Any:
    if x.ndim > 5 or (x.dtype.kind != "f" and node["mode"] != "nearest"):
        raise NoLowering("it has more than three axes to sample, or blends integers")
    image, batch = channels_last(x), along(count_up(x.shape[0]), 0, grid.ndim - 1)
    coordinates = np.moveaxis(grid, -1, 0)[::-1]
    axes = [_taps(node, *pair) for pair in zip(coordinates, x.shape[2:], strict=True)]
    total: Any = 0
    for corner in itertools.product(*axes):
        places, weights = zip(*corner, strict=True)
        weight, found = functools.reduce(np.multiply, weights)[..., None], image[(batch, *places)]
        total = total + np.where(weight == 0, 0, found * weight.astype(image.dtype))
    return channels_first(total).astype(x.dtype)


@operator("AffineGrid")
def affine_grid(node: Node, theta: Any, size: Any) -> Any:
    """An axis of one element lies at 0, as in PyTorch. Coordinates start with the last axis."""
    extents = checked_sizes(size)[2:]
    rank = len(extents)
    matrices = widened(theta).reshape(theta.shape[0], *[1] * rank, rank, rank + 1)
    grid = matrices[..., rank]
    for at, extent in enumerate(extents):
        span = np.maximum(lift(extent) - node["align_corners"], 1)
        centres = ((2 * count_up(extent) + 1 - extent) / span).astype(matrices.dtype)
        grid = grid + along(centres, 1 + at, grid.ndim) * matrices[..., rank - 1 - at]
    return grid.astype(theta.dtype)


@operator("Col2Im")
def columns_to_image(node: Node, x: Any, image_shape: Any, block_shape: Any) -> Any:
    sizes, lengths = ([*map(as_dim, checked_sizes(each))] for each in (image_shape, block_shape))
    rank = len(sizes)
    steps, dilations = (node.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = node.get("pads") or [0] * (2 * rank)
    if min(*steps, *dilations) < 1 or min(pads) < 0:
        raise ValueError("its strides and dilations must be positive, and its pads not negative")
    places: Any = 0
    inside: Any = True
    for axis, (size, length) in enumerate(zip(sizes, lengths, strict=True)):
        room = size + pads[axis] + pads[rank + axis] - dilations[axis] * (length - 1)
        require(dims.minimum(room, length) - 1, ">=", "a block does not fit in the image")
        taps = along(count_up(as_size(length)) * dilations[axis], axis, 2 * rank)
        windows = count_up(as_size(dims.ceildiv(room, steps[axis]))) * steps[axis] - pads[axis]
        position = taps + along(windows, rank + axis, 2 * rank)
        places = places * as_size(size) + position
        inside = inside & (position >= 0) & (position < as_size(size))
    # What lies in the padding goes to one more element, which is then dropped.
    area, block = as_size(dims.product(sizes)), as_size(dims.product(lengths))
    places = np.where(inside, places, area).reshape(block, -1)
    columns = widened(x).reshape(x.shape[0], x.shape[1] // block, block, x.shape[2])
    terms = np.moveaxis(columns, 1, -1)
    sums: Any = full((x.shape[0], area + 1, terms.shape[-1]), 0, terms.dtype)
    index: Any = slice(None), places
    np.add.at(sums, index, terms)
    image = sums[:, :area].reshape(x.shape[0], *map(as_size, sizes), terms.shape[-1])
    return channels_first(image).astype(x.dtype)
