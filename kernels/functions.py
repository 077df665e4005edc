"""Vector code for the float32 functions that models spend time in.

The coefficients are minimax fits of the relative error, which is below 3e-8 before rounding.
"""

import math
from collections.abc import Sequence

from .assembly import Register

_EXP = (0.49999994, 0.16666521, 0.04166839, 0.008368716, 0.0013814602)
"""(exp(r) - 1 - r) / r**2, for |r| up to ln(2) / 2."""
_LOG = (
    *(-0.49999988, 0.33333325, -0.25001585, 0.20001969, -0.16609046),
    *(0.14181921, -0.13243431, 0.12903915, -0.07619917),
)
"""(log(1 + r) - r) / r**2, for 1 + r between sqrt(1/2) and sqrt(2)."""
_ERF = (
    (1.1283791, 0.19040704, 0.052748803, 0.0037656429, 0.00028488354, 2.050086e-06),
    (1.0, 0.50207657, 0.11410935, 0.014969269, 0.0011625423, 3.8091744e-05),
)
_TANH = (
    (1.0, 0.1337972, 0.003494036, 2.0583504e-05, 1.33191e-08),
    (1.0, 0.46713033, 0.02587108, 0.0003283095, 7.7620314e-07),
)
"""f(x) / x as a ratio of polynomials in x**2, up to where f rounds to 1."""

# The first part has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH


def _polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.intrinsic("fmuladd", x, coefficient)
    return result


def _power_of_two(exponent: Register) -> Register:
    return ((exponent + 127) << 23).convert("bitcast", "float")


def exp(x: Register) -> Register:
    # Results that are 0 anyway are computed from 0, because underflowing is slow on some CPUs.
    vanishes = x < -104.0
    x = vanishes.select(0.0, (x > 89.0).select(89.0, x))
    # Adding 1.5 * 2**23 rounds to an integer, and leaves that integer in the low bits.
    shifted = x.intrinsic("fmuladd", 1 / math.log(2), 12582912.0)
    whole, exponent = shifted - 12582912.0, shifted.convert("bitcast", "i32") - 0x4B400000
    rest = whole.intrinsic("fmuladd", -_LN2_LOW, whole.intrinsic("fmuladd", -_LN2_HIGH, x))
    result = (rest * rest).intrinsic("fmuladd", _polynomial(rest, _EXP), rest) + 1.0
    # Two factors, because the largest and the subnormal results need exponents that one lacks.
    half = exponent >> 1
    return vanishes.select(0.0, result * _power_of_two(half) * _power_of_two(exponent - half))


def log(x: Register) -> Register:
    subnormal = x < 2.0**-126
    bits = subnormal.select(x * 2.0**23, x).convert("bitcast", "i32")
    exponent = (bits - 0x3F3504F3) >> 23  # The bits of sqrt(1/2).
    rest = (bits - (exponent << 23)).convert("bitcast", "float") - 1.0
    whole = subnormal.select(exponent - 23, exponent).convert("sitofp", "float")
    small = (rest * rest).intrinsic("fmuladd", _polynomial(rest, _LOG), whole * _LN2_LOW) + rest
    result = whole.intrinsic("fmuladd", _LN2_HIGH, small)
    special = x.equals(0.0).select(x.like(-math.inf), (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(result, special)


def _saturating(x: Register, limit: float, ratio: Sequence[Sequence[float]]) -> Register:
    size = x.intrinsic("fabs")
    square = size * size
    result = size * _polynomial(square, ratio[0]) / _polynomial(square, ratio[1])
    return ((size >= limit) | (result > 1.0)).select(1.0, result).intrinsic("copysign", x)


def erf(x: Register) -> Register:
    return _saturating(x, 3.92, _ERF)


def tanh(x: Register) -> Register:
    return _saturating(x, 9.02, _TANH)
