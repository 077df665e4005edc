"""Which ops of a captured program matter, and whether two captures came to the same."""

from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

import numpy as np

from ...scheduler.ir.ops import TENSOR_OPS, run_reference
from ...scheduler.ir.program import Array, Block, Op, Program, Value, symbols_of, walk

_INERT = (*TENSOR_OPS, "require", "define", "global.load")
"""These matter only through their results."""


def ancestors(values: Iterable[Value]) -> set[Value]:
    """`values`, and all that they are computed from."""
    found = set(values)
    waiting = list(found)
    while waiting:
        op = waiting.pop().op
        inner = [] if op is None else [op, *(each for r in op.regions for each in walk(r))]
        fresh = {operand for each in inner for operand in each.operands} - found
        found |= fresh
        waiting += fresh
    return found


def live_values(body: Block) -> set[Value]:
    """Those that can reach a result, a state variable or a host call."""
    return ancestors(v for op in walk(body) if op.name not in _INERT for v in op.operands)


def is_live(op: Op, live: set[Value]) -> bool:
    return op.name not in _INERT or not live.isdisjoint(op.results)


def live_ops(program: Program) -> list[Op]:
    found = []
    for function in program.of_kind("public"):
        live = live_values(function.body)
        found += [op for op in walk(function.body) if is_live(op, live)]
    return found


def constant_value(value: Value) -> Array | None:
    """The elements of `value`, if they are the same in every call."""
    found: dict[Value, Array] = {}
    waiting = [value]
    while waiting:
        op = waiting[-1].op
        if op is None or op.name not in TENSOR_OPS or symbols_of([op]):
            return None
        if missing := [operand for operand in op.operands if operand not in found]:
            waiting += missing
        else:
            found[waiting.pop()] = run_reference(op, [found[each] for each in op.operands], {})
    return found[value].copy()


def first_difference(first: Program, second: Program) -> Op | None:
    numbers: dict[Value, int] = {}

    def form(op: Op, count: int) -> tuple[Any, ...]:
        arguments = [argument for region in op.regions for argument in region.arguments]
        numbers.update(
            (value, hash((count, at))) for at, value in enumerate(op.results + arguments)
        )
        return op.name, [numbers[value] for value in op.operands], [v.type for v in op.results]

    for program in (first, second):
        for function in program.of_kind("public"):
            numbers.update((value, at) for at, value in enumerate(function.body.arguments))
    for count, (left, right) in enumerate(zip_longest(live_ops(first), live_ops(second))):
        if left is None or right is None:
            return left or right
        if form(left, count) != form(right, count) or not _same_attributes(left, right):
            return left if left.location else right
    return None


def _same_attributes(left: Op, right: Op) -> bool:
    def same(one: Any, other: Any) -> bool:
        if isinstance(one, np.ndarray):
            bits = f"u{one.itemsize}"
            return np.array_equal(one.view(bits), other.view(bits))
        return callable(one) or bool(one == other)

    keys = left.attrs.keys()
    return keys == right.attrs.keys() and all(same(left.attrs[k], right.attrs[k]) for k in keys)
