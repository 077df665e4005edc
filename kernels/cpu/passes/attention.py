"""Plans the kernel of attention."""

from ....scheduler.ir import dims
from ....scheduler.ir.attention import attention_operands, heads_per_key
from ....scheduler.ir.dims import Dim, ceildiv, floordiv, maximum, minimum
from ....scheduler.ir.program import Block, Op
from .loops import cost_of
from .plan import WORKGROUP_WORK, KernelKind, KernelPlan
from .products import MAX_ROWS, ROW_TILE, panel_width

KEY_BLOCK = 240
MAX_VALUE_COLUMNS = 768
"""Wider values are taken in several blocks, each of which computes the scores anew."""
RESULT_BYTES = 8 * MAX_ROWS * 256
"""The room for the results of a workgroup."""
MAX_WORK = 1 << 27
"""A workgroup takes fewer queries if it would have more work than this."""


def shared_heads(op: Op) -> Dim:
    """How many heads of queries go through their keys and values together."""
    query, *others = attention_operands(op.operands, op.attrs).matrices
    group, *different = {heads_per_key(query.shape[-3], each.shape[-3]) for each in others}
    return 1 if different or not group else group


def plan_attention(body: Block, op: Op) -> KernelPlan:
    query, segments, _, _ = attention_operands(op.operands, op.attrs)
    (*batch, heads, tokens, columns), group = op.result.shape, shared_heads(op)
    batch.append(floordiv(heads, group))
    queries, keys = tokens * group, dims.total(each.shape[-2] for each in segments)
    row_work = keys * (2 * query.shape[-1] + 2 * columns + 64) + columns * cost_of(body)
    row_bytes = ceildiv(minimum(columns, MAX_VALUE_COLUMNS), 16) * 16 * query.dtype.itemsize
    most = minimum(floordiv(RESULT_BYTES, maximum(row_bytes, 1)), MAX_ROWS)
    most = minimum(most, maximum(floordiv(MAX_WORK, maximum(row_work, 1)), ROW_TILE))
    # A few heads would make too few workgroups for lanes to share evenly.
    most = minimum(most, maximum(ceildiv(dims.product(batch[1:]) * queries, 6), 4 * ROW_TILE))
    height = ceildiv(queries, maximum(ceildiv(queries, most), 1))
    together = floordiv(WORKGROUP_WORK // 2, maximum((queries + 8) * row_work, 1))
    extents, block = (dims.product(batch), queries, columns), (together, height, MAX_VALUE_COLUMNS)
    work = dims.product(batch) * queries * row_work
    return KernelPlan.over(KernelKind.ATTENTION, extents, block, work, panel=panel_width(columns))
