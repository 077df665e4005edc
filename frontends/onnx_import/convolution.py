"""Convolutions. They are computed with channels last, and the transposes that this puts between
one layer and the next cancel.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..capture.shaping import cast, conform
from ..capture.tracer import Tracer, lift
from .windows import Sliding, channels_first, channels_last, slide


def convolve(x: Any, weight: Any, axes: Sequence[Sliding], groups: int) -> Any:
    """`x` is (batch, channels, *sizes), and `weight` (features, channels / groups, *lengths)."""
    features, depth = weight.shape[:2]
    if groups < 1 or not isinstance(features * depth, int) or features % groups:
        raise ValueError(f"a weight of shape {weight.shape} cannot be cut into {groups} groups")
    expected = (x.value.shape[0], depth * groups, *x.value.shape[2:])
    inner = channels_last(Tracer(conform(x.value, expected, "the input")))
    filters = lift(np.moveaxis(weight, (1, 0), (-2, -1)))
    dtype = np.result_type(x.dtype, weight.dtype)
    if dtype.itemsize < 4:
        dtype = np.dtype(np.float32 if dtype.kind == "f" else np.int32)
    operands = [cast(each.value, dtype) for each in (inner, filters)]
    return channels_first(slide("conv", operands, axes, features, groups=groups))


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
    weight = weight.transpose(0, *range(4, weight.ndim, 2), 2, 1, *range(3, weight.ndim, 2))
    weight = weight.reshape(groups * width * math.prod(steps), *weight.shape[2 + rank :])
    axes = [
        Sliding(size, length, before=length - 1, after=length - 1)
        for size, length in zip(x.value.shape[2:], weight.shape[2:], strict=True)
    ]
    phases = channels_last(convolve(x, weight, axes, groups))
    batch, *counts, _ = phases.shape
    phases = phases.reshape(batch, *counts, groups, *steps, width)
    paired = (at for axis in range(1, rank + 1) for at in (axis, axis + rank + 1))
    sizes = (count * step for count, step in zip(counts, steps, strict=True))
    interleaved = phases.transpose(0, *paired, rank + 1, phases.ndim - 1)
    return channels_first(interleaved.reshape(batch, *sizes, groups * width))
