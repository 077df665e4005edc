"""Looking at what the scheduler makes of a function."""

import timelane as tl
from timelane.kernels.cpu.passes import CPU_LOWERING
from timelane.scheduler.compile import schedule
from timelane.scheduler.ir import dims
from timelane.scheduler.ir.parser import parse
from timelane.scheduler.ir.program import walk
from timelane.scheduler.options import Options
from timelane.testing import SimDevice


def scheduled(source, *specs, until="hal", **options):
    text = tl.compile(source, *specs, device=SimDevice()).ir("input")
    return schedule(parse(text), Options(verify_each=True, **options), CPU_LOWERING, until)


def ops_named(program, *names, function="main"):
    return [op for op in walk(program.functions[function].body) if op.name in names]


def bytes_written(program, **sizes):
    """For each dispatch of a program in the "flow" stage, how much its kernel stores."""
    known = {dims.Symbol(name): size for name, size in sizes.items()}
    written = []
    for op in ops_named(program, "dispatch"):
        kernel = program.functions[op.attrs["entry"]]
        pairs = zip(kernel.attrs["sizes"], op.attrs["sizes"], strict=True)
        inner = {dims.as_symbol(name): dims.evaluate(size, known) for name, size in pairs}
        written.append(dims.evaluate(kernel.body.ops[-1].operands[1].tensor.nbytes, inner))
    return written
