"""ONNX operators as NumPy code, by family. Importing this registers them."""

from . import (
    control,
    elementwise,
    fourier,
    indexing,
    linear,
    normalization,
    pooling,
    quantization,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    shapes,
)

__all__ = [
    "control",
    "elementwise",
    "fourier",
    "indexing",
    "linear",
    "normalization",
    "pooling",
    "quantization",
    "recurrent",
    "reductions",
    "resize",
    "sampling",
    "sequences",
    "shapes",
]
