"""Copies of the arrays that a value holds."""

import copy
from typing import Any

import numpy as np

MAX_DEPTH = 4
"""How far into nested tuples, lists and dicts arrays are looked for."""

_HOLDERS = (np.ndarray, tuple, list, dict)


def _parts(value: Any, depth: int) -> Any:
    """What `value` holds, if an array may be among that."""
    if not depth or not isinstance(value, _HOLDERS):
        return ()
    parts = value.values() if isinstance(value, dict) else value
    return parts if any(issubclass(kind, _HOLDERS) for kind in set(map(type, parts))) else ()


def array_bytes(value: Any, depth: int = MAX_DEPTH) -> int:
    """How much `snapshot` would copy."""
    if isinstance(value, np.ndarray):
        return value.nbytes
    if not isinstance(value, _HOLDERS):
        return 0
    return sum(array_bytes(part, depth - 1) for part in _parts(value, depth))


def snapshot(value: Any, depth: int = MAX_DEPTH) -> Any:
    """`value` with its arrays copied. What holds no array stays the same object."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if not isinstance(value, _HOLDERS):
        return value
    parts = _parts(value, depth)
    copies = tuple(snapshot(part, depth - 1) for part in parts)
    unchanged = all(new is old for new, old in zip(copies, parts, strict=True))
    return value if unchanged else _refill(value, copies)


def _refill(container: Any, parts: tuple[Any, ...]) -> Any:
    """A container of the same type that holds `parts`."""
    if isinstance(container, tuple):
        # Subclasses, such as named tuples, each have a constructor of their own.
        made = tuple.__new__(type(container), parts)
        if hasattr(container, "__dict__"):
            made.__dict__.update(container.__dict__)
        return made
    same = copy.copy(container)
    keys = container if isinstance(container, dict) else range(len(parts))
    for key, part in zip(keys, parts, strict=True):
        same[key] = part
    return same
