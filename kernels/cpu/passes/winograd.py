"""Recognises the 3x3 convolutions among matmuls, which can go by Winograd's rule."""

import numpy as np

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim, Shape
from ....scheduler.ir.indexing import linearize, through_views, variables
from ....scheduler.ir.program import Value

CHANNEL_STEP = 16
MIN_CHANNELS = 32
"""With fewer, coming in or going out, the transforms cost more than they save."""
MIN_SIDE = 4


def suits_winograd(left: Value, right: Value) -> bool:
    """Whether `left` is (..., height, width, 3, 3, channels), of windows one element apart."""
    shape, (depth, columns) = left.shape, right.shape[-2:]
    if left.dtype != np.float32 or len(shape) < 5 or shape[-3:-1] != (3, 3):
        return False
    channels = shape[-1]
    if not isinstance(channels, int) or not isinstance(columns, int) or depth != 9 * channels:
        return False
    if channels % CHANNEL_STEP or min(channels, columns) < MIN_CHANNELS:
        return False
    if any(isinstance(side, int) and side < MIN_SIDE for side in shape[-5:-3]):
        return False
    index = variables("i", shape)
    base, at = through_views(left, index)
    offset = linearize(at, base.shape)
    y, x, down, across, channel = (dims.stride_in(offset, min(dims.symbols(i))) for i in index[-5:])
    return y is not None and x is not None and (y, x, 1) == (down, across, channel)


def tiles_of(result: Shape) -> tuple[Dim, ...]:
    """How many squares of 2x2 results there are along each axis but the last."""
    return (*result[:-3], *(dims.ceildiv(side, 2) for side in result[-3:-1]))
