"""Finds the blocks of a weight that a model dequantises, so that it can keep its few bits."""

import numpy as np

from ...scheduler.ir.encodings import BITS, BLOCKS, packed_fields
from ...scheduler.ir.program import BYTE, Array
from ..numpy_api.quantized import BlockWeight
from .node import weights_of
from .values import Levels


def from_levels(source: Levels, transposed: bool) -> BlockWeight | None:
    """A dequantised matrix, or its transpose, if its scales are constant along runs of a column."""
    if (arrays := weights_of(source.levels, source.scale, source.zero)) is None:
        return None
    levels, scales, zeros = (a if a is None or transposed else a.T for a in arrays)
    (columns, depth), down_columns = levels.shape, source.axis == int(transposed)
    if source.block and down_columns and source.block % BLOCKS[-1] == 0:
        given, block = source.block, next(n for n in BLOCKS if source.block % n == 0)
    elif not source.block and not down_columns:
        given, block = depth, next((n for n in BLOCKS if depth % n == 0), BLOCKS[-1])
    else:
        return None

    def for_each_block(parameter: Array) -> Array:
        matrix = parameter if parameter.ndim == 2 else parameter.reshape(-1, 1)
        whole = np.broadcast_to(matrix, (columns, -(-depth // given)))
        return whole[:, np.arange(0, depth, block) // given]

    # The dtype does not say how many bits are in use, as one of 4 bits is read as int8.
    zeros = np.zeros(1, levels.dtype) if zeros is None else zeros
    low, high = int(min(levels.min(), zeros.min())), int(max(levels.max(), zeros.max()))
    bits = next(n for n in BITS if high - low < 2**n)
    middle = int(zeros.flat[0]) - 2 ** (bits - 1)
    symmetric = np.ptp(zeros) == 0 and middle <= low and high < middle + 2**bits
    origin = BYTE.type((middle if symmetric else low) % 256)
    fields = np.pad(levels.astype(BYTE) - origin, [(0, 0), (0, -depth % block)])
    packed = packed_fields(fields.reshape(columns, -1, block), bits)
    own_zeros = None if symmetric else for_each_block(zeros).astype(BYTE) - origin
    return BlockWeight(depth, bits, packed, for_each_block(scales).astype(np.float32), own_zeros)
