"""The tables of 64-bit words that Python, the native executor and kernels share.

`LaunchArgs` belong to one submission. A *recording* belongs to a command buffer, and has no sizes:
only which words of a launch to find them in.

A kernel exports two functions. `units(launch, arguments)` says how many independent pieces of work
a launch has. `run(launches, starts, first, stop, column, arguments, scratch)` does the pieces from
`first` up to `stop`, numbered across all launches of a group; `starts[i]` is where `launches[i]`
begins.
"""

from enum import IntEnum


class LaunchArgs(IntEnum):
    NEXT = 0
    RECORDING = 1
    PRIORITY = 2
    WORK = 3
    STATUS = 4
    PROGRESS = 5
    """The last wave that began while all was well, or -1."""
    FAULT_CHECK = 6
    FAULT_INDEX = 7
    FAULT_SIZE = 8
    ZERO = 9
    STARTED = 10
    """When a lane formed its group, in nanoseconds of the monotonic clock; 0 if it ran inline."""
    GROUP_SIZE = 11
    """How many launches were in that group."""
    QUEUED = 12
    """Set once the lanes have it."""
    VALUES = 13
    """The address of each binding, then the sizes and offsets that the recording asks for."""


class Status(IntEnum):
    HEALTHY = 0
    CANCELLED = 1
    OUT_OF_RANGE = 2
    NO_MEMORY = 3


class Wave(IntEnum):
    """A recording is a list of these, ended by one with no dispatches."""

    COUNT = 0
    DISPATCHES = 1
    NUMBER = 2
    FETCHING = 3
    """The work that it takes to fetch the weights of this wave and of all later ones."""
    WORDS = 4


class Dispatch(IntEnum):
    UNITS = 0
    RUN = 1
    GRAIN = 2
    """The most units that one workgroup takes."""
    COLUMNS = 3
    """How many workgroups share each range of units."""
    ARGUMENTS = 4
    WORDS = 5


class Argument(IntEnum):
    FIRST_CHECK = 0
    PACKED = 1
    PACKED_END = 2
    ZEROS = 3
    """For a convolution, the address of one pixel of padding."""
    PHASE = 4
    BINDINGS = 5
    """Three words each: two launch slots and a number, whose sum is its address. Then a launch slot
    for each size."""


class Span(IntEnum):
    """One workgroup in a log, which starts with its number of spans and its capacity."""

    DISPATCH = 0
    LANE = 1
    """The address of the lane's scratch memory."""
    GROUP = 2
    """When the group was formed."""
    START = 3
    END = 4
    WORDS = 5


LOG_HEADER = 2
MAX_WAVE = 8
"""A wider wave is recorded as several."""
PASSING_BYTES = 384 << 10
"""Scratch memory ends with two places of this size, for what passes along a chain."""
SCRATCH_BYTES = (640 << 10) + 2 * PASSING_BYTES
