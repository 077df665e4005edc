"""The most memory that a function holds at once, if it finishes each operation before the next.

It follows the VM's own rule, that a tensor goes after its last use. It takes the dearer arm of a
branch, and leaves out what has a size that only the data can tell.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from ...scheduler.ir import dims
from ...scheduler.ir.dims import Dim, Symbol
from ...scheduler.ir.program import (
    Block,
    Function,
    Op,
    Program,
    Value,
    bind_shapes,
    last_uses,
    signature_symbols,
    types_of,
)

Sizes = dict[Symbol, int]


class _Allocation:
    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


Holdings = frozenset[_Allocation]
"""The allocations that a value may be."""


def footprint(program: Program, function: Function, sizes: Sequence[int]) -> int:
    known = dict(zip(signature_symbols(function), sizes, strict=True))
    # A size that depends on a loop's counter is largest at one end of the loop, as a rule.
    walks = _Walk(program, at_end=False), _Walk(program, at_end=True)
    return max(walk.block(function.body, dict(known))[0] for walk in walks)


def _evaluate(dim: Dim, sizes: Sizes) -> int | None:
    return dims.evaluate(dim, sizes) if dims.symbols(dim) <= sizes.keys() else None


def _nbytes(value: Value, sizes: Sizes) -> int:
    return max(_evaluate(value.tensor.nbytes, sizes) or 0, 0) if value.is_tensor else 0


def _total(allocations: Iterable[_Allocation]) -> int:
    return sum(each.nbytes for each in allocations)


class _Walk:
    def __init__(self, program: Program, at_end: bool) -> None:
        self._program, self._at_end = program, at_end
        self._holdings: dict[Value, Holdings] = {}

    def _of(self, *values: Value) -> Holdings:
        return frozenset().union(*(self._holdings.get(value, ()) for value in values))

    def block(self, block: Block, sizes: Sizes) -> tuple[int, Holdings]:
        """The peak of the block's own allocations, and those of them that are left at its end."""
        holders: Counter[_Allocation] = Counter()
        live = peak = 0
        dying = last_uses(block)
        for op in block.ops[:-1]:
            during, made = self._op(op, sizes)
            peak = max(peak, live + during)
            live += _total(made)
            kept = op.operands[:1] if op.name == "global.store" else op.results
            for value in kept:
                holders.update(each for each in self._of(value) if each in made or each in holders)
            for value in dying.get(op, ()):
                for each in self._of(value) & holders.keys():
                    holders[each] -= 1
                    if not holders[each]:
                        live -= each.nbytes
                        del holders[each]
        return peak, frozenset(holders)

    def _op(self, op: Op, sizes: Sizes) -> tuple[int, list[_Allocation]]:
        """How much more is held while `op` runs, and the allocations that it leaves."""
        inherited: Sequence[Holdings] = [frozenset()] * len(op.results)
        match op.name:
            case "queue.alloca" | "queue.host_call":
                fresh = [_nbytes(result, sizes) for result in op.results]
                during = sum(fresh) + sum(_nbytes(operand, sizes) for operand in op.operands)
            case "if":
                during, fresh, inherited = self._arms(op.regions, sizes)
            case "call":
                callee = self._program.functions[op.attrs["callee"]].body
                inner = self._enter(callee, op.operands, sizes, {})
                during, fresh, inherited = self._arms([callee], inner)
            case "while" | "for":
                during, fresh, inherited = self._loop(op, sizes)
            case _:
                if (
                    op.name == "define"
                    and (size := _evaluate(op.attrs["value"], sizes)) is not None
                ):
                    sizes[op.binds[0]] = size
                if op.name in ("reshape", "select"):
                    self._holdings[op.result] = self._of(*op.operands)
                return 0, []
        made = [_Allocation(nbytes) for nbytes in fresh]
        for result, own, others in zip(op.results, made, inherited, strict=True):
            self._holdings[result] = others | {own}
        return during, made

    def _enter(self, block: Block, given: Sequence[Value], sizes: Sizes, inner: Sizes) -> Sizes:
        """Pass values to `block`. Gives `inner` with the sizes that it learns from them."""
        self._holdings.update(zip(block.arguments, map(self._of, given), strict=True))
        for name, dim in bind_shapes(types_of(block.arguments), types_of(given)).items():
            if name not in inner and (size := _evaluate(dim, sizes)) is not None:
                inner[name] = size
        return inner

    def _arms(self, arms: Sequence[Block], sizes: Sizes) -> tuple[int, list[int], list[Holdings]]:
        count = len(arms[0].ops[-1].operands)
        during, fresh = 0, [0] * count
        inherited: list[Holdings] = [frozenset()] * count
        for arm in arms:
            peak, own = self.block(arm, dict(sizes))
            during = max(during, peak)
            for slot, value in enumerate(arm.ops[-1].operands):
                fresh[slot] = max(fresh[slot], _total(self._of(value) & own))
                inherited[slot] |= self._of(value) - own
        return during, fresh, inherited

    def _loop(self, op: Op, sizes: Sizes) -> tuple[int, list[int], list[Holdings]]:
        (body,) = op.regions
        count = len(body.arguments)
        given = op.operands[len(op.operands) - count :]
        inner = self._enter(body, given, sizes, dict(sizes))
        if op.name == "for":
            last = max((_evaluate(op.attrs["count"], sizes) or 0) - 1, 0)
            inner[op.binds[0]] = last if self._at_end else 0
        # A mark of its own on each argument tells which come back as themselves.
        self._holdings.update((each, frozenset([_Allocation(0)])) for each in body.arguments)
        peak, _ = self.block(body, inner)
        ending = body.ops[-1].operands
        fresh, inherited = [], []
        for argument, first, following in zip(
            body.arguments, given, ending[len(ending) - count :], strict=True
        ):
            in_place = self._of(following) == self._of(argument)
            fresh.append(0 if in_place else _nbytes(argument, inner))
            inherited.append(self._of(first) if in_place else frozenset())
        return peak + sum(fresh), fresh, inherited
