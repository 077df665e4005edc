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
    """With one step of each loop."""
    STATUS = 4
    PROGRESS = 5
    """The last wave that began while all was well, or -1."""
    FAULT_CHECK = 6
    FAULT_INDEX = 7
    FAULT_SIZE = 8
    ZERO = 9
    STARTED = 10
    """When a lane formed its group, by `time.perf_counter_ns`; 0 if it ran inline."""
    GROUP_SIZE = 11
    """How many launches were in that group."""
    QUEUED = 12
    """A `Queueing`."""
    COMMAND = 13
    """The address of the next command of its recording."""
    ROUNDS_LEFT = 14
    """In a wave that is repeated, how many more times it will be."""
    VALUES = 15
    """The address of each binding, then the sizes, offsets and counters that the recording has."""


class Queueing(IntEnum):
    NOT_YET = 0
    QUEUED = 1
    """The lanes have it, and it will come back by way of the thread that retires."""
    PROMISED = 2
    """Its blocked caller is about to bring it."""
    KEPT = 3
    """It has ended under caller-runs, and is left to that caller."""


class Status(IntEnum):
    HEALTHY = 0
    CANCELLED = 1
    OUT_OF_RANGE = 2
    NO_MEMORY = 3
    BAD_SIZES = 4


class Argument(IntEnum):
    FIRST_CHECK = 0
    PACKED = 1
    PACKED_END = 2
    ZEROS = 3
    """For a convolution, the address of one pixel of padding."""
    PHASE = 4
    UNPACKED = 5
    """For results that are worked out again, the address of an `InPlace` record of the weight."""
    BINDINGS = 6
    """Three words each: two launch slots and a number, whose sum is its address. Then a launch slot
    for each size."""


class Held(IntEnum):
    """Words of a lane's scratch memory, by which a workgroup can reuse what the last one left."""

    DISPATCH = 8
    """Tells a dispatch of one wave from all others."""
    ROWS = 9
    """The kernel's own. The executor makes it -1 whenever the dispatch changes."""
    SPECIAL = 10
    """Whether any of those rows is not finite."""


class SpanRecord(IntEnum):
    """One workgroup in a log, which starts with its number of spans and its capacity."""

    DISPATCH = 0
    LANE = 1
    """The address of the lane's scratch memory."""
    GROUP = 2
    """When the group was formed."""
    START = 3
    END = 4
    WAVE = 5
    """The same for the workgroups of a wave that lanes share, and else 0."""
    WORDS = 6


LOG_HEADER = 2
MAX_WAVE = 8
"""A wider wave is recorded as several."""
PASSING_BYTES = 384 << 10
"""Scratch memory ends with two places of this size, for what passes along a chain."""
SCRATCH_BYTES = (640 << 10) + 2 * PASSING_BYTES
