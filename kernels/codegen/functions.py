"""Vector code for the float32 functions that models spend time in.

The coefficients are minimax fits of the relative error, which is below 3e-8 before rounding.
The *rough* functions serve below the highest precision, whose error is larger than theirs.
"""

import math
from collections.abc import Sequence

from .assembly import Register, bits_of

_EXP = (0.49999994, 0.16666521, 0.04166839, 0.008368716, 0.0013814602)
"""(exp(r) - 1 - r) / r**2, for |r| up to ln(2) / 2."""
_LOG = (
    *(-0.49999988, 0.33333325, -0.25001585, 0.20001969, -0.16609046),
    *(0.14181921, -0.13243431, 0.12903915, -0.07619917),
)
"""(log(1 + r) - r) / r**2, for 1 + r between sqrt(1/2) and sqrt(2)."""
_ERFC = (
    *(-1.1283792, -0.63661844, -0.102788255, 0.01919605, 7.6360775e-05),
    *(-0.001580537, 0.00058490003, -0.00010416744, 7.755662e-06),
)
"""log(1 - erf(x)) / x, up to where erf rounds to 1."""
_ROUGH_ERF = (
    *(1.1283534, -0.37570405, 0.11162505, -0.025456004, 0.004358768),
    *(-0.0005357708, 4.3909902e-05, -2.1201201e-06, 4.5204654e-08),
)
"""erf(x) / x as a polynomial in x**2, for |x| up to 3, within 3e-5."""
_ROUGH_EXP2 = (0.99992806, 0.693261, 0.24261157, 0.05517177)
"""2**r, for |r| up to 1/2, within 8e-5."""
_SIN = (-0.16666654, 0.0083321, -0.00019506925)
_COS = (-0.5, 0.041666616, -0.0013886566, 2.437272e-05)
"""(sin(r) - r) / r**3 and (cos(r) - 1) / r**2 as polynomials in r**2, for |r| up to pi / 4."""
_ATAN = (
    *(-0.33333153, 0.19993773, -0.14211053, 0.106659934),
    *(-0.075521894, 0.043211564, -0.016367743, 0.002920646),
)
"""(atan(r) - r) / r**3 as a polynomial in r**2, for |r| up to 1."""

MAX_ANGLE = 2.0**20
"""Beyond this, taking multiples of pi / 2 away needs more digits than a float64 has."""

# The first part has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_QUARTER_HIGH = round(math.pi * 2**29) / 2**30
_QUARTER_LOW = math.pi / 2 - _QUARTER_HIGH + math.cos(math.pi / 2)


def polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.intrinsic("fmuladd", x, coefficient)
    return result


def _power_of_two(exponent: Register) -> Register:
    return ((exponent + 127) << 23).convert("bitcast", "float")


def _reduced(x: Register) -> tuple[Register, Register]:
    """A small `r` and an integer `n` for which exp(x) is exp(r) * 2**n."""
    # Adding 1.5 * 2**23 rounds to an integer, and leaves that integer in the low bits.
    shifted = x.intrinsic("fmuladd", 1 / math.log(2), 12582912.0)
    whole, exponent = shifted - 12582912.0, shifted.convert("bitcast", "i32") - 0x4B400000
    rest = whole.intrinsic("fmuladd", -_LN2_LOW, whole.intrinsic("fmuladd", -_LN2_HIGH, x))
    return rest, exponent


def _exp_parts(x: Register) -> tuple[Register, Register]:
    """A small `m` and an integer `n` for which exp(x) is (1 + m) * 2**n."""
    rest, exponent = _reduced(x)
    return (rest * rest).intrinsic("fmuladd", polynomial(rest, _EXP), rest), exponent


def sign_bit(x: Register) -> Register:
    return x.convert("bitcast", f"i{bits_of(x.kind)}") < 0


def at_most(x: Register, limit: float) -> Register:
    """NaN stays NaN."""
    return (x > limit).select(limit, x)


def exp(x: Register) -> Register:
    # Results that are 0 anyway are computed from 0, because underflowing is slow on some CPUs.
    vanishes = x < -104.0
    small, exponent = _exp_parts(vanishes.select(0.0, at_most(x, 89.0)))
    # Two factors, because the largest and the subnormal results need exponents that one lacks.
    half = exponent >> 1
    result = (small + 1.0) * _power_of_two(half) * _power_of_two(exponent - half)
    return vanishes.select(0.0, result)


def exp_of_negative(x: Register) -> Register:
    """A shorter `exp` for a softmax. `x` is at most 0, and a subnormal result becomes 0."""
    small, exponent = _exp_parts(x)
    scale = _power_of_two(exponent)
    return (x < -87.0).select(0.0, scale.intrinsic("fmuladd", small, scale))


def _rough_exp_factors(x: Register, shift: int) -> tuple[Register, Register]:
    """Two numbers whose product is exp(x). The second is a power of 2, divided by 2**`shift`."""
    rounder = 12582912.0 + 127 - shift  # It leaves the exponent's bits.
    shifted = x.intrinsic("fmuladd", 1 / math.log(2), rounder)
    rest = x.intrinsic("fmuladd", 1 / math.log(2), -(shifted - rounder))
    scale = (shifted.convert("bitcast", "i32") << 23).convert("bitcast", "float")
    return polynomial(rest, [each * 2**shift for each in _ROUGH_EXP2]), scale


def rough_exp_of_negative(x: Register) -> Register:
    fraction, scale = _rough_exp_factors(x, 0)
    return (x < -87.0).select(0.0, fraction * scale)


def one_plus_exp(x: Register) -> Register:
    """For a sigmoid. It is shorter than `exp`, because the smallest results make no difference."""
    rest, exponent = _reduced(at_most((x < -20.0).select(-20.0, x), 89.0))
    # The largest results need 2**128, which no float32 is.
    twice = polynomial(rest, [2 * each for each in (1, 1, *_EXP)])
    return twice.intrinsic("fmuladd", _power_of_two(exponent - 1), 1.0)


def rough_one_plus_exp(x: Register) -> Register:
    fraction, scale = _rough_exp_factors(at_most((x < -20.0).select(-20.0, x), 89.0), 1)
    return fraction.intrinsic("fmuladd", scale, 1.0)


def expm1(x: Register) -> Register:
    small, exponent = _exp_parts(at_most((x < -20.0).select(-20.0, x), 89.0))
    # The largest results need 2**128, which no float32 is.
    large = exponent > 64
    scale = _power_of_two(large.select(exponent - 1, exponent))
    result = scale.intrinsic("fmuladd", small, scale - 1.0)
    return large.select(result * 2.0, result).intrinsic("copysign", x)


def log_parts(x: Register) -> tuple[Register, Register]:
    """A small `r` and a whole `n` for which x is (1 + r) * 2**n."""
    subnormal = x < 2.0**-126
    bits = subnormal.select(x * 2.0**23, x).convert("bitcast", "i32")
    exponent = (bits - 0x3F3504F3) >> 23  # The bits of sqrt(1/2).
    rest = (bits - (exponent << 23)).convert("bitcast", "float") - 1.0
    return rest, subnormal.select(exponent - 23, exponent).convert("sitofp", "float")


def log_or_limit(x: Register, usual: Register) -> Register:
    """`usual` is a logarithm of `x` where that is positive and finite."""
    special = x.equals(0.0).select(x.like(-math.inf), (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(usual, special)


def log(x: Register) -> Register:
    rest, whole = log_parts(x)
    small = (rest * rest).intrinsic("fmuladd", polynomial(rest, _LOG), whole * _LN2_LOW) + rest
    return log_or_limit(x, whole.intrinsic("fmuladd", _LN2_HIGH, small))


def log_to(base: int, x: Register) -> Register:
    """Each factor is taken in two parts, so that a power of the base gives a whole number."""
    (rest, whole), of_e, of_two = log_parts(x), 1 / math.log(base), math.log(2, base)
    e_high, two_high = (round(each * 2**12) / 2**12 for each in (of_e, of_two))
    lows = rest.intrinsic("fmuladd", of_e - e_high, whole * (of_two - two_high))
    tail = (rest * rest).intrinsic("fmuladd", polynomial(rest, [c * of_e for c in _LOG]), lows)
    small = rest.intrinsic("fmuladd", e_high, tail)
    return log_or_limit(x, whole.intrinsic("fmuladd", two_high, small))


# GELU adds 1 to these two, so near -1 their last bit matters. Each takes a small tail from 1.


def erf(x: Register) -> Register:
    size = at_most(x.intrinsic("fabs"), 3.93)
    small, exponent = _exp_parts(size * polynomial(size, _ERFC))
    scale = _power_of_two(exponent)
    return scale.intrinsic("fmuladd", small, scale - 1.0).intrinsic("copysign", x)


def rough_erf(x: Register) -> Register:
    result = at_most(x * polynomial(at_most(x * x, 9.0), _ROUGH_ERF), 1.0)
    return (result < -1.0).select(-1.0, result)


def tanh(x: Register) -> Register:
    small, exponent = _exp_parts(at_most(x.intrinsic("fabs"), 10.0) * -2.0)
    scale = _power_of_two(exponent)
    exponential = scale.intrinsic("fmuladd", small, scale)
    far = exponential < 0.25
    above = far.select(exponential + exponential, scale.intrinsic("fmuladd", small, scale - 1.0))
    ratio = above / (exponential + 1.0)
    return far.select(ratio - 1.0, ratio).intrinsic("copysign", x)


def sine(x: Register, quarters: int) -> Register:
    """sin(x + quarters * pi / 2), for |x| up to `MAX_ANGLE`."""
    wide = x.convert("fpext", "double")
    shifted = wide.intrinsic("fmuladd", 2 / math.pi, 1.5 * 2**52)
    whole = shifted - 1.5 * 2**52
    quadrant = shifted.convert("bitcast", "i64").convert("trunc", "i32") + quarters
    wide = whole.intrinsic(
        "fmuladd", -_QUARTER_LOW, whole.intrinsic("fmuladd", -_QUARTER_HIGH, wide)
    )
    return sine_in_quadrant(wide.convert("fptrunc", "float"), quadrant, _SIN, _COS)


def sine_in_quadrant(
    rest: Register, quadrant: Register, sines: Sequence[float], cosines: Sequence[float]
) -> Register:
    """sin(rest + quadrant * pi / 2), for |rest| up to pi / 4."""
    square = rest * rest
    odd = (square * rest).intrinsic("fmuladd", polynomial(square, sines), rest)
    even = square.intrinsic("fmuladd", polynomial(square, cosines), 1.0)
    result = (quadrant & 1).equals(0).select(odd.intrinsic("copysign", rest), even)
    return (quadrant & 2).equals(0).select(result, -result)


def angle(y: Register, x: Register) -> Register:
    """arctan2, but NaN if both are 0 or both are infinite."""
    up, along = y.intrinsic("fabs"), x.intrinsic("fabs")
    steep = up > along
    ratio = steep.select(along, up) / steep.select(up, along)
    square = ratio * ratio
    result = (square * ratio).intrinsic("fmuladd", polynomial(square, _ATAN), ratio)
    result = steep.select(-result + math.pi / 2, result)
    result = sign_bit(x).select(-result + math.pi, result)
    return result.intrinsic("copysign", y)
