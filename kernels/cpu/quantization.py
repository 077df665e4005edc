"""How products of float32 are quantised to int16, bfloat16 or int8 below the highest precision.

A row of activations and a column of weights are cut into the same blocks along k, and each block
has a scale of its own. The scales are chosen so that no sum of integers can overflow, whatever the
data: by Cauchy-Schwarz, a dot product is at most the product of the two norms. So sums are exact
in any order, and a row's result depends on that row alone.

Two changes of basis, which leave the product as it is, keep outliers from using up the range:

- *Equalisation*, as in SmoothQuant but from the weight alone. Each activation is multiplied by the
  size of its row of weights, and that row is divided by it.
- For int8, a *Hadamard rotation* with fixed random signs spreads each element over `ROTATION`.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from ...queues.memory.blocks import Block
from ...scheduler.ir.encodings import widened
from ...scheduler.ir.program import BFLOAT16, Array, DType
from ..codegen.sizes import Count, ceildiv, even_block, round_up
from .packing import in_pairs, in_panels, winograd_block, winograd_matrices

INT8, INT16 = np.dtype(np.int8), np.dtype(np.int16)
NARROW_TYPES = {"i8": INT8, "bf16": BFLOAT16, "i16": INT16}
MAX_DEPTH = 512
"""The most elements of a block. The error of int16 grows with the root of this."""
MAX_RUNS = 16
"""The most taps of a convolution that a kernel lists at once."""
ROTATION = 64
ROW_NORM, COLUMN_NORM = 32_700, 65_400
"""For int16. With what rounding adds, a row's elements fit, and the product is under 2**31."""
CROSSED_PEAK = 16_350
"""The largest element of either, where a fast inner product adds one to the other."""
GROUP_STEPS = 8
"""`pmaddubsw` sums so many k steps in int16. Each sum has two of the four bytes of each step."""
GROUP_ROW_NORM, GROUP_COLUMN_NORM = 188, 170
"""For the 16 bytes of such a sum. With what rounding adds, the product is under 2**15."""
FACTORS_PITCH = MAX_DEPTH + 16
"""The room for a block's factors. A kernel reads whole vectors of them."""
BIAS = 128
"""What is added to int8 activations, as x86 multiplies unsigned bytes by signed ones."""

_COLUMNS_AT_ONCE = 128
_NEGLIGIBLE = 1e-30
"""A column that is so much smaller than the largest counts as zeros."""


class DepthBlocks(NamedTuple):
    """A block has `length` of the `channels`, from each of `runs` of the `taps`."""

    taps: int
    channels: int
    runs: int
    length: int
    depth: int
    """Its elements, with the zeros that follow them."""
    dtype: DType

    @classmethod
    def of(cls, taps: int, channels: int, dtype: DType, most_runs: int = MAX_RUNS) -> "DepthBlocks":
        # Two k steps, or a row of an AMX tile.
        multiple = 4 if dtype == INT16 else ROTATION // dtype.itemsize
        length = min(even_block(channels, MAX_DEPTH, max(multiple, 16)), channels)
        runs = even_block(taps, min(MAX_DEPTH // channels, most_runs))
        return cls(taps, channels, runs, length, round_up(runs * length, multiple), dtype)

    @classmethod
    def for_winograd(cls, channels: int) -> "DepthBlocks":
        """Each of the 16 matrices of a block of channels is a tap."""
        block = winograd_block(channels)
        return cls.of(16 * channels // block, block, INT16, most_runs=1)

    @property
    def in_tap(self) -> int:
        return ceildiv(self.channels, self.length)

    @property
    def total(self) -> int:
        return ceildiv(self.taps, self.runs) * self.in_tap

    @property
    def steps(self) -> int:
        return self.depth * self.dtype.itemsize // 4

    @property
    def record_bytes(self) -> int:
        """The room for a block of a quantised row, in whole cache lines."""
        return round_up(4 * (self.steps + 2), 64)

    @property
    def row_bytes(self) -> int:
        """An odd number of lines keeps the rows of a tile out of each other's cache sets."""
        return self.total * self.record_bytes | 64

    def slices(self) -> Iterator[tuple[slice, slice]]:
        starts = product(range(0, self.taps, self.runs), range(0, self.channels, self.length))
        return ((slice(t, t + self.runs), slice(c, c + self.length)) for t, c in starts)


class InQuantizedPanels(NamedTuple):
    """The factors of each block's activations, and then panels of `width` columns, each with a
    piece for each block.

    A piece has its k steps, then any rows of words that cancel `BIAS` or cross terms, and then a
    row of scales.
    """

    blocks: DepthBlocks
    width: int
    in_groups: bool
    """Whether sums pass through int16."""
    is_biased: bool
    is_paired: bool
    is_crossed: bool
    """Whether it is for a fast inner product."""
    is_winograd: bool

    def pack(self, *arrays: Array) -> Block:
        (weight,), blocks = arrays, self.blocks
        weight = winograd_matrices(weight) if self.is_winograd else weight
        weight = weight.reshape(blocks.taps, blocks.channels, -1)
        rows = piece_rows(steps := blocks.steps, blocks.dtype, self.in_groups, self.is_crossed)
        columns, head = weight.shape[-1], blocks.total * FACTORS_PITCH
        packed = Block(4 * (head + blocks.total * rows * round_up(columns, self.width)))
        words = packed.bytes.view(np.int32)
        factors = words[:head].view(np.float32).reshape(blocks.total, -1)
        panels = words[head:].reshape(-1, blocks.total, rows, self.width)
        together = round_up(_COLUMNS_AT_ONCE, self.width)
        with np.errstate(all="ignore"):
            column_sizes, row_sizes = _sizes(weight)
            if self.is_winograd:  # The matrices of a channel are quantised together.
                shared = row_sizes.reshape(-1, 16, blocks.channels)
                shared[:] = shared.mean(1, keepdims=True)
            if blocks.dtype == INT8:
                row_sizes *= np.random.RandomState(0).choice([-1, 1], row_sizes.shape)
            largest = column_sizes.max() or np.float32(1)
            for number, own in enumerate(blocks.slices()):
                factors[number] = 0
                factors[number, : row_sizes[own].size] = row_sizes[own].ravel() * largest
                for left in range(0, columns, together):
                    some = slice(left, left + together)
                    block = widened(weight[(*own, some)]) / _or_infinite(column_sizes[some])
                    block /= _or_infinite(row_sizes[own])[..., None]
                    block = block.reshape(-1, block.shape[-1])
                    pieces = panels[left // self.width : (left + together) // self.width, number]
                    in_panels(self._piece(block, column_sizes[some] / largest), self.width, pieces)
                    if self.is_paired:
                        pieces[:, :steps] = in_pairs(pieces[:, :steps])
        return packed

    def _piece(self, block: Array, sizes: Array) -> Array:
        """The rows of words for some columns of a block, which have been divided by `sizes`."""
        if missing := self.blocks.depth - len(block):
            block = np.pad(block, ((0, missing), (0, 0)))
        dtype = self.blocks.dtype
        block = _rotated(block) if dtype == INT8 else block
        units = self._units(block)
        block /= _or_infinite(units)
        if dtype == BFLOAT16:
            values = ((block.view(np.int32) + 0x8000) >> 16).astype(INT16)
        else:
            values = np.rint(block, out=block).astype(dtype)
        count, columns = 4 // dtype.itemsize, block.shape[1]
        rows = [np.stack([values[n::count] for n in range(count)], -1).view(np.int32)[..., 0]]
        if self.in_groups:
            sums = values.reshape(-1, GROUP_STEPS, 2, 2, columns).sum((1, 3), np.int16) * -BIAS
            rows.append(np.ascontiguousarray(sums.swapaxes(1, 2)).view(np.int32)[..., 0])
        elif dtype == INT8:
            rows.append(values.sum(0, np.int32, keepdims=True) * (0 if self.is_biased else -BIAS))
        elif self.is_crossed:
            pairs = values.reshape(-1, 2, 2, columns).astype(np.int32)
            rows.append(np.einsum("khn,khn->n", pairs[:, 0], pairs[:, 1])[None])
        scales = units * sizes / (ROTATION if dtype == INT8 else 1)
        return np.concatenate([*rows, scales.view(np.int32)[None]])

    def _units(self, block: Array) -> Array:
        """For each column, the least value of 1 that keeps it within its limits."""
        peaks = np.maximum(block.max(0), -block.min(0))
        most = 2 ** (8 * self.blocks.dtype.itemsize - 1) - 1
        limits = [peaks / (CROSSED_PEAK if self.is_crossed else most)]
        if self.blocks.dtype == INT16:
            limits.append(np.sqrt(np.einsum("kn,kn->n", block, block)) / COLUMN_NORM)
        elif self.in_groups:
            groups = block.reshape(-1, GROUP_STEPS, 2, 2, block.shape[1])
            squares = np.einsum("gshpn,gshpn->ghn", groups, groups)
            limits.append(np.sqrt(squares.max((0, 1))) / GROUP_COLUMN_NORM)
            # Two products of bytes must not saturate either.
            limits.append(np.abs(block[::2] + block[1::2]).max(0) / 127)
        units: Array = np.max(limits, 0)
        return units


def piece_rows(steps: Count, dtype: DType, in_groups: bool, is_crossed: bool) -> Count:
    corrections = steps // GROUP_STEPS if in_groups else int(dtype == INT8 or is_crossed)
    rows: Count = steps + corrections + 1
    return rows


def _or_infinite(divisors: Array) -> Array:
    return np.where(divisors == 0, np.float32(math.inf), divisors)


def _sizes(weight: Array) -> tuple[Array, Array]:
    """The mean magnitude of each column, and that of each row once the columns are divided by it.

    They are not finite if the weight is not, which sends every row the exact way.
    """
    taps, channels, count = weight.shape
    columns, rows = np.empty(count, np.float32), np.zeros((taps, channels), np.float32)
    shares = np.full_like(rows, 1 / rows.size)
    for left in range(0, count, _COLUMNS_AT_ONCE):
        some = slice(left, left + _COLUMNS_AT_ONCE)
        sizes = np.abs(widened(weight[..., some]))
        columns[some] = np.einsum("tcn,tc->n", sizes, shares)
        sizes /= _or_infinite(columns[some])
        rows += np.einsum("tcn->tc", sizes) / count
    columns[columns < columns.max() * _NEGLIGIBLE] = 0
    # Among rows of much the same size, going half the way gives language models less error.
    return columns, rows / np.sqrt(np.clip(rows, 1 / 4, 4))


def _rotated(block: Array) -> Array:
    """The Walsh-Hadamard transform of each `ROTATION` rows, which `block` does not survive."""
    other = np.empty_like(block, order="C")
    for apart in (1 << bit for bit in range(ROTATION.bit_length() - 1)):
        given, made = (each.reshape(-1, 2, apart, block.shape[1]) for each in (block, other))
        np.add(given[:, 0], given[:, 1], out=made[:, 0])
        np.subtract(given[:, 0], given[:, 1], out=made[:, 1])
        block, other = other, np.ascontiguousarray(block)
    return block
