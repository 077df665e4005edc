"""Symbolic integers: the sizes of tensors, and the indices into them.

An expression is a polynomial over symbols and a few functions, always in one canonical form. So
equal sizes compare equal, and the `//` and `%` of a reshape cancel when memory is contiguous.
"""

from __future__ import annotations

import functools
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from ...errors import CompileError

MAX_PRODUCT_TERMS = 4096
MAX_DEGREE = 256
MAX_FACTOR_BITS = 4096
MAX_WORD = 2**63 - 1
"""The largest integer that a kernel computes sizes with."""
FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    # A divisor is a size. It can be 0 only where the quotient indexes nothing.
    "div": lambda a, b: a // max(b, 1),
    "min": min,
    "max": max,
}
_PLAIN_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.]*")
_NO_SYMBOLS: frozenset[Symbol] = frozenset()
_RESERVED = {*FUNCTIONS, "true", "false", "none", "dense", "inf", "nan", "loc"}


class TooComplicated(CompileError):
    """Multiplying sizes out would take time and memory beyond any use."""


def _union(left: frozenset[Symbol], right: frozenset[Symbol]) -> frozenset[Symbol]:
    """Mostly one of the two. A set for each size would be a third of a program's objects."""
    return left if right <= left else right if left <= right else left | right


class Atom(str):
    """A factor that is not a number. It is its text, which is quick to hash and to compare."""

    __slots__ = ("symbols",)

    symbols: frozenset[Symbol]

    __repr__ = str.__str__

    @property
    def dim(self) -> Expr:
        return Expr((((self,), 1),))


class Symbol(Atom):
    """An integer that is known only at run time. It is never negative, and is below `limit`."""

    __slots__ = ("name", "limit")

    name: str
    limit: Dim | None

    def __new__(cls, name: str, limit: Dim | None = None) -> Symbol:
        plain = _PLAIN_NAME.fullmatch(name) and name not in _RESERVED
        self = super().__new__(cls, name if plain else "$" + json.dumps(name))
        self.name, self.limit, self.symbols = name, limit, frozenset((self,))
        return self

    def __reduce__(self) -> tuple[type[Symbol], tuple[str, Dim | None]]:
        return Symbol, (self.name, self.limit)


class Apply(Atom):
    __slots__ = ("function", "left", "right", "nonnegative")

    function: str
    left: Dim
    right: Dim
    nonnegative: bool

    def __new__(cls, function: str, left: Dim, right: Dim, sign: bool | None = None) -> Apply:
        """`sign` is whether it is provably at least 0, if that has been worked out."""
        self = super().__new__(cls, f"{function}({left}, {right})")
        self.function, self.left, self.right = function, left, right
        self.symbols = _union(symbols(left), symbols(right))
        if sign is None:
            signs = (nonnegative(left), function == "div" or nonnegative(right))
            sign = any(signs) if function == "max" else all(signs)
        self.nonnegative = sign
        return self

    def __reduce__(self) -> tuple[type[Apply], tuple[str, Dim, Dim, bool]]:
        return Apply, (self.function, self.left, self.right, self.nonnegative)


class Expr:
    """A sum of terms, at least one of which is not a number."""

    __slots__ = ("terms", "symbols", "_hash", "_text")

    symbols: frozenset[Symbol]

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        found = _NO_SYMBOLS
        for atoms, _ in terms:
            for atom in atoms:
                if not atom.symbols <= found:
                    found = _union(found, atom.symbols)
        self.symbols = found
        self._hash: int | None = None
        self._text: str | None = None

    def __reduce__(self) -> tuple[type[Expr], tuple[object]]:
        return Expr, (self.terms,)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Expr) and self.terms == other.terms)

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(self.terms)
        return self._hash

    def __add__(self, other: Dim) -> Dim:
        return _collect((*self.terms, *terms(other))) if other else self

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            if other in (0, 1):
                return self if other else 0
            return Expr(tuple([(atoms, factor * other) for atoms, factor in self.terms]))
        if len(self.terms) * len(other.terms) > MAX_PRODUCT_TERMS:
            raise TooComplicated(f"a size has more than {MAX_PRODUCT_TERMS} terms")
        parts = [(tuple(sorted(a + b)), m * n) for a, m in self.terms for b, n in other.terms]
        if any(len(atoms) > MAX_DEGREE or n.bit_length() > MAX_FACTOR_BITS for atoms, n in parts):
            raise TooComplicated(
                f"a size has more than {MAX_DEGREE} factors, or one of over {MAX_FACTOR_BITS} bits"
            )
        return _collect(parts)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __repr__(self) -> str:
        if self._text is not None:
            return self._text
        text = ""
        for atoms, factor in sorted(self.terms, key=lambda term: not term[0]):
            parts: list[str] = [*atoms]
            if abs(factor) != 1 or not atoms:
                parts.insert(0, str(abs(factor)))
            if text:
                text += " - " if factor < 0 else " + "
            elif factor < 0:
                text = "-"
            text += "*".join(parts)
        self._text = text
        return text


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]
Monomial: TypeAlias = tuple[Atom, ...]


def symbol(name: str, limit: Dim | None = None) -> Expr:
    return Symbol(name, limit).dim


def as_symbol(dim: Dim) -> Symbol | None:
    """The symbol, if `dim` is one and nothing more."""
    atom = _lone_atom(dim)
    return atom if isinstance(atom, Symbol) else None


def _lone_atom(dim: Dim) -> Atom | None:
    match terms(dim):
        case (((atom,), 1),):
            return atom
    return None


def terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Expr) else (((), dim),) if dim else ()


def symbols(dim: Dim) -> frozenset[Symbol]:
    return dim.symbols if isinstance(dim, Expr) else _NO_SYMBOLS


def _collect(parts: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = {}
    for atoms, factor in parts:
        sums[atoms] = sums.get(atoms, 0) + factor
    kept = [term for term in sums.items() if term[1]]
    kept.sort()
    # The number, if there is one, sorts first.
    return Expr(tuple(kept)) if kept and kept[-1][0] else sums.get((), 0)


def complexity(dim: Dim) -> int:
    """How many symbols and functions it takes to write `dim`."""
    return sum(
        1 + complexity(atom.left) + complexity(atom.right) if isinstance(atom, Apply) else 1
        for atoms, _ in terms(dim)
        for atom in atoms
    )


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def total(dims: Iterable[Dim]) -> Dim:
    return _collect(term for dim in dims for term in terms(dim))


def _signless(atom: Atom) -> bool:
    return not isinstance(atom, Apply) or atom.nonnegative


def nonnegative(dim: Dim, depth: int = 3) -> bool:
    """Whether `dim` is provably at least 0."""
    return dim >= 0 if isinstance(dim, int) else _proves_nonnegative(dim, depth)


@functools.lru_cache(1024)
def _proves_nonnegative(dim: Expr, depth: int) -> bool:
    """It must not look at limits, in which equal symbols may differ."""
    parts = dim.terms
    if all(factor > 0 and all(map(_signless, atoms)) for atoms, factor in parts):
        return True
    if depth == 0:
        return False
    # Replace one function by each of its arguments, which bound it from one side.
    for atoms, factor in parts:
        for position, atom in enumerate(atoms):
            others = atoms[:position] + atoms[position + 1 :]
            if isinstance(atom, Apply) and atom.function != "div" and all(map(_signless, others)):
                scale = _collect([(others, factor)])
                rest = dim - scale * atom.dim
                cases = (nonnegative(rest + scale * a, depth - 1) for a in (atom.left, atom.right))
                return any(cases) if (atom.function == "max") == (factor > 0) else all(cases)
    return False


def covers(high: Dim, low: Dim) -> bool:
    """Whether `high` is at least `low` term by term, which is quicker to prove than otherwise."""
    factors = dict(terms(high))
    for atoms, factor in terms(low):
        if (rest := factors.get(atoms, 0) - factor) < 0:
            return False
        factors[atoms] = rest
    return all(n == 0 or (n > 0 and all(map(_signless, atoms))) for atoms, n in factors.items())


def highest(dim: Dim) -> Dim:
    """An upper bound of `dim`, with each limited symbol at the top of its range."""
    return total(
        product((factor, *(_top(atom) for atom in atoms)))
        if factor > 0 and all(map(_signless, atoms))
        else _collect([(atoms, factor)])
        for atoms, factor in terms(dim)
    )


def _top(atom: Atom) -> Dim:
    return atom.limit - 1 if isinstance(atom, Symbol) and atom.limit is not None else atom.dim


def divide_exactly(dim: Dim, divisor: Dim) -> Dim | None:
    """The quotient, if `divisor` provably leaves no remainder."""
    if dim == divisor and divisor != 0:
        return 1
    quotient, rest = _split(dim, divisor)
    return quotient if rest == 0 and divisor != 0 else None


def _split(dim: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """`dim` as quotient * `divisor` + rest, taking whole terms only."""
    if divisor == 0:
        return 0, dim
    lead, scale = max(terms(divisor), key=lambda term: len(term[0]))
    needed = Counter(lead)
    quotient = _collect(
        (tuple(sorted((Counter(atoms) - needed).elements())), factor // scale)
        for atoms, factor in terms(dim)
        if factor % scale == 0 and not needed - Counter(atoms)
    )
    rest = dim - quotient * divisor
    return (quotient, rest) if len(terms(rest)) < len(terms(dim)) else (0, dim)


def floordiv(dim: Dim, divisor: Dim) -> Dim:
    """`dim // divisor`, for a divisor that is positive wherever the result matters."""
    if isinstance(dim, int) and isinstance(divisor, int):
        return FUNCTIONS["div"](dim, divisor)
    if divisor == 1:
        return dim
    quotient, rest = _split(dim, divisor)
    if rest == 0 or (nonnegative(rest) and nonnegative(divisor - 1 - highest(rest))):
        return quotient
    if isinstance(divisor, int) and divisor > 0:
        if isinstance(rest, int):
            return quotient + rest // divisor
        common = math.gcd(divisor, *(factor for _, factor in rest.terms))
        rest, divisor = _collect((a, f // common) for a, f in rest.terms), divisor // common
    return quotient + Apply("div", rest, divisor).dim


def ceildiv(dim: Dim, divisor: Dim) -> Dim:
    return floordiv(dim + divisor - 1, divisor)


def mod(dim: Dim, divisor: Dim) -> Dim:
    return dim - divisor * floordiv(dim, divisor)


def _extreme(function: str, left: Dim, right: Dim) -> Dim:
    if isinstance(left, int) and isinstance(right, int):
        return FUNCTIONS[function](left, right)
    for low, high in ((left, right), (right, left)):
        if nonnegative(high - low):
            return low if function == "min" else high
    for nested, other in ((left, right), (right, left)):
        if (plainer := _without_inner_bound(function, nested, other)) is not None:
            return _extreme(function, plainer, other)
    left, right = sorted((left, right), key=lambda dim: (isinstance(dim, int), str(dim)))
    return Apply(function, left, right).dim


def _without_inner_bound(function: str, nested: Dim, other: Dim) -> Dim | None:
    """In `max(max(a, 0) - 1, 0)` the inner 0 never matters, so `a - 1` serves as well."""
    match terms(nested):
        case [*number, ((Apply() as atom,), 1)] if atom.function == function:
            if all(not atoms for atoms, _ in number):
                shift = nested - atom.dim
                gap = other - atom.right - shift
                if isinstance(gap, int) and (gap >= 0 if function == "max" else gap <= 0):
                    return atom.left + shift
    return None


def minimum(left: Dim, right: Dim) -> Dim:
    return _extreme("min", left, right)


def maximum(left: Dim, right: Dim) -> Dim:
    return _extreme("max", left, right)


SYMBOLIC: dict[str, Callable[[Dim, Dim], Dim]] = {"div": floordiv, "min": minimum, "max": maximum}


def one_together(left: Dim, right: Dim) -> bool:
    """Whether `left` is `min(right, n)` with n above 1, so that both are 1 or neither is."""
    atom = _lone_atom(left)
    return (
        isinstance(atom, Apply)
        and (atom.function, atom.left) == ("min", right)
        and isinstance(atom.right, int)
        and atom.right > 1
    )


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    return dim if isinstance(dim, int) else substitution(values)(dim)


def substitution(values: Mapping[Symbol, Dim]) -> Callable[[Dim], Dim]:
    """`substitute` for many sizes. Those deep in a network hold earlier ones many times over."""
    known: dict[Atom | Expr, Dim] = {}

    def replace(atom: Atom) -> Dim:
        if not isinstance(atom, Apply):
            assert isinstance(atom, Symbol)
            return values.get(atom, atom.dim)
        if atom not in known:
            known[atom] = SYMBOLIC[atom.function](within(atom.left), within(atom.right))
        return known[atom]

    def within(dim: Dim) -> Dim:
        if isinstance(dim, int) or not any(map(values.__contains__, dim.symbols)):
            return dim
        if dim not in known:
            parts = [product((factor, *map(replace, atoms))) for atoms, factor in dim.terms]
            known[dim] = parts[0] if len(parts) == 1 else total(parts)
        return known[dim]

    return within


def evaluate(dim: Dim, values: Mapping[Symbol, int]) -> int:
    if isinstance(dim, int):
        return dim
    result = 0
    for atoms, factor in dim.terms:
        for atom in atoms:
            if isinstance(atom, Apply):
                left, right = evaluate(atom.left, values), evaluate(atom.right, values)
                factor *= FUNCTIONS[atom.function](left, right)
            else:
                assert isinstance(atom, Symbol)
                factor *= values[atom]
        result += factor
    return result


def stride_in(dim: Dim, variable: Symbol) -> Dim | None:
    """How much `dim` grows when `variable` grows by 1, if that is always the same."""
    parts = []
    for atoms, factor in terms(dim):
        involved = [atom for atom in atoms if variable in atom.symbols]
        if involved == [variable]:
            parts.append((tuple(atom for atom in atoms if atom != variable), factor))
        elif involved:
            return None
    return _collect(parts)


def to_python(
    dim: Dim, name: Callable[[Symbol], str], computed: dict[Atom, str] | None = None
) -> str:
    """Python source for `dim`. A symbol's own name, which is the user's text, never appears.

    Each function is computed once, into a variable. Sizes that are evaluated in the order in which
    they were written may share those, by sharing `computed`.
    """
    known = {} if computed is None else computed

    def factor_of(atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return name(atom)
        assert isinstance(atom, Apply)
        if atom in known:
            return known[atom]
        left, right = to_python(atom.left, name, known), to_python(atom.right, name, known)
        if atom.function != "div":
            value = f"{atom.function}({left}, {right})"
        else:
            safe = isinstance(atom.right, int) and atom.right > 0
            value = f"({left}) // {right if safe else f'max({right}, 1)'}"
        known[atom] = f"t{len(known)}"
        return f"({known[atom]} := {value})"

    parts = []
    for atoms, factor in terms(dim):
        number = [str(factor)] if factor != 1 or not atoms else []
        parts.append(" * ".join([*number, *map(factor_of, atoms)]))
    return f"sum(({', '.join(parts)}))" if len(parts) > 50 else " + ".join(parts) or "0"
