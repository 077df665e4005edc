"""Finds the int32 matmuls and convolutions that are quantised GEMMs: uint8 times int8."""

import math

import numpy as np

from ....scheduler.ir.indexing import under_views
from ....scheduler.ir.program import BYTE, Array, Op, Value
from ....scheduler.ir.rewriting import Rewriter
from .products import MAX_INT8_DEPTH


def as_int8_gemm(new: Rewriter, op: Op) -> Value | None:
    """The same result from an `int8_gemm`, if `op` is `cast(x) - zero` times a small weight."""
    left, constant = op.operands[0], op.operands[1].made_by("constant")
    if left.dtype != np.int32 or constant is None or op.attrs.get("groups", 1) != 1:
        return None
    weight = constant.attrs["value"]
    fits = 0 < math.prod(weight.shape[:-1]) <= MAX_INT8_DEPTH and weight.shape[-2] % 4 == 0
    if not (fits and weight.size) or (op.name == "matmul" and weight.ndim > 2):
        return None
    taps = tuple(range(weight.ndim - 1))
    low, high = weight.min(taps).astype(np.int64), weight.max(taps).astype(np.int64)
    if (high - low).max() > 255 or (found := _uint8_behind(new, left)) is None:
        return None
    attrs = {key: attr for key, attr in op.attrs.items() if key != "groups"}

    def product(values: Array) -> Value:
        x, zero = found
        constants = values.astype(np.int8), values.sum(taps, np.int32)
        return new.make("int8_gemm", [x, *map(new.constant, constants), zero], shape, **attrs)

    # Unsigned weights less their zero point span a byte, but not the signed one. The part that is
    # taken off a column is multiplied by the sum of the row, which is a product by ones.
    offsets, shape = np.clip(0, high - 127, low + 128).astype(np.int32), op.result.shape
    if not offsets.any():
        return product(weight)
    sums, spread = product(np.ones_like(weight[..., :1])), (*[1] * (len(shape) - 1), -1)
    factors = [
        new.make("broadcast", [v], shape) for v in (sums, new.constant(offsets.reshape(spread)))
    ]
    return new.make("add", [product(weight - offsets), new.make("multiply", factors)])


def _uint8_behind(new: Rewriter, value: Value) -> tuple[Value, Value] | None:
    """The uint8 values and their zero point, if `value` is their difference."""
    if (transpose := value.made_by("transpose")) is not None:
        found = _uint8_behind(new, transpose.operands[0])
        return found and (new.transpose(found[0], transpose.attrs["axes"]), found[1])
    difference = value.made_by("subtract")
    x = _uncast(value if difference is None else difference.operands[0])
    if x is None:
        return None
    if difference is None:
        return x, new.constant(np.zeros((), BYTE))
    zero = under_views(difference.operands[1])
    if (splat := zero.made_by("splat")) is not None and 0 <= splat.attrs["value"] <= 255:
        return x, new.constant(splat.attrs["value"].astype(BYTE))
    if (given := _uncast(zero)) is not None and given.tensor.size == 1:
        return x, new.reshape(given, ())
    return None


def _uncast(value: Value) -> Value | None:
    cast = value.made_by("cast")
    return cast.operands[0] if cast is not None and cast.operands[0].dtype == BYTE else None
