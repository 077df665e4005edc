"""Rewrites a public function for what is known of its inputs."""

from collections.abc import Iterable, Set

from ...ir import dims
from ...ir.dims import Dim, Symbol
from ...ir.indexing import under_views
from ...ir.program import (
    Function,
    Op,
    Value,
    bind_shapes,
    copy_op,
    signature_symbols,
    types_of,
)

Sizes = dict[Symbol, Dim]


def assume_flag(function: Function, flag: Value, is_set: bool) -> None:
    """Replace each outermost branch on the argument `flag` by the arm that it would take."""
    values: dict[Value, Value] = {}
    sizes: Sizes = {}
    ops: list[Op] = []
    for op in function.body.ops:
        test = op.operands[0].made_by("item") if op.name == "if" else None
        if test is None or under_views(test.operands[0]) is not flag:
            ops.append(copy_op(op, values, dims.substitution(sizes)))
            continue
        arm = op.regions[0 if is_set else 1]
        *inner, ending = (copy_op(each, values, dims.substitution(sizes)) for each in arm.ops)
        ops += inner
        learnt = bind_shapes(types_of(op.results), types_of(ending.operands))
        sizes.update((name, learnt[name]) for name in op.binds)
        values.update(zip(op.results, ending.operands, strict=True))
    function.body.ops = ops


def solve(function: Function, ops: Iterable[Op], unknowns: Set[Symbol]) -> tuple[Sizes, list[Op]]:
    """Those of `unknowns` that the checks among `ops` tie to other sizes of the inputs.

    Gives their values, and the checks that these come from.
    """
    inputs = set(signature_symbols(function))
    sizes: Sizes = {}
    used = []
    for op in ops:
        if op.name != "require" or op.attrs["relation"] != "==":
            continue
        value = dims.substitute(op.attrs["value"], sizes)
        message = (part for part in op.attrs["message"] if isinstance(part, dims.Expr))
        if not inputs >= dims.symbols(op.attrs["value"]).union(*map(dims.symbols, message)):
            continue
        for name in sorted(dims.symbols(value) & unknowns, reverse=True):
            if (sign := dims.stride_in(value, name)) in (1, -1):
                assert sign is not None
                found = {name: name.dim - sign * value}
                sizes = {key: dims.substitute(size, found) for key, size in sizes.items()} | found
                used.append(op)
                break
    return sizes, used
