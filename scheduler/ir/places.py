"""The elements that a slice, a gather or a scatter names, in NumPy's terms."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .program import Array


class OutOfRange(Exception):
    """An index, in the operation's index operand number `operand`, is outside its axis."""

    def __init__(self, operand: int, index: int, size: int) -> None:
        self.operand, self.index, self.size = operand, index, size


def window(whole: Array, shape: Sequence[Any], attrs: Mapping[str, Any]) -> Array:
    """The NumPy view of a strided box."""
    counts = list(shape)
    for axis in attrs.get("dropped", ()):
        counts.insert(axis, 1)
    spans: list[Any] = []
    for count, start, step in zip(counts, attrs["starts"], attrs["steps"], strict=True):
        stop = start + count * step
        spans.append(slice(start, None if stop < 0 else stop, step) if count else slice(0, 0))
    box: Array = whole[tuple([*spans, ...])]  # noqa: C409
    return box.squeeze(tuple(attrs.get("dropped", ())))


def positions(
    table: Array, indices: Sequence[Array], attrs: Mapping[str, Any]
) -> tuple[Array, ...]:
    """The NumPy index of a gather or a scatter. Negative indices count from the end."""
    grids = np.indices(indices[0].shape, sparse=True)
    operands = iter(enumerate(indices))
    found: list[Array] = []
    for size, axis in zip(table.shape, attrs["axes"], strict=True):
        if axis >= 0:
            found.append(grids[axis])
            continue
        number, index = next(operands)
        if (outside := (index < -size) | (index >= size)).any():
            raise OutOfRange(number, int(index[outside][0]), size)
        found.append(index)
    return tuple(found)


def scatter_into(
    target: Array, patch: Array, indices: Sequence[Array], attrs: Mapping[str, Any]
) -> Array:
    where = positions(target, indices, attrs)
    if attrs.get("combine") is None:
        target[where] = patch
    else:
        getattr(np, attrs["combine"]).at(target, where, patch)
    return target
