"""Runs chosen passes on the text form of a program."""

from collections.abc import Iterator, Sequence

from ..errors import CompileError, InputError
from ..support.checks import check_choice
from .compile import passes
from .ir.op_rules import is_time
from .ir.ops import TENSOR_OPS
from .ir.parser import Parser
from .ir.printer import to_text
from .ir.program import LEVEL_ORDER, Function, Op, Program, all_host_blocks
from .ir.verifier import verify
from .options import FAVOURS, Lowering, Options


def pass_names(lowering: Lowering) -> tuple[str, ...]:
    return tuple(each.name for each in passes(Options(blocking=True), lowering))


def run_passes(
    text: str,
    names: Sequence[str],
    lowering: Lowering,
    source: str = "<text>",
    favour: str = "concurrency",
) -> str:
    """The program in `text` after the passes `names`. Errors call the text `source`."""
    check_choice("favour", favour, FAVOURS)
    table = {each.name: each for each in passes(Options(favour, blocking=True), lowering)}
    order = list(table)
    for name in names:
        if name not in table:
            raise InputError(f"there is no pass {name!r}; the passes are {', '.join(table)}")
    parser = Parser(text, source)
    program = parser.program()
    for name in names:
        position = order.index(name)
        for subject, maker, remover in _marks_of_progress(program, lowering):
            if maker is not None and position <= order.index(maker):
                problem = f"comes from the pass {maker}, so it is too late to run {name}"
            elif remover is not None and position > order.index(remover):
                problem = f"has to go through the pass {remover} before {name}"
            else:
                continue
            raise parser.error_at(subject, f"this {_noun(subject)} {problem}")
        try:
            program.level = max(program.level, table[name].level, key=LEVEL_ORDER.index)
            table[name].run(program)
            verify(program)
        except Exception as error:
            # Text can be valid and yet unlike anything that the earlier passes make.
            reason = error if isinstance(error, CompileError) else repr(error)
            message = f"the pass {name} cannot take this program: {reason}"
            raise parser.error_at(getattr(error, "subject", None), message) from error
    return to_text(program)


def _noun(subject: Op | Function) -> str:
    return subject.name if isinstance(subject, Op) else subject.kind


def _marks_of_progress(
    program: Program, lowering: Lowering
) -> Iterator[tuple[Op | Function, str | None, str | None]]:
    """Parts of `program`, each with the pass that makes its kind and the one that replaces it."""
    for op in (op for block in all_host_blocks(program) for op in block.ops):
        if op.name.startswith(("queue.", "fence.")):
            yield op, "hal", None
        elif op.name in ("alloca", "dealloca"):
            yield op, "allocate", "hal"
        elif any(map(is_time, (*op.operands, *op.results))):
            unplaced = op.name == "execute" and len(op.results) > 1
            yield op, "timepoints", "allocate" if unplaced else "hal"
        elif op.name == "execute":
            waved = any(inner.name == "wave" for inner in op.regions[0].ops)
            yield op, "waves" if waved else "regions", "timepoints"
        elif op.name == "dispatch":
            yield (op, "fuse", "outline") if op.regions else (op, "outline", "regions")
        elif op.name in TENSOR_OPS and op.name not in ("constant", "reshape"):
            yield op, None, "fuse"
    for executable in program.of_kind("executable"):
        if "workgroups" not in executable.attrs:
            yield executable, "outline", lowering.passes().tile[0].name
