"""Keeps the expressions for sizes short.

A layer that slices, pads and broadcasts by sizes that vary mentions its input's size several times
in its output's, so without names the expressions would grow exponentially with depth.
"""

from typing import Any

from ...scheduler.ir import dims
from ...scheduler.ir.dims import Dim
from ...scheduler.ir.program import Value
from ..capture.builder import emit, name_size, require
from ..capture.shaping import MAX_COMPLEXITY
from ..capture.tracer import as_size
from .node import sizes_in


def named(size: Dim, problem: str) -> Dim:
    """`size`, which must not be negative, in a form that later rules can tell is not."""
    require(size, ">=", problem)
    return size if dims.nonnegative(size) else name_size(size)


def checked_sizes(x: Any) -> list[Any]:
    """The elements of the tensor `x`, as the sizes of a traced array."""
    return [as_size(named(size, "a size cannot be negative")) for size in sizes_in(x)]


def shortened(value: Value) -> Value:
    """`value`, with a symbol in place of each long expression in its shape."""
    shape = tuple(
        name_size(size) if dims.complexity(size) > MAX_COMPLEXITY else size for size in value.shape
    )
    if shape == value.shape:
        return value
    return emit("slice", [value], shape, starts=(0,) * len(shape), steps=(1,) * len(shape))
