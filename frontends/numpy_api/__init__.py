"""NumPy's functions for traced values. Importing this registers them."""

from . import (
    arranging,
    fourier,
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
    "products",
    "reductions",
    "searching",
    "selecting",
    "statistics",
    "subscripts",
    "ufuncs",
]
