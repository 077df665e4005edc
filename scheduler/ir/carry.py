"""What a function carries from one call to the next.

Its attribute `carry` pairs an input with the output that feeds it, or with None if the input keeps
what it was last given. `past_flag` may name a bool input that says whether there is a past.
"""

from typing import NamedTuple

from ...errors import CompileError
from .dims import Shape
from .program import BOOL, Function, Value

Pairs = tuple[tuple[str, str | None], ...]

MAX_SEGMENTS = 3
"""A cache is read as up to this many segments, of which all but the last may be shared by forks."""


class Variable(NamedTuple):
    """A carried input that is no cache, in a function that the pass `carry` has been through."""

    position: int
    """Of the input, which now gives only its sizes."""
    result: int | None
    """The position of the result that is its next memory, unless it stays as it is."""
    is_read: bool
    """Whether the function needs its contents, or a size that no other input has."""


class CacheVariables(NamedTuple):
    """Carried inputs to which the function adds the same number of rows."""

    positions: tuple[int, ...]
    axes: tuple[int, ...]
    restarts: bool
    """Whether the function drops the old rows, as a merged decoder's first step does."""
    shapes: tuple[Shape, ...]
    """Those that they have afterwards."""


def pairs_of(function: Function) -> Pairs:
    """Checked, as they may come from the user or from a damaged file."""
    pairs: Pairs = function.attrs.get("carry", ())
    inputs, outputs = named_inputs(function), named_outputs(function)
    fed = [output for _, output in pairs if output is not None]
    if len(dict(pairs)) != len(pairs) or len(set(fed)) != len(fed):
        raise refusal(function, "an input or an output may be named only once")
    for name, output in pairs:
        if name not in inputs:
            raise refusal(function, f"there is no input {name!r}")
        if output is not None and output not in outputs:
            raise refusal(function, f"there is no output {output!r}")
        if name in function.attrs.get("text_inputs", ()):
            raise refusal(function, f"input {name!r} holds strings")
        if output is not None and not _may_match(inputs[name], outputs[output]):
            raise refusal(function, f"output {output!r} cannot have the type of input {name!r}")
    if (flag := function.attrs.get("past_flag")) is not None and not (
        flag in inputs and is_flag(inputs[flag]) and flag not in dict(pairs)
    ):
        raise refusal(function, f"there is no input {flag!r} of one bool")
    return pairs


def is_flag(value: Value) -> bool:
    return value.dtype == BOOL and value.tensor.size == 1


def named_inputs(function: Function) -> dict[str, Value]:
    """The key of a function that draws random numbers is not one of them."""
    names = function.attrs["inputs"][: -1 if function.attrs.get("random") else None]
    return dict(zip(names, function.body.arguments, strict=False))


def named_outputs(function: Function) -> dict[str, Value]:
    return dict(zip(function.attrs["outputs"], function.body.ops[-1].operands, strict=True))


def _may_match(left: Value, right: Value) -> bool:
    if left.dtype != right.dtype or len(left.shape) != len(right.shape):
        return False
    differences = (a - b for a, b in zip(left.shape, right.shape, strict=True))
    fixed = (isinstance(size, int) for size in left.shape)
    return not any(
        is_fixed and isinstance(difference, int) and difference
        for difference, is_fixed in zip(differences, fixed, strict=True)
    )


def refusal(function: Function, problem: str) -> CompileError:
    error = CompileError(
        f"cannot carry: {problem}. The model's inputs are {_listed(named_inputs(function))}, "
        f"and its outputs are {_listed(named_outputs(function))}"
    )
    error.add_note("carry= maps the name of an input to the name of the output that feeds it.")
    return error


def _listed(values: dict[str, Value]) -> str:
    return ", ".join(f"{name!r} ({value.type})" for name, value in values.items()) or "none"


def saved_name(number: int) -> str:
    """The global that holds the first value of a carried input, in a module saved with state."""
    return f"carried.{number}"
