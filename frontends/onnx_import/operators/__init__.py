"""ONNX operators as NumPy code, by family. Importing this registers them."""

from . import (
    control,
    elementwise,
    indexing,
    linear,
    normalization,
    pooling,
    quantization,
    recurrent,
    reductions,
    resize,
    sequences,
    shapes,
)

__all__ = [
    "control",
    "elementwise",
    "indexing",
    "linear",
    "normalization",
    "pooling",
    "quantization",
    "recurrent",
    "reductions",
    "resize",
    "sequences",
    "shapes",
]
