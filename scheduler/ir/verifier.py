"""Checks that a program keeps the rules of the IR."""

from ...errors import CompileError
from . import dims
from .dims import Symbol
from .op_rules import RULES, STORES, TERMINATORS, check_kernel, first_level
from .ops import TENSOR_OPS, Invalid, check
from .program import (
    LEVEL_ORDER,
    Block,
    Function,
    Op,
    Program,
    Value,
    dims_of,
    signature_symbols,
    walk,
)

# A rule that meets a missing attribute, or one of the wrong type, raises one of these.
_MALFORMED = (KeyError, IndexError, ValueError, TypeError, AttributeError, AssertionError)
_BROKEN = (Invalid, dims.TooComplicated, *_MALFORMED)
_ISOLATED = ("dispatch", "execute")


class VerifyError(CompileError):
    def __init__(self, subject: Op | Function, reason: str) -> None:
        where = f"{subject.location}: " if isinstance(subject, Op) and subject.location else ""
        self.subject = subject
        self.reason = f"{subject.name} {reason}"
        super().__init__(where + self.reason)


def _explain(error: Exception) -> str:
    if isinstance(error, Invalid | dims.TooComplicated):
        return str(error)
    if isinstance(error, KeyError):
        return f"needs the attribute {error}"
    return "has the wrong number or kind of operands, results, regions or attributes"


def verify(program: Program) -> None:
    heads = {}
    for function in program.functions.values():
        try:
            heads[function] = _check_head(function)
        except _BROKEN as error:
            raise VerifyError(function, _explain(error)) from None
    for function, sizes in heads.items():
        _Verifier(program, function, sizes).block(function.body, set(), set(sizes))
    callees_first(program)


def _check_head(function: Function) -> list[Symbol]:
    """Check the head of `function`, and return the symbols that it defines."""
    body = function.body
    if function.kind in ("public", "private"):
        check(body.ops and body.ops[-1].name == "return", "must end with a return")
        sizes = signature_symbols(function)
    else:
        names = [dims.as_symbol(dim) for dim in function.attrs["sizes"]]
        sizes = [name for name in names if name is not None]
        check(len(set(sizes)) == len(names), "needs exactly one symbol for each dynamic size")
        if function.kind == "executable":
            check_kernel(body.arguments, function.attrs)
    for dim in (dim for argument in body.arguments if argument.is_tensor for dim in argument.shape):
        check(dims.symbols(dim) <= set(sizes), f"has no value for the size {dim}")
    return sizes


class _Verifier:
    def __init__(self, program: Program, function: Function, sizes: list[Symbol]) -> None:
        self._program = program
        self._function = function
        self._defined = set(sizes)

    def block(self, block: Block, values: set[Value], sizes: set[Symbol]) -> None:
        """`values` and `sizes` are those in scope. They are left as they were found."""
        added: list[Value] = list(block.arguments)
        bound: list[Symbol] = []
        values.update(added)
        for op in block.ops:
            try:
                self._op(op, block, values, sizes)
            except _BROKEN as error:
                raise VerifyError(op, _explain(error)) from None
            for region in op.regions:
                self.block(region, set() if op.name in _ISOLATED else values, sizes)
            values.update(op.results)
            added += op.results
            bound += op.binds
        values.difference_update(added)
        sizes.difference_update(bound)

    def _op(self, op: Op, block: Block, values: set[Value], sizes: set[Symbol]) -> None:
        check(op.name in TENSOR_OPS or op.name in RULES, "is not an operation")
        level = self._program.level
        early = LEVEL_ORDER.index(level) < LEVEL_ORDER.index(first_level(op))
        check(not early, f"cannot be part of a program at the level {level!r}")
        check(
            all(operand in values for operand in op.operands), "uses a value that is not in scope"
        )
        for dim in op.attrs.get("binds", ()):
            name = dims.as_symbol(dim)
            check(name is not None and name not in self._defined, f"gives {dim} a second value")
            assert name is not None
            self._defined.add(name)
            sizes.add(name)
        for dim in dims_of(op):
            check(dim.symbols <= sizes, f"has no value for the size {dim}")
        if op.name in TERMINATORS:
            ends = op is block.ops[-1] and (op.name == "return") == (block is self._function.body)
            check(ends, "is not at the end of its own kind of block")
        if op.name in RULES:
            RULES[op.name](op, self._program)
        else:
            declared, entry = op.result.tensor, TENSOR_OPS[op.name]
            expected = entry.rule([v.tensor for v in op.operands], op.attrs, declared)
            check(expected == declared and not op.regions, f"gives {expected}, not {declared}")
        if op.name == "dispatch" and op.regions:
            _check_access(op.regions[0], op.attrs["access"])


def _check_access(body: Block, access: tuple[str, ...]) -> None:
    allowed = dict(zip(body.arguments, access, strict=True))
    for op in body.ops:
        for position, operand in enumerate(op.operands):
            if operand in allowed:
                check(position == 0 and op.name in ("load", *STORES), "uses a binding directly")
                need = "read" if op.name == "load" else "write"
                check(need in allowed[operand], f"may not {need} one of its bindings")


def callees_first(program: Program) -> list[Function]:
    """The functions that the VM runs, each after those that it calls."""
    calls = {
        function.name: {op.attrs["callee"] for op in walk(function.body) if op.name == "call"}
        for function in program.routines()
    }
    order: list[str] = []
    while calls:
        ready = [name for name, callees in calls.items() if not callees & calls.keys()]
        if not ready:
            raise VerifyError(program.functions[next(iter(calls))], "leads to a recursive call")
        order += ready
        for name in ready:
            del calls[name]
    return [program.functions[name] for name in order]
