"""From an executable to LLVM assembly, and on to a loaded kernel."""

import functools
from collections.abc import Iterable, Mapping

from ....scheduler.ir.printer import Printer
from ....scheduler.ir.program import DTYPES, Function
from ...codegen.assembly import Code
from ...codegen.libraries import Source
from ...codegen.target import Target
from ..gemm.dispatch import GemmLibrary
from ..gemm.driver import Gemm
from ..passes.plan import Kind, Plan, main_op
from .attention import Attention
from .batched import Batched
from .chains import Block, Chain, stages_of
from .int8 import Int8Gemm
from .kernel import Kernel, Site, Workgroup
from .loops import Loops
from .packed import Packed
from .planes import Planar
from .quantize import QuantizeRows
from .scans import Scan
from .sorts import Sort
from .transposing import Transpose
from .tree_ensemble import TreeEnsemble
from .windows import Windows
from .winograd import Winograd

Functions = Mapping[str, Function]

KERNELS: dict[Kind, type[Kernel]] = {
    Kind.LOOPS: Loops,
    Kind.BATCHED: Batched,
    Kind.TRANSPOSE: Transpose,
    Kind.PACKED: Packed,
    Kind.WINOGRAD: Winograd,
    Kind.INT8: Int8Gemm,
    Kind.WINDOW: Windows,
    Kind.PLANAR: Planar,
    Kind.ATTENTION: Attention,
    Kind.QUANTIZE: QuantizeRows,
    Kind.TREE_ENSEMBLE: TreeEnsemble,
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
    gemms = (gemm for part in parts for gemm in gemms_of(part, target))
    write = functools.partial(write_kernel, executable, functions)
    return Source(key, write, ("units", "run"), _sources(gemms))


def usual_gemms(target: Target) -> list[Source]:
    """Those of float32, which are the largest code that most models have."""
    return _sources(Gemm.of(DTYPES["f32"], multiple, target) for multiple in (48, 64, 32, 16))


def _sources(gemms: Iterable[GemmLibrary]) -> list[Source]:
    by_symbol = {gemm.symbol: gemm for gemm in gemms}.items()
    return [Source(name, gemm.write, (name,), _sources(gemm.imports)) for name, gemm in by_symbol]


def gemms_of(executable: Function, target: Target) -> list[Gemm]:
    plan, op = Plan.of(executable), main_op(executable.body)
    return [] if op is None else KERNELS[plan.kind].gemms(op, plan, target)
