"""Python's operators. Between arrays they are ufuncs, and between Python numbers Python's own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...scheduler.ir.program import BOOL, INDEX
from ..capture.builder import refuse
from ..capture.shaping import cast
from ..capture.tracer import Size, Tracer, lift
from .checks import checked, with_checked_range
from .registry import implements
from .ufuncs import apply, is_complex

_BITWISE = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)


@implements("operator")
def operate(ufunc: np.ufunc, operands: Sequence[Any]) -> Any:
    if any(operand is None or isinstance(operand, str) for operand in operands):
        x = operands[0]
        if ufunc in (np.equal, np.not_equal) and isinstance(x, Tracer) and x.is_array:
            return np.full_like(x, ufunc is np.not_equal, bool)
        return NotImplemented
    if any(map(is_complex, operands)):
        return apply(ufunc, "__call__", operands, {})
    if all(map(_is_python_number, operands)):
        return _operate_as_python(ufunc, operands)
    if any(isinstance(operand, list | tuple) for operand in operands):
        (number,) = (lift(operand) for operand in operands if not isinstance(operand, list | tuple))
        repeats = ufunc is np.multiply and number.dtype.kind in "iu" and not number.is_array
        if repeats or number.weak:
            raise refuse(
                "with a list, this operator would not work element by element, and a list cannot "
                "have a length that varies. Use `tl.full`, `np.tile` or `tl.asarray`"
            )
    if ufunc is np.power and isinstance(operands[0], Tracer) and operands[0].is_array:
        # An array's `**` takes these short cuts, which differ for bools, zeros and infinities.
        if type(operands[1]) is int and operands[1] == 2:
            return np.square(operands[0])
        if type(operands[1]) is float and operands[1] == 0.5 and operands[0].dtype.kind == "f":
            return np.sqrt(operands[0])
    return apply(ufunc, "__call__", operands, {})


def _is_python_number(item: Any) -> bool:
    return type(item) in (bool, int, float, Size) or (isinstance(item, Tracer) and item.weak)


def _operate_as_python(ufunc: np.ufunc, operands: Sequence[Any]) -> Any:
    def is_bool(item: Any) -> bool:
        return type(item) is bool or (isinstance(item, Tracer) and item.dtype == BOOL)

    def counted(item: Any) -> Any:
        return int(item) if type(item) is bool else Tracer(cast(item.value, INDEX), weak=True)

    numbers = list(operands)
    if ufunc not in _BITWISE or not all(map(is_bool, numbers)):
        numbers = [counted(item) if is_bool(item) else item for item in numbers]
    if ufunc is np.power and type(numbers[1]) is int and numbers[1] < 0:
        numbers[1] = float(numbers[1])
    result = apply(ufunc, "__call__", numbers, {})
    result.weak = True
    return with_checked_range(result, ufunc, numbers) if result.dtype == INDEX else result


@implements("item")
def item_of(x: Tracer) -> Tracer:
    number = x.reshape(())
    if x.dtype == np.uint64:
        number = checked(number, number >= 2**63, "this Python integer needs more than 64 bits")
    dtype = {"b": BOOL, "f": np.dtype(np.float64)}.get(x.dtype.kind, INDEX)
    return Tracer(cast(number.value, dtype), weak=True)
