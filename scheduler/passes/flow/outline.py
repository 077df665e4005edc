"""Moves each dispatch region into an executable. Identical ones become one."""

from ...ir import dims
from ...ir.op_rules import checked_indices
from ...ir.ops import POINTWISE, SOURCES, VIEWS
from ...ir.printer import Printer
from ...ir.program import Function, Op, Program, Value, copy_block, symbols_of, unique_name, walk

_UNREMARKABLE = (*VIEWS, *SOURCES, "load", "store")


def outline(program: Program) -> None:
    known: dict[str, str] = {}
    for function in program.routines():
        names = dict(zip(function.body.arguments, function.attrs.get("inputs", ()), strict=False))
        for op in list(walk(function.body)):
            if op.name == "dispatch" and op.regions:
                _outline(op, program, known, names)


def _outline(op: Op, program: Program, known: dict[str, str], names: dict[Value, str]) -> None:
    body = op.regions.pop()
    bound = dict(zip(body.arguments, op.operands, strict=False))
    checks = tuple(
        _describe(each, index, bound, names) for each in body.ops for index in checked_indices(each)
    )
    sizes = symbols_of([Op("", body.arguments), *body.ops])
    formal = {name: dims.symbol(f"s{number}") for number, name in enumerate(sizes)}
    attrs = {"sizes": tuple(formal.values()), "access": op.attrs.pop("access")}
    executable = Function("", "executable", copy_block(body, {}, dims.substitution(formal)), attrs)
    text = Printer(locations=False).function(executable)
    if text not in known:
        words = {each.name: None for each in body.ops if each.name not in _UNREMARKABLE}
        title = "_".join(sorted(words, key=lambda name: name in POINTWISE)[:3]) or "copy"
        executable.name = known[text] = unique_name(title.replace(".", "_"), program.functions)
        program.add(executable)
    op.attrs = {"entry": known[text], "sizes": tuple(name.dim for name in sizes), **op.attrs}
    if checks:
        op.attrs["checks"] = checks


def _describe(op: Op, index: Value, bound: dict[Value, Value], names: dict[Value, str]) -> str:
    """The words for an error about `index`: where it is used, and which input it came from."""
    while index in bound or index.made_by(*VIEWS, "load", "cast"):
        index = bound[index] if index.op is None else index.op.operands[0]
    origin = f", in input {names[index]!r}" if index in names else ""
    return f"{op.location or op.name}{origin}"
