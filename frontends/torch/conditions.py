"""Reads PyTorch's Python for a size, or for a condition on sizes, as Timelane's symbolic sizes.

The text is parsed and never run, since it may come from a file.
"""

import ast
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction

from ...scheduler.ir import dims
from ...scheduler.ir.dims import Dim

MAX_EXPONENT = 8


class Inexpressible(Exception):
    """The text has a name or a function that Timelane's sizes lack."""


@dataclass(frozen=True)
class _Ratio:
    """A number that need not be whole. `below` is positive wherever Python would not raise."""

    above: Dim
    below: Dim = 1

    def __neg__(self) -> "_Ratio":
        return _Ratio(-self.above, self.below)

    def __add__(self, other: "_Ratio") -> "_Ratio":
        return _Ratio(self.above * other.below + other.above * self.below, self.below * other.below)

    def __sub__(self, other: "_Ratio") -> "_Ratio":
        return self + -other

    def __mul__(self, other: "_Ratio") -> "_Ratio":
        return _Ratio(self.above * other.above, self.below * other.below)

    def __truediv__(self, other: "_Ratio") -> "_Ratio":
        sign: Dim = 1 if dims.nonnegative(other.above) else 1 - 2 * _is_positive(-other.above)
        return self * _Ratio(sign * other.below, sign * other.above)

    def floor(self) -> "_Ratio":
        return _Ratio(dims.floordiv(self.above, self.below))


def _is_positive(size: Dim) -> Dim:
    """1 or 0."""
    return dims.minimum(dims.maximum(size, 0), 1)


def _maximum(left: _Ratio, right: _Ratio) -> _Ratio:
    above = dims.maximum(left.above * right.below, right.above * left.below)
    return _Ratio(above, left.below * right.below)


def _minimum(left: _Ratio, right: _Ratio) -> _Ratio:
    above = dims.minimum(left.above * right.below, right.above * left.below)
    return _Ratio(above, left.below * right.below)


def _truncated(x: _Ratio) -> _Ratio:
    return _maximum(x, _Ratio(0)).floor() - _maximum(-x, _Ratio(0)).floor()


def _rounded(x: _Ratio) -> _Ratio:
    """A tie goes to the even number."""
    up, down = (x + _Ratio(1, 2)).floor(), -(_Ratio(1, 2) - x).floor()
    return up - (up - down) * _Ratio(dims.mod(up.above, 2))


def _power(base: _Ratio, exponent: _Ratio) -> _Ratio:
    if not isinstance(exponent.above, int) or exponent.below != 1:
        raise Inexpressible
    if not 0 <= exponent.above <= MAX_EXPONENT:
        raise Inexpressible
    return functools.reduce(_Ratio.__mul__, [base] * exponent.above, _Ratio(1))


_ARITHMETIC: dict[type, Callable[[_Ratio, _Ratio], _Ratio]] = {
    ast.Add: _Ratio.__add__,
    ast.Sub: _Ratio.__sub__,
    ast.Mult: _Ratio.__mul__,
    ast.Div: _Ratio.__truediv__,
    ast.FloorDiv: lambda left, right: (left / right).floor(),
    ast.Mod: lambda left, right: left - right * (left / right).floor(),
    ast.Pow: _power,
}
_OF_ONE: dict[str, Callable[[_Ratio], _Ratio]] = {
    "abs": lambda x: _maximum(x, -x),
    "round": _rounded,
    "math.floor": _Ratio.floor,
    "math.ceil": lambda x: -(-x).floor(),
    "math.trunc": _truncated,
    "torch.sym_float": lambda x: x,
}
_OF_MANY = {"max": _maximum, "min": _minimum, "torch.sym_max": _maximum, "torch.sym_min": _minimum}
_COMPARISONS: dict[type, Callable[[Dim], Dim]] = {
    ast.Gt: _is_positive,
    ast.GtE: lambda excess: _is_positive(excess + 1),
    ast.Lt: lambda excess: _is_positive(-excess),
    ast.LtE: lambda excess: _is_positive(1 - excess),
    ast.NotEq: lambda excess: _is_positive(dims.maximum(excess, -excess)),
    ast.Eq: lambda excess: 1 - _is_positive(dims.maximum(excess, -excess)),
}
"""Each takes the left side less the right."""


def read_size(text: str, names: Mapping[str, Dim]) -> Dim:
    """A condition gives 1 where it holds, and else 0. `names` is keyed by pieces of the text."""
    try:
        value = _evaluate(ast.parse(text, mode="eval").body, names)
    except (SyntaxError, ValueError, RecursionError, dims.TooComplicated):
        raise Inexpressible from None
    if value.below != 1:
        raise Inexpressible
    return value.above


def _evaluate(node: ast.expr, names: Mapping[str, Dim]) -> _Ratio:
    def inner(child: ast.expr) -> _Ratio:
        return _evaluate(child, names)

    match node:
        case ast.Constant(int() | float() as number):
            return _Ratio(*Fraction(number).limit_denominator().as_integer_ratio())
        case ast.Name() | ast.Subscript() if ast.unparse(node) in names:
            return _Ratio(names[ast.unparse(node)])
        case ast.UnaryOp(ast.USub(), operand):
            return -inner(operand)
        case ast.UnaryOp(ast.Not(), operand):
            return _Ratio(1) - inner(operand)
        case ast.BinOp(left, operator, right) if type(operator) in _ARITHMETIC:
            return _ARITHMETIC[type(operator)](inner(left), inner(right))
        case ast.BoolOp(operator, operands):
            combine = _minimum if isinstance(operator, ast.And) else _maximum
            return functools.reduce(combine, map(inner, operands))
        case ast.Compare(left, [relation], [right]) if type(relation) in _COMPARISONS:
            return _Ratio(_COMPARISONS[type(relation)]((inner(left) - inner(right)).above))
        case ast.Call(function, [operand], []) if ast.unparse(function) in _OF_ONE:
            return _OF_ONE[ast.unparse(function)](inner(operand))
        case ast.Call(function, [_, _, *_] as operands, []) if ast.unparse(function) in _OF_MANY:
            return functools.reduce(_OF_MANY[ast.unparse(function)], map(inner, operands))
    raise Inexpressible
