"""From an executable to LLVM assembly, and on to a loaded kernel."""

import functools
from collections.abc import Mapping

from ....scheduler.ir import dims
from ....scheduler.ir.indexing import find
from ....scheduler.ir.ops import ALONG_AXIS
from ....scheduler.ir.printer import Printer
from ....scheduler.ir.program import Function, Op
from ...codegen.assembly import Code, Register
from ...codegen.elements import Context, Elements
from ...codegen.libraries import load
from ...codegen.target import Library, Target, host
from ..passes.winograd import tiles_of
from .chains import write_chain
from .loops import write_loops
from .matmul import Matmul
from .ordering import write_along_axis
from .tiles import Strip, strip_for, write_multiply
from .winograd import Winograd

Functions = Mapping[str, Function]


def packed_matmul(executable: Function) -> Op | None:
    op = find(executable.body, "matmul")
    return op if op is not None and op.attrs.get("packed") else None


def stages_of(executable: Function, functions: Functions) -> list[Function]:
    """The executables in a chain, or none."""
    return [functions[op.attrs["entry"]] for op in executable.body.ops if op.name == "dispatch"]


def write_kernel(executable: Function, functions: Functions, target: Target) -> str:
    code, body = Code(), executable.body

    def elements_of(launch: Register) -> Elements:
        context = Context(launch, arguments, scratch)
        return Elements(code, executable, target.vector_width, context, *context.read(executable))

    def matmul_of(executable: Function) -> Matmul:
        kind = Winograd if executable.attrs.get("winograd") else Matmul
        return kind(code, executable, target, arguments, scratch)

    with code.function("units", 2) as (launch, arguments):
        scratch = code.constant(0)
        units = dims.product(executable.attrs["workgroups"])
        if (packed := packed_matmul(executable)) is not None:
            shape = packed.result.shape
            units = dims.product(
                tiles_of(shape) if executable.attrs.get("winograd") else shape[:-1]
            )
        code.give(elements_of(launch).number(units))
    with code.function("run", 7) as (launches, starts, first, stop, column, arguments, scratch):
        if packed is not None:
            matmul_of(executable).write_packed(elements_of, launches, starts, first, stop, column)
        else:
            elements, unit = elements_of(launches[0]), first - starts[0]
            if find(body, "matmul"):
                matmul_of(executable).write_batched(elements, unit)
            elif find(body, "dispatch"):
                write_chain(elements, executable, unit, functions, matmul_of)
            elif find(body, *ALONG_AXIS):
                write_along_axis(elements, executable, unit)
            else:
                write_loops(elements, executable, unit)
    return code.text()


def load_kernel(executable: Function, functions: Functions) -> Library:
    parts = [executable, *stages_of(executable, functions)]
    unnamed = (Function("kernel", part.kind, part.body, part.attrs) for part in parts)
    key = "\n".join(map(Printer(locations=False).function, unnamed))
    strips = {strip_of(part): None for part in parts if find(part.body, "matmul")}
    imports = [load(s.symbol, functools.partial(write_multiply, s), (s.symbol,)) for s in strips]
    write = functools.partial(write_kernel, executable, functions)
    return load(key, write, ("units", "run"), imports)


def strip_of(executable: Function) -> Strip:
    op = find(executable.body, "matmul")
    assert op is not None
    return strip_for(executable.attrs["panel"], op.operands[1].dtype, host())
