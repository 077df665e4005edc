"""Makes all the machine code and tables that a scheduled program needs on one kind of CPU."""

from collections.abc import Callable

from ....scheduler.ir.program import Precision, Program, walk
from ...codegen.levels import host
from ...codegen.libraries import LibrarySource, images
from ...codegen.linking import link
from ...codegen.target import Target
from ..emit.generate import source_of, usual_gemms
from .command_table import CommandTableWriter
from .dispatcher import EXPORTS, write_dispatcher
from .recording import NativeCode

DISPATCHER = LibrarySource("dispatcher", write_dispatcher, EXPORTS)


def warm_up(precision: Precision, is_wanted: Callable[[], bool]) -> None:
    for source in (DISPATCHER, *usual_gemms(precision, host())):
        if is_wanted():
            link(*images([source], host()))  # One at a time, as the import needs a core too.


def sources_of(program: Program, target: Target) -> dict[str, LibrarySource]:
    ops = (op for commands in program.of_kind("commands") for op in walk(commands.body))
    names = {op.attrs["entry"]: None for op in ops if op.name == "dispatch"}
    functions = program.functions
    return {name: source_of(functions[name], functions, target) for name in names}


def build(program: Program, target: Target) -> NativeCode:
    sources = sources_of(program, target)
    dispatcher, *made = images([DISPATCHER, *sources.values()], target)
    kernels = dict(zip(sources, made, strict=True))
    writers = (
        CommandTableWriter(each, program, target, kernels) for each in program.of_kind("commands")
    )
    return NativeCode(dispatcher, [each.write() for each in writers])
