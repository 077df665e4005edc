"""Plain sums in float64, for results that a faster method leaves infinite or NaN."""

import math
from collections.abc import Callable, Sequence

from ....scheduler.ir.program import DTYPES, DType
from ...codegen.arithmetic import kind_of
from ...codegen.assembly import Register
from ..gemm.panels import widened_weight


def is_nan(value: Register) -> Register:
    return value.differs(value)


def direct_sum(
    inputs_of: Callable[[Register], Register],
    stored: DType,
    shape: Sequence[int],
    record: Register,
    column: Register,
) -> Register:
    """One result, by the weight that an `InPlace` record gives. It stops at a NaN, which is final.

    `inputs_of` gives the address of the float32 channels that go with a tap.
    """
    code, (*lengths, channels, _) = column.code, shape
    total, rank = code.variable(code.constant(0, "double")), len(lengths)
    with code.loop(0, math.prod(lengths)) as tap:
        inputs, weights = inputs_of(tap), record[0] + column * record[2 + rank]
        for axis, length in enumerate(lengths):
            weights += tap // math.prod(lengths[axis + 1 :]) % length * record[1 + axis]
        channel = code.variable(0)
        with code.repeat() as leave_if:
            k = channel.get()
            leave_if(k.equals(channels) | is_nan(total.get()))
            loaded = (weights + k * record[1 + rank]).load(kind_of(stored))
            pair = (inputs + k * 4).load("float"), widened_weight(loaded, stored, DTYPES["f32"])
            x, weight = (each.convert("fpext", "double") for each in pair)
            total.set(total.get() + x * weight)
            channel.set(k + 1)
    return total.get().convert("fptrunc", "float")
