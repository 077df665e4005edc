"""The forms in which kernels read weights."""

import math
from itertools import product
from typing import NamedTuple, Protocol

import numpy as np

from ...queues.memory.blocks import ALIGNMENT, Block
from ...scheduler.ir.encodings import fields_of, packed_fields
from ...scheduler.ir.program import BYTE, Array
from ..codegen.sizes import ceildiv

PANELS_AT_ONCE = 16
"""Scratch arrays stay small, and the other threads of a process that is loading get the GIL."""
WINOGRAD_ELEMENTS = 1 << 14
WINOGRAD_CHANNEL_STEP = 16
MAX_WINOGRAD_CHANNELS = 128
"""How many channels are transformed at a time."""


class InPanels(NamedTuple):
    """Panels of `width` columns, each contiguous; the last is padded with zeros."""

    width: int
    step_depth: int
    """So many neighbours along k go together in a 32-bit word."""
    is_paired: bool
    step_multiple: int
    """Zeros make each panel a multiple of this many k steps."""
    is_winograd: bool = False

    def pack(self, *arrays: Array) -> Block:
        (weight,), count, width = arrays, self.step_depth, self.width
        if self.is_winograd:
            weight = winograd_matrices(weight)
        weight = _bits(weight).reshape(math.prod(weight.shape[:-1]), weight.shape[-1])
        if count > 1:
            weight = np.stack([weight[n::count] for n in range(count)], -1).view(np.int32)[..., 0]
        if missing := -len(weight) % self.step_multiple:
            weight = np.pad(weight, ((0, missing), (0, 0)))
        steps, panels = len(weight), ceildiv(weight.shape[1], width)
        block = Block(panels * steps * width * weight.itemsize)
        packed = block.bytes.view(weight.dtype).reshape(panels, steps, width)
        for first in range(0, panels, PANELS_AT_ONCE):
            part = weight[:, first * width : (first + PANELS_AT_ONCE) * width]
            filled = in_panels(part, width, packed[first : first + PANELS_AT_ONCE])
            if self.is_paired:
                filled[:] = in_pairs(filled)
        return block


class InBlocks(NamedTuple):
    """Panels in which each block along k is a row of scales, perhaps one of zero points, and rows
    of 32-bit words.

    A word has quantised values of one column. The lowest fields of its four bytes are the first
    four, so one shift and one mask give neighbours along k, as an int8 instruction takes them.
    """

    bits: int
    width: int
    is_paired: bool

    def pack(self, *arrays: Array) -> Block:
        (values, *parameters), width = arrays, self.width
        columns, blocks, value_bytes = values.shape
        block_bytes = width * (value_bytes + sum(each.itemsize for each in parameters))
        result = Block(ceildiv(columns, width) * blocks * block_bytes)
        panels = result.bytes.reshape(-1, blocks, block_bytes)
        for first in range(0, len(panels), PANELS_AT_ONCE):
            own = slice(first * width, (first + PANELS_AT_ONCE) * width)
            rows = [in_panels(_bits(each[own]).T, width) for each in parameters]
            words = in_panels(self._words(values[own]).T, width)
            rows.append(words.reshape(len(words), blocks, -1))
            joined = np.concatenate([each.view(BYTE) for each in rows], -1)
            panels[first : first + PANELS_AT_ONCE] = joined
        return result

    def _words(self, values: Array) -> Array:
        fields = fields_of(values, self.bits).reshape(len(values), -1)
        if self.is_paired:
            quads = np.pad(fields, ((0, -len(fields) % 4), (0, 0))).view(np.int32)
            fields = np.ascontiguousarray(in_pairs(quads.T).T).view(BYTE)
        return packed_fields(fields.view(np.uint32), self.bits).view(np.int32)


class InPlace(NamedTuple):
    """The address of a weight as it lies, and then its strides. Its pages stay untouched."""

    def pack(self, *arrays: Array) -> Block:
        (weight,) = arrays
        record = Block(8 * (1 + weight.ndim))
        record.bytes.view(np.int64)[:] = weight.ctypes.data, *weight.strides
        return record


class Packing(Protocol):
    def pack(self, *arrays: Array) -> Block: ...


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def in_panels(matrix: Array, width: int, panels: Array | None = None) -> Array:
    """(rows, columns) as (panels, rows, `width`), padded with zeros."""
    rows, (whole, rest) = len(matrix), divmod(matrix.shape[1], width)
    if panels is None:
        panels = np.empty((whole + (rest > 0), rows, width), matrix.dtype)
    source, done = matrix[:, : whole * width].reshape(rows, whole, width).swapaxes(0, 1), 0
    if matrix.strides[0] == matrix.itemsize:
        # PyTorch's weights lie by columns, which may all fall in one set of the cache. So whole
        # cache lines of them are gathered first.
        run = ALIGNMENT // matrix.itemsize
        done = rows - rows % run
        lines = source[:, :done].swapaxes(1, 2).view(f"V{ALIGNMENT}").swapaxes(1, 2)
        near = np.ascontiguousarray(lines)[..., None].view(matrix.dtype)
        panels[:whole, :done].reshape(whole, done // run, run, width)[:] = near.swapaxes(2, 3)
    panels[:whole, done:] = source[:, done:]
    panels[whole:] = 0
    panels[whole:, :, :rest] = matrix[:, whole * width :]
    return panels


def in_pairs(words: Array) -> Array:
    """Reorder (..., rows, columns) so that each square of 2 rows by 4 columns goes by columns.

    Its upper row then has two whole columns, and its lower row the other two.
    """
    columns = words.shape[-1]
    return words.reshape(-1, 2, columns // 4, 2, 2).transpose(0, 3, 2, 4, 1).reshape(words.shape)


def winograd_block(channels: int) -> int:
    sizes = range(WINOGRAD_CHANNEL_STEP, MAX_WINOGRAD_CHANNELS + 1, WINOGRAD_CHANNEL_STEP)
    return max(n for n in sizes if channels % n == 0)


def winograd_matrices(weight: Array) -> Array:
    """The 16 matrices, with their rows in the order in which the kernel reads them."""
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
            for row, rows in enumerate(spread(*taps[:, :, number, some])):
                for column, matrix in enumerate(spread(*rows)):
                    result[number, row, column, some] = matrix
    return result.reshape(-1, columns)
