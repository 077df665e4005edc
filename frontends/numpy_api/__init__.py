"""NumPy's functions for traced values. Importing this registers them."""

from . import arranging, products, reductions, searching, selecting, statistics, subscripts, ufuncs

__all__ = [
    "arranging",
    "products",
    "reductions",
    "searching",
    "selecting",
    "statistics",
    "subscripts",
    "ufuncs",
]
