"""Packing truth values into bytes, and taking those apart again."""

from typing import Any

import numpy as np

from ..capture.builder import refuse
from ..capture.tracer import lift
from .arranging import ravel
from .registry import implements


def _shifts(bitorder: str) -> Any:
    if bitorder not in ("big", "little"):
        raise refuse(f'`bitorder` is "big" or "little", but got {bitorder!r}')
    return np.arange(8, dtype=np.uint8)[:: -1 if bitorder == "big" else 1]


def _lines(a: Any, axis: Any) -> Any:
    return ravel(a) if axis is None else np.moveaxis(np.atleast_1d(lift(a)), axis, -1)


@implements(np.packbits)
def packbits(a: Any, /, axis: Any = None, bitorder: str = "big") -> Any:
    lines = _lines(a, axis)
    if lines.dtype.kind == "f":
        raise refuse(f"np.packbits takes integers or booleans, but got {lines.dtype}")
    *batch, length = lines.shape
    count = (length + 7) // 8
    bits = np.pad(lines != 0, [*[(0, 0)] * len(batch), (0, 8 * count - length)])
    packed: Any = np.sum(bits.reshape(*batch, count, 8) << _shifts(bitorder), -1, np.uint8)
    return np.moveaxis(packed, -1, axis or 0)


@implements(np.unpackbits)
def unpackbits(a: Any, /, axis: Any = None, *, bitorder: str = "big") -> Any:
    lines = _lines(a, axis)
    if lines.dtype != np.uint8:
        raise refuse(f"np.unpackbits takes uint8, but got {lines.dtype}")
    bits = lines[..., None] >> _shifts(bitorder) & 1
    return np.moveaxis(bits.reshape(*lines.shape[:-1], 8 * lines.shape[-1]), -1, axis or 0)
