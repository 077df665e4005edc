"""What the host tells a kernel, in a uniform buffer of 32-bit words.

One dispatch serves many launches. Its table has a header, then the slot of each piece of a binding,
and then a row for each launch: the fields of `Row`, the word at which each piece begins in its
slot, and the kernel's parameters.
"""

import enum

TABLE_BYTES = 1 << 16
GRID_WIDTH = 1 << 15
"""Workgroups are numbered across a grid of this width, as one axis may have only 65,535."""


class Header(enum.IntEnum):
    LAUNCHES = 0
    WORKGROUPS = 1
    ITEMS = 2
    """The workgroups of all launches, or their rows if they share workgroups."""
    PHASE = 3
    FIRST_CHECK = 4
    WORDS = 5


class Row(enum.IntEnum):
    FIRST_ITEM = 0
    FAULT = 1
    """Where in the buffer of faults its own `Fault` begins."""
    WORDS = 2


class Fault(enum.IntEnum):
    CLAIMED = 0
    CHECK = 1
    """One more than the number of the first check to fail, or 0."""
    SIZE = 2
    INDEX_LOW = 3
    INDEX_HIGH = 4
    WORDS = 5
