"""Functions of sampled values: convolution, slopes, areas and polynomials."""

from typing import Any

import numpy as np

from ...scheduler.ir import dims
from ...scheduler.ir.dims import Dim
from ..capture.builder import emit, refuse, require
from ..capture.shaping import piece
from ..capture.tracer import Tracer, as_size, lift
from .arranging import arange, checked_shape, moveaxis
from .control import cond
from .registry import axis_of, implements
from .ufuncs import promoted

BLOCK = 32
"""The results of a convolution that one row of its matmul gives."""


def _convolve(a: Any, v: Any, mode: str, leans_late: Any) -> Any:
    """`leans_late` says, from the two lengths, whether "same" starts one element later."""
    a, v = (np.atleast_1d(lift(x)) for x in (a, v))
    if a.ndim != 1 or v.ndim != 1 or mode not in ("full", "same", "valid"):
        raise refuse('this takes two vectors, and the mode "full", "same" or "valid"')
    (n,), (m,) = a.value.shape, v.value.shape
    shorter, longer = dims.minimum(n, m), dims.maximum(n, m)
    require(shorter - 1, ">=", "cannot convolve an empty vector")
    start, count = {
        "full": (0, n + m - 1),
        "same": (dims.floordiv(shorter - 1 + leans_late(n, m), 2), longer),
        "valid": (shorter - 1, longer - shorter + 1),
    }[mode]
    dtype = np.result_type(a.dtype, v.dtype)

    def slide(signal: Any, taps: Any) -> Any:
        operands = signal.astype(dtype), taps[::-1].astype(dtype), start, count
        if dtype.kind != "f":
            return _by_windows(*operands)
        is_finite = np.isfinite(np.sum(signal) + np.sum(taps))
        return cond(is_finite, lambda: _by_blocks(*operands), lambda: _by_windows(*operands))

    # The work goes with the number of taps, so the shorter vector gives those.
    if isinstance(n, int) != isinstance(m, int):
        return slide(a, v) if isinstance(m, int) else slide(v, a)
    return cond(as_size(n) >= as_size(m), lambda: slide(a, v), lambda: slide(v, a))


def _windows(signal: Any, first: Dim, count: Dim, length: Dim, step: int) -> Any:
    """`count` windows from `first` on, with zeros outside the signal, and what lies inside it."""
    places = arange(0, as_size(count), 1)[:, None] * step + arange(0, as_size(length), 1)
    places = places + as_size(first)
    inside = (places >= 0) & (places < signal.shape[0])
    return np.where(inside, signal[np.where(inside, places, 0)], signal.dtype.type(0)), inside


def _by_windows(signal: Any, taps: Any, start: Dim, count: Dim) -> Any:
    length = taps.value.shape[0]
    windows, inside = _windows(signal, start - length + 1, count, length, 1)
    return np.sum(windows * taps, 1, taps.dtype, where=inside)


def _by_blocks(signal: Any, taps: Any, start: Dim, count: Dim) -> Any:
    """As a matmul by a Toeplitz matrix. Its zeros would turn an infinity into NaN."""
    length = taps.value.shape[0]
    blocks, reach = dims.ceildiv(count, BLOCK), length + BLOCK - 1
    margin = as_size(dims.maximum(length - 1, 0))
    padded = lift(np.pad(signal, (margin, margin + BLOCK))).value
    used = piece(padded, 0, start, dims.maximum(blocks * BLOCK + length - 1, 0))
    windows = emit("unfold", [used], (blocks, reach), axis=0, step=BLOCK, dilation=1)
    toeplitz, _ = _windows(taps, 0, BLOCK, reach, -1)
    return Tracer(piece((Tracer(windows) @ toeplitz.T).reshape(-1).value, 0, 0, count))


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    return _convolve(a, v, mode, lambda n, m: 0)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    is_swapped = lambda n, m: dims.minimum(dims.maximum(m - n, 0), 1)  # noqa: E731
    return _convolve(a, np.flip(lift(v)), mode, is_swapped)


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    heights = moveaxis(lift(y), axis, -1)
    if x is not None:
        dx = np.diff(lift(x) if np.ndim(x) == 1 else moveaxis(lift(x), axis, -1))
    return np.sum(dx * (heights[..., 1:] + heights[..., :-1]) / 2.0, -1)


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None) -> Any:
    y = f if f.dtype.kind == "f" else f.astype(np.float64)
    axes = [axis_of(at, y.ndim) for at in (range(y.ndim) if axis is None else np.ravel(axis))]
    if len(varargs) not in (0, 1, len(axes)) or any(map(np.ndim, varargs)):
        raise refuse("np.gradient takes one even spacing, or one for each axis")
    spacings = varargs if len(varargs) > 1 else (varargs or (1.0,)) * len(axes)
    slopes = []
    for at, spacing in zip(axes, spacings, strict=True):
        require(y.value.shape[at] - 2, ">=", "a gradient needs two elements along each axis")
        slopes.append((_rises(y, at) / spacing).astype(y.dtype))
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _rises(y: Any, axis: int) -> Any:
    """Central differences, and one-sided ones at the ends."""
    size = y.value.shape[axis]

    def rise(start: Dim, count: Dim, gap: int) -> Any:
        low, high = (Tracer(piece(y.value, axis, at, count)) for at in (start, start + gap))
        return np.subtract(high, low) / gap

    return np.concatenate([rise(0, 1, 1), rise(0, size - 2, 2), rise(size - 2, 1, 1)], axis)


@implements(np.unwrap)
def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * np.pi) -> Any:
    at, half = axis_of(axis, p.ndim), period / 2
    dtype = promoted([p, period])
    if dtype.kind != "f":
        raise refuse("np.unwrap needs floats here: give the period as one")
    size = p.value.shape[at]
    first = dims.minimum(size, 1)
    earlier, later = (Tracer(piece(p.value, at, start, size - first)) for start in (0, first))
    steps = np.not_equal(later, earlier) if p.dtype == bool else np.subtract(later, earlier)
    short = (steps + half) % period - half
    short = np.where((short == -half) & (steps > 0), half, short)
    jumps = np.where(abs(steps) < (half if discont is None else discont), 0, short - steps)
    parts = Tracer(piece(p.value, at, 0, first)), later + np.cumsum(jumps, at)
    return np.concatenate(parts, at, dtype=dtype)


@implements(np.ediff1d)
def ediff1d(ary: Any) -> Any:
    flat = np.ravel(ary)
    return flat[1:] - flat[:-1]


@implements(np.vander)
def vander(x: Any, N: Any = None, increasing: bool = False) -> Any:
    if x.ndim != 1:
        raise refuse(f"np.vander takes a vector, but got {x!r}")
    (count,) = checked_shape(x.shape[0] if N is None else N)
    column = x.astype(np.promote_types(x.dtype, np.int64))[:, None]
    powers = np.cumprod(np.where(arange(0, as_size(count), 1) == 0, 1, column), 1)
    return powers if increasing else powers[:, ::-1]


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    at = Tracer(lift(x).value)
    result: Any = np.zeros_like(at)
    for coefficient in lift(p):
        result = result * at + coefficient
    return result


@implements(np.sinc)
def sinc(x: Any) -> Any:
    angle = np.pi * x
    return np.where(angle == 0, 1, np.sin(angle) / angle)
