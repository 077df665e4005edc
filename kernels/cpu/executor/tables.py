"""The words that Python shares with the native dispatcher."""

from enum import IntEnum

MAX_SHARES = 16


class Pool(IntEnum):
    """What the lanes of one device share."""

    # Room for a pthread mutex or condition on any system.
    MUTEX = 0
    WORK_ARRIVED = 16
    LAUNCHES_DONE = 32
    FLOWS = 48
    DONE = 49
    CLOSED = 50
    AGING_DUE = 51
    LOG = 52
    """The address of a word that holds the address of the log of spans, or 0 if none is kept."""
    SHARES = 53
    """How many parts each wave is cut into: the number of lanes, up to a limit."""
    LANES = 54
    SLEEPERS = 56
    EPOCH = 57
    """Changes when work arrives, to make lanes look up."""
    READING = 64
    """A cache line for each lane, which says whose memory its workgroup may touch: the address of
    some launches in a group's list, shifted up by 8 bits, plus their number."""


class Caller(IntEnum):
    """What the functions that Python calls with a launch's memories need."""

    SCRATCH = 0
    LOG = 1
    """As in `Pool`."""
    TO_INTEGER = 2
    """The address of `PyLong_AsLongLong`."""
    TO_BOOL = 3
    """The address of `PyBool_FromLong`."""
    WORDS = 4
