"""Adds a check for each rule about sizes that is neither proved nor checked already.

The verifier decides the rules for sizes that are numbers. This pass leaves the others to each call,
so that no program, however it was made, lets a kernel leave its tensors.
"""

from collections.abc import Iterator

from ...ir import dims
from ...ir.dims import MAX_WORD, Apply, Dim, Expr, Symbol, nonnegative
from ...ir.program import CONTROL, Block, Op, Program, dims_of, signature_symbols

MAX_INPUT_SIZE = 2**48
"""No array in memory has a longer axis."""

Rule = tuple[Dim, str]
"""A size, and its relation to 0."""


def guard_sizes(program: Program) -> None:
    for function in program.routines():
        inputs = signature_symbols(function) if function.kind == "public" else []
        _Guard(dict.fromkeys(inputs, MAX_INPUT_SIZE)).block(function.body, [])


class _Guard:
    def __init__(self, ceilings: dict[Symbol, int]) -> None:
        self._ceilings = ceilings
        self._counters: set[Symbol] = set()
        self._known: dict[Rule, None] = {}
        """The rules that hold where the pass has got to."""
        self._seen: dict[Dim, None] = {}
        """The sizes that are known to fit a kernel's integers."""
        self._bounds: dict[frozenset[Symbol], list[Dim]] = {}

    def block(self, block: Block, given: list[Rule]) -> None:
        known, seen, bounds = len(self._known), len(self._seen), self._bounds
        self._bounds = {names: facts.copy() for names, facts in bounds.items()}
        for rule in given:
            self._learn(rule)
        ops = []
        for op in block.ops:
            if op.name == "require":
                self._learn((op.attrs["value"], op.attrs["relation"]))
            elif op.name in CONTROL:
                counted = op.name == "for"
                below = [(op.attrs["count"] - 1 - op.binds[0].dim, ">=")] if counted else []
                self._counters.update(op.binds[:1] if counted else ())
                for region in op.regions:
                    self.block(region, below)
            else:
                for rule in self._rules(op):
                    if not self._holds(rule):
                        self._learn(rule)
                        ops.append(_check(op, rule))
            ops.append(op)
        block.ops = ops
        for table, count in ((self._known, known), (self._seen, seen)):
            while len(table) > count:
                table.popitem()
        self._bounds = bounds

    def _learn(self, rule: Rule) -> None:
        value, relation = rule
        self._known[rule] = None
        if relation == "==":
            self._known[-value, relation] = None
        else:
            self._bounds.setdefault(dims.symbols(value), []).append(value)

    def _holds(self, rule: Rule) -> bool:
        value, relation = rule
        if isinstance(value, int):
            return value == 0 or (relation == ">=" and value > 0)
        if rule in self._known or relation == "==":
            return rule in self._known
        facts = self._bounds.get(value.symbols, [])[-8:]
        if nonnegative(value) or any(nonnegative(value - fact, depth=1) for fact in facts):
            self._known[rule] = None
        return rule in self._known

    def _rules(self, op: Op) -> Iterator[Rule]:
        if op.name == "define":
            yield op.attrs["value"], ">="
        if op.name not in ("define", "call", "host_call") and not op.binds:
            for dim in dims_of(op):
                yield from self._fits_word(dim)
        if op.name != "call":
            for result in op.results:
                yield from ((size, ">=") for size in (result.shape if result.is_tensor else ()))
        if op.name in ("slice", "update"):
            yield from self._window(op)
        elif op.name == "reshape":
            yield op.operands[0].tensor.size - op.result.tensor.size, "=="
        elif op.name == "broadcast":
            for old, new in zip(op.operands[0].shape, op.result.shape, strict=True):
                if old not in (1, new) and not self._holds((old - new, "==")):
                    yield (old - 1) * (old - new), "=="
        elif op.name == "unfold":
            axis = op.attrs["axis"]
            count, length = op.result.shape[axis : axis + 2]
            last = (count - 1) * op.attrs["step"] + (length - 1) * op.attrs["dilation"]
            yield from self._unless_empty(count * length, op.operands[0].shape[axis] - 1 - last)

    def _window(self, op: Op) -> Iterator[Rule]:
        counts = list((op.result if op.name == "slice" else op.operands[1]).shape)
        for axis in op.attrs.get("dropped", ()):
            counts.insert(axis, 1)
        spans = zip(
            op.operands[0].shape, counts, op.attrs["starts"], op.attrs["steps"], strict=True
        )
        for size, count, start, step in spans:
            if (start, count, step) != (0, size, 1):
                last = start + (count - 1) * step
                low, high = (start, last) if step > 0 else (last, start)
                yield from self._unless_empty(count, low)
                yield from self._unless_empty(count, size - 1 - high)

    def _unless_empty(self, count: Dim, room: Dim) -> Iterator[Rule]:
        if not self._holds((room, ">=")):
            yield room * dims.minimum(count, 1), ">="

    def _fits_word(self, dim: Dim) -> Iterator[Rule]:
        """Sums and products may wrap round, but not what is compared, divided or used."""
        if isinstance(dim, int) or dim in self._seen:
            return
        self._seen[dim] = None
        for atom in (atom for atoms, _ in dim.terms for atom in atoms if isinstance(atom, Apply)):
            yield from self._fits_word(atom.left)
            yield from self._fits_word(atom.right)
        if self._ceiling(dim) <= MAX_WORD:
            return
        if self._counters.isdisjoint(dim.symbols):
            yield MAX_WORD - dims.maximum(dim, -dim), ">="
        else:  # Each of these moves evenly with the counter, so a loop's two ends can decide it.
            yield from ((MAX_WORD - dim, ">="), (MAX_WORD + dim, ">="))

    def _ceiling(self, dim: Dim) -> int:
        """How far from 0 `dim` can be, once the arguments of its functions are known to fit."""
        total = 0
        for atoms, factor in dims.terms(dim):
            term = abs(factor)
            for atom in atoms:
                if isinstance(atom, Apply):
                    left, right = self._ceiling(atom.left), self._ceiling(atom.right)
                    lesser = atom.function == "min" and atom.nonnegative
                    term *= min(min(left, right) if lesser else max(left, right), MAX_WORD)
                elif isinstance(atom, Symbol):
                    term *= self._ceilings.get(atom, MAX_WORD)
            total += term
        return total


def _check(op: Op, rule: Rule) -> Op:
    value, relation = rule
    names = sorted(value.symbols) if isinstance(value, Expr) else []
    values = [part for name in names for part in (f", with {name.name} = ", name.dim)]
    place = f"{op.location}: " if op.location else ""
    message = (f"{place}the sizes of this {op.name} do not fit", *values)
    return Op("require", attrs={"value": value, "relation": relation, "message": message})
