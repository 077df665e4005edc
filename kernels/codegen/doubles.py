"""Vector code for float64 functions, by Taylor series.

Some float32 functions go through float64 too, so that log10(1000) and 3 ** 2 come out exact. They
take fewer terms, and meet no subnormal.
"""

import math
from collections.abc import Sequence

from .assembly import Register
from .functions import at_most, log_or_limit, log_parts, polynomial

_EXP = [1 / math.factorial(n) for n in range(2, 14)]
"""(exp(r) - 1 - r) / r**2, for |r| up to ln(2) / 2."""
_ATANH = [2 / n for n in range(3, 23, 2)]
"""(2 atanh(s) - 2 s) / s**3 as a polynomial in s**2, for |s| up to 0.172."""

# The first part has so few bits that its product with an exponent is exact.
_LN2_HIGH = 0xB17217F7 / 2**32
_LN2_LOW = 1.9082149292705877e-10
_ROUNDER = 1.5 * 2**52


def _power_of_two(exponent: Register) -> Register:
    return ((exponent + 1023) << 52).convert("bitcast", "double")


def _exp_parts(x: Register, terms: Sequence[float] = _EXP) -> tuple[Register, Register]:
    """A small `m` and an integer `n` for which exp(x) is (1 + m) * 2**n."""
    shifted = x.intrinsic("fmuladd", 1 / math.log(2), _ROUNDER)
    whole, exponent = shifted - _ROUNDER, shifted.convert("bitcast", "i64") - (0x4338 << 48)
    rest = whole.intrinsic("fmuladd", -_LN2_LOW, whole.intrinsic("fmuladd", -_LN2_HIGH, x))
    return (rest * rest).intrinsic("fmuladd", polynomial(rest, terms), rest), exponent


def exp(x: Register) -> Register:
    vanishes = x < -746.0
    small, exponent = _exp_parts(vanishes.select(0.0, at_most(x, 710.0)))
    # Two factors, because the largest and the subnormal results need exponents that one lacks.
    half = exponent >> 1
    result = (small + 1.0) * _power_of_two(half) * _power_of_two(exponent - half)
    return vanishes.select(0.0, result)


def short_exp(x: Register) -> Register:
    """For a result that is rounded to float32."""
    small, exponent = _exp_parts(at_most((x < -110.0).select(-110.0, x), 90.0), _EXP[:7])
    scale = _power_of_two(exponent)
    return scale.intrinsic("fmuladd", small, scale)


def log(x: Register) -> Register:
    subnormal = x < 2.0**-1022
    bits = subnormal.select(x * 2.0**52, x).convert("bitcast", "i64")
    exponent = (bits - 0x3FE6A09E667F3BCD) >> 52  # The bits of sqrt(1/2).
    rest = (bits - (exponent << 52)).convert("bitcast", "double") - 1.0
    exponent = subnormal.select(exponent - 52, exponent).convert("trunc", "i32")
    whole, ratio = exponent.convert("sitofp", "double"), rest / (rest + 2.0)
    # log(1 + rest) is 2 atanh(ratio), and 2 ratio is rest - ratio * rest.
    square = ratio * ratio
    tail = square.intrinsic("fmuladd", polynomial(square, _ATANH), -rest)
    small = ratio.intrinsic("fmuladd", tail, whole * _LN2_LOW) + rest
    result = whole.intrinsic("fmuladd", _LN2_HIGH, small)
    return log_or_limit(x, result)


def short_log(x: Register) -> Register:
    """Of a float32, as a float64 with ten digits. It divides only in float32, which is faster."""
    rest, whole = log_parts(x)
    guess = (rest.like(1) / (rest + 2.0)).convert("fpext", "double")
    rest, whole = (each.convert("fpext", "double") for each in (rest, whole))
    rough, error = rest * guess, guess.intrinsic("fmuladd", -(rest + 2.0), 1.0)
    ratio = rough.intrinsic("fmuladd", error, rough)
    small = ratio * polynomial(ratio * ratio, (2, *_ATANH[:5]))
    return whole.intrinsic("fmuladd", math.log(2), small)


def tanh(x: Register) -> Register:
    small, exponent = _exp_parts(at_most(x.intrinsic("fabs"), 20.0) * -2.0)
    scale = _power_of_two(exponent)
    less_one = scale.intrinsic("fmuladd", small, scale - 1.0)
    return (less_one / (less_one + 2.0)).intrinsic("copysign", x)
