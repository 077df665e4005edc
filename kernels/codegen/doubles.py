"""Vector code for float64 functions, by Taylor series.

Some float32 functions go through float64 too, so that 3 ** 2 comes out exact. They take fewer
terms, and meet no subnormal.
"""

import math
from collections.abc import Callable, Sequence

from .assembly import Register
from .functions import at_most, log_or_limit, log_parts, polynomial, sign_bit, sine_in_quadrant

_EXP = [1 / math.factorial(n) for n in range(2, 14)]
"""(exp(r) - 1 - r) / r**2, for |r| up to ln(2) / 2."""
_ATANH = [2 / n for n in range(3, 27, 2)]
"""(2 atanh(s) - 2 s) / s**3 as a polynomial in s**2, for |s| up to 0.172."""
_ATAN = [(-1) ** n / (2 * n + 1) for n in range(1, 20)]
"""(atan(r) - r) / r**3 as a polynomial in r**2, for |r| up to tan(pi / 8)."""
_SIN = [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 9)]
_COS = [(-1) ** n / math.factorial(2 * n) for n in range(1, 9)]
"""(sin(r) - r) / r**3 and (cos(r) - 1) / r**2 as polynomials in r**2, for |r| up to pi / 4."""
_OCTANT_LOW = 3.061616997868383e-17
"""What the float64 of pi / 4 lacks."""

# The first part has so few bits that its product with an exponent is exact.
_LN2_HIGH = 0xB17217F7 / 2**32
_LN2_LOW = 1.9082149292705877e-10
_LOG10_2 = 0.30102999566361177, 3.694239077158931e-13
_QUARTER = 1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21
"""pi / 2, likewise in parts."""
_ROUNDER = 1.5 * 2**52

Parts = Callable[[Register], tuple[Register, Register]]


def _power_of_two(exponent: Register) -> Register:
    return ((exponent + 1023) << 52).convert("bitcast", "double")


def _split(shifted: Register) -> tuple[Register, Register]:
    """The whole number that `_ROUNDER` has been added to, as a float and as an integer."""
    return shifted - _ROUNDER, shifted.convert("bitcast", "i64") - (0x4338 << 48)


def _less_one(rest: Register, terms: Sequence[float]) -> Register:
    """exp(rest) - 1."""
    return (rest * rest).intrinsic("fmuladd", polynomial(rest, terms), rest)


def _exp_parts(x: Register, terms: Sequence[float] = _EXP) -> tuple[Register, Register]:
    """A small `m` and an integer `n` for which exp(x) is (1 + m) * 2**n."""
    whole, exponent = _split(x.intrinsic("fmuladd", 1 / math.log(2), _ROUNDER))
    rest = whole.intrinsic("fmuladd", -_LN2_LOW, whole.intrinsic("fmuladd", -_LN2_HIGH, x))
    return _less_one(rest, terms), exponent


def _exponential(x: Register, low: float, high: float, parts: Parts) -> Register:
    vanishes = x < low
    small, exponent = parts(vanishes.select(0.0, at_most(x, high)))
    # Two factors, because the largest and the subnormal results need exponents that one lacks.
    half = exponent >> 1
    result = (small + 1.0) * _power_of_two(half) * _power_of_two(exponent - half)
    return vanishes.select(0.0, result)


def exp(x: Register) -> Register:
    return _exponential(x, -746.0, 710.0, _exp_parts)


def exp2(x: Register) -> Register:
    def parts(x: Register) -> tuple[Register, Register]:
        whole, exponent = _split(x + _ROUNDER)
        return _less_one((x - whole) * math.log(2), _EXP), exponent

    return _exponential(x, -1076.0, 1025.0, parts)


def expm1(x: Register) -> Register:
    small, exponent = _exp_parts(at_most((x < -40.0).select(-40.0, x), 710.0))
    # The largest results need 2**1024, which no float64 is.
    large = exponent > 64
    scale = _power_of_two(large.select(exponent - 1, exponent))
    result = scale.intrinsic("fmuladd", small, scale - 1.0)
    return large.select(result * 2.0, result).intrinsic("copysign", x)


def short_exp(x: Register) -> Register:
    """For a result that is rounded to float32."""
    small, exponent = _exp_parts(at_most((x < -110.0).select(-110.0, x), 90.0), _EXP[:7])
    scale = _power_of_two(exponent)
    return scale.intrinsic("fmuladd", small, scale)


def _near_one(x: Register) -> tuple[Register, Register]:
    """A small `r` and a whole `n` for which x is (1 + r) * 2**n."""
    subnormal = x < 2.0**-1022
    bits = subnormal.select(x * 2.0**52, x).convert("bitcast", "i64")
    exponent = (bits - 0x3FE6A09E667F3BCD) >> 52  # The bits of sqrt(1/2).
    rest = (bits - (exponent << 52)).convert("bitcast", "double") - 1.0
    exponent = subnormal.select(exponent - 52, exponent).convert("trunc", "i32")
    return rest, exponent.convert("sitofp", "double")


def _log_parts(x: Register, low: float) -> tuple[Register, Register]:
    """A whole `n` for which x / 2**n is near 1, and the logarithm of that plus `n * low`."""
    rest, whole = _near_one(x)
    ratio = rest / (rest + 2.0)
    # log(1 + rest) is 2 atanh(ratio), and 2 ratio is rest - ratio * rest.
    square = ratio * ratio
    tail = square.intrinsic("fmuladd", polynomial(square, _ATANH[:10]), -rest)
    return whole, ratio.intrinsic("fmuladd", tail, whole * low) + rest


def log(x: Register) -> Register:
    whole, small = _log_parts(x, _LN2_LOW)
    return log_or_limit(x, whole.intrinsic("fmuladd", _LN2_HIGH, small))


def log2(x: Register) -> Register:
    whole, small = _log_parts(x, 0.0)
    return log_or_limit(x, small.intrinsic("fmuladd", 1 / math.log(2), whole))


def log10(x: Register) -> Register:
    whole, small = _log_parts(x, _LOG10_2[1] * math.log(10))
    return log_or_limit(x, small.intrinsic("fmuladd", math.log10(math.e), whole * _LOG10_2[0]))


def _short_log(x: Register) -> Register:
    """Of a float32, as a float64 with ten digits. It divides only in float32, which is faster."""
    rest, whole = log_parts(x)
    guess = (rest.like(1) / (rest + 2.0)).convert("fpext", "double")
    rest, whole = (each.convert("fpext", "double") for each in (rest, whole))
    rough, error = rest * guess, guess.intrinsic("fmuladd", -(rest + 2.0), 1.0)
    ratio = rough.intrinsic("fmuladd", error, rough)
    small = ratio * polynomial(ratio * ratio, (2, *_ATANH[:5]))
    return whole.intrinsic("fmuladd", math.log(2), small)


def _leading(x: Register, bits: int) -> Register:
    """Its first bits. Products of such parts are exact, with or without a fused multiply-add."""
    return (x.convert("bitcast", "i64") & -(1 << 53 - bits)).convert("bitcast", "double")


def _long_log(x: Register) -> tuple[Register, Register]:
    """The first 26 bits of the logarithm, and about 39 more."""
    rest, whole = _near_one(x)
    inverse = rest.like(1) / (rest + 2.0)
    high, rest_high = _leading(rest * inverse, 17), _leading(rest, 26)
    low = (rest - high * 2.0 - high * rest_high - high * (rest - rest_high)) * inverse
    ratio = high + low
    # The first two terms of the series in that need more digits than a float64 has.
    square, cube = ratio * ratio, high * high * high
    second = _leading(cube * (2 / 3), 26)
    lacking = cube * 2.0 - second * 3.0 + low * 2.0 * (square + (ratio + high) * high)
    small = lacking.intrinsic("fmuladd", 1 / 3, whole.intrinsic("fmuladd", _LN2_LOW, low * 2.0))
    small = (square * square * ratio).intrinsic("fmuladd", polynomial(square, _ATANH[1:]), small)
    head = _leading(whole * _LN2_HIGH + high * 2.0 + second + small, 26)
    return head, whole * _LN2_HIGH - head + high * 2.0 + second + small


def power(x: Register, y: Register) -> Register:
    """For a positive, finite `x`. It is NaN near and beyond the ends of the normal numbers.

    The last addition takes in what the others lost, so that a power such as 3**20 is exact.
    """
    (head, tail), y_high = _long_log(x), _leading(y, 26)
    high, low = y_high * head, y.intrinsic("fmuladd", tail, (y - y_high) * head)
    whole, exponent = _split(high.intrinsic("fmuladd", 1 / math.log(2), _ROUNDER))
    is_normal = high.intrinsic("fabs") < 707.0
    high = whole.intrinsic("fmuladd", -_LN2_HIGH, high)
    low = whole.intrinsic("fmuladd", -_LN2_LOW, low)
    rest = high + low
    linear = rest + 1.0
    lost = (high - rest + low).intrinsic("fmuladd", linear, rest - (linear - 1.0))
    result = linear + (rest * rest).intrinsic("fmuladd", polynomial(rest, _EXP), lost)
    return is_normal.select(result * _power_of_two(exponent), math.nan)


def short_power(x: Register, y: Register) -> Register:
    """Of float32, for a positive, finite `x`."""
    return short_exp(_short_log(x) * y.convert("fpext", "double")).convert("fptrunc", "float")


def tanh(x: Register) -> Register:
    small, exponent = _exp_parts(at_most(x.intrinsic("fabs"), 20.0) * -2.0)
    scale = _power_of_two(exponent)
    less_one = scale.intrinsic("fmuladd", small, scale - 1.0)
    return (less_one / (less_one + 2.0)).intrinsic("copysign", x)


def arctan(x: Register) -> Register:
    """From the nearest multiple of pi / 4, the angle is at most pi / 8."""
    size = at_most(x.intrinsic("fabs"), 1e100)
    is_low, is_high = size < math.tan(math.pi / 8), size > math.tan(3 * math.pi / 8)
    above = is_low.select(size, is_high.select(-1.0, size - 1.0))
    ratio = above / is_low.select(1.0, is_high.select(size, size + 1.0))
    octants = is_low.select(0.0, is_high.select(2.0, size.like(1)))
    square = ratio * ratio
    small = (square * ratio).intrinsic("fmuladd", polynomial(square, _ATAN), octants * _OCTANT_LOW)
    return octants.intrinsic("fmuladd", math.pi / 4, small + ratio).intrinsic("copysign", x)


def angle(y: Register, x: Register) -> Register:
    """arctan2, but NaN if both are 0 or both are infinite."""
    result = arctan((y / x).intrinsic("fabs"))
    is_behind = sign_bit(x)
    return is_behind.select(-(result - 4 * _OCTANT_LOW) + math.pi, result).intrinsic("copysign", y)


def sine(x: Register, quarters: int) -> Register:
    """sin(x + quarters * pi / 2), for |x| up to `MAX_ANGLE`."""
    whole, quadrant = _split(x.intrinsic("fmuladd", 2 / math.pi, _ROUNDER))
    for part in _QUARTER:
        x = whole.intrinsic("fmuladd", -part, x)
    return sine_in_quadrant(x, quadrant + quarters, _SIN, _COS)
