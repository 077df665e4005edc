"""PyTorch's operators whose translation to ONNX gives other results, as NumPy code."""

from . import arithmetic, attention, indexing, pooling, random, resizing
from .table import DECOMPOSED, OPERATORS, Operator

__all__ = [
    "DECOMPOSED",
    "OPERATORS",
    "Operator",
    "arithmetic",
    "attention",
    "indexing",
    "pooling",
    "random",
    "resizing",
]
