"""Fourier transforms, and the mel scale."""

from typing import Any

import numpy as np

from ...numpy_api.complex import Complex
from ...numpy_api.fourier import fourier
from ...numpy_api.registry import axis_of
from ..node import Node, NoLowering, count_up, dtype_of, operator
from ..sizes import checked_sizes
from ..windows import Sliding, windows


def _length(node: Node, given: Any, default: Any) -> int:
    (length,) = node.integers("length", given) or [default]
    if not isinstance(length, int):
        raise NoLowering("its length varies")
    return length


def _transformed(x: Any, length: int, axis: int, inverse: bool, onesided: bool) -> Any:
    """The last axis of `x` holds a real part and perhaps an imaginary one, as the result's does."""
    if not isinstance(x.shape[-1], int) or x.shape[-1] not in (1, 2):
        raise NoLowering("the last axis of its signal is not known to have size 1 or 2")
    # In float32 a long sum would leave far more noise in the empty bins than an FFT does.
    parts = np.unstack(x.astype(np.float64), axis=-1)
    signal = Complex(*parts) if len(parts) == 2 else parts[0]
    result = fourier(signal, length, axis, inverse, onesided)
    parts = (result.real, result.imag) if isinstance(result, Complex) else (result,)
    return np.stack(parts, -1).astype(x.dtype)


@operator("DFT")
def dft(node: Node, x: Any, length: Any = None, axis: Any = None) -> Any:
    (at,) = [node["axis"]] if node.opset < 20 else node.integers("axis", axis) or [-2]
    at, inverse, onesided = axis_of(at, x.ndim), bool(node["inverse"]), bool(node["onesided"])
    count = _length(node, length, 2 * (x.shape[at] - 1) if inverse and onesided else x.shape[at])
    return _transformed(x, count, at, inverse, onesided)


@operator("STFT")
def stft(node: Node, x: Any, step: Any, window: Any = None, length: Any = None) -> Any:
    signal = x if x.ndim == 3 else x[..., None]
    (hop,) = node.integers("frame_step", step) or [0]
    count = _length(node, length, (signal.shape[1] if window is None else window.size))
    if hop < 1 or count < 1:
        raise ValueError("its frame_step and frame_length must be positive")
    frames = windows(signal, [Sliding(signal.value.shape[1], count, hop)])
    if window is not None:
        frames = frames * window.reshape(count, 1)
    return _transformed(frames, count, 2, False, bool(node["onesided"]))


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
