"""Where things are in a lane's scratch memory, sized for 8-byte elements.

It begins with a spare cache line and `Held`, and ends with the places that a chain passes its rows through.
"""

from ...codegen.launch_args import PASSING_BYTES, SCRATCH_BYTES
from ..gemm.arguments import RUN_WORDS
from ..gemm.panels import K_BLOCK
from ..passes.products import MAX_COLUMNS, MAX_WEIGHT_ROWS
from ..quantization import MAX_RUNS

ROWS = 128
"""The addresses of the rows of a left operand, for each of `MAX_RUNS` runs."""
ADDRESSES = ROWS + 8 * RUN_WORDS * MAX_RUNS
"""Those of up to 16 panels of a right operand that is read in place, and of what is prefetched."""
PANEL = ADDRESSES + 8 * 20 * 64
SUMS = PANEL + 8 * 48 * K_BLOCK
QUANTIZED = SUMS + 4 * MAX_WEIGHT_ROWS * MAX_COLUMNS
"""For quantised rows, after sums of float32."""
PASSING = SCRATCH_BYTES - 2 * PASSING_BYTES
"""A kernel that is never part of a chain may use what follows as well."""
assert SUMS % 64 == 0 and SUMS + 8 * MAX_WEIGHT_ROWS * MAX_COLUMNS <= PASSING
