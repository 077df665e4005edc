"""Which convolutions go by Winograd's rule."""

import numpy as np

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim, Shape
from ....scheduler.ir.program import Op
from ....scheduler.ir.windows import windows_of
from ..packing import WINOGRAD_CHANNEL_STEP

MIN_CHANNELS = 32
MIN_FEATURES = 24
"""With fewer coming in or going out, the transforms cost more than they save."""
MIN_SIDE = 4


def suits_winograd(conv: Op) -> bool:
    windows = windows_of(conv)
    channels, features = (dims.evaluate(size, {}) for size in conv.operands[1].shape[-2:])
    if conv.result.dtype != np.float32 or conv.attrs["groups"] != 1:
        return False
    if [(axis.length, axis.step, axis.dilation) for axis in windows] != [(3, 1, 1)] * 2:
        return False
    if any(isinstance(axis.windows, int) and axis.windows < MIN_SIDE for axis in windows):
        return False
    is_wide = channels >= MIN_CHANNELS and features >= MIN_FEATURES
    return is_wide and channels % WINOGRAD_CHANNEL_STEP == 0


def tiles_of(result: Shape) -> tuple[Dim, ...]:
    """How many squares of 2x2 results there are along each axis but the last."""
    batch, height, width, _ = result
    return batch, dims.ceildiv(height, 2), dims.ceildiv(width, 2)
