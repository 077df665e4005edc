"""A sequence whose length varies from call to call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...scheduler.ir import dims
from ...scheduler.ir.dims import Dim, Symbol
from ..capture.builder import require
from ..capture.shaping import conform
from ..capture.tracer import Tracer, as_dim, as_size, lift
from ..numpy_api.arranging import full
from ..numpy_api.registry import axis_of
from .node import NoLowering, along, count_up
from .sizes import checked_sizes


@dataclass(frozen=True, eq=False)
class Stack:
    items: Any
    """The tensors along a new first axis, each padded to the size of the largest."""
    sizes: Any
    """The shape of each."""
    even: tuple[bool, ...]
    """For each of their axes, whether none is padded along it."""

    @staticmethod
    def rows(items: Any) -> Stack:
        shape = lift(list(items.shape[1:]) or np.zeros(0, np.int64))
        return Stack(items, full((items.shape[0], shape.size), shape), (True,) * shape.size)

    @staticmethod
    def of(items: Stack | tuple[Any, ...], like: Stack | None = None) -> Stack:
        if isinstance(items, Stack):
            return items
        if items:
            return _chain([Stack.rows(item[None]) for item in items])
        if like is None:
            raise NoLowering("nothing tells what its empty sequence would hold")
        return like.emptied(set())

    @staticmethod
    def split(x: Any, axis: int, lengths: Any) -> Stack:
        """`lengths` are those of the parts, or one length for all but the last."""
        at, lengths = axis_of(axis, x.ndim), lengths.astype(np.int64)
        size = x.shape[at]
        if not lengths.ndim:
            (each,) = checked_sizes(lengths)
            require(as_dim(each) - 1, ">=", "a part cannot be empty")
            lengths = np.minimum(size - count_up((size + each - 1) // each) * each, each)
        require(as_dim(np.sum(abs(lengths)) - size), "==", "the parts must add up to the whole")
        (longest,) = checked_sizes(np.max(lengths, initial=0))
        places = (np.cumsum(lengths) - lengths)[:, None] + count_up(longest)
        padded = Stack.rows(np.moveaxis(np.take(x, places, at, mode="clip"), at, 0))
        even = np.arange(x.ndim) != at
        sizes = np.where(even, padded.sizes, lengths[:, None])
        return Stack(padded.items, sizes, tuple(even.tolist()))

    @property
    def parts(self) -> list[Any]:
        return [self.items, self.sizes]

    @property
    def length(self) -> Any:
        return self.items.shape[0]

    def emptied(self, unknown: set[Symbol]) -> Stack:
        """No tensors of this kind. Its sizes must not mention `unknown`."""
        known = [not dims.symbols(as_dim(size)) & unknown for size in self.items.shape[1:]]
        shape = [size if ok else 0 for size, ok in zip(self.items.shape[1:], known, strict=True)]
        empty = Stack.rows(full((0, *shape), 0, self.items.dtype))
        return Stack(empty.items, empty.sizes, tuple(known))

    def at(self, position: Any) -> Any:
        position = position.reshape(())
        return self._cropped(self.items[position], position, range(len(self.even)))

    def inserted(self, item: Any, position: Any) -> Stack:
        longer = _chain([self, Stack.rows(item[None])])
        if position is None:
            return longer
        at, places = self._from_front(position, longer.length), count_up(longer.length)
        return longer.picked(np.where(places == at, self.length, places - (places > at)))

    def erased(self, position: Any) -> Stack:
        require(as_dim(self.length) - 1, ">=", "the sequence is empty")
        at = self.length - 1 if position is None else self._from_front(position, self.length)
        places = count_up(as_size(dims.maximum(as_dim(self.length) - 1, 0)))
        return self.picked(places + (places >= at))

    def picked(self, positions: Any) -> Stack:
        return Stack(self.items[positions], self.sizes[positions], self.even)

    def stacked(self, axis: int) -> Any:
        return np.moveaxis(self._equal_along(range(len(self.even))), 0, axis)

    def joined(self, axis: int) -> Any:
        at = axis_of(axis, len(self.even))
        others = [each for each in range(len(self.even)) if each != at]
        x = np.moveaxis(self._equal_along(others), 0, at)
        count, longest = x.shape[at : at + 2]
        x = x.reshape(*x.shape[:at], count * longest, *x.shape[at + 2 :])
        if self.even[at]:
            return x
        return np.take(x, np.flatnonzero(count_up(longest) < along(self.sizes[:, at], 0, 2)), at)

    def _from_front(self, position: Any, count: Any) -> Any:
        """Looking it up among `count` places checks its range."""
        at = position.reshape(()).astype(np.int64)
        return count_up(count)[
            np.where(at < 0, np.where(at < -self.length, count, at + self.length), at)
        ]

    def _equal_along(self, axes: Sequence[int]) -> Any:
        if uneven := [axis for axis in axes if not self.even[axis]]:
            sizes = self.sizes[:, uneven]
            differ = as_dim(np.any(sizes != sizes[:1]).astype(np.uint8))
            require(differ, "==", "the tensors of the sequence differ in shape")
        return self._cropped(self.items, 0, uneven)

    def _cropped(self, x: Any, position: Any, axes: Sequence[int]) -> Any:
        """`x` without the padding that the tensor at `position` has along `axes`."""
        key = [slice(None)] * len(self.even)
        for axis in (axis for axis in axes if not self.even[axis]):
            key[axis] = slice(*checked_sizes(self.sizes[position, axis]))
        return x[(..., *key)]


def _chain(stacks: Sequence[Stack]) -> Stack:
    if len({len(each.even) for each in stacks}) > 1:
        raise NoLowering("the tensors of a sequence whose length varies must have one rank")
    columns = list(zip(*(each.items.value.shape[1:] for each in stacks), strict=True))
    largest: list[Dim] = [functools.reduce(dims.maximum, column) for column in columns]

    def padded(items: Any) -> Any:
        length, *sizes = items.value.shape
        spare = (dims.maximum(top - size, 0) for top, size in zip(largest, sizes, strict=True))
        wide: Any = np.pad(items, [(0, 0), *((0, as_size(each)) for each in spare)])
        return Tracer(conform(wide.value, (length, *largest), "a tensor of the sequence"))

    even = tuple(
        len(set(column)) == 1 and all(each.even[axis] for each in stacks)
        for axis, column in enumerate(columns)
    )
    items = np.concatenate([padded(each.items) for each in stacks])
    return Stack(items, np.concatenate([each.sizes for each in stacks]), even)
