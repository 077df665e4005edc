"""The table of elementwise operations: what each accepts, and what it means in NumPy."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .program import Array

BOOLS, INTEGERS, FLOATS = "b", "iu", "f"
NUMBERS, BITS, ANY = INTEGERS + FLOATS, BOOLS + INTEGERS, BOOLS + INTEGERS + FLOATS


@dataclass(frozen=True)
class Elementwise:
    """All operands have one shape and one dtype, whose kind is among `kinds`."""

    reference: Callable[..., Any]
    arity: int
    kinds: str
    predicate: bool = False
    """Whether the result is bool."""
    cost: int = 1
    """Roughly how many vector instructions it takes."""


def _erf(x: Array) -> Any:
    return np.vectorize(math.erf, otypes=[np.float64])(x).astype(x.dtype)


def _power(base: Array, exponent: Array) -> Any:
    """As in NumPy, except that an integer to a negative power is truncated and not an error."""
    if base.dtype.kind != "i":
        return np.power(base, exponent)
    negative = exponent < 0
    result = np.power(base, np.where(negative, exponent & 1, exponent))
    return np.where(negative & (np.abs(base) != 1), 0, result).astype(base.dtype)


def _ufuncs(names: str, kinds: str, **options: Any) -> dict[str, Elementwise]:
    ufuncs = [getattr(np, name) for name in names.split()]
    return {ufunc.__name__: Elementwise(ufunc, ufunc.nin, kinds, **options) for ufunc in ufuncs}


ELEMENTWISE: dict[str, Elementwise] = {
    **_ufuncs("add subtract multiply negative absolute sign", NUMBERS),
    **_ufuncs("maximum minimum", ANY),
    **_ufuncs("floor_divide remainder fmod", NUMBERS, cost=100),
    **_ufuncs("divide sqrt", FLOATS, cost=8),
    **_ufuncs("floor ceil rint trunc copysign", FLOATS),
    **_ufuncs("exp expm1 log log1p tanh sin cos", FLOATS, cost=20),
    **_ufuncs("log2 log10 exp2 cbrt hypot nextafter", FLOATS, cost=200),
    **_ufuncs("tan arcsin arccos arctan arctan2", FLOATS, cost=200),
    **_ufuncs("sinh cosh arcsinh arccosh arctanh", FLOATS, cost=200),
    **_ufuncs("bitwise_and bitwise_or bitwise_xor invert", BITS),
    **_ufuncs("left_shift right_shift", INTEGERS),
    **_ufuncs("equal not_equal less less_equal", ANY, predicate=True),
    **_ufuncs("signbit", FLOATS, predicate=True),
    "erf": Elementwise(_erf, 1, FLOATS, cost=20),
    "power": Elementwise(_power, 2, NUMBERS, cost=300),
    "clone": Elementwise(np.copy, 1, ANY),
}

REDUCERS = ("add", "multiply", "maximum", "minimum")
BOOL_REDUCERS = {
    "add": "maximum",
    "multiply": "minimum",
    "maximum": "maximum",
    "minimum": "minimum",
}
"""What each means for bools."""


def identity(combine: str, dtype: np.dtype[Any]) -> Any:
    """The value that a reduction starts from."""
    if combine in ("add", "multiply"):
        return dtype.type(combine == "multiply")
    if dtype.kind == "f":
        return dtype.type(-np.inf if combine == "maximum" else np.inf)
    if dtype.kind == "b":
        return np.bool_(combine == "minimum")
    return dtype.type(np.iinfo(dtype).min if combine == "maximum" else np.iinfo(dtype).max)
