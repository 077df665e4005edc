"""Plans the kernel of attention."""

from functools import reduce
from typing import NamedTuple

from ....scheduler.ir import dims
from ....scheduler.ir.attention import attention_operands, heads_per_key
from ....scheduler.ir.dims import Dim, Shape, ceildiv, floordiv, maximum, minimum
from ....scheduler.ir.program import Block, Op
from .loops import cost_of
from .plan import WORKGROUP_WORK, KernelKind, KernelPlan
from .products import MAX_ROWS, ROW_TILE, panel_width

KEY_BLOCK = 240
MAX_VALUE_COLUMNS = 576
"""Wider values are taken in several blocks, each of which computes the scores anew."""
RESULT_BYTES = 4 * MAX_ROWS * 256
"""The room for the partial results of a workgroup."""
MAX_WORK = 1 << 27
"""A workgroup takes fewer queries if it would have more work than this."""
FEW_QUERIES = 16
"""With up to so many for each head of keys, lanes share out the blocks of keys."""
SHARING_LAUNCHES = ROW_TILE
"""A workgroup then takes one block of up to so many launches."""


class AttentionSizes(NamedTuple):
    matrices: Shape
    """The axes that count heads of keys."""
    group: Dim
    """How many heads of queries go through each of those together."""
    queries: Dim
    """Of all those heads."""
    keys: Dim
    pitch: Dim
    """The bytes of one query's partial result: 16 elements, and then its sums."""
    split_blocks: Dim
    """How many blocks of keys there are, if lanes share them out, or else 0."""

    @classmethod
    def of(cls, op: Op) -> "AttentionSizes":
        *batch, heads, tokens, columns = op.result.shape
        _, keys, values, _ = attention_operands(op.operands, op.attrs)
        group, *different = {heads_per_key(heads, each.shape[-3]) for each in (*keys, *values)}
        group = 1 if different or not group else group
        count, queries = dims.total(each.shape[-2] for each in keys), tokens * group
        pitch = (
            (ceildiv(minimum(columns, MAX_VALUE_COLUMNS), 16) + 1) * 16 * op.result.dtype.itemsize
        )
        margins = FEW_QUERIES - queries, count - KEY_BLOCK - 1, MAX_VALUE_COLUMNS - columns
        is_split = minimum(maximum(reduce(minimum, margins) + 1, 0), 1)
        if dims.nonnegative(queries - count):
            is_split = 0
        matrices = (*batch, floordiv(heads, group))
        return cls(matrices, group, queries, count, pitch, is_split * ceildiv(count, KEY_BLOCK))


def plan_attention(body: Block, op: Op) -> KernelPlan:
    (batch, _, queries, keys, pitch, split), columns = AttentionSizes.of(op), op.result.shape[-1]
    row_work = keys * (2 * op.operands[0].shape[-1] + 2 * columns + 64) + columns * cost_of(body)
    most = minimum(floordiv(RESULT_BYTES, pitch), MAX_ROWS)
    most = minimum(most, maximum(floordiv(MAX_WORK, maximum(row_work, 1)), ROW_TILE))
    # A few heads would make too few workgroups for lanes to share evenly.
    most = minimum(most, maximum(ceildiv(dims.product(batch[1:]) * queries, 6), 4 * ROW_TILE))
    height = ceildiv(queries, maximum(ceildiv(queries, most), 1))
    together = floordiv(WORKGROUP_WORK // 2, maximum((queries + 8) * row_work, 1))
    rows = dims.product(batch) * queries
    return KernelPlan.over(
        KernelKind.ATTENTION,
        (dims.product(batch), queries, columns),
        (together, height, MAX_VALUE_COLUMNS),
        rows * row_work,
        panel=panel_width(columns),
        phases=1 if split * rows == 0 else 2,
        workspace=split * rows * pitch,
    )
