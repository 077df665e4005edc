"""Random numbers that are fresh in each call.

A call is given a key. Each draw moves the key on, and hashes it with each element's position, so
no element depends on another, or on how the work is split among lanes.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...errors import InputError
from ...scheduler.ir.program import DType, TensorType, Value
from ..capture.builder import KEY, active_capture, current
from ..capture.shaping import iota, retype
from ..capture.tracer import Tracer
from .arranging import checked_shape
from .state import threaded

_STEP = 0x9E3779B97F4A7C15


def _mixed(x: Any) -> Any:
    """The output function of SplitMix64."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def next_key() -> Any:
    capture = current()

    def argument() -> Value:
        arguments = capture.scopes[0].block.arguments
        arguments.append(Value(TensorType((), np.dtype(np.uint64))))
        return arguments[-1]

    key = Tracer(threaded(capture, KEY, argument)) + _STEP
    capture.scope.states[KEY] = key.value
    return _mixed(key)


def _fractions(shape: Any, dtype: DType) -> Any:
    """From 0 up to 1, with as many random bits as `dtype` holds."""
    sizes, digits = checked_shape(shape), np.finfo(dtype).nmant + 1
    positions = Tracer(retype(iota(math.prod(sizes)), sizes)).astype(np.uint64)
    bits = _mixed(positions * _STEP + next_key()) >> (64 - digits)
    return bits.astype(np.int32 if digits < 32 else np.int64).astype(dtype) * 2.0**-digits


def _checked_float(dtype: DTypeLike) -> DType:
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise InputError(f"random numbers are float32 or float64, but got {np.dtype(dtype)}")
    return np.dtype(dtype)


def uniform(shape: Any = (), dtype: DTypeLike = "float32") -> Any:
    """Random numbers from 0 up to but not including 1, drawn anew in each call of a module."""
    kind = _checked_float(dtype)
    if active_capture() is None:
        return np.random.default_rng().random(shape, kind)
    return _fractions(shape, kind)


def normal(shape: Any = (), dtype: DTypeLike = "float32") -> Any:
    """Random numbers of mean 0 and variance 1, drawn anew in each call of a module."""
    kind = _checked_float(dtype)
    if active_capture() is None:
        return np.random.default_rng().standard_normal(shape, kind)
    radius = np.sqrt(-2 * np.log(1 - _fractions(shape, kind)))  # Box and Muller's method.
    return radius * np.cos(_fractions(shape, kind) * (2 * math.pi))
