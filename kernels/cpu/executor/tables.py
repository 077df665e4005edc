"""The words that Python shares with the native dispatcher."""

from enum import IntEnum

OBJECT_WORDS = 16
"""Room for a lock or a condition on any system."""
MAX_SHARES = 64
"""The most lanes that share one wave."""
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
    LAUNCHES_DONE = OBJECT_WORDS
    RUN_QUEUES = 32
    DONE = 33
    CLOSED = 34
    AGING_DUE = 35
    CALLER_RUNS = 36
    """The launch whose caller is working in the place of lane 0, or 0."""
    # Lanes read these between workgroups, and they seldom change.
    LOG = 48
    """The address of a word that holds the address of the log of spans, or 0 if none is kept."""
    LANES = 49
    WIDTH = 50
    """How many lanes can run at once."""
    QUEUES = 51
    """The length of the list `RUN_QUEUES`."""
    PREEMPTIONS = 52
    """Rises when work arrives that is more urgent than some other."""
    BUSY = 64
    """The lanes that are not idle, and a caller that runs kernels."""
    WAKING = 65
    """Those of them that have been woken, and have not yet looked for work."""
    STARTED = 66
    """The lanes whose threads have begun, counted up to `WIDTH`."""
    ALLOWED = 67
    PROBE_DUE = 68
    WAVES = 80
    """How many waves have been opened."""
    WORDS = 96
    """A `Lane` follows for each."""


class Lane(IntEnum):
    READING = 0
    """Says whose memory its workgroup may touch: the address of some launches in a group's list,
    shifted up by 8 bits, plus their number."""
    STATE = LINE_WORDS
    TEAM = LINE_WORDS + 1
    SEAT = LINE_WORDS + 2
    NODE = LINE_WORDS + 3
    IS_SLOW = LINE_WORDS + 4
    CONDITION = 2 * LINE_WORDS
    WORDS = 2 * LINE_WORDS + OBJECT_WORDS


class LaneState(IntEnum):
    AWAKE = 0
    WAKING = 1
    SPINNING = 2
    """From here on it is idle, and waits to be made `WAKING`."""
    ASLEEP = 3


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
