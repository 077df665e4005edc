"""Convolutions and pools: how their windows slide, and what they mean in NumPy.

Their operand is (batch, *sizes, channels), and a convolution's weight is (*lengths, channels in a
group, features). What a window holds of the operand's outside counts for nothing, so the result may
have any number of windows along each axis.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from . import dims
from .dims import Dim
from .elementwise import identity
from .program import Array, Op, TensorType


class Window(NamedTuple):
    """So many `windows` of `length` taps each, along an axis of `size` elements."""

    size: Dim
    windows: Dim
    length: int
    step: int
    dilation: int
    before: Dim
    """How far in front of the axis the first window starts."""

    def position(self, window: Dim, tap: Dim) -> Dim:
        return window * self.step + tap * self.dilation - self.before

    @property
    def overhang(self) -> Dim:
        """How far past the end of the axis the last window reaches."""
        return self.position(self.windows - 1, self.length - 1) + 1 - self.size

    @property
    def stays_inside(self) -> bool:
        room = self.size - self.length - (self.length - 1) * (self.dilation - 1)
        fitting = self.windows == dims.floordiv(room, self.step) + 1
        return self.before == 0 and (fitting or dims.nonnegative(-self.overhang))


def windows_of(op: Op) -> list[Window]:
    """One for each axis that a convolution or a pool slides along."""
    lengths = op.attrs["lengths"] if op.name == "pool" else op.operands[1].shape[:-2]
    return _windows(op.operands[0].shape, op.result.shape, lengths, op.attrs)


def has_one_tap(op: Op) -> bool:
    """Whether each window is one element of the operand, and never its padding."""
    return all(axis.length == 1 and axis.stays_inside for axis in windows_of(op))


def _windows(
    source: Sequence[Dim], result: Sequence[Dim], lengths: Sequence[Any], attrs: Mapping[str, Any]
) -> list[Window]:
    sliding = attrs["steps"], attrs["dilations"], attrs["before"]
    axes = zip(source[1:-1], result[1:-1], lengths, *sliding, strict=True)
    return [Window(*axis) for axis in axes]


def _taps(windows: Sequence[Any]) -> Iterator[tuple[tuple[int, ...], Any, Any]]:
    """Each tap, with the results for which it lies inside the operand, and where it lies then."""
    for tap in product(*(range(axis.length) for axis in windows)):
        results, sources = [slice(None)], [slice(None)]
        for axis, offset in zip(windows, tap, strict=True):
            start = axis.position(0, offset)
            first = max(-(start // axis.step), 0)
            stop = min((axis.size - 1 - start) // axis.step + 1, axis.windows)
            if first >= stop:
                break
            results.append(slice(first, stop))
            sources.append(slice(start + first * axis.step, start + stop * axis.step, axis.step))
        else:
            yield tap, tuple(results), tuple(sources)


def run_conv(arrays: Sequence[Array], attrs: Mapping[str, Any], result: TensorType) -> Array:
    x, weight = arrays
    groups, (depth, features) = attrs["groups"], weight.shape[-2:]
    shape: Any = result.shape
    sums = np.zeros(shape, result.dtype)
    for tap, results, sources in _taps(_windows(x.shape, shape, weight.shape[:-2], attrs)):
        part = x[sources]
        if depth == 1:
            sums[results] += np.repeat(part, features // groups, -1) * weight[tap][0]
        elif part.size:
            rows = part.reshape(-1, groups, depth).swapaxes(0, 1)
            products = rows @ weight[tap].reshape(depth, groups, features // groups).swapaxes(0, 1)
            sums[results] += products.swapaxes(0, 1).reshape(*part.shape[:-1], features)
    return sums


def run_pool(arrays: Sequence[Array], attrs: Mapping[str, Any], result: TensorType) -> Array:
    (x,), combine = arrays, attrs["combine"]
    shape: Any = result.shape
    totals: Array = np.full(shape, identity(combine, x.dtype))
    for _, results, sources in _taps(_windows(x.shape, shape, attrs["lengths"], attrs)):
        totals[results] = getattr(np, combine)(totals[results], x[sources])
    return totals
