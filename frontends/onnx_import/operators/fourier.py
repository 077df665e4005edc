"""Short Fourier transforms, as products with the matrix of the transform."""

from typing import Any

import numpy as np

from ....scheduler.ir.program import Array
from ...numpy_api.registry import axis_of
from ..node import Node, NoLowering, count_up, dtype_of, operator
from ..sizes import checked_sizes
from ..windows import Sliding, windows
from .shapes import pad_axis

MAX_LENGTH = 2048
"""The matrix grows as the square of the length, so longer transforms are left to NumPy's FFT."""


def _length(node: Node, given: Any, default: Any) -> int:
    (length,) = node.integers("length", given) or [default]
    if not isinstance(length, int) or not 0 < length <= MAX_LENGTH:
        raise NoLowering("its length varies, or is large")
    return length


def _turns(length: int, rows: int, columns: int) -> Array:
    steps = np.outer(np.arange(rows), np.arange(columns)) % length
    return np.exp(-2j * np.pi * steps / length)


def _apply(x: Any, matrix: Array) -> Any:
    """The last axis of `x` holds a real part and perhaps an imaginary one, as the result's does."""
    *outer, rows, parts = x.shape
    if not isinstance(parts, int) or parts not in (1, 2):
        raise NoLowering("the last axis of its signal is not known to have size 1 or 2")
    by_part = np.stack([matrix, matrix * 1j][:parts], 1)
    real = np.stack([by_part.real, by_part.imag], -1).reshape(rows * parts, -1)
    # In float32 a long sum would leave far more noise in the empty bins than an FFT does.
    flat = x.astype(np.float64).reshape(*outer, rows * parts)
    return (flat @ real).reshape(*outer, matrix.shape[1], 2)


@operator("DFT")
def dft(node: Node, x: Any, length: Any = None, axis: Any = None) -> Any:
    (at,) = [node["axis"]] if node.opset < 20 else node.integers("axis", axis) or [-2]
    at = axis_of(at, x.ndim)
    size, to_real = x.shape[at], node["inverse"] and node["onesided"]
    count = _length(node, length, 2 * (size - 1) if to_real else size)
    half = count // 2 + 1
    rows = half if to_real else count
    signal = np.moveaxis(pad_axis(x, at, 0, rows - x.value.shape[at]), at, -2)
    matrix = _turns(count, rows, half if node["onesided"] and not to_real else count)
    if node["inverse"]:
        matrix = matrix.conj() / count
    if to_real:  # These bins stand for their mirror images too.
        matrix[1 : (count + 1) // 2] *= 2
    return np.moveaxis(_apply(signal, matrix)[..., : 1 if to_real else 2], -2, at).astype(x.dtype)


@operator("STFT")
def stft(node: Node, x: Any, step: Any, window: Any = None, length: Any = None) -> Any:
    signal = x if x.ndim == 3 else x[..., None]
    (hop,) = node.integers("frame_step", step) or [0]
    count = _length(node, length, (signal.shape[1] if window is None else window.size))
    if hop < 1:
        raise ValueError("its frame_step must be positive")
    frames = windows(signal, [Sliding(signal.value.shape[1], count, hop)])
    if window is not None:
        frames = frames * window.reshape(count, 1)
    bins = count // 2 + 1 if node["onesided"] else count
    return _apply(frames, _turns(count, count, bins)).astype(x.dtype)


@operator("MelWeightMatrix")
def mel_weight_matrix(node: Node, *inputs: Any) -> Any:
    count, length, rate, low, high = (each.reshape(()) for each in inputs)
    (bands,), (bins,) = checked_sizes(count), checked_sizes(length // 2 + 1)
    low, high = (2595 * np.log10(1 + each.astype(np.float64) / 700) for each in (low, high))
    mels = low + count_up(bands + 2) * ((high - low) / (count + 2))
    edges = np.floor((length + 1) * (700 * (10 ** (mels / 2595) - 1)) / rate)
    left, centre, right = (edges[count_up(bands) + shift] for shift in range(3))
    at = count_up(bins)[:, None]
    slopes = np.where(at < centre, (at - left) / (centre - left), (right - at) / (right - centre))
    weights = np.where(at == centre, 1, np.maximum(slopes, 0))
    return weights.astype(dtype_of(node["output_datatype"]))
