"""Loops over symbolic indices, and the memory accesses that they index.

Every symbol belongs to the loop that defines it. Whatever is computed from some symbols is written
into the innermost of their loops, once. At most one of those loops takes a vector at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple, TypeVar

from ...scheduler.ir import dims
from ...scheduler.ir.dims import Apply, Atom, Dim, Expr, Symbol
from ...scheduler.ir.indexing import symbols_in
from ...scheduler.ir.program import DType
from .arithmetic import any_true, kind_of
from .assembly import Code, Register

T = TypeVar("T")

Guard = tuple[Dim, ...]
"""An access happens only where none of these is negative."""


@dataclass(eq=False)
class Scope:
    lines: list[str]
    depth: int
    known: dict[Hashable, object] = field(default_factory=dict)


class Vector(NamedTuple):
    """One step of a loop over vectors. `mask` is which elements exist, if not all."""

    vector_width: int
    mask: Register | None


class _Binding(NamedTuple):
    scope: Scope
    value: Register
    """For the variable of a vector loop, the value in the first element."""
    vector: Vector | None


class Scopes:
    def __init__(self, code: Code, scratch: Register) -> None:
        self.code = code
        self.scratch = scratch
        self.read_ahead = 0
        """If not 0, a load of a vector also fetches what lies this many bytes further on."""
        self._root = self._current = Scope(code.lines, 0)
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

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Make a scope of the loop or branch that was just opened."""
        outer = self._current
        self._current = Scope(self.code.lines, outer.depth + 1)
        yield
        self._current = outer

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
        left = (stop - start).max(0) % vector_width
        rest = stop if whole else stop - left
        if not (isinstance(limit, int) and limit < vector_width):
            with code.loop(start, rest, vector_width) as first, self.nested():
                yield self.bind(first, limit, Vector(vector_width, None))
        if not whole:
            with code.when(left > 0), self.nested():
                mask = code.iota(vector_width, "i32") < left.convert("trunc", "i32")
                yield self.bind(rest, limit, Vector(vector_width, mask))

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
            result = self.code.constant(0)
            # Outer terms first, so that LLVM can hoist their sum.
            for atoms, factor in sorted(dim.terms, key=self._depth):
                term = self.code.constant(factor)
                for atom in atoms:
                    term = term * self._atom(atom, first_only)
                result = result + term
            return result

        return self.once((dim, first_only), dim.symbols, write)

    def _depth(self, term: tuple[dims.Monomial, int]) -> int:
        return max((self._bindings[s].scope.depth for a in term[0] for s in a.symbols), default=0)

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
        for dim in guard:
            holds = self.number(dim) >= 0
            mask = holds if mask is None else mask & holds
        return mask

    def _stride(self, offset: Dim) -> Dim | None:
        """How far apart the elements of the vector `offset` are, if that is regular."""
        varying = [name for name in dims.symbols(offset) if self._bindings[name].vector]
        if any(self._bindings[name].value.vector_width for name in varying):
            return None
        return dims.stride_in(offset, varying[0]) if varying else 0

    def _by_stride(
        self, offset: Dim, contiguous: Callable[[], None], scattered: Callable[[], None]
    ) -> None:
        stride = self._stride(offset)
        if not isinstance(stride, Expr):
            return contiguous() if stride == 1 else scattered()
        # Each arm uses these, so they must be written in front of both.
        self.number(offset), self.number(offset, first_only=True)
        unit = self.number(stride).equals(1)
        with self.code.when(unit):
            contiguous()
        with self.code.when(~unit):
            scattered()

    def load(self, base: Register, offset: Dim, dtype: DType, guard: Guard = ()) -> Register:
        """The element `offset` after `base`. Where the guard fails it is any value."""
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
            vector_width = vector.vector_width
            result = code.variable(nothing := code.constant(0, kind, vector_width))
            enabled = (
                code.constant(1, "i1", vector_width) if mask is None else mask.widen(vector_width)
            )

            def masked(name: str, address: Register) -> Register:
                pointer = address.pointer()
                callee = f"llvm.masked.{name}.{nothing.suffix}.{pointer.suffix}"
                return code.call(callee, kind, pointer, enabled, nothing, vector_width=vector_width)

            def contiguous() -> None:
                address = base + self.number(offset, first_only=True) * size
                if self.read_ahead:
                    (address + self.read_ahead).prefetch()
                result.set(
                    address.load(kind, vector_width) if mask is None else masked("load", address)
                )

            def scattered() -> None:
                result.set(masked("gather", base + self.number(offset) * size))

            self._by_stride(offset, contiguous, scattered)
            value = result.get()
        return value.differs(0) if dtype.kind == "b" else value

    def store(
        self, base: Register, offset: Dim, dtype: DType, value: Register, guard: Guard = ()
    ) -> None:
        code, size = self.code, dtype.itemsize
        value = value.convert("zext", "i8") if dtype.kind == "b" else value
        vector = self.vector_of(dims.symbols(offset))
        mask = self.allowed(guard, vector)
        if vector is None:
            with code.when(code.constant(1, "i1") if mask is None else mask):
                (base + self.number(offset) * size).store(value)
            return
        wide = value.widen(vector.vector_width)
        enabled = (
            code.constant(1, "i1", vector.vector_width)
            if mask is None
            else mask.widen(vector.vector_width)
        )

        def masked(name: str, address: Register) -> None:
            pointer = address.pointer()
            code.call(
                f"llvm.masked.{name}.{wide.suffix}.{pointer.suffix}", "void", wide, pointer, enabled
            )

        def contiguous() -> None:
            address = base + self.number(offset, first_only=True) * size
            address.store(wide) if mask is None else masked("store", address)

        self._by_stride(
            offset, contiguous, lambda: masked("scatter", base + self.number(offset) * size)
        )
