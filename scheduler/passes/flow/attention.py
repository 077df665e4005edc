"""Raises a softmax and the matmuls around it to one `attention` operation.

Exporters write attention out in steps. As one operation it can go through the keys in blocks, and
its scores, however they are scaled and masked, never reach memory.
"""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from ...ir.attention import TERM_DEFAULTS
from ...ir.dims import Shape
from ...ir.program import BOOL, Op, Program, Value, count_uses
from ...ir.rewriting import Rewriter, rewrite
from .fold import scalar_of
from .prune import remove_dead

MAX_DEPTH = 16
"""How many operations may lie between the product of queries and keys, and the softmax."""
ABSORBING = -1e38
"""Adding any real score to a number this low leaves it as it is."""


def raise_attention(program: Program) -> None:
    uses: Counter[Value] = Counter()
    for function in program.routines():
        remove_dead(function.body)
        uses += count_uses(function.body)
    rewrite(program, lambda new, op: _raise(new, op, uses))
    for function in program.routines():
        remove_dead(function.body)


def _raise(new: Rewriter, op: Op, uses: Counter[Value]) -> Value | None:
    attrs: dict[str, Any] = {}
    if op.name == "matmul" and uses[op.operands[0]] == 1:
        probabilities, values = op.operands
        if (unfiltered := _under_nan_filter(probabilities)) is not None and uses[unfiltered] <= 3:
            probabilities, attrs = unfiltered, {"zeros_for": "nan"}
        exponentials, sums = _as_quotient(probabilities)
    elif op.name in ("divide", "multiply"):
        numerator, sums = _as_quotient(op.result)
        if (product := numerator.made_by("matmul")) is None:
            return None
        exponentials, values = product.operands
    else:
        return None
    softmax_input = None if sums is None else _under_softmax(exponentials, sums)
    if softmax_input is None or values.made_by("constant") or values.dtype.kind != "f":
        return None
    scores = _as_scores(new, softmax_input, uses, MAX_DEPTH)
    if scores is None:  # Whatever they are, they can be the bias of a product of nothing.
        *batch, keys = softmax_input.shape
        shapes, zero = ((*batch, 0), (keys, 0)), np.zeros((), values.dtype)
        query, key = (new.make("splat", (), shape, value=zero) for shape in shapes)
        scores = _Scores(query, key, {"bias": softmax_input})
    if scores.softcap is not None:
        attrs["softcap"] = np.array(scores.softcap, values.dtype)
    leading = op.result.shape[:-2] or (1,)
    operands = [scores.query, scores.key, values, *scores.terms.values()]
    operands = [_with_batch(new, each, leading) for each in operands]
    result = new.make("attention", operands, terms=tuple(scores.terms), **attrs)
    return new.reshape(result, op.result.shape)


def _with_batch(new: Rewriter, matrix: Value, batch: Shape) -> Value:
    if matrix.shape[:-2] == batch:
        return matrix
    laid = new.reshape(matrix, (*[1] * (len(batch) + 2 - len(matrix.shape)), *matrix.shape))
    return new.make("broadcast", [laid], (*batch, *matrix.shape[-2:]))


def _under_nan_filter(value: Value) -> Value | None:
    """`x`, if `value` is `where(x != x, 0, x)`."""
    if (where := value.made_by("where")) is None:
        return None
    condition, zero, x = where.operands
    test = condition.made_by("not_equal")
    return x if test is not None and test.operands == [x, x] and scalar_of(zero) == 0 else None


def _unbroadcast(value: Value) -> Value:
    broadcast = value.made_by("broadcast")
    return value if broadcast is None else broadcast.operands[0]


def _as_quotient(value: Value) -> tuple[Value, Value | None]:
    """`a` and `b`, if `value` is `a / b` or `a * (1 / b)`."""
    if (divide := value.made_by("divide")) is not None:
        return divide.operands[0], divide.operands[1]
    if (multiply := value.made_by("multiply")) is not None:
        for numerator, factor in (multiply.operands, reversed(multiply.operands)):
            inverse = _unbroadcast(factor).made_by("divide")
            if inverse is not None and scalar_of(inverse.operands[0]) == 1:
                return numerator, inverse.operands[1]
    return value, None


def _under_softmax(exponentials: Value, sums: Value) -> Value | None:
    exp = exponentials.made_by("exp")
    subtract = None if exp is None else exp.operands[0].made_by("subtract")
    if subtract is None or not _is_of_each_row(sums, exponentials, "add"):
        return None
    scores, highest = subtract.operands
    return scores if _is_of_each_row(highest, scores, "maximum") else None


def _is_of_each_row(value: Value, source: Value, combine: str) -> bool:
    """Whether `value` repeats, along each row of `source`, the reduction of that row."""
    value = _unbroadcast(value)
    if (floor := value.made_by("maximum")) and scalar_of(floor.operands[1]) == -np.inf:
        value = floor.operands[0]
    reduce = value.made_by("reduce")
    along_rows = {"axes": (len(source.shape) - 1,), "combine": combine}
    return reduce is not None and reduce.operands == [source] and reduce.attrs == along_rows


class _Scores(NamedTuple):
    """In the form that the operation takes, which most steps of a model's masking keep."""

    query: Value
    key: Value
    terms: dict[str, Value]
    softcap: float | None = None


def _as_scores(new: Rewriter, value: Value, uses: Counter[Value], depth: int) -> _Scores | None:
    if (op := value.op) is None or not depth:
        return None
    if op.name == "matmul":
        query, right = op.operands
        *batch, rows, columns = range(len(right.shape))
        key = new.transpose(right, (*batch, columns, rows))
        return None if right.made_by("constant") else _Scores(query, key, {})
    for position in _PLACES_OF_SCORES.get(op.name, ()):
        operand = op.operands[position]
        if uses[operand] == 1 and (inner := _as_scores(new, operand, uses, depth - 1)) is not None:
            return _after(new, op, position, inner)
    return None


_PLACES_OF_SCORES = {
    **dict.fromkeys(("broadcast", "tanh", "subtract", "divide"), (0,)),
    **dict.fromkeys(("add", "multiply", "maximum"), (0, 1)),
    "where": (1, 2),
}


def _after(new: Rewriter, op: Op, position: int, scores: _Scores) -> _Scores | None:
    """The result of `op`, whose operand at `position` is `scores`."""
    (query, key, terms, softcap), shape = scores, op.result.shape

    def term(name: str) -> Value:
        default = np.array(TERM_DEFAULTS[name], BOOL if name == "mask" else query.dtype)
        return terms.get(name) or new.make("splat", (), shape, value=default)

    def applied_to(*names: str) -> dict[str, Value]:
        """The first of `names`, and those of the others that there are."""
        given = (name for name in names if name == names[0] or name in terms)
        before, after = op.operands[:position], op.operands[position + 1 :]
        return terms | {name: new.make(op.name, [*before, term(name), *after]) for name in given}

    if op.name == "broadcast":  # As between sizes that only a call shows to be equal.
        *batch, queries, keys = shape
        query = new.make("broadcast", [query], (*batch, queries, query.shape[-1]))
        key = new.make("broadcast", [key], (*batch[: len(key.shape) - 2], keys, key.shape[-1]))
        terms = {name: new.make("broadcast", [each], shape) for name, each in terms.items()}
        return _Scores(query, key, terms, softcap)
    if op.name == "tanh":
        is_plain = softcap is None and terms.keys() <= {"scale"}
        return scores._replace(softcap=1.0) if is_plain else None
    if op.name == "where":
        condition, fill = op.operands[0], op.operands[3 - position]
        mask = condition if position == 1 else new.make("invert", [condition])
        if "mask" in terms:
            mask, fill = new.make("bitwise_and", [terms["mask"], mask]), applied_to("fill")["fill"]
        return scores._replace(terms=terms | {"mask": mask, "fill": fill})
    number = scalar_of(op.operands[1 - position])
    if op.name == "maximum" and not (number is not None and number <= ABSORBING):
        return None
    if op.name not in ("multiply", "divide"):
        return scores._replace(terms=applied_to("bias", "fill"))
    if softcap is not None:
        if number is None or not 0 < abs(number) < np.inf:
            return None
        softcap *= float(number) if op.name == "multiply" else 1 / float(number)
    return _Scores(query, key, applied_to("scale", "bias", "fill"), softcap)
