"""Arrays as sets."""

from typing import Any

import numpy as np

from ..capture.tracer import lift
from .arranging import full, ravel
from .control import cond
from .registry import implements
from .searching import searchsorted, unique

MAX_COMPARED = 32
"""With a fixed number of test elements up to this, comparing every pair is the fastest."""
TABLE_BYTES_PER_ELEMENT = 6
"""How large a table of flags may be, for each element of the two arrays. NumPy draws this line."""


@implements(np.isin)
def isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False
) -> Any:
    found = _members(lift(element), ravel(test_elements))
    return ~found if invert else found


def _members(x: Any, tests: Any) -> Any:
    if isinstance(tests.size, int) and tests.size <= MAX_COMPARED:
        return np.any(x[..., None] == tests, -1)
    dtype = np.result_type(x.dtype, tests.dtype)
    if "f" in (x.dtype.kind, tests.dtype.kind):
        return _by_search(x.astype(dtype), tests.astype(dtype))
    x, tests = x.astype(np.int64), tests.astype(np.int64)
    limits, room = np.iinfo(np.int64), TABLE_BYTES_PER_ELEMENT * (x.size + tests.size)
    low, high = np.min(tests, initial=limits.max), np.max(tests, initial=limits.min)

    def place(values: Any) -> Any:
        """The distance from the lowest, or `room` for one that is beyond the table."""
        distance = (values - low).astype(np.uint64)
        return np.minimum(distance, full((), room, np.uint64)).astype(np.int64)

    def by_table() -> Any:
        table = full(room + 1, False, bool)
        table[place(tests)] = True
        return table[place(x)]

    found = cond(place(high) < room, by_table, lambda: _by_search(x, tests))
    # Between a signed type and uint64, the top bit means something else on each side.
    return found & (x >= 0) if dtype.kind == "f" else found


def _by_search(x: Any, tests: Any) -> Any:
    ordered = np.sort(tests)
    places = searchsorted(ordered, x)
    padded = np.append(ordered, np.zeros(1, ordered.dtype))
    return (places < tests.size) & (padded[places] == x)


@implements(np.union1d)
def union1d(ar1: Any, ar2: Any) -> Any:
    return unique(np.concatenate([ravel(ar1), ravel(ar2)]))


@implements(np.intersect1d)
def intersect1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    values, others = unique(ar1), lift(ar2)
    return values[isin(values, others)].astype(np.result_type(values.dtype, others.dtype))


@implements(np.setdiff1d)
def setdiff1d(ar1: Any, ar2: Any) -> Any:
    values = unique(ar1)
    return values[isin(values, ar2, invert=True)]


def _unique_with(function: Any, *flags: bool) -> None:
    """The array API's forms, each of which gives a named tuple of NumPy's own."""
    result: Any = type(function(np.zeros(0)))
    implements(function)(lambda x: result(*unique(x, *flags, equal_nan=False)))


_unique_with(np.unique_all, True, True, True)
_unique_with(np.unique_inverse, False, True, False)
_unique_with(np.unique_counts, False, False, True)
implements(np.unique_values)(lambda x: unique(x, equal_nan=False))
