"""NumPy's functions for traced values. Importing this registers them."""

from . import (
    arranging,
    editing,
    fourier,
    linalg,
    operators,
    products,
    reductions,
    searching,
    selecting,
    sets,
    signals,
    statistics,
    subscripts,
    ufuncs,
)

__all__ = [
    "arranging",
    "editing",
    "fourier",
    "linalg",
    "operators",
    "products",
    "reductions",
    "searching",
    "selecting",
    "sets",
    "signals",
    "statistics",
    "subscripts",
    "ufuncs",
]
