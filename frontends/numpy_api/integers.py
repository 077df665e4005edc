"""Python's integers have no bounds, and a module's have 64 bits: this checks that they fit.

An imported model follows its own format's rules, so it is not checked.
"""

from typing import Any

import numpy as np

from ...scheduler.ir.program import INDEX, DType, TensorType
from ..capture.builder import add_op, emit, listener, refuse, require
from ..capture.knowledge import contents
from ..capture.shaping import broadcast, cast, splat
from ..capture.tracer import Size, Tracer, lift


def checked(x: Tracer, bad: Any, problem: str) -> Tracer:
    """`x`, in calls where no element of `bad` is true. Other calls fail with `problem`.

    A kernel can fail only by an index that is out of range, and so the host need not wait.
    """
    flags = cast(lift(bad).value, INDEX)
    if (known := contents(flags)) is not None and known.dtype != object:
        if known.any():
            raise refuse(problem)
        return x
    zero = splat((1,), 0, x.dtype)
    lookup = add_op("gather", [zero, flags], [TensorType(flags.shape, x.dtype)], axes=(-1,))
    lookup.location += f": {problem}."
    return Tracer(emit("add", broadcast([x.value, lookup.result])), x.weak)


def narrowed(number: Tracer, dtype: DType) -> Tracer:
    """`number` stands for a Python int, and NumPy raises if `dtype` cannot hold one."""
    limits = np.iinfo(dtype)
    low, high = limits.min, min(limits.max, np.iinfo(INDEX).max)
    if listener() is None or dtype == INDEX:
        return number
    if (known := contents(number.value)) is None:
        bad = np.less(number, low) | np.greater(number, high)
        return checked(number, bad, f"this Python integer is out of bounds for {dtype}")
    for room in (known.item() - low, high - known.item()):
        require(room, ">=", "the Python integer ", known.item(), f" is out of bounds for {dtype}")
    return number


def with_checked_exponent(result: Tracer, exponent: Tracer) -> Tracer:
    if listener() is None or exponent.dtype.kind != "i":
        return result
    problem = "an integer cannot be raised to a negative power; make the base a float"
    return checked(result, np.less(exponent, 0), problem)


def with_checked_range(result: Tracer, ufunc: np.ufunc, operands: list[Any]) -> Tracer:
    """`result` is what `ufunc` makes of Python ints in int64. Python would not have wrapped."""
    if listener() is None:
        return result
    if ufunc in (np.floor_divide, np.remainder):
        divisor = lift(operands[1])
        return checked(result, np.equal(divisor, 0), "this divides a Python integer by zero")
    # A counter that steps by a size or a small number never gets that far.
    steps = any(isinstance(x, Size) or (type(x) is int and abs(x) < 2**32) for x in operands)
    grows = ufunc in (np.multiply, np.power, np.left_shift)
    if not grows and (steps or ufunc not in (np.add, np.subtract)):
        return result
    left, right = (lift(operand).astype(np.float64) for operand in operands)
    estimate = left * np.exp2(right) if ufunc is np.left_shift else ufunc(left, right)
    wrapped = abs(estimate - result.astype(np.float64)) > 2.0**62
    problem = (
        "this Python integer needs more than 64 bits; compute with floats, or in smaller steps"
    )
    return checked(result, wrapped, problem)
