"""The forms in which kernels read weights."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np

from ...queues.memory.blocks import Block
from ...scheduler.ir.encodings import fields_of, packed_fields
from ...scheduler.ir.program import BYTE, Array, DType

STRIPS_AT_ONCE = 16
"""Scratch arrays stay small, and the other threads of a process that is loading get the GIL."""
WINOGRAD_ELEMENTS = 1 << 14
WINOGRAD_CHANNEL_STEP = 16
MAX_WINOGRAD_CHANNELS = 128
"""How many channels are transformed at a time."""


class InStrips(NamedTuple):
    """Strips of `width` columns, each contiguous; the last is padded with zeros.

    Narrow integers go as 32-bit words of neighbours along k.
    """

    dtype: DType
    width: int
    is_paired: bool
    is_winograd: bool = False
    lines_together: int = 1
    """Lines of zeros make each strip a multiple of this long."""

    def pack(self, *arrays: Array) -> Block:
        (weight,) = arrays
        if self.is_winograd:
            weight = _winograd_matrices(weight)
        weight = weight.reshape(math.prod(weight.shape[:-1]), weight.shape[-1])
        if (count := 4 // self.dtype.itemsize) > 1:
            neighbours = [weight[n::count] for n in range(count)]
            weight = np.stack(neighbours, -1, dtype=self.dtype).view(np.int32)[..., 0]
        if missing := -len(weight) % self.lines_together:
            weight = np.pad(weight, ((0, missing), (0, 0)))
        (depth, columns), width = weight.shape, self.width
        strips = -(-columns // width)
        block = Block(strips * depth * width * weight.itemsize)
        packed = block.bytes.view(weight.dtype).reshape(strips, depth, width)
        for first in range(0, strips, STRIPS_AT_ONCE):
            part = weight[:, first * width : (first + STRIPS_AT_ONCE) * width]
            filled = _in_strips(part, width, packed[first : first + STRIPS_AT_ONCE])
            if self.is_paired:
                filled[:] = _in_pairs(filled)
        return block


class InBlocks(NamedTuple):
    """Strips in which each block of lines is a line of scales, perhaps one of zeros, and lines of
    32-bit words.

    A word has levels of one column. The lowest fields of its four bytes are the first four, so one
    shift and one mask give neighbours along k, as a product of bytes takes them.
    """

    bits: int
    width: int
    is_paired: bool

    def pack(self, *arrays: Array) -> Block:
        (levels, *parameters), width = arrays, self.width
        columns, blocks, level_bytes = levels.shape
        block_bytes = width * (level_bytes + sum(each.itemsize for each in parameters))
        result = Block(-(-columns // width) * blocks * block_bytes)
        strips = result.bytes.reshape(-1, blocks, block_bytes)
        for first in range(0, len(strips), STRIPS_AT_ONCE):
            own = slice(first * width, (first + STRIPS_AT_ONCE) * width)
            lines = [_in_strips(each[own].T, width) for each in parameters]
            words = _in_strips(self._words(levels[own]).T, width)
            lines.append(words.reshape(len(words), blocks, -1))
            joined = np.concatenate([each.view(BYTE) for each in lines], -1)
            strips[first : first + STRIPS_AT_ONCE] = joined
        return result

    def _words(self, levels: Array) -> Array:
        fields = fields_of(levels, self.bits).reshape(len(levels), -1)
        if self.is_paired:
            quads = np.pad(fields, ((0, -len(fields) % 4), (0, 0))).view(np.int32)
            fields = np.ascontiguousarray(_in_pairs(quads.T).T).view(BYTE)
        by_word = fields.reshape(len(fields), -1, 8 // self.bits, 4)
        packed = packed_fields(by_word.swapaxes(-1, -2), self.bits)
        return packed.reshape(len(fields), -1).view(np.int32)


class InPlace(NamedTuple):
    """The address of a weight as it lies, and then its strides. Its pages stay untouched."""

    def pack(self, *arrays: Array) -> Block:
        (weight,) = arrays
        record = Block(8 * (1 + weight.ndim))
        record.bytes.view(np.int64)[:] = weight.ctypes.data, *weight.strides
        return record


Packing = InStrips | InBlocks | InPlace


def _in_strips(matrix: Array, width: int, strips: Array | None = None) -> Array:
    """(lines, columns) as (strips, lines, `width`), padded with zeros."""
    lines, (whole, rest) = len(matrix), divmod(matrix.shape[1], width)
    if strips is None:
        strips = np.empty((whole + (rest > 0), lines, width), matrix.dtype)
    strips[:whole] = matrix[:, : whole * width].reshape(lines, whole, width).swapaxes(0, 1)
    strips[whole:] = 0
    strips[whole:, :, :rest] = matrix[:, whole * width :]
    return strips


def _in_pairs(words: Array) -> Array:
    """Reorder (..., lines, columns) so that each square of 2 lines by 4 columns goes by columns.

    Its upper line then has two whole columns, and its lower line the other two.
    """
    columns = words.shape[-1]
    return words.reshape(-1, 2, columns // 4, 2, 2).transpose(0, 3, 2, 4, 1).reshape(words.shape)


def winograd_block(channels: int) -> int:
    sizes = range(WINOGRAD_CHANNEL_STEP, MAX_WINOGRAD_CHANNELS + 1, WINOGRAD_CHANNEL_STEP)
    return max(n for n in sizes if channels % n == 0)


def _winograd_matrices(weight: Array) -> Array:
    """The 16 matrices, with their lines in the order in which the kernel reads them."""
    block, columns = winograd_block(weight.shape[-2]), weight.shape[-1]
    taps = weight.reshape(3, 3, -1, block, columns)
    result = np.empty((taps.shape[2], 4, 4, block, columns), np.float32)

    def spread(a: Array, b: Array, c: Array) -> list[Array]:
        outer, middle = (a + c) * 0.5, b * 0.5
        return [a, outer + middle, outer - middle, c]

    with np.errstate(all="ignore"):
        # A few channels at a time, so that what is made on the way stays in cache.
        step = max(WINOGRAD_ELEMENTS // columns, 1)
        for number, start in product(range(len(result)), range(0, block, step)):
            some = slice(start, start + step)
            for row, lines in enumerate(spread(*taps[:, :, number, some])):
                for column, matrix in enumerate(spread(*lines)):
                    result[number, row, column, some] = matrix
    return result.reshape(-1, columns)
