"""Loops over symbolic indices, and the memory accesses that they index.

Every symbol belongs to the loop that defines it. Whatever is computed from some symbols is written
into the innermost of their loops, once. At most one of those loops takes a vector at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from itertools import count
from operator import add, mul
from typing import NamedTuple, TypeVar

from ...scheduler.ir import dims
from ...scheduler.ir.dims import Apply, Atom, Dim, Expr, Shape, Symbol
from ...scheduler.ir.indexing import Index, delinearize, last_long_axis, symbols_in
from ...scheduler.ir.program import DType, Op
from .arithmetic import any_true, kind_of
from .assembly import Code, Register, bits_of
from .sizes import ceildiv
from .vectors import (
    gather,
    load_one_by_one,
    load_strided,
    scatter,
    store_first,
    store_in_turn,
    store_run,
)

T = TypeVar("T")

CACHE_LINE = 64
READ_AHEAD = 2048
"""A CPU's own prefetcher stops at the end of each page."""
LINES_AHEAD = 16
"""A loop that takes a little of each line of a matrix fetches this many lines ahead."""
LONG_LINE = 16 << 10
"""The loop comes to the next lines too late for that, if each has more bytes than this."""
MASKED_WIDTH = 16
"""CPUs with vectors this wide have fast masked stores."""
MAX_SHUFFLED_STRIDE = 4
"""Elements up to this far apart are picked from whole vectors, and not gathered."""

Guard = tuple[Dim, ...]
"""An access happens only where none of these is negative, and within their symbols' scopes."""


@dataclass(eq=False)
class LoopScope:
    lines: list[str]
    depth: int
    known: dict[Hashable, object] = field(default_factory=dict)


class Vector(NamedTuple):
    """One step of a loop over vectors. `mask` is which elements exist, if not all."""

    vector_width: int
    mask: Register | None
    length: Register | None = None
    """With a mask, how many exist. They are the first."""


class Extent(NamedTuple):
    """What is known of the length of a range that is not empty."""

    least: int
    most: int | None
    multiple: int

    @classmethod
    def of(cls, total: Dim, block: Dim | None = None, step: int = 1) -> Extent:
        """For all of `total`, or a `block` of it. A block that varies is a multiple of `step`."""
        if block is None or dims.nonnegative(block - total):
            block, step = total, 0
        if isinstance(total, int) and isinstance(block, int):
            last = total % max(block, 1) or block
            return cls(last, block, math.gcd(last, block))
        step = block if isinstance(block, int) else step
        multiple = math.gcd(step, *(factor for _, factor in dims.terms(total)))
        return cls(multiple, total if isinstance(total, int) else None, multiple)


class LineSlice(NamedTuple):
    """The elements from `start` up to `stop` of one line. `before` counts those in earlier ones."""

    outer: Index
    shape: Shape
    start: Register
    stop: Register
    before: Register

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    def at(self, position: Dim) -> Index:
        return (*self.outer, *delinearize(position, self.shape))


class _Binding(NamedTuple):
    scope: LoopScope
    value: Register
    """For the variable of a vector loop, the value in the first element."""
    vector: Vector | None


class Scopes:
    def __init__(self, code: Code, scratch: Register, vector_width: int) -> None:
        self.code = code
        self.scratch = scratch
        self.vector_width = vector_width
        self.parts: dict[Op, tuple[Register, Register]] = {}
        """For some reductions, the only part of their one axis that they are to take in."""
        self.likely_stride = 1
        """A load whose stride varies gets code of its own for each up to this."""
        self._root = self._current = LoopScope(code.lines, 0)
        self._bindings: dict[Symbol, _Binding] = {}
        self._numbers = count()

    def bind(
        self,
        value: Register,
        limit: Dim | None = None,
        vector: Vector | None = None,
        name: Symbol | None = None,
    ) -> Expr:
        """A symbol for `value`, which is not negative, in the scope that is being written."""
        assert self._current.lines is self.code.lines
        name = name or Symbol(f"#{next(self._numbers)}", limit)
        self._bindings[name] = _Binding(self._current, value, vector)
        return name.dim

    def pin(self) -> Expr:
        """A guard that always holds, and keeps what is computed under it in the present scope."""
        return self.bind(self.code.constant(0))

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Make a scope of the loop or branch that was just opened."""
        outer = self._current
        self._current = LoopScope(self.code.lines, outer.depth + 1)
        yield
        self._current = outer

    def cases(self, guard: Guard) -> Iterator[bool]:
        """Yield whether `guard` holds: once if that is known, and else in a branch for each."""
        if any(dims.nonnegative(-1 - dim) for dim in guard):
            yield False
        elif (holds := self.allowed(guard, None)) is None:
            yield True
        else:
            for outcome in (True, False):
                with self.code.when(holds if outcome else ~holds), self.nested():
                    yield outcome

    @contextmanager
    def loop(
        self, start: Register | int, stop: Register | int, limit: Dim | None
    ) -> Iterator[Expr]:
        with self.code.loop(start, stop) as position, self.nested():
            yield self.bind(position, limit)

    def vector_loop(
        self,
        start: Register | int,
        stop: Register,
        limit: Dim,
        vector_width: int,
        whole: bool = False,
    ) -> Iterator[Expr]:
        """Yield the variable of a loop over vectors, then that of a masked one for what is left.

        `whole` promises that nothing is left.
        """
        code = self.code
        if not vector_width:
            with self.loop(start, stop, limit) as position:
                yield position
            return
        left = stop.like(0) if whole else (stop - start).max(0) % vector_width
        rest = stop - left
        if not (isinstance(limit, int) and limit < vector_width):
            with code.loop(start, rest, vector_width) as first, self.nested():
                yield self.bind(first, limit, Vector(vector_width, None))
        if not whole:
            with code.when(left > 0), self.nested():
                mask = code.iota(vector_width, "i32") < left.convert("trunc", "i32")
                yield self.bind(rest, limit, Vector(vector_width, mask, left))

    def covering_loop(
        self,
        start: Register | int,
        stop: Register,
        limit: Dim,
        extent: Extent,
        registers: int = 1,
        size: int = 4,
    ) -> Iterator[Expr]:
        """Like `vector_loop`, for code that may run twice on an element.

        The last vector overlaps the one before it, so only a range shorter than a vector needs a
        mask. A step takes up to so many `registers` of elements of `size` bytes, where
        that wastes little.
        """
        code, width = self.code, self.vector_width * registers
        width = width * 4 // max(size, 4)
        while width > self.vector_width and extent.multiple % width and extent.least < 8 * width:
            width //= 2
        while extent.most is not None and width > max(extent.most, 1):
            width //= 2
        if width == 1 or extent.multiple % width == 0:
            yield from self.vector_loop(start, stop, limit, 0 if width == 1 else width, whole=True)
            return
        length = stop - start
        end = stop if extent.least >= width else (length >= width).select(stop, start)
        with code.loop(start, end, width) as first, self.nested():
            yield self.bind(first.min(stop - width), limit, Vector(width, None))
        if extent.least < width:
            with code.when((length > 0) & (length < width)), self.nested():
                mask = code.iota(width, "i32") < length.convert("trunc", "i32")
                yield self.bind(code.match(start)[0], limit, Vector(width, mask, length))

    @contextmanager
    def each_line(self, start: Register, stop: Register, shape: Shape) -> Iterator[LineSlice]:
        """Loop over the lines along the innermost axis that a range of the elements touches."""
        axis = last_long_axis(shape) or 0
        lines, size = dims.product(shape[:axis]), dims.product(shape[axis:])
        if lines == 1:
            yield LineSlice((0,) * axis, shape[axis:], start, stop, start.like(0))
            return
        length = self.number(size).max(1)
        with self.loop(start // length, ceildiv(stop, length), lines) as line:
            before = self.number(line) * length
            part = (start - before).max(0), (stop - before).min(length)
            yield LineSlice(delinearize(line, shape[:axis]), shape[axis:], *part, before)

    @contextmanager
    def each_index(
        self, start: Register, stop: Register, shape: Shape
    ) -> Iterator[tuple[Index, Register]]:
        """Loop over a range of the elements of `shape`, with the index and the number of each.

        The innermost axis has a loop of its own, so that there is no division for each element.
        """
        with (
            self.each_line(start, stop, shape) as line,
            self.loop(line.start, line.stop, line.size) as position,
        ):
            yield line.at(position), line.before + self.number(position)

    def once(self, key: Hashable, names: Iterable[Symbol], write: Callable[[], T]) -> T:
        """What `write` gives, written as far out as the symbols `names` allow."""
        scopes = (self._bindings[name].scope for name in names)
        scope = max(scopes, key=lambda scope: scope.depth, default=self._root)
        if key not in scope.known:
            outer, self._current = self._current, scope
            with self.code.into(scope.lines):
                scope.known[key] = write()
            self._current = outer
        return scope.known[key]  # type: ignore[return-value]

    def vector_of(self, names: Iterable[Symbol]) -> Vector | None:
        return next((v for name in names if (v := self._bindings[name].vector)), None)

    def number(self, dim: Dim, first_only: bool = False) -> Register:
        """The value of `dim`: a vector if it varies along the vector, unless `first_only`."""
        if isinstance(dim, int):
            return self.code.constant(dim)

        def write() -> Register:
            # What the innermost loop does not change is gathered into factors, and so hoisted.
            deepest, factors = self._depth(dim.symbols), dict[dims.Monomial, Dim]()
            for atoms, factor in dim.terms:
                inner = tuple(atom for atom in atoms if self._depth(atom.symbols) == deepest)
                outer = dims.product((factor, *(atom.dim for atom in atoms if atom not in inner)))
                factors[inner] = factors.get(inner, 0) + outer
            terms = []
            for atoms, outer in factors.items():
                parts = [self._atom(atom, first_only) for atom in atoms]
                if outer != 1 or not parts:
                    parts.append(self.number(outer, first_only))
                terms.append(reduce(mul, parts))
            return reduce(add, terms)

        return self.once((dim, first_only), dim.symbols, write)

    def _depth(self, names: Iterable[Symbol]) -> int:
        return max((self._bindings[name].scope.depth for name in names), default=0)

    def _atom(self, atom: Atom, first_only: bool) -> Register:
        if isinstance(atom, Apply):
            return self.once(atom, atom.symbols, lambda: self._apply(atom))
        assert isinstance(atom, Symbol)
        _, value, vector = self._bindings[atom]
        if vector is None or value.vector_width or first_only:
            return value
        return value + self.code.iota(vector.vector_width)

    def _apply(self, atom: Apply) -> Register:
        left, right = self.number(atom.left), self.number(atom.right)
        if atom.function != "div":
            return left.intrinsic(f"s{atom.function}", right)
        divisor = right.max(1)
        if dims.nonnegative(atom.left):
            return left // divisor
        flip = left >> 63
        return ((left ^ flip) // divisor) ^ flip

    def allowed(self, guard: Guard, vector: Vector | None) -> Register | None:
        """Which elements may touch memory, or None for all."""
        mask = None if vector is None else vector.mask
        for dim in (dim for dim in guard if not dims.nonnegative(dim)):
            holds = self.number(dim) >= 0
            mask = holds if mask is None else mask & holds
        return mask

    def _stride(self, offset: Dim) -> Dim | None:
        """How far apart the elements of the vector `offset` are, if that is regular."""
        varying = [name for name in dims.symbols(offset) if self._bindings[name].vector]
        if any(self._bindings[name].value.vector_width for name in varying):
            return None
        return dims.stride_in(offset, varying[0]) if varying else 0

    def _by_stride(self, offset: Dim, most: int = 1) -> Iterator[Dim | None]:
        """Yield the stride of `offset`. One that varies gets a branch for each from 1 to `most`."""
        stride = self._stride(offset)
        if not isinstance(stride, Expr):
            yield stride
            return
        number = self.number(stride)
        for known in range(1, most + 1):
            with self.code.when(number.equals(known)):
                yield known
        with self.code.when((number - 1).binary("icmp uge", most)):
            yield stride

    def _addresses(self, base: Register, offset: Dim, size: int, width: int) -> Register:
        """One for each element of a vector."""
        if (stride := self._stride(offset)) is None:
            return base + self.number(offset) * size
        steps = self.once(
            ("steps", stride * size, width),
            dims.symbols(stride),
            lambda: self.code.iota(width) * self.number(stride * size),
        )
        return base + self.number(offset, first_only=True) * size + steps

    def _fetch_ahead(self, base: Register, offset: Dim, size: int, span: int, end: Dim) -> None:
        """What a loop that takes `span` elements at `offset` will soon take, up to the `end`."""
        ahead = self.code.constant(READ_AHEAD)
        name = max(dims.symbols(offset), key=lambda name: self._bindings[name].scope.depth)
        if not self._bindings[name].vector and (stride := dims.stride_in(offset, name)) is not None:
            line = self.number(stride * size)
            ahead = (line > LONG_LINE).select(ahead, (line * LINES_AHEAD).max(ahead))
        ahead += self.number(offset, first_only=True) * size
        last = self.number(end * size - span * size)
        first = base + ahead.min(last)
        for step in range(0, span * size, CACHE_LINE):
            (first + step).prefetch()

    def load(
        self, base: Register, offset: Dim, dtype: DType, guard: Guard = (), streamed: Dim = 0
    ) -> Register:
        """The element `offset` after `base`. Where the guard fails it is any value.

        What lies a little further on is fetched too, up to `streamed` elements after `base`.
        """
        code, size = self.code, dtype.itemsize
        kind = "i8" if dtype.kind == "b" else kind_of(dtype)
        vector = self.vector_of(symbols_in((offset, *guard)))
        mask = self.allowed(guard, vector)
        if vector is None or self._stride(offset) == 0:
            address = base + self.number(offset) * size
            if guard and mask is not None:
                address = any_true(mask).select(address, self.scratch)
            value = address.load(kind)
        else:
            width = vector.vector_width
            nothing = code.constant(0, kind, width)
            mask = None if mask is None else mask.widen(width)
            merged = code.variable(nothing) if isinstance(self._stride(offset), Expr) else None
            for stride in self._by_stride(offset, self.likely_stride):
                if stride is not None:
                    first = base + self.number(offset, first_only=True) * size
                if isinstance(stride, int) and abs(stride) <= MAX_SHUFFLED_STRIDE:
                    if streamed != 0 and stride > 0:
                        self._fetch_ahead(base, offset, size, width * stride, streamed)
                    value = load_strided(first, stride, nothing, mask)
                elif stride is not None and mask is None and size < 4:
                    value = load_one_by_one(first, self.number(stride * size), nothing)
                else:
                    value = gather(self._addresses(base, offset, size, width), nothing, mask)
                if merged is not None:
                    merged.set(value)
            value = value if merged is None else merged.get()
        return value.differs(0) if dtype.kind == "b" else value

    def store(
        self,
        base: Register,
        offset: Dim,
        dtype: DType,
        value: Register,
        guard: Guard = (),
        streamed: Dim = 0,
    ) -> None:
        code, size = self.code, dtype.itemsize
        value = value.convert("zext", "i8") if dtype.kind == "b" else value
        vector = self.vector_of(dims.symbols(offset))
        mask = self.allowed(guard, vector)
        if vector is None:
            with code.when(code.constant(1, "i1") if mask is None else mask):
                (base + self.number(offset) * size).store(value)
            return
        width = vector.vector_width
        length = vector.length if mask is vector.mask and self.vector_width < MASKED_WIDTH else None
        value, mask = value.widen(width), None if mask is None else mask.widen(width)
        for stride in self._by_stride(offset):
            if stride == 1:
                if streamed != 0:
                    self._fetch_ahead(base, offset, size, width, streamed)
                first = base + self.number(offset, first_only=True) * size
                store_run(first, value, mask) if length is None else store_first(
                    first, value, length
                )
            else:
                scatter(self._addresses(base, offset, size, width), value, mask)

    def in_order(
        self, index: Index, offset: Dim, value: Register, guard: Guard
    ) -> Iterator[tuple[Dim, Register, Guard]]:
        """Yield what to write for `index`: all of a vector at once, or else each element in turn.

        Elements whose places are looked up may have the same one.
        """
        code, vector = self.code, self.vector_of(symbols_in(index))
        if vector is None or self._stride(offset) not in (None, 0):
            yield offset, value, guard
            return
        width, mask = vector.vector_width, self.allowed(guard, vector)
        kind = "i8" if value.kind == "i1" else value.kind
        offsets, values = code.words(width), code.words(width)
        offsets.store(self.number(offset).widen(width))
        values.store(value.widen(width).convert("zext", kind))
        numbers = code.loop(0, width) if mask is None else code.each_bit(mask.widen(width).bits())
        with numbers as number, self.nested():
            own = (values + number * (bits_of(kind) // 8)).load(kind)
            yield self.bind(offsets[number]), own.convert("trunc", value.kind), ()

    def store_interleaved(
        self, base: Register, offsets: Sequence[Dim], dtype: DType, values: Sequence[Register]
    ) -> None:
        """`store` each value. Vectors whose elements take turns in memory are stored as one."""
        first, count = offsets[0], len(offsets)
        vector = self.vector_of(dims.symbols(first))
        in_turn = self._stride(first) == count and list(offsets) == [
            first + n for n in range(count)
        ]
        if vector is None or vector.mask is not None or not in_turn or dtype.kind == "b":
            for offset, value in zip(offsets, values, strict=True):
                self.store(base, offset, dtype, value)
            return
        address = base + self.number(first, first_only=True) * dtype.itemsize
        store_in_turn(address, [value.widen(vector.vector_width) for value in values])
