"""From an executable to LLVM assembly, and on to a loaded kernel."""

import functools
from collections.abc import Mapping

from ....scheduler.ir.printer import Printer
from ....scheduler.ir.program import DTYPES, Function
from ...codegen.assembly import Code
from ...codegen.libraries import Source
from ...codegen.target import Target
from ..passes.plan import Kind, Plan
from .attention import Attention
from .batched import Batched
from .bytewise import Bytewise
from .chains import Block, Chain, stages_of
from .kernel import Kernel, Site, Workgroup
from .loops import Loops
from .packed import Packed
from .planes import Planar
from .rounding import QuantizeRows
from .scans import Scan
from .sorts import Sort
from .tiles import Strip, strip_for
from .transposing import Transpose
from .trees import Descend
from .windows import Windows
from .winograd import Winograd

Functions = Mapping[str, Function]

KERNELS: dict[Kind, type[Kernel]] = {
    Kind.LOOPS: Loops,
    Kind.BATCHED: Batched,
    Kind.TRANSPOSE: Transpose,
    Kind.PACKED: Packed,
    Kind.WINOGRAD: Winograd,
    Kind.BYTEWISE: Bytewise,
    Kind.WINDOW: Windows,
    Kind.PLANAR: Planar,
    Kind.ATTENTION: Attention,
    Kind.QUANTIZE: QuantizeRows,
    Kind.TREES: Descend,
    Kind.SCAN: Scan,
    Kind.SORT: Sort,
    Kind.CHAIN: Chain,
    Kind.BLOCK: Block,
}


def write_kernel(executable: Function, functions: Functions, target: Target) -> str:
    code, kind = Code(), KERNELS[Plan.of(executable).kind]
    with code.function("units", 2) as (launch, arguments):
        kernel = kind(executable, functions, Site(code, target, arguments, code.constant(0)))
        code.give(kernel.units(kernel.elements(launch)))
    with code.function("run", 7) as (*workgroup, arguments, scratch):
        kernel = kind(executable, functions, Site(code, target, arguments, scratch))
        kernel.write(Workgroup(*workgroup))
    return code.text()


def source_of(executable: Function, functions: Functions, target: Target) -> Source:
    parts = [executable, *stages_of(executable, functions)]
    unnamed = (Function("kernel", part.kind, part.body, part.attrs) for part in parts)
    key = "\n".join(map(Printer(locations=False).function, unnamed))
    strips = {strip: None for part in parts for strip in strips_of(part, target)}
    write = functools.partial(write_kernel, executable, functions)
    return Source(key, write, ("units", "run"), list(map(_multiply, strips)))


def usual_tiles(target: Target) -> list[Source]:
    """Those of float32 products, which are the largest code that most models have."""
    strips = {strip_for(panel, DTYPES["f32"], target): None for panel in (48, 64, 32, 16)}
    return list(map(_multiply, strips))


def _multiply(strip: Strip) -> Source:
    return Source(strip.symbol, strip.write, (strip.symbol,), list(map(_multiply, strip.imports)))


def strips_of(executable: Function, target: Target) -> list[Strip]:
    return KERNELS[Plan.of(executable).kind].strips(executable, target)
