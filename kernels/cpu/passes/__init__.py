"""The CPU's own passes. They need no LLVM, and the reference device runs what they make too."""

from ....scheduler.compile import Lowering, Pass
from .chain import chain_rows
from .distribute import distribute
from .narrow import narrow_matmuls
from .pack import pack_weights
from .reductions import split_reductions

CPU_LOWERING = Lowering(
    "cpu",
    rewrite=(Pass("narrow", "flow", narrow_matmuls, optimises=True),),
    prepare=(
        Pass("split-reductions", "flow", split_reductions, optimises=True),
        Pass("pack", "flow", pack_weights),
    ),
    tile=(
        Pass("distribute", "flow", distribute),
        Pass("chain", "flow", chain_rows, optimises=True),
    ),
)
