"""What a pipeline does about iterators that give the same memory again, with other contents."""

import operator
from collections import deque
from typing import Any

import numpy as np

from ..errors import InputError
from ..support.nests import array_bytes, attributes_of

_STORES = (list, tuple, np.ndarray)
_WALKS: tuple[type, ...] = (zip, enumerate, type(iter([])), type(iter(())), type(iter(np.empty(0))))
_IMMUTABLE = {str, bytes, int, float, tuple}


def is_stored(source: Any) -> bool:
    """Whether all of a source's items exist already, so that reading one overwrites no other."""
    if type(source) in _WALKS:
        walked = source.__reduce__()[1]
        return all(isinstance(each, int) or is_stored(each) for each in walked)
    return any(
        type(source).__iter__ is each.__iter__ for each in _STORES if isinstance(source, each)
    )


class ReuseCheck:
    """Refuses a container that is given twice in a row, with a change in between.

    Stages may have had it while it changed. Copying every container would prevent that, but
    then what a stage writes to an item would miss the user's own object.
    """

    def __init__(self) -> None:
        self.is_needed = True
        self._last: Any = None
        self._parts: tuple[Any, ...] = ()

    def __call__(self, value: Any) -> None:
        if type(value) in _IMMUTABLE or not self.is_needed:
            self._last, self._parts = None, ()
            return
        parts = _parts_of(value)
        if value is self._last and not _are_same(parts, self._parts) and not array_bytes(value):
            raise InputError(
                f"a generator has changed a {type(value).__name__} that it had yielded, and "
                "yielded it again; stages may still be using it, so yield a new one each time"
            )
        self._last, self._parts = (value, parts) if parts else (None, ())


def _parts_of(value: Any) -> tuple[Any, ...]:
    if isinstance(value, dict):
        return (*value, *value.values())
    return tuple(value if isinstance(value, list | set | deque) else attributes_of(value).values())


def _are_same(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
