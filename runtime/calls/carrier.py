"""The front end of `carry=`: it feeds a call what its instance carries."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...errors import InputError
from ...queues.memory.allocator import Allocator, Memory
from ...queues.timeline.critical_section import any_thread, requires_lock
from ...scheduler.ir import dims
from ...scheduler.ir.carry import MAX_SEGMENTS, CacheVariables, Variable, saved_name
from ...scheduler.ir.program import BYTE, Array, Function, signature_symbols
from ..state.caches import Cache, plan_append
from ..state.copies import Source
from ..state.shares import Shape, Share
from ..state.store import Store
from ..state.transaction import LayoutChange
from ..vm.machine import Shapes
from .conversion import on_host, with_axis_first
from .planner import MAX_PLANS, Planner
from .plans import Plan
from .signature import Signature

Known = tuple[Shape | None, ...]
"""A shape for each input, or None."""


class CacheSizes(NamedTuple):
    shapes: tuple[Shape, ...]
    """Without the growing axis."""
    row_bytes: tuple[int, ...]
    lengths: tuple[int, int]
    """Before the call, and after it."""


class Sizes(NamedTuple):
    """All that follows from the shapes of a call's inputs and of what is carried."""

    values: tuple[int, ...]
    shapes: Sequence[Shape]
    caches: Sequence[CacheSizes]


class Variant:
    """A scheduled function that carries. `scheduler/passes/flow/carry.py` says what it takes."""

    def __init__(self, function: Function, signature: Signature, plan: Planner) -> None:
        self.variables = [Variable(*each) for each in function.attrs["variables"]]
        self.caches = [CacheVariables(*each) for each in function.attrs["caches"]]
        self.plan, self._signature = plan, signature
        self._symbols = signature_symbols(function)
        self._first_shapes = function.attrs["first_shapes"]
        self.sizes = lru_cache(MAX_PLANS)(self._sizes)

    def _sizes(self, given: Known, held: Known, caches: Sequence[tuple[Any, int]]) -> Sizes:
        """`held` are the variables' shapes, and `caches` the shapes and the length of each."""
        signature, shapes = self._signature, list[Any](given)
        # A first step may start again with another batch, as it only replaces what is held.
        known = {
            each.position: shape
            for each, shape in zip(self.variables, held, strict=True)
            if each.is_read or each.result is None
        }
        for each, (rows, length) in zip(self.caches, caches, strict=False):
            for position, axis, row in zip(each.positions, each.axes, rows, strict=True):
                known[position] = None if each.restarts else (*row[:axis], length, *row[axis:])
        for position, shape in known.items():
            shapes[position] = shape if given[position] is None else given[position]
        values = signature.measure(shapes)
        if None in shapes:
            self._add_first_shapes(shapes, values)
            values = signature.measure(shapes)
        by_symbol = dict(zip(self._symbols, values, strict=False))
        return Sizes(values, shapes, [self._grown(each, shapes, by_symbol) for each in self.caches])

    def _add_first_shapes(self, shapes: list[Shape | None], values: Sequence[int]) -> None:
        by_symbol = dict(zip(self._symbols, values, strict=False))
        for position, first in self._first_shapes:
            if shapes[position] is None:
                measured = self._signature.shape_of(position, values)
                shapes[position] = tuple(
                    size if size >= 0 else max(dims.evaluate(default, by_symbol), 0)
                    for size, default in zip(measured, first, strict=True)
                )

    def _grown(
        self, cache: CacheVariables, shapes: Sequence[Shape], values: Mapping[dims.Symbol, int]
    ) -> CacheSizes:
        distinct = {
            shape: tuple(max(dims.evaluate(size, values), 0) for size in shape)
            for shape in set(cache.shapes)
        }
        after = [distinct[shape] for shape in cache.shapes]
        position, axis = cache.positions[0], cache.axes[0]
        length = 0 if cache.restarts else shapes[position][axis]
        if not cache.restarts:  # If the sizes disagree, the function itself says how.
            after, end = [shapes[each] for each in cache.positions], max(after[0][axis], length)
        else:
            end = after[0][axis]
        rows = tuple((*s[:a], *s[a + 1 :]) for s, a in zip(after, cache.axes, strict=True))
        dtypes = (self._signature.argument_dtypes[each] for each in cache.positions)
        row_bytes = (math.prod(row) * t.itemsize for row, t in zip(rows, dtypes, strict=True))
        return CacheSizes(rows, tuple(row_bytes), (length, end))


class Feed(NamedTuple):
    """What one call gets."""

    plan: Plan
    variant: Variant


@requires_lock
class Carrier:
    """Its variables are a store's last, from number `first` on."""

    def __init__(
        self,
        signature: Signature,
        variants: Mapping[bool, Variant],
        allocator: Allocator,
        first: int,
    ) -> None:
        """`variants` are by whether there is a past."""
        self._signature, self._variants, self._allocator = signature, variants, allocator
        self._variables, self._caches = variants[True].variables, variants[True].caches
        self.own = range(first, first + len(self._variables))
        self._names = {
            position: saved_name(number) for number, position in enumerate(signature.carried)
        }
        self.read_by_host = {signature.past_flag, *(p for c in self._caches for p in c.positions)}
        """The inputs that it looks at or rearranges, if a call gives them."""
        self._empty = allocator.allocate((0,), BYTE)

    def prepare(
        self, store: Store, change: LayoutChange, inputs: list[Any], saved: Mapping[str, Array]
    ) -> Feed:
        """Plan the copies and appends of a call, whose `inputs` are None where left out."""
        signature, (shares, caches) = self._signature, store.layout
        held = tuple([share and share.shape for share in shares[self.own.start :]])
        if not caches and not any(shares[self.own.start :]):
            self._restore(inputs, saved)
        has_past = signature.past_flag is None or self._has_past(store, inputs)
        given = tuple([None if item is None else item.shape for item in inputs])
        variant = self._variants[has_past]
        sizes = variant.sizes(given, held, tuple([(each.shapes, each.length) for each in caches]))
        for number, (position, result, is_read) in zip(self.own, variant.variables, strict=True):
            is_given, shape = given[position] is not None, sizes.shapes[position]
            if (is_given or shares[number] is None) and (is_read or result is None):
                nbytes = math.prod(shape) * signature.argument_dtypes[position].itemsize
                change.copy(number, [Source(inputs, position, nbytes)] * is_given, nbytes)
                change.shares[number] = Share(shape, nbytes)
                change.nbytes += nbytes
        shared: list[int] = []
        for number, (each, grown) in enumerate(zip(variant.caches, sizes.caches, strict=True)):
            pieces = caches[number].pieces if caches and not each.restarts else ()
            sources = {} if each.restarts else self._given_rows(each, grown, inputs)
            before = Cache(grown.shapes, pieces)
            append = plan_append(before, sources, grown.row_bytes, grown.lengths, store.holdings)
            change.append(append)
            rows = [piece.rows for piece in append.after.pieces[:-1]]
            shared += rows + [0] * (MAX_SEGMENTS - 1 - len(rows))
        return Feed(variant.plan((*sizes.values, *shared)), variant)

    def _given_rows(
        self, cache: CacheVariables, sizes: CacheSizes, inputs: list[Any]
    ) -> dict[int, Source]:
        sources = {}
        for number, position in enumerate(cache.positions):
            if inputs[position] is not None:
                name = self._signature.argument_names[position]
                inputs[position] = with_axis_first(name, inputs[position], cache.axes[number])
                nbytes = sizes.lengths[0] * sizes.row_bytes[number]
                sources[number] = Source(inputs, position, nbytes)
        return sources

    def cache_arguments(self, change: LayoutChange) -> list[Memory]:
        """Once the copies are made."""
        memories: list[Memory] = []
        for cache in change.caches:
            *shared, tail = (piece.segment.memories for piece in cache.pieces)
            unused = [[self._empty] * len(tail)] * (MAX_SEGMENTS - 1 - len(shared))
            for segment in (*shared, *unused, tail, tail):
                memories += segment
        return memories

    def note_results(self, store: Store, change: LayoutChange, feed: Feed, shapes: Shapes) -> None:
        """Give a new share to each variable whose next value cannot take over the old one's."""
        for number, (position, result, _) in zip(self.own, feed.variant.variables, strict=True):
            if result is not None:
                old, shape = store.layout.shares[number], shapes[result]
                change.shares.pop(number, None)
                if old is None or old.shape != shape or change.is_shared(number):
                    size = self._signature.argument_dtypes[position].itemsize
                    change.shares[number] = Share(shape, math.prod(shape) * size)

    def _restore(self, inputs: list[Any], saved: Mapping[str, Array]) -> None:
        """What a module was saved with counts as given, until a call has succeeded."""
        for position, name in self._names.items():
            if inputs[position] is None and name in saved:
                inputs[position] = self._signature.accept(position, saved[name], self._allocator)

    def _has_past(self, store: Store, inputs: list[Any]) -> bool:
        signature, position = self._signature, self._signature.past_flag
        assert position is not None
        if inputs[position] is not None:
            return bool(on_host(inputs[position]).any())
        sizes = [math.prod(inputs[at].shape) for at in self._names if inputs[at] is not None]
        shares = store.layout.shares[self.own.start :]
        held = [
            *(s and math.prod(s.shape) for s in shares),
            *(c.length for c in store.layout.caches),
        ]
        has_past = all(sizes) and (bool(sizes) or any(held))
        flag = np.full(signature.shape_of(position, ()), has_past)
        inputs[position] = signature.accept(position, flag, self._allocator)
        return has_past

    @any_thread
    def read(self, store: Store) -> dict[str, Array]:
        """Copies on the host. Nothing else may use `store`."""
        dtypes, values = self._signature.argument_dtypes, {}
        for number, (position, _, _) in zip(self.own, self._variables, strict=True):
            if (share := store.layout.shares[number]) is not None:
                memory = store.memories[number]
                view = self._allocator.download(memory, share.shape, dtypes[position])
                values[self._names[position]] = np.array(view)
        for each, cache in zip(self._caches, store.layout.caches, strict=False):
            for number, (position, axis) in enumerate(zip(each.positions, each.axes, strict=True)):
                rows = cache.read(self._allocator, number, dtypes[position])
                values[self._names[position]] = np.ascontiguousarray(np.moveaxis(rows, 0, axis))
        return values

    @any_thread
    def check_can_cut(self) -> None:
        names = self._signature.input_names
        if changing := [
            names[each.position] for each in self._variables if each.result is not None
        ]:
            raise InputError(f"length= cannot cut back {changing}, which each call replaces")
        if not self._caches:
            raise InputError("length= cuts back a cache that grows, and this module carries none")

    def cut_saved(self, store: Store, saved: Mapping[str, Array], length: int) -> dict[str, Array]:
        """`saved` with its caches cut to `length`. Raises if the state has a shorter one."""
        lengths, cut = [cache.length for cache in store.layout.caches], dict(saved)
        for cache in () if lengths else self._caches:
            for position, axis in zip(cache.positions, cache.axes, strict=True):
                if (array := saved.get(name := self._names[position])) is not None:
                    lengths.append(array.shape[axis])
                    cut[name] = array[(*[slice(None)] * axis, slice(length))]
        if length > (shortest := min(lengths, default=0)):
            raise InputError(
                f"cannot fork at length={length}: the cache holds {shortest} positions"
            )
        return cut
