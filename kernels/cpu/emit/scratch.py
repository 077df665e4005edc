"""Where things are in a lane's scratch memory, sized for 8-byte elements.

It begins with a spare cache line, and ends with the places that a chain passes its rows through.
"""

from ...codegen.launch_args import PASSING_BYTES, SCRATCH_BYTES
from ..passes.products import MAX_COLUMNS, MAX_ROWS, MAX_WEIGHT_ROWS

RUN_WORDS = MAX_ROWS
MAX_RUNS = 16
DEPTH_BLOCK = 256
"""How many lines of a right operand that is not a weight are packed at a time."""

ROWS = 64
"""The addresses of the rows of a left operand, for each of `MAX_RUNS` runs."""
SQUARE = ROWS + 8 * RUN_WORDS * MAX_RUNS
STRIP = SQUARE + 8 * 16 * 16
SUMS = STRIP + 8 * 48 * DEPTH_BLOCK
PASSING = SCRATCH_BYTES - 2 * PASSING_BYTES
"""A kernel that is never part of a chain may use what follows as well."""
assert SUMS % 64 == 0 and SUMS + 8 * MAX_WEIGHT_ROWS * MAX_COLUMNS <= PASSING
