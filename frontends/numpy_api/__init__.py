"""NumPy's functions for traced values. Importing this registers them."""

from . import (
    arranging,
    fourier,
    operators,
    products,
    reductions,
    searching,
    selecting,
    statistics,
    subscripts,
    ufuncs,
)

__all__ = [
    "arranging",
    "fourier",
    "operators",
    "products",
    "reductions",
    "searching",
    "selecting",
    "statistics",
    "subscripts",
    "ufuncs",
]
