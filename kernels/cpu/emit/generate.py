"""From an executable to LLVM assembly, and on to a loaded kernel."""

import functools
from collections.abc import Iterable, Mapping

from ....scheduler.ir.printer import Printer
from ....scheduler.ir.program import DTYPES, Function, Precision
from ...codegen.assembly import Code
from ...codegen.libraries import LibrarySource
from ...codegen.target import Target
from ..gemm.dispatch import GemmLibrary
from ..gemm.driver import Gemm
from ..gemm.quantized import quantized_gemm
from ..passes.plan import KernelKind, KernelPlan, main_op
from ..passes.precision import TYPES
from .attention import Attention
from .batched import Batched
from .chains import BandedBlock, Chain, stages_of
from .int8 import Int8Gemm
from .kernel import Kernel, Site, UnitRange
from .loops import Loops
from .packed import Packed
from .partitions import Partition
from .planes import Planar
from .quantize import QuantizeRows
from .scans import Scan
from .sorts import Sort
from .transposing import Transpose
from .tree_ensemble import TreeEnsemble
from .windows import SlidingWindows
from .winograd import Winograd

Functions = Mapping[str, Function]

KERNELS: dict[KernelKind, type[Kernel]] = {
    KernelKind.LOOPS: Loops,
    KernelKind.BATCHED: Batched,
    KernelKind.TRANSPOSE: Transpose,
    KernelKind.PACKED: Packed,
    KernelKind.WINOGRAD: Winograd,
    KernelKind.INT8: Int8Gemm,
    KernelKind.WINDOW: SlidingWindows,
    KernelKind.PLANAR: Planar,
    KernelKind.ATTENTION: Attention,
    KernelKind.QUANTIZE: QuantizeRows,
    KernelKind.TREE_ENSEMBLE: TreeEnsemble,
    KernelKind.SCAN: Scan,
    KernelKind.SORT: Sort,
    KernelKind.PARTITION: Partition,
    KernelKind.CHAIN: Chain,
    KernelKind.BLOCK: BandedBlock,
}


def write_kernel(executable: Function, functions: Functions, target: Target) -> str:
    code, kind = Code(), KERNELS[KernelPlan.of(executable).kind]
    with code.function("units", 2) as (launch, arguments):
        kernel = kind(executable, functions, Site(code, target, arguments, code.constant(0)))
        code.give(kernel.units(kernel.elements(launch)))
    with code.function("run", 7) as (*workgroup, arguments, scratch):
        kernel = kind(executable, functions, Site(code, target, arguments, scratch))
        kernel.write(UnitRange(*workgroup))
    return code.text()


def source_of(executable: Function, functions: Functions, target: Target) -> LibrarySource:
    parts = [executable, *stages_of(executable, functions)]
    unnamed = (Function("kernel", part.kind, part.body, part.attrs) for part in parts)
    key = "\n".join(map(Printer(locations=False).function, unnamed))
    imports = _sources(gemm for part in parts for gemm in gemms_of(part, target))
    imports += {each.key: each for part in parts for each in _helpers_of(part, target)}.values()
    write = functools.partial(write_kernel, executable, functions)
    return LibrarySource(key, write, ("units", "run"), imports)


def usual_gemms(precision: Precision, target: Target) -> list[LibrarySource]:
    """They are the largest code that most models have."""
    names = ("i8",) * (precision == "low") + TYPES.get(precision, ())
    gemms: list[Gemm | None] = []
    for multiple in (48, 64, 32, 16):
        gemms += [quantized_gemm(name, multiple, target) for name in names]
        gemms.append(Gemm.of(DTYPES["f32"], multiple, target))
    return _sources(filter(None, gemms))


def _sources(gemms: Iterable[GemmLibrary]) -> list[LibrarySource]:
    by_symbol = {gemm.symbol: gemm for gemm in gemms}.items()
    return [
        LibrarySource(name, gemm.write, gemm.exports, _sources(gemm.imports))
        for name, gemm in by_symbol
    ]


def _helpers_of(executable: Function, target: Target) -> list[LibrarySource]:
    plan, op = KernelPlan.of(executable), main_op(executable.body)
    return [] if op is None else KERNELS[plan.kind].helpers(op, plan, target)


def gemms_of(executable: Function, target: Target) -> list[Gemm]:
    plan, op = KernelPlan.of(executable), main_op(executable.body)
    return [] if op is None else KERNELS[plan.kind].gemms(op, plan, target)
