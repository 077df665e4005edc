"""Makes one operation of a softmax and the matmul that takes it.

Exporters write attention out in steps. As one operation it can go through the keys in blocks, and
its scores, however they are scaled and masked, never reach memory.
"""

from collections import Counter

import numpy as np

from ....scheduler.ir.program import Op, Program, Value, count_uses
from ....scheduler.ir.rewriting import Rewriter, rewrite
from ....scheduler.passes.flow.fold import scalar_of
from ....scheduler.passes.flow.prune import remove_dead
from .products import MAX_VALUE_COLUMNS


def form_attention(program: Program) -> None:
    uses: Counter[Value] = Counter()
    for function in program.routines():
        remove_dead(function.body)
        uses += count_uses(function.body)

    def form(new: Rewriter, op: Op) -> Value | None:
        if op.name != "matmul" or op.result.dtype != np.float32:
            return None
        (shares, values), columns = op.operands, op.result.shape[-1]
        narrow = isinstance(columns, int) and 0 < columns <= MAX_VALUE_COLUMNS
        if not narrow or uses[shares] != 1 or values.made_by("constant"):
            return None
        attrs = {}
        if (unspoilt := _under_nan_filter(shares)) is not None and uses[unspoilt] <= 3:
            shares, attrs = unspoilt, {"nan_as_zero": True}
        scores = _under_softmax(shares)
        return None if scores is None else new.make("attention", [scores, values], **attrs)

    rewrite(program, form)
    for function in program.routines():
        remove_dead(function.body)


def _under_nan_filter(value: Value) -> Value | None:
    """`x`, if `value` is `where(x != x, 0, x)`."""
    if (where := value.made_by("where")) is None:
        return None
    condition, zero, x = where.operands
    test = condition.made_by("not_equal")
    return x if test is not None and test.operands == [x, x] and scalar_of(zero) == 0 else None


def _under_softmax(value: Value) -> Value | None:
    if (divide := value.made_by("divide")) is None:
        return None
    powers, total = divide.operands
    exp = powers.made_by("exp")
    subtract = None if exp is None else exp.operands[0].made_by("subtract")
    if subtract is None or not _is_of_each_row(total, powers, "add"):
        return None
    scores, highest = subtract.operands
    return scores if _is_of_each_row(highest, scores, "maximum") else None


def _is_of_each_row(value: Value, source: Value, combine: str) -> bool:
    """Whether `value` repeats, along each row of `source`, the reduction of that row."""
    if (broadcast := value.made_by("broadcast")) is not None:
        (value,) = broadcast.operands
    if (floor := value.made_by("maximum")) and scalar_of(floor.operands[1]) == -np.inf:
        value = floor.operands[0]
    reduce = value.made_by("reduce")
    along_rows = {"axes": (len(source.shape) - 1,), "combine": combine}
    return reduce is not None and reduce.operands == [source] and reduce.attrs == along_rows
