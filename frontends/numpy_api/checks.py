"""Checks that make a call fail where NumPy or Python would raise, or would use more than 64 bits.

An imported model follows its own format's rules, so it is not checked.
"""

from typing import Any

import numpy as np

from ...scheduler.ir.dims import MAX_WORD
from ...scheduler.ir.program import BOOL, INDEX, DType, TensorType
from ..capture.builder import add_op, current, emit, listener, refuse, require
from ..capture.const_eval import contents
from ..capture.shaping import broadcast, cast, splat
from ..capture.tracer import Tracer, lift

_GROWING = (np.add, np.subtract, np.multiply, np.power, np.left_shift)


def checked(x: Tracer, bad: Any, problem: str) -> Tracer:
    """`x`, in calls where no element of `bad` is true. Other calls fail with `problem`.

    A kernel can fail only by an index that is out of range, and so the host need not wait.
    """
    if listener() is None:
        return x
    flags = cast(lift(bad).value, INDEX)
    if (known := contents(flags)) is not None and known.dtype != object:
        if known.any():
            raise refuse(problem)
        return x
    lookup = add_op(
        "gather", [splat((1,), 0, INDEX), flags], [TensorType(flags.shape, INDEX)], axes=(-1,)
    )
    lookup.location += f": {problem}."
    if not flags.shape:  # So that a size can still be worked out from `x`.
        current().known[lookup.result] = np.zeros((), INDEX)
    combine = "bitwise_or" if x.dtype == BOOL else "subtract"  # Adding would lose a -0.0.
    return Tracer(emit(combine, broadcast([x.value, cast(lookup.result, x.dtype)])), x.weak)


def narrowed(x: Tracer, dtype: DType, subject: str) -> Tracer:
    """`x`, in calls where the integer `dtype` can hold all of its integers."""
    if listener() is None or np.can_cast(x.dtype, dtype):
        return x
    limits, problem = np.iinfo(dtype), f"is out of bounds for {dtype}"
    if x.ndim or (known := contents(x.value)) is None:
        return checked(
            x, np.less(x, limits.min) | np.greater(x, limits.max), f"{subject} {problem}"
        )
    for room in (known.item() - limits.min, min(limits.max, MAX_WORD) - known.item()):
        require(room, ">=", f"{subject}, ", known.item(), f", {problem}")
    return x


def with_checked_exponent(result: Tracer, exponent: Tracer) -> Tracer:
    if listener() is None or exponent.dtype.kind != "i":
        return result
    problem = "an integer cannot be raised to a negative power; make the base a float"
    return checked(result, np.less(exponent, 0), problem)


def _is_counting(operands: list[Any]) -> bool:
    """Whether they are a loop's carry and a small step, which would take years to overflow."""
    carries = [value for scope in current().scopes[1:] for value in scope.block.arguments]
    has_carry = any(isinstance(x, Tracer) and x.value in carries for x in operands)
    return has_carry and any(type(x) is int and abs(x) < 2**16 for x in operands)


def with_checked_range(result: Tracer, ufunc: np.ufunc, operands: list[Any]) -> Tracer:
    """`result` is what `ufunc` makes of Python ints in int64. Python would not have wrapped."""
    if listener() is None:
        return result
    if ufunc in (np.floor_divide, np.remainder):
        divisor = lift(operands[1])
        return checked(result, np.equal(divisor, 0), "this divides a Python integer by zero")
    if ufunc in (np.left_shift, np.right_shift):
        result = checked(result, np.less(lift(operands[1]), 0), "this shift count is negative")
    if ufunc not in _GROWING or (ufunc in (np.add, np.subtract) and _is_counting(operands)):
        return result
    left, right = (lift(operand).astype(np.float64) for operand in operands)
    estimate = left * np.exp2(right) if ufunc is np.left_shift else ufunc(left, right)
    wrapped = abs(estimate - result.astype(np.float64)) > 2.0**62
    problem = (
        "this Python integer needs more than 64 bits; compute with floats, or in smaller steps"
    )
    return checked(result, wrapped, problem)
