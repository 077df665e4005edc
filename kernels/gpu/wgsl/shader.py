"""The text of one kernel's body: its scopes, and its arithmetic on indices.

A value is written once, in the outermost scope that knows all that it depends on. That is what
fusion counts on: a statistic of a row is computed before the loop over its columns.
"""

import contextlib
import enum
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Apply, Atom, Dim, Shape, Symbol
from ....scheduler.ir.indexing import Index, delinearize
from ..launch_table import Row

T = TypeVar("T")


class Nesting(enum.IntEnum):
    """What may move out of a scope."""

    LOOP = 0
    """Anything."""
    BRANCH = 1
    """Only arithmetic, as a read may be out of bounds there."""
    LAUNCH = 2
    """Nothing. It works for another launch, so it cannot use what is known outside either."""


@dataclass
class _Scope:
    nesting: Nesting
    is_uniform: bool
    """Whether all threads of a workgroup come through it together."""
    lines: list[str] = field(default_factory=list)
    symbols: set[Symbol] = field(default_factory=set)
    known: dict[Hashable, Any] = field(default_factory=dict)


class Shader:
    def __init__(self, pieces: int) -> None:
        self.declarations: dict[str, None] = {}
        self.parameters: dict[Dim, int] = {}
        """The sizes that the host works out for each launch, with their places in its row."""
        self.extents: set[Dim] = set()
        """Sizes that must fit in 31 bits."""
        self._first_parameter = Row.WORDS + pieces
        self._scopes = [_Scope(Nesting.LAUNCH, is_uniform=True)]
        self._variables: dict[Symbol, str] = {}
        self._names = itertools.count()

    @property
    def lines(self) -> list[str]:
        return self._scopes[-1].lines

    @property
    def is_uniform(self) -> bool:
        return self._scopes[-1].is_uniform

    def add(self, *lines: str) -> None:
        self.lines.extend(lines)

    def let(self, value: str, keyword: str = "let") -> str:
        self.add(f"{keyword} {(name := f'v{next(self._names)}')} = {value};")
        return name

    def var(self, first: str) -> str:
        return self.let(first, "var")

    def shared(self, name: str, type: str, count: int) -> str:
        """An array that the threads of a workgroup share."""
        self.declarations[f"var<workgroup> {name}: array<{type}, {count}>;"] = None
        return name

    def bind(self, value: str, limit: Dim | None = None) -> Dim:
        """An index for an i32 that is never negative, and is below `limit`."""
        return self._index(self.let(value), limit)

    def split(self, number: Dim, shape: Shape) -> Index:
        """`delinearize`, with a variable for each axis."""
        parts = zip(delinearize(number, shape), shape, strict=True)
        return tuple(0 if size == 1 else self.bind(self.number(at), size) for at, size in parts)

    def _index(self, variable: str, limit: Dim | None) -> Dim:
        symbol = Symbol(f"#{variable}", limit)
        self._variables[symbol] = variable
        self._scopes[-1].symbols.add(symbol)
        return symbol.dim

    @contextlib.contextmanager
    def block(self, header: str, nesting: Nesting, is_uniform: bool = False) -> Iterator[None]:
        self._scopes.append(_Scope(nesting, is_uniform and self.is_uniform))
        yield
        inner = self._scopes.pop().lines
        self.add(f"{header} {{".lstrip(), *(f"    {line}" for line in inner), "}")

    def when(self, *conditions: str) -> contextlib.AbstractContextManager[None]:
        return self.block(f"if {' && '.join(conditions)}" if conditions else "", Nesting.BRANCH)

    @contextlib.contextmanager
    def loop(
        self, stop: Dim, start: Dim = 0, step: int = 1, limit: Dim | None = None
    ) -> Iterator[Dim]:
        """`limit` is a bound on `stop` that depends on no index."""
        name, first, last = f"v{next(self._names)}", self.number(start), self.number(stop)
        limit = self.limit_of(stop) if limit is None else limit
        self.extents.update([] if limit is None else [limit + step])
        header = f"for (var {name} = {first}; {name} < {last}; {name} += {step})"
        with self.block(header, Nesting.LOOP):
            yield self._index(name, limit)

    def limit_of(self, stop: Dim) -> Dim | None:
        return stop if self._is_size(stop) else None

    def once(
        self,
        key: Hashable,
        symbols: frozenset[Symbol],
        write: Callable[[], T],
        leaves: Nesting = Nesting.LOOP,
    ) -> T:
        """What `write` gives. It moves out of any scope up to the kind that it `leaves`."""
        for scope in reversed(self._scopes):
            if key in scope.known:
                found: T = scope.known[key]
                return found
            if scope.nesting is Nesting.LAUNCH:
                break
        inner = []
        while (scope := self._scopes[-1]).nesting <= leaves and scope.symbols.isdisjoint(symbols):
            inner.append(self._scopes.pop())
        scope.known[key] = result = write()
        self._scopes += reversed(inner)
        return result

    def row_word(self, number: int) -> str:
        """One from the launch's row of the table."""
        return self._pure(("word", number), frozenset(), lambda: f"word(launch + {number})")

    def _pure(self, key: Hashable, symbols: frozenset[Symbol], text: Callable[[], str]) -> str:
        return self.once(key, symbols, lambda: self.let(text()), Nesting.BRANCH)

    def _is_size(self, dim: Dim) -> bool:
        return dims.symbols(dim).isdisjoint(self._variables)

    def number(self, dim: Dim) -> str:
        """An i32. What depends on no index comes from the host, which has wider integers."""
        if isinstance(dim, int):
            return f"i32({(dim + 2**31) % 2**32 - 2**31})"
        if self._is_size(dim):
            place = self.parameters.setdefault(dim, self._first_parameter + len(self.parameters))
            return self.row_word(place)
        if (symbol := dims.as_symbol(dim)) is not None:
            return self._variables[symbol]
        return self._pure(dim, dim.symbols, lambda: self._polynomial(dim))

    def _polynomial(self, dim: Dim) -> str:
        coefficients: dict[tuple[Atom, ...], Dim] = defaultdict(int)
        for atoms, factor in dims.terms(dim):
            varying = tuple(atom for atom in atoms if not self._is_size(atom.dim))
            fixed = (atom.dim for atom in atoms if atom not in varying)
            coefficients[varying] += dims.product((factor, *fixed))
        products = []
        # What changes last comes last, so that a driver can take the rest out of the loop.
        for atoms in sorted(coefficients, key=self._depth):
            factors = [self._atom(atom) for atom in atoms]
            if coefficients[atoms] != 1 or not atoms:
                factors.append(self.number(coefficients[atoms]))
            products.append(" * ".join(factors))
        return " + ".join(products)

    def _depth(self, atoms: Sequence[Atom]) -> int:
        used = {name for atom in atoms for name in atom.symbols}
        return max((n for n, scope in enumerate(self._scopes) if scope.symbols & used), default=-1)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return self._variables[atom]
        assert isinstance(atom, Apply)

        def text() -> str:
            left, right = self.number(atom.left), self.number(atom.right)
            if atom.function != "div":
                return f"{atom.function}({left}, {right})"
            if atom.nonnegative:
                return f"i32(u32({left}) / u32(max({right}, 1)))"
            return f"floor_divide_i32({left}, max({right}, 1))"

        return self._pure(("atom", atom), atom.symbols, text)

    def within(self, position: Dim, size: Dim) -> list[str]:
        """The conditions for `position` to lie along an axis, less those that surely hold."""
        conditions = [] if dims.nonnegative(position) else [f"{self.number(position)} >= 0"]
        if not dims.nonnegative(size - 1 - dims.highest(position)):
            conditions.append(f"{self.number(position)} < {self.number(size)}")
        return conditions
