"""Convolution as a matmul over windows.

It is computed with channels last, where the rows of a window are runs of memory that the matmul
reads in place. The transposes that this puts between one layer and the next cancel.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..capture.shaping import conform
from ..capture.tracer import Tracer
from .windows import Sliding, channels_first, channels_last, windows

MAX_SEPARATE_GROUPS = 8
"""Up to this many groups each get a matmul with a packed weight. More share a batched one."""


def convolve(x: Any, weight: Any, axes: Sequence[Sliding], groups: int) -> Any:
    """`x` is (batch, channels, *sizes), and `weight` (features, channels / groups, *lengths)."""
    features, depth, *lengths = weight.shape
    if groups < 1 or not isinstance(features * depth, int) or features % groups:
        raise ValueError(f"a weight of shape {weight.shape} cannot be cut into {groups} groups")
    expected = (x.value.shape[0], depth * groups, *x.value.shape[2:])
    patches = windows(channels_last(Tracer(conform(x.value, expected, "the input"))), axes)
    places, width = patches.shape[: 1 + len(axes)], features // groups
    summed = math.prod(lengths) * depth
    # (groups, *lengths, depth, width)
    filters = np.moveaxis(weight.reshape(groups, width, depth, *lengths), (2, 1), (-2, -1))

    if groups > 1 and depth == 1:
        taps = np.moveaxis(filters[..., 0, :], 0, -2)
        products = patches * taps[..., 0] if width == 1 else patches[..., None] * taps
        result = np.sum(products, tuple(range(len(places), patches.ndim - 1)), x.dtype)
    elif groups <= MAX_SEPARATE_GROUPS:
        parts = [
            patches[..., group * depth : (group + 1) * depth].reshape(*places, summed)
            @ filters[group].reshape(summed, width)
            for group in range(groups)
        ]
        result = np.concatenate(parts, -1)
    else:
        grouped = np.moveaxis(patches.reshape(*patches.shape[:-1], groups, depth), -2, 0)
        rows = grouped.reshape(groups, math.prod(places), summed)
        result = (rows @ filters.reshape(groups, summed, width)).transpose(1, 0, 2)
    return channels_first(result.reshape(*places, features))


def convolve_transposed(
    x: Any, weight: Any, steps: Sequence[int], dilations: Sequence[int], groups: int
) -> Any:
    """All that the windows touch, followed by some zeros.

    `weight` is (channels, features / groups, *lengths). Each position within a step has taps of its
    own, so it is a feature of one plain convolution, and no zeros are put between the inputs.
    """
    (channels, width), rank = weight.shape[:2], len(steps)
    for step, dilation in zip(steps, dilations, strict=True):
        taps = np.moveaxis(weight, 2, -1)
        outer, length = taps.shape[:-1], taps.shape[-1]
        unpadded = [(0, 0)] * len(outer)
        reach = (length - 1) * dilation + 1
        spread = np.pad(taps[..., None], [*unpadded, (0, 0), (0, dilation - 1)])
        taps = spread.reshape(*outer, length * dilation)[..., :reach]
        taps = np.pad(taps, [*unpadded, (0, -reach % step)])
        weight = taps.reshape(*outer, -(-reach // step), step)[..., ::-1, :]
    # From (channels, width, length, step, length, step, ...) to the weight of a convolution.
    weight = weight.reshape(groups, channels // groups, *weight.shape[1:])
    weight = weight.transpose(0, 2, *range(4, weight.ndim, 2), 1, *range(3, weight.ndim, 2))
    weight = weight.reshape(groups * width * math.prod(steps), *weight.shape[2 + rank :])
    axes = [
        Sliding(size, length, before=length - 1, after=length - 1)
        for size, length in zip(x.value.shape[2:], weight.shape[2:], strict=True)
    ]
    phases = channels_last(convolve(x, weight, axes, groups))
    batch, *counts, _ = phases.shape
    phases = phases.reshape(batch, *counts, groups * width, *steps)
    paired = (at for axis in range(1, rank + 1) for at in (axis, axis + rank + 1))
    sizes = (count * step for count, step in zip(counts, steps, strict=True))
    return channels_first(
        phases.transpose(0, *paired, rank + 1).reshape(batch, *sizes, groups * width)
    )
