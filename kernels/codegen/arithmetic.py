"""The LLVM lowering of each elementwise operation. None uses fast-math, and none can trap."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from ...scheduler.ir.program import DType
from . import doubles, functions, identities
from .assembly import Register, bits_of

Lowering = Callable[..., Register]
"""From whether the operands are signed integers, and the operands, to the result."""
Function = Callable[..., Register]
"""From the operands alone."""


def kind_of(dtype: DType) -> str:
    """The type of an element in a register. In memory a bool is a byte."""
    if dtype.kind == "f":
        return {2: "half", 4: "float", 8: "double"}[dtype.itemsize]
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def _libm(name: str, signed: bool, *operands: Register) -> Register:
    """Call the C library, one element at a time."""
    first = operands[0]
    code, name = first.code, f"{name}f" if first.kind == "float" else name
    if not first.vector_width:
        return code.call(name, first.kind, *operands)
    width = bits_of(first.kind) // 8
    spills = [code.words(first.vector_width) for _ in operands]
    for spill, operand in zip(spills, operands, strict=True):
        spill.store(operand)
    with code.loop(0, first.vector_width * width, width) as offset:
        scalars = [(spill + offset).load(first.kind) for spill in spills]
        (spills[0] + offset).store(code.call(name, first.kind, *scalars))
    return spills[0].load(first.kind, first.vector_width)


def _vectorised(name: str, single: Function, double: Function | None = None) -> Lowering:
    """Vector code for float32, and perhaps for float64. `name` is the C library's."""

    def lower(signed: bool, *operands: Register) -> Register:
        vector = single if operands[0].kind == "float" else double
        return _libm(name, signed, *operands) if vector is None else vector(*operands)

    return lower


def _except_where(hard: Register, usual: Register, name: str, *operands: Register) -> Register:
    """The `usual` result, or else the C library's."""
    result = usual.code.variable(usual)
    with usual.code.when(any_true(hard)):
        result.set(hard.select(_libm(name, False, *operands), usual))
    return result.get()


def _exp2(x: Register) -> Register:
    return doubles.short_exp(x.convert("fpext", "double") * math.log(2)).convert("fptrunc", "float")


def _identity(name: str, limits: dict[str, float] | None = None) -> Lowering:
    """Vector code for both types. Beyond `limits`, the C library takes over."""

    def lower(signed: bool, x: Register) -> Register:
        usual: Register = getattr(identities, name)(x)
        if limits is None:
            return usual
        far = x.intrinsic("fabs") > limits[x.kind]
        return _except_where(far, usual, name.replace("arc", "a"), x)

    return lower


def _angle(angle: Function, y: Register, x: Register) -> Register:
    usual = angle(y, x)
    return _except_where(usual.differs(usual), usual, "atan2", y, x)


def _float_power(x: Register, y: Register) -> Register:
    power, is_zero = doubles.short_power if x.kind == "float" else doubles.power, x.equals(0.0)
    usual = is_zero.select(x, power(x, y))
    is_plain = (x < math.inf) & ~functions.sign_bit(x) & (~is_zero | (y > 0.0))
    return _except_where(~is_plain | usual.differs(usual), usual, "pow", x, y)


def any_true(mask: Register) -> Register:
    if not mask.vector_width:
        return mask
    return mask.code.call(f"llvm.vector.reduce.or.{mask.suffix}", "i1", mask)


def _intrinsic(name: str) -> Lowering:
    return lambda signed, x, *others: x.intrinsic(name, *others)


def _compare(relation: str) -> Lowering:
    return lambda signed, x, y: x.binary(
        f"fcmp o{relation}" if x.is_float else f"icmp {'s' if signed else 'u'}{relation}", y
    )


def _extreme(name: str, signed: bool, x: Register, y: Register) -> Register:
    if x.is_float:
        # If either is NaN, so is the result.
        better = (y < x) if name == "min" else (y > x)
        return y.differs(y).select(y, better.select(y, x))
    return x.intrinsic(("s" if signed else "u") + name, y)


def _absolute(signed: bool, x: Register) -> Register:
    return x.intrinsic("fabs") if x.is_float else (x < 0).select(-x, x) if signed else x


def _sign(signed: bool, x: Register) -> Register:
    if x.is_float:
        return (x > 0).select(1, (x < 0).select(-1, x.equals(0).select(0, x)))
    return x.max(-1).min(1) if signed else x.intrinsic("umin", 1)


def _truncated(signed: bool, x: Register, y: Register) -> tuple[Register, Register]:
    """Integer quotient and remainder, as in C, but both 0 for a divisor of 0."""
    zero = y.equals(0)
    minus_one = y.equals(-1) if signed else zero
    safe = (zero | minus_one).select(1, y)
    if x.vector_width and y.known is None and bits_of(x.kind) <= 32:
        # No CPU divides vectors of integers. Their quotient in a wider float truncates exactly.
        real, sign = "float" if bits_of(x.kind) == 8 else "double", "s" if signed else "u"
        above, below = (each.convert(f"{sign}itofp", real) for each in (x, safe))
        quotient = (above / below).convert(f"fpto{sign}i", x.kind)
    else:
        quotient = x.binary("sdiv" if signed else "udiv", safe)
    return zero.select(0, minus_one.select(-x, quotient)), x - quotient * safe


def _fmod(signed: bool, x: Register, y: Register) -> Register:
    return _libm("fmod", signed, x, y) if x.is_float else _truncated(signed, x, y)[1]


def _overshoots(rest: Register, y: Register) -> Register:
    return rest.differs(0) & ((rest < 0) ^ (y < 0))


def _remainder(signed: bool, x: Register, y: Register) -> Register:
    rest = _fmod(signed, x, y)
    if not (signed or x.is_float):
        return rest
    result = _overshoots(rest, y).select(rest + y, rest)
    return (
        rest.equals(0).select(x.like(0).intrinsic("copysign", y), result) if x.is_float else result
    )


def _floor_divide(signed: bool, x: Register, y: Register) -> Register:
    if not x.is_float:
        quotient, rest = _truncated(signed, x, y)
        return _overshoots(rest, y).select(quotient - 1, quotient) if signed else quotient
    # From the exact remainder, because x / y may round up to the next integer.
    rest = _fmod(signed, x, y)
    nearly = (x - rest) / y
    nearly = _overshoots(rest, y).select(nearly - 1, nearly)
    below = nearly.intrinsic("floor")
    result = (nearly - below > 0.5).select(below + 1, below)
    result = nearly.equals(0).select(x.like(0).intrinsic("copysign", x / y), result)
    return y.equals(0).select(x / y, result)


def _power(signed: bool, x: Register, y: Register) -> Register:
    if x.is_float:
        return _float_power(x, y)
    code = x.code
    result, square, left = code.variable(x.like(1)), code.variable(x), code.variable(y)
    with code.loop(0, bits_of(x.kind)):
        result.set((left.get() & 1).equals(0).select(result.get(), result.get() * square.get()))
        square.set(square.get() * square.get())
        left.set(left.get().binary("lshr", 1))
    if not signed:
        return result.get()
    return ((y < 0) & x.differs(1) & x.differs(-1)).select(0, result.get())


def _shift(opcode: str, signed: bool, x: Register, y: Register) -> Register:
    last = bits_of(x.kind) - 1
    amount = y.intrinsic("umin", last)
    if opcode == "lshr" and signed:
        return x >> amount
    return y.equals(amount).select(x.binary(opcode, amount), 0)


_MAX_ANGLES = dict.fromkeys(("float", "double"), functions.MAX_ANGLE)

LOWERINGS: dict[str, Lowering] = {
    **{name: partial(_libm, name) for name in ("hypot", "nextafter")},
    **{name: _identity(name) for name in ("log1p", "arcsin", "arccos", "arctanh", "cbrt")},
    **{name: _identity(name, _MAX_ANGLES) for name in ("sin", "cos", "tan")},
    **{name: _identity(name, identities.MAX_EXPONENT) for name in ("sinh", "cosh")},
    **{name: _identity(name, identities.MAX_SQUARED) for name in ("arcsinh", "arccosh")},
    "exp": _vectorised("exp", functions.exp, doubles.exp),
    "log": _vectorised("log", functions.log, doubles.log),
    "tanh": _vectorised("tanh", functions.tanh, doubles.tanh),
    "erf": _vectorised("erf", functions.erf),
    "expm1": _vectorised("expm1", functions.expm1, doubles.expm1),
    "exp2": _vectorised("exp2", _exp2, doubles.exp2),
    "log2": _vectorised("log2", partial(functions.log_to, 2), doubles.log2),
    "log10": _vectorised("log10", partial(functions.log_to, 10), doubles.log10),
    "arctan": _vectorised("atan", lambda x: functions.angle(x, x.like(1)), doubles.arctan),
    "arctan2": _vectorised(
        "atan2", partial(_angle, functions.angle), partial(_angle, doubles.angle)
    ),
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "rint", "trunc", "copysign")},
    "clone": lambda signed, x: x,
    "add": lambda signed, x, y: x + y,
    "subtract": lambda signed, x, y: x - y,
    "multiply": lambda signed, x, y: x * y,
    "divide": lambda signed, x, y: x / y,
    "negative": lambda signed, x: -x,
    "absolute": _absolute,
    "sign": _sign,
    "maximum": partial(_extreme, "max"),
    "minimum": partial(_extreme, "min"),
    "fmod": _fmod,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "power": _power,
    "bitwise_and": lambda signed, x, y: x & y,
    "bitwise_or": lambda signed, x, y: x | y,
    "bitwise_xor": lambda signed, x, y: x ^ y,
    "invert": lambda signed, x: ~x,
    "left_shift": partial(_shift, "shl"),
    "right_shift": partial(_shift, "lshr"),
    "equal": lambda signed, x, y: x.equals(y),
    "not_equal": lambda signed, x, y: x.differs(y),
    "less": _compare("lt"),
    "less_equal": _compare("le"),
    "signbit": lambda signed, x: functions.sign_bit(x),
}


def _next_half(x: Register, y: Register) -> Register:
    bits = x.convert("bitcast", "i16")
    stepped = ((x < y) ^ (bits < 0)).select(bits + 1, bits - 1).convert("bitcast", "half")
    result = x.equals(0).select(x.like(2.0**-24).intrinsic("copysign", y), stepped)
    return (x.differs(x) | y.differs(y)).select(x + y, x.equals(y).select(x, result))


def apply(name: str, dtype: DType, operands: Sequence[Register]) -> Register:
    """The operation `name` on operands of `dtype`. Like NumPy, it does float16 in float32."""
    operands = operands[0].code.match(*operands)
    if operands[0].kind != "half" or name == "clone":
        return LOWERINGS[name](dtype.kind == "i", *operands)
    if name == "nextafter":
        return _next_half(*operands)
    result = LOWERINGS[name](False, *(operand.convert("fpext", "float") for operand in operands))
    return result.convert("fptrunc", "half") if result.is_float else result


def _to_float_for_half(x: Register) -> Register:
    """A double as a float that rounds to the same half: an inexact result is made odd."""
    near = x.convert("fptrunc", "float")
    back, bits = near.convert("fpext", "double"), near.convert("bitcast", "i32")
    bits = (back.intrinsic("fabs") > x.intrinsic("fabs")).select(bits - 1, bits)
    return back.binary("fcmp one", x).select(bits | 1, bits).convert("bitcast", "float")


def cast(x: Register, source: DType, target: DType) -> Register:
    kind = kind_of(target)
    if x.kind == "half" and kind != "half":
        x = x.convert("fpext", "float")
    if kind == "i1":
        return x.differs(0)
    if target.kind == "f":
        if not x.is_float:
            x = x.convert(
                "sitofp" if source.kind == "i" else "uitofp", kind.replace("half", "float")
            )
        elif (x.kind, kind) == ("double", "half"):
            x = _to_float_for_half(x)
        return x.convert("fpext" if bits_of(kind) > bits_of(x.kind) else "fptrunc", kind)
    if x.is_float:
        # Out of range the result is unspecified, as in NumPy, but `freeze` makes it a number.
        wide = x.convert(
            "fptosi", "i32" if target.itemsize < 4 or target.str[1:] == "i4" else "i64"
        )
        if (target.kind, target.itemsize) == ("u", 8):
            wide = (x < 0).select(wide, x.convert("fptoui", "i64"))
        x = x.code.emit(wide.kind, wide.vector_width, f"freeze {wide}")
    extend = "sext" if source.kind == "i" else "zext"
    return x.convert(extend if bits_of(kind) > bits_of(x.kind) else "trunc", kind)
