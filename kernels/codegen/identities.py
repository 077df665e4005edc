"""Functions that follow from others, in forms that lose no digits, for float32 and float64."""

import math

import numpy as np

from . import doubles, functions
from .assembly import Register, bits_of

MAX_EXPONENT = {"float": 88.0, "double": 709.0}
"""Up to here exp(x) is finite. sinh and cosh are so a little further."""
MAX_SQUARED = {"float": 1e18, "double": 1e150}
"""Up to here x * x is finite."""


def _call(name: str, x: Register, *others: Register | int) -> Register:
    """The function of that name for the type of `x`."""
    result: Register = getattr(functions if x.kind == "float" else doubles, name)(x, *others)
    return result


def log1p(x: Register) -> Register:
    rounded = x + 1.0
    lost = (x - (rounded - 1.0)) / rounded
    return (_call("log", rounded) + lost.equals(lost).select(lost, 0.0)).intrinsic("copysign", x)


def sin(x: Register) -> Register:
    return _call("sine", x, 0)


def cos(x: Register) -> Register:
    return _call("sine", x, 1)


def tan(x: Register) -> Register:
    return sin(x) / cos(x)


def sinh(x: Register) -> Register:
    less_one = _call("expm1", x.intrinsic("fabs"))
    return ((less_one + less_one / (less_one + 1.0)) * 0.5).intrinsic("copysign", x)


def cosh(x: Register) -> Register:
    exponential = _call("exp", x.intrinsic("fabs"))
    return exponential * 0.5 + x.like(0.5) / exponential


def _other_side(x: Register) -> Register:
    """Of a right triangle with a hypotenuse of 1."""
    return ((-x + 1.0) * (x + 1.0)).intrinsic("sqrt")


def arcsin(x: Register) -> Register:
    return _call("angle", x, _other_side(x))


def arccos(x: Register) -> Register:
    return _call("angle", _other_side(x), x)


def arcsinh(x: Register) -> Register:
    square = x * x
    excess = square / ((square + 1.0).intrinsic("sqrt") + 1.0)
    return log1p(x.intrinsic("fabs") + excess).intrinsic("copysign", x)


def arccosh(x: Register) -> Register:
    above = x - 1.0
    return (x < 1.0).select(math.nan, log1p(above + (above * (x + 1.0)).intrinsic("sqrt")))


def arctanh(x: Register) -> Register:
    size = x.intrinsic("fabs")
    return (log1p((size + size) / (-size + 1.0)) * 0.5).intrinsic("copysign", x)


def cbrt(x: Register) -> Register:
    """A third of the bits is within 4%, and each step of Newton's method doubles the digits."""
    limits, size = np.finfo(f"f{bits_of(x.kind) // 8}"), x.intrinsic("fabs")
    is_tiny, integer, spare = size < float(limits.tiny), f"i{limits.bits}", limits.bits - 32
    scaled = is_tiny.select(size * 2.0**54, size)
    upper = (scaled.convert("bitcast", integer) >> spare).convert("trunc", "i32")
    bias = (2 / 3 * (limits.maxexp - 1) - 0.033) * 2.0 ** (limits.nmant - spare)
    third = upper.convert("sitofp", "float").intrinsic("fmuladd", 1 / 3, bias)
    root = (third.convert("fptosi", "i32").convert("zext", integer) << spare).convert(
        "bitcast", x.kind
    )
    for _ in range(3 if x.kind == "float" else 4):
        root = (scaled / (root * root) - root).intrinsic("fmuladd", 1 / 3, root)
    root = is_tiny.select(root * 2.0**-18, root)
    return ((size > 0.0) & (size < math.inf)).select(root.intrinsic("copysign", x), x)
