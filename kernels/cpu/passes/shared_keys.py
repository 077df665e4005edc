"""Has attention read its keys and values where they lie, as a decoder's cache must be read.

Exporters repeat the keys for each head of queries that shares them, and scale them. Either would
copy all of them at every token.
"""

from functools import cache

from ....scheduler.ir.indexing import stride_of, under_casts
from ....scheduler.ir.ops import IN_PLACE, POINTWISE
from ....scheduler.ir.program import Op, Program, TensorType, Value
from ....scheduler.ir.rewriting import Rewriter, rewrite
from ....scheduler.passes.flow.fold import fold, scalar_of
from ....scheduler.passes.flow.prune import prune

MAX_DEPTH = 16
"""How many operations may lie between the product of queries and keys, and the softmax."""


def share_keys(program: Program) -> None:
    changed = []

    def rule(new: Rewriter, op: Op) -> Value | None:
        if (result := _RULES[op.name](new, op) if op.name in _RULES else None) is not None:
            changed.append(op)
        return result

    rewrite(program, rule)
    if changed:
        prune(program)
        fold(program)


def _scale_afterwards(new: Rewriter, op: Op) -> Value | None:
    """Scale a product in place of its right operand, if no kernel makes that operand anyway."""
    left, right = op.operands
    transpose = right.made_by("transpose")
    multiply = (right if transpose is None else transpose.operands[0]).made_by("multiply")
    if multiply is None or len(right.shape) < 3 or right.dtype.kind != "f":
        return None
    for keys, factor in (multiply.operands, reversed(multiply.operands)):
        source = under_casts(keys).op
        is_stored = source is None or source.name in (*IN_PLACE, "concat")
        if is_stored and (scale := scalar_of(factor)) is not None:
            keys = keys if transpose is None else new.transpose(keys, transpose.attrs["axes"])
            product = new.make("matmul", [left, keys])
            return new.make(
                "multiply", [product, new.make("splat", (), product.shape, value=scale)]
            )
    return None


def _repetition(value: Value) -> tuple[int, Value] | None:
    """If `value` repeats each matrix of a batch: the axis, and the same before it became one."""
    reshape = value.made_by("reshape")
    if reshape is None or (wide := reshape.operands[0]).made_by("broadcast") is None:
        return None
    axis = len(value.shape) - 3
    kept = wide.shape[:axis] == value.shape[:axis] and wide.shape[axis + 2 :] == value.shape[-2:]
    return (axis, wide) if axis >= 0 and kept and stride_of(wide, axis + 1) == 0 else None


def _group_heads(new: Rewriter, op: Op) -> Value | None:
    """Split the axis of heads in two, so that the repetition is a view."""
    cast = op.operands[1].made_by("cast")
    if (found := _repetition(op.operands[1] if cast is None else cast.operands[0])) is None:
        return None
    axis, wide = found

    @cache
    def split(value: Value, depth: int = 0) -> Value:
        shape = (*value.shape[:axis], *wide.shape[axis : axis + 2], *value.shape[axis + 1 :])
        made = value.op
        if (repeated := _repetition(value)) is not None and repeated[1].shape == shape:
            return repeated[1]
        if made is None or not _reads_repetition(value, MAX_DEPTH - depth):
            return new.reshape(value, shape)
        operands = [split(operand, depth + 1) for operand in made.operands]
        if made.name == "transpose":
            last = (each + 1 for each in made.attrs["axes"][axis + 1 :])
            return new.transpose(operands[0], (*range(axis + 2), *last))
        return new.add(made.name, operands, TensorType(shape, value.dtype), **made.attrs)

    grouped = new.make("attention", [split(each) for each in op.operands], **op.attrs)
    return new.reshape(grouped, op.result.shape)


def _reads_repetition(value: Value, depth: int) -> bool:
    """Whether a repetition leads to `value` by operations that treat each matrix alike."""
    level = {value}
    for _ in range(depth):
        if any(map(_repetition, level)):
            return True
        ops = (each.op for each in level if each.op is not None and _keeps_batch(each.op))
        level = {operand for op in ops for operand in op.operands}
    return False


def _keeps_batch(op: Op) -> bool:
    if op.name == "transpose":
        return list(op.attrs["axes"][:-2]) == list(range(len(op.attrs["axes"]) - 2))
    is_batched = op.name == "matmul" and len(op.operands[1].shape) > 2
    return is_batched or op.name in POINTWISE


def _transpose_first(new: Rewriter, op: Op) -> Value | None:
    """Join the two axes of heads after their transpose, which then folds into the store."""
    reshape = op.operands[0].made_by("reshape")
    if reshape is None or (grouped := reshape.operands[0]).made_by("attention") is None:
        return None
    axis = len(op.result.shape) - 3
    outer, inner = reshape.result.shape[:axis], reshape.result.shape[-2:]
    if axis < 0 or (grouped.shape[:axis], grouped.shape[axis + 2 :]) != (outer, inner):
        return None
    parts = ([a] if a < axis else [a, a + 1] if a == axis else [a + 1] for a in op.attrs["axes"])
    moved = new.transpose(grouped, [each for part in parts for each in part])
    return new.reshape(moved, op.result.shape)


_RULES = {"matmul": _scale_afterwards, "attention": _group_heads, "transpose": _transpose_first}
