"""Keeps the expressions for sizes short.

A layer that slices, pads and broadcasts by sizes that vary mentions its input's size several times
in its output's, so without names the expressions would grow exponentially with depth.
"""

from typing import Any
from weakref import WeakKeyDictionary

from ...scheduler import dims
from ...scheduler.dims import Apply, Dim
from ...scheduler.ir import Value
from ..trace import Scope, add_op, current, emit, require
from ..tracer import as_size
from .node import sizes_in

MAX_FACTORS = 10

_names: WeakKeyDictionary[Scope, dict[Dim, Dim]] = WeakKeyDictionary()


def _factors(size: Dim) -> int:
    return sum(
        1 + _factors(atom.left) + _factors(atom.right) if isinstance(atom, Apply) else 1
        for atoms, _ in dims.terms(size)
        for atom in atoms
    )


def _symbol(size: Dim) -> Dim:
    """One size always gets the same symbol, so that tensors which agree still do."""
    trace = current()
    for scope in trace.scopes:
        if size in _names.get(scope, ()):
            return _names[scope][size]
    name = _names.setdefault(trace.scope, {})[size] = trace.namer.fresh("size")
    add_op("define", value=size, binds=(name,))
    return name


def named(size: Dim, problem: str) -> Dim:
    """`size`, which must not be negative, in a form that later rules can tell is not."""
    require(size, ">=", problem)
    return size if dims.nonnegative(size) else _symbol(size)


def checked_sizes(x: Any) -> list[Any]:
    """The elements of the tensor `x`, as the sizes of a traced array."""
    return [as_size(named(size, "a size cannot be negative")) for size in sizes_in(x)]


def shortened(value: Value) -> Value:
    """`value`, with a symbol in place of each long expression in its shape."""
    shape = tuple(_symbol(size) if _factors(size) > MAX_FACTORS else size for size in value.shape)
    if shape == value.shape:
        return value
    return emit("slice", [value], shape, starts=(0,) * len(shape), steps=(1,) * len(shape))
