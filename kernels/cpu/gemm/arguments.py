"""What a GEMM's machine code is called with."""

from typing import NamedTuple

from ...codegen.assembly import Operand, Register
from ..passes.products import MAX_ROWS

RUN_WORDS = MAX_ROWS


class GemmCall(NamedTuple):
    """Some rows of A times a piece of one panel of B."""

    rows: Register
    """A table with the address of each row, for each of `runs` runs. Runs are `RUN_WORDS` apart."""
    height: Register
    sums: Register
    """The address of C. Whole vectors are written, and for some formats the whole panel's width."""
    pitch: Operand
    """The bytes from one row of C to the next."""
    accumulate: Operand
    """If not 0, the products are added to what is in C."""
    panel: Register
    spare: Operand = 0
    """Room for a packed copy of the piece of the panel, if that is in another format."""
    skip: Operand = 0
    """How many bytes after its address a run starts."""
    runs: Operand = 1
    """A convolution has a run of k steps for each tap."""
    depth: Operand = 0
    """The k steps in each run."""
    columns: Operand = 0
    """How many columns are wanted. Any beyond the panel's are those of the next panel."""
    apart: Operand = 0
    """The bytes from this panel to the next."""
    end: Operand = 0
    """If not 0, the end of a weight that has to be fetched from memory.

    The tiles then share out the prefetching of what follows the `span` bytes that are stored at
    `ahead`, so that memory is kept busy all the time, and not only while the first tile runs.
    """
    ahead: Operand = 0
    span: Operand = 0
    """A microkernel itself prefetches from `ahead` on, at addresses `span` bytes apart."""
    offset: Operand = 0
    """If `panel` is a table of addresses, how many bytes after each of them the piece starts."""
    partial: Operand = 0
    """If not 0, where the sums of an earlier call are, which this one's go on from."""
