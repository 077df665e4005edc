"""The shapes of the carried inputs that a first call leaves out.

A size that changes from call to call starts at 0. One that stays follows from the other inputs, and
is taken to be the batch if nothing decides it.
"""

from collections.abc import Sequence, Set

from ...ir import dims
from ...ir.dims import Dim, Symbol
from ...ir.program import Block, Function, Value, bind_shapes, types_of, walk
from .specialise import Sizes, solve

SAMPLE = 1009
"""Stands for each size of the other inputs, in a trial of whether a carried size stays."""


def first_sizes(
    function: Function,
    pairs: Sequence[tuple[Value, Value | None]],
    appended: Set[tuple[Value, int]],
) -> Sizes:
    """For the sizes that only carried inputs have, in terms of the other inputs' sizes.

    `pairs` has each carried input and its next value, and `appended` the axes that are extended.
    """
    carried = [value for value, _ in pairs]
    given = [value for value in function.body.arguments if value not in carried]
    known = symbols_in(given)
    unknowns = symbols_in(carried) - known
    batch = next((value.shape[0] for value in given if value.shape), 1)
    trial = dict.fromkeys(known, SAMPLE)
    trial |= dict.fromkeys(unknowns, dims.evaluate(batch, trial))
    _follow_sizes(function.body, trial)
    changing, hints = Sizes(), Sizes()
    for value, following in pairs:
        for axis, size in enumerate(value.shape):
            if following is None or (name := dims.as_symbol(size)) is None or name in known:
                continue
            after = following.shape[axis]
            if after != size and (value, axis) in appended:
                changing[name] = 0
            elif dims.symbols(after) <= known:
                hints[name] = after
            elif _value_of(after, trial) != trial[name]:
                (changing if name in dims.symbols(after) else hints)[name] = 0
    solved, _ = solve(function, walk(function.body), unknowns - changing.keys())
    free = {name: hints.get(name, batch) for name in unknowns - solved.keys()} | changing
    return free | {name: dims.substitute(size, free) for name, size in solved.items()}


def symbols_in(values: Sequence[Value]) -> set[Symbol]:
    return {name for value in values for size in value.shape for name in dims.symbols(size)}


def _value_of(size: Dim, values: dict[Symbol, int]) -> int | None:
    return dims.evaluate(size, values) if dims.symbols(size) <= values.keys() else None


def _follow_sizes(block: Block, values: dict[Symbol, int]) -> None:
    """Add each size that `block` binds, unless the data or the path taken decides it."""
    for op in block.ops:
        if op.name == "define":
            _settle(values, op.binds[0], [op.attrs["value"]])
        elif op.regions:
            ends = [region.ops[-1].operands for region in op.regions]
            ends += [] if op.name == "if" else [op.operands]
            results = types_of(op.results)
            paths = [bind_shapes(results, types_of(each[-len(results) :])) for each in ends]
            for name in () if op.name == "if" else op.binds:  # As the loop's first step has it.
                _settle(values, name, [paths[-1].get(name, name.dim)])
            for region in op.regions:
                _follow_sizes(region, values)
            for name in op.binds:
                _settle(values, name, [each.get(name, name.dim) for each in paths])


def _settle(values: dict[Symbol, int], name: Symbol, candidates: Sequence[Dim]) -> None:
    found = {_value_of(size, values) for size in candidates}
    values.pop(name, None)
    if len(found) == 1 and (value := found.pop()) is not None:
        values[name] = value
