"""The words that Python shares with the native dispatcher."""

from enum import IntEnum

OBJECT_WORDS = 16
"""Room for a lock or a condition on any system."""
MAX_SHARES = 16
LINE_WORDS = 16
"""Words this far apart are never in one cache line, which has 128 bytes on Apple's CPUs."""


class Opcode(IntEnum):
    """Those after `WAVE` work out a value: the sum of their `TERMS`."""

    END = 0
    WAVE = 1
    SET = 2
    """Put the value in the launch's word `TARGET`."""
    JUMP = 3
    """Go `TARGET` commands on, or back, unless the value is negative."""
    JUMP_IF_FALSE = 4
    """Do the same if the value is the address of a false bool."""
    CHECK = 5
    """Unless the value is 0, fail with the recording's requirement number `TARGET`."""


class Command(IntEnum):
    """A recording is a list of these."""

    OPCODE = 0
    FETCHING = 1
    """The most work that it takes to fetch the weights once, from this command on."""
    OWN_FETCHING = 2
    COUNT = 3
    """A wave has so many `DISPATCHES`."""
    DISPATCHES = 4
    NUMBER = 5
    """The `PROGRESS` of a launch that has begun the wave."""
    TARGET = 6
    TERMS = 7
    """Three words: two slots of the launch, and a number."""
    WORDS = 10


class Dispatch(IntEnum):
    UNITS = 0
    RUN = 1
    GRAIN = 2
    """The most units that one workgroup takes."""
    COLUMNS = 3
    """How many workgroups share each range of units."""
    ARGUMENTS = 4
    WORK = 5
    """The slot in which a launch has its work for this dispatch."""
    WORDS = 6


class Pool(IntEnum):
    """What the lanes of one device share."""

    MUTEX = 0
    WORK_ARRIVED = OBJECT_WORDS
    LAUNCHES_DONE = 2 * OBJECT_WORDS
    FIRST_LANE_WANTED = 3 * OBJECT_WORDS
    """Lane 0 sleeps on this in place of `WORK_ARRIVED`, so that it can be left asleep."""
    RUN_QUEUES = 64
    DONE = 65
    CLOSED = 66
    AGING_DUE = 67
    LOG = 68
    """The address of a word that holds the address of the log of spans, or 0 if none is kept."""
    SHARES = 69
    """How many parts each wave is cut into: the number of lanes, up to a limit."""
    LANES = 70
    CALLER_RUNS = 71
    """The launch whose caller is working in the place of lane 0, or 0."""
    SLEEPERS = 72
    """The lanes that sleep, or are in their idle spin."""
    WAKINGS = 73
    """Changes whenever those are wanted."""
    EPOCH = 74
    """Changes when work arrives, to make lanes look up."""
    WAVES = 80
    """How many waves have been opened."""
    READING = 96
    """A cache line for each lane, which says whose memory its workgroup may touch: the address of
    some launches in a group's list, shifted up by 8 bits, plus their number."""


class BindContext(IntEnum):
    """What the functions that Python calls with a launch's memories need."""

    SCRATCH = 0
    LOG = 1
    """As in `Pool`."""
    TO_INTEGER = 2
    """The address of `PyLong_AsLongLong`."""
    TO_BOOL = 3
    """The address of `PyBool_FromLong`."""
    WORDS = 4
