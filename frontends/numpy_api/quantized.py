"""Products by a quantised weight that keeps its few bits, where the other operand is float."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...scheduler.ir.encodings import fields_of, row_block
from ...scheduler.ir.program import Array
from ...support.parameter_files import is_parameter
from ..capture.builder import emit
from ..capture.shaping import conform, constant, parameter
from ..capture.tracer import Tracer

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
        levels = (parameter if is_parameter(self.levels) else constant)(self.levels)
        others = [constant(each) for each in (self.scales, self.zeros) if each is not None]
        return Tracer(emit("block_matmul", [left, levels, *others], bits=self.bits))


def can_multiply(x: Any, depth: Any, columns: Any) -> bool:
    fixed = isinstance(depth, int) and isinstance(columns, int)
    return fixed and depth > 0 and columns >= MIN_COLUMNS and x.ndim > 0 and x.dtype == np.float32


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    """What `tl.quantize` makes of a matrix. A traced `x @ matrix.T` reads its few bits.

    To anything else it is an array of float32.
    """

    blocks: BlockWeight
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = len(self.blocks.levels), self.blocks.depth
        return (columns, rows) if self.is_transposed else (rows, columns)

    @property
    def T(self) -> "QuantizedMatrix":
        return replace(self, is_transposed=not self.is_transposed)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        blocks = self.blocks
        values = fields_of(blocks.levels, blocks.bits) - np.float32(2 ** (blocks.bits - 1))
        values *= blocks.scales.astype(np.float32)[..., None]
        matrix = values.reshape(len(values), -1)[:, : blocks.depth]
        return np.asarray(matrix.T if self.is_transposed else matrix, dtype)

    def __repr__(self) -> str:
        return f"<int{self.blocks.bits} matrix of shape {self.shape}>"
