"""Finds the convolutions that are written as a product of windows and a weight.

Modules saved by version 0.1 hold them so. As a matmul, the windows would be copied first.
"""

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.program import Op, Value
from ....scheduler.ir.rewriting import Rewriter
from ....scheduler.passes.flow.fold import scalar_of


def as_convolution(new: Rewriter, op: Op) -> Value | None:
    if op.name != "matmul" or op.result.dtype.kind != "f":
        return None
    (rows, weight), rank = op.operands, len(op.result.shape) - 2
    if (merge := rows.made_by("reshape")) is None or not weight.made_by("constant") or rank < 1:
        return None
    (x,), last = merge.operands, 2 * rank + 1
    if len(x.shape) != last + 1 or x.shape[: rank + 1] != rows.shape[:-1] or len(weight.shape) != 2:
        return None
    window = x.shape[rank + 1 :]
    if rank > 1:
        turn = x.made_by("transpose")
        if turn is None or turn.attrs["axes"] != (0, *range(1, last, 2), *range(2, last, 2), last):
            return None
        (x,) = turn.operands
    steps, dilations = [], []
    for axis in range(1, rank + 1):
        if (unfold := x.made_by("unfold")) is None or unfold.attrs["axis"] != axis:
            return None
        (x,) = unfold.operands
        steps.append(unfold.attrs["step"])
        dilations.append(unfold.attrs["dilation"])
    if dims.product(window) != weight.shape[0] or weight.shape[0] == 0:
        return None
    x, before = _unpadded(x)
    operands = x, new.reshape(weight, (*window, weight.shape[1]))
    sliding = {"steps": tuple(steps), "dilations": tuple(dilations), "before": tuple(before)}
    return new.make("conv", operands, op.result.shape, **sliding, groups=1)


def _unpadded(x: Value) -> tuple[Value, list[Dim]]:
    """`x` without the zeros round it, and how many of those are in front of each axis."""
    before: list[Dim] = [0] * (len(x.shape) - 2)
    while (concat := x.made_by("concat")) and 0 < (axis := concat.attrs["axis"]) <= len(before):
        kept = [n for n, piece in enumerate(concat.operands) if scalar_of(piece) != 0]
        if len(kept) != 1:
            break
        before[axis - 1] += dims.total(piece.shape[axis] for piece in concat.operands[: kept[0]])
        x = concat.operands[kept[0]]
    return x, before
