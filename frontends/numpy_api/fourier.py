"""Fourier transforms of a fixed length, as products with small matrices."""

import math
from typing import Any

import numpy as np

from ...scheduler.ir.program import Array
from ..capture.builder import refuse, require
from ..capture.tracer import as_dim, lift
from .complex import Complex
from .registry import axes_of, axis_of, implements

MAX_DIRECT = 512
"""A longer transform is made of shorter ones, as its matrix grows with the square of the length."""
MAX_LENGTH = 2**24


def _turns(rows: int, columns: int, length: int, dtype: Any) -> Array:
    steps = np.outer(np.arange(rows), np.arange(columns)) % length
    return np.exp(-2j * np.pi * steps / length).astype(np.result_type(dtype, np.complex64))


def transform(x: Any, bins: int) -> Any:
    """The first `bins` of the transform along the last axis of `x`, which is real or complex."""
    *outer, length = x.shape
    dtype = x.real.dtype
    if length <= MAX_DIRECT:
        matrix = _turns(length, bins, length, dtype)
        return x @ matrix if isinstance(x, Complex) else Complex(x @ matrix.real, x @ matrix.imag)
    rows = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    if rows == 1:
        return _by_convolution(x, length)[..., :bins]
    columns = length // rows  # Cooley and Tukey's split.
    inner = transform(x.reshape(*outer, rows, columns).mT, rows)
    inner = inner * _turns(columns, rows, length, dtype)
    return transform(inner.mT, columns).mT.reshape(*outer, length)[..., :bins]


def _by_convolution(x: Any, length: int) -> Any:
    """Bluestein's method, for a length that is prime."""
    size, kind = 2 ** (2 * length).bit_length(), np.result_type(x.real.dtype, np.complex64)
    chirp = np.exp(-1j * np.pi * (np.arange(length) ** 2 % (2 * length)) / length)
    taps = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
    spectrum = transform(_resized(x * chirp.astype(kind), size), size)
    spectrum = spectrum * (np.fft.fft(taps) / size).astype(kind)
    return transform(spectrum.conj(), length).conj() * chirp.astype(kind)


def _resized(x: Any, length: int) -> Any:
    if isinstance(x, Complex):
        return x.map(lambda part: _resized(part, length))
    if isinstance(x.shape[-1], int) and x.shape[-1] >= length:
        return x[..., :length]
    padded = np.pad(x[..., :length], [(0, 0)] * (x.ndim - 1) + [(0, length)])
    return padded[..., np.arange(length)]


def fourier(x: Any, length: Any, axis: int, inverse: bool, real: bool, norm: Any = None) -> Any:
    """`real` says that the signal is real, and that its spectrum has only the first half."""
    halves = inverse and real and x.dtype == np.float16
    if not isinstance(x, Complex):
        x = lift(x).astype(np.result_type(x.dtype, np.float32 if x.dtype.kind == "f" else float))
    x = np.moveaxis(x, axis_of(axis, x.ndim), -1)
    if length is None:
        length = 2 * (x.shape[-1] - 1) if inverse and real else x.shape[-1]
    if not isinstance(length := as_dim(length), int):
        raise refuse(
            "a Fourier transform needs a fixed length: give one with `n=`, which pads or crops"
        )
    require(min(length - 1, MAX_LENGTH - length), ">=", f"a transform has 1 to {MAX_LENGTH} points")
    powers = {None: int(inverse), "backward": int(inverse), "forward": 1 - inverse, "ortho": 0.5}
    if norm not in powers:
        raise refuse(f'norm is "backward", "ortho" or "forward", but got {norm!r}')
    half = length // 2 + 1
    if inverse and real:  # Most bins stand for their mirror images too.
        counts = 1 + (np.arange(half) * 2 % length > 0).astype(x.real.dtype)
        x = _resized(x, half) * counts
    x = _resized(x, length)
    if inverse:
        result = transform(x.conj() if isinstance(x, Complex) else x, length)
        result = result.real if real else result.conj()
    else:
        result = transform(x, half if real else length)
    if powers[norm]:
        scale = length ** -powers[norm]
        result = result * scale if real and inverse else result.map(lambda part: part * scale)
    return np.moveaxis(result.astype(np.float16) if halves else result, -1, axis)


def _along_one(inverse: bool, real: bool) -> Any:
    return lambda a, n=None, axis=-1, norm=None: fourier(a, n, axis, inverse, real, norm)


def _along_several(inverse: bool, real: bool, default: Any) -> Any:
    def several(a: Any, s: Any = None, axes: Any = default, norm: Any = None) -> Any:
        chosen = axes_of(range(-len(s), 0) if axes is None and s else axes, a.ndim)
        steps = list(zip(s or [None] * len(chosen), chosen, strict=True))
        for length, axis in steps if inverse else steps[::-1]:
            length = a.shape[axis] if length == -1 else length
            a = fourier(a, length, axis, inverse, real and axis == chosen[-1], norm)
        return a

    return several


for _name, _inverse, _real in (
    *(("fft", False, False), ("ifft", True, False)),
    *(("rfft", False, True), ("irfft", True, True)),
):
    implements(getattr(np.fft, _name))(_along_one(_inverse, _real))
    implements(getattr(np.fft, f"{_name}2"))(_along_several(_inverse, _real, (-2, -1)))
    implements(getattr(np.fft, f"{_name}n"))(_along_several(_inverse, _real, None))


def _shift(sign: int) -> Any:
    def shift(x: Any, axes: Any = None) -> Any:
        chosen = axes_of(axes, x.ndim)
        return np.roll(x, [sign * (x.shape[axis] // 2) for axis in chosen], chosen)

    return shift


implements(np.fft.fftshift)(_shift(1))
implements(np.fft.ifftshift)(_shift(-1))
