"""Products by a quantised weight that keeps its few bits, where the other operand is float."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...scheduler.ir.encodings import BITS, BLOCKS, packed_fields, row_block
from ...scheduler.ir.program import BYTE, Array
from ..capture.builder import emit
from ..capture.shaping import conform, constant
from ..capture.tracer import Tracer
from .node import weights_of
from .values import Levels

MIN_COLUMNS = 8
"""A narrower weight would be mostly padding."""


@dataclass(frozen=True)
class BlockWeight:
    """The operands of a `block_matmul`. The last block may reach past `depth`."""

    depth: int
    bits: int
    levels: Array
    scales: Array
    zeros: Array | None

    def product(self, x: Any, in_bytes: bool = False) -> Any:
        """`x @ weight`. `in_bytes` rounds each block of `x` to bytes first."""
        if x.ndim == 1:
            return self.product(x[None], in_bytes)[0]
        _, blocks, size = self.levels.shape
        block = size * 8 // self.bits
        rows: Any = Tracer(conform(x.value, (*x.value.shape[:-1], self.depth), "the left operand"))
        if blocks * block > self.depth:
            rows = np.pad(rows, [*[(0, 0)] * (x.ndim - 1), (0, blocks * block - self.depth)])
        left = (
            emit("quantize_rows", [rows.value], block=row_block(block)) if in_bytes else rows.value
        )
        arrays = [each for each in (self.levels, self.scales, self.zeros) if each is not None]
        return Tracer(emit("block_matmul", [left, *map(constant, arrays)], bits=self.bits))


def can_multiply(x: Any, depth: Any, columns: Any) -> bool:
    fixed = isinstance(depth, int) and isinstance(columns, int)
    return fixed and depth > 0 and columns >= MIN_COLUMNS and x.ndim > 0 and x.dtype == np.float32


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
