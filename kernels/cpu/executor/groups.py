"""Native code that takes a lock-step group of launches through the waves of one recording."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from ....internals import ARRAY_DATA_OFFSET
from ...codegen.assembly import Code, Register
from ...codegen.launch_args import (
    LOG_HEADER,
    MAX_WAVE,
    Dispatch,
    LaunchArgs,
    Span,
    Status,
    Wave,
)
from .tables import MAX_SHARES, Caller

MAX_LAUNCHES = 128


class Group(IntEnum):
    TICKET = 0
    """The number of workgroups in this wave, shifted up by 32 bits, plus the next to be claimed."""
    FINISHED = 1
    # What follows changes once a wave at most, so it is kept off the contended cache line.
    NEXT = 16
    FLOW = 17
    LANES = 18
    WAVE = 19
    """The address of the wave that is running."""
    WORK = 20
    COUNT = 21
    LEFT = 22
    """A list of the launches that have left the group, for whoever advanced it to pass on."""
    AHEAD = 23
    """A list of the launches that stand still while newcomers catch up with them."""
    MEETING = 24
    """The wave at which those go on, or 0 if the group has never taken in newcomers."""
    ENDS = 32
    """For each dispatch, the number of workgroups up to and including its own."""
    HEIGHTS = ENDS + MAX_WAVE
    """For each dispatch, the units in one workgroup."""
    LAUNCHES = HEIGHTS + MAX_WAVE
    STARTS = LAUNCHES + MAX_LAUNCHES
    CLAIMED = STARTS + MAX_WAVE * (MAX_LAUNCHES + 1)
    """For each lane's share of the wave, a cache line that counts the workgroups taken from it."""
    WORDS = CLAIMED + 8 * MAX_SHARES


def is_healthy(launch: Register) -> Register:
    return launch.word(LaunchArgs.STATUS).load_shared().equals(Status.HEALTHY)


def reset(group: Register, recording: Register) -> None:
    """Make `group` an empty one that stands before the first wave."""
    for slot in (Group.TICKET, Group.FINISHED, Group.LANES, Group.COUNT, Group.LEFT):
        group[slot] = 0
    group[Group.WORK] = group[Group.AHEAD] = group[Group.MEETING] = 0
    group[Group.WAVE] = recording - 8 * Wave.WORDS


def rewind(group: Register, recording: Register) -> None:
    """Set the launches of `group` aside until those that are added next have caught up."""
    with group.code.loop(0, group[Group.COUNT]) as slot:
        launch = group[slot + Group.LAUNCHES]
        launch[LaunchArgs.NEXT], group[Group.AHEAD] = group[Group.AHEAD], launch
    group[Group.MEETING], group[Group.COUNT] = group[Group.WAVE].word(Wave.WORDS), 0
    group[Group.WAVE] = recording - 8 * Wave.WORDS


def add_launch(group: Register, launch: Register) -> None:
    count = group[Group.COUNT]
    group[count + Group.LAUNCHES], group[Group.COUNT] = launch, count + 1


def _starts(group: Register, number: Register) -> Register:
    return group.word(number * (MAX_LAUNCHES + 1) + Group.STARTS)


def write_groups(code: Code, tile_rows: int) -> None:
    with code.function("advance", 1) as (group,):
        _advance(code, group, tile_rows)
    with code.function("run_workgroup", 5) as (group, ticket, scratch, log, reading):
        _run_workgroup(code, group, ticket, scratch, log, reading)
    # These two are built-in functions of Python, which take their arguments as an array.
    with code.function("bind", 3) as (own, arguments, count):
        _bind(code, _data_of(own), arguments, count)
        code.give(code.call(_data_of(own)[Caller.TO_BOOL], "i64", 1))
    with code.function("run_here", 3) as (own, arguments, count):
        caller = _data_of(own)
        launch = _bind(code, caller, arguments, count)
        launch[LaunchArgs.STATUS] = Status.HEALTHY
        group, reading = code.words(Group.WORDS), code.words(1)
        reset(group, launch[LaunchArgs.RECORDING])
        add_launch(group, launch)
        with code.repeat() as leave_if:
            total = code.call("advance", "i64", group)
            leave_if(total.equals(0))
            with code.loop(0, total) as ticket:
                scratch, log = caller[Caller.SCRATCH], caller[Caller.LOG][0]
                code.call("run_workgroup", "i64", group, ticket, scratch, log, reading)
        code.give(code.call(caller[Caller.TO_BOOL], "i64", is_healthy(launch).select(1, 0)))


def _data_of(array: Register) -> Register:
    return (array + ARRAY_DATA_OFFSET).load()


def _bind(code: Code, caller: Register, arguments: Register, count: Register) -> Register:
    """The first argument is the address of a launch, and each of the others an array to bind."""
    launch = code.call(caller[Caller.TO_INTEGER], "i64", arguments[0])
    with code.loop(1, count) as position:
        launch[position + (LaunchArgs.VALUES - 1)] = _data_of(arguments[position])
    return launch


def _advance(code: Code, group: Register, tile_rows: int) -> None:
    """Go on to the next wave that has work, and give its number of workgroups, or 0 at the end."""
    launches = group.word(Group.LAUNCHES)
    with code.repeat():
        wave = group[Group.WAVE].word(Wave.WORDS)
        with code.when(wave.equals(group[Group.MEETING])):
            with code.follow(group[Group.AHEAD], LaunchArgs.NEXT) as launch:
                add_launch(group, launch)
            group[Group.AHEAD] = 0
        count = group[Group.COUNT]
        group[Group.WAVE], group[Group.COUNT] = wave, 0
        with code.loop(0, count) as slot:
            launch = launches[slot]
            stays = is_healthy(launch) & wave[Wave.COUNT].differs(0)
            with code.when(stays):
                launch[LaunchArgs.PROGRESS] = wave[Wave.NUMBER]
                add_launch(group, launch)
            with code.when(~stays):
                launch[LaunchArgs.NEXT], group[Group.LEFT] = group[Group.LEFT], launch
        with code.when(group[Group.COUNT].equals(0) & group[Group.AHEAD].equals(0)):
            code.give(0)

        total = code.variable(0)
        with code.loop(0, wave[Wave.COUNT]) as number:
            dispatch = wave[Wave.DISPATCHES].word(number * Dispatch.WORDS)
            starts, grain = _starts(group, number), dispatch[Dispatch.GRAIN]
            starts[0] = 0
            with code.loop(0, group[Group.COUNT]) as slot:
                arguments = launches[slot], dispatch[Dispatch.ARGUMENTS]
                starts[slot + 1] = starts[slot] + code.call(
                    dispatch[Dispatch.UNITS], "i64", *arguments
                )
            # Blocks of equal height, in whole tiles.
            units, multiple = starts[group[Group.COUNT]], grain.min(tile_rows)
            even = _divide_up(units, _divide_up(units, grain).max(1))
            height = (_divide_up(even, multiple) * multiple).max(1)
            total.set(total.get() + _divide_up(units, height) * dispatch[Dispatch.COLUMNS])
            group[number + Group.HEIGHTS], group[number + Group.ENDS] = height, total.get()
        with code.when(total.get() > 0):
            code.give(total.get())


def _divide_up(left: Register, right: Register) -> Register:
    return (left + right - 1) // right


def _first(code: Code, words: Register, above: Register) -> Register:
    """The position of the first of `words` that is more than `above`. There must be one."""
    position = code.variable(0)
    with code.repeat() as leave_if:
        leave_if(words[position.get()] > above)
        position.set(position.get() + 1)
    return position.get()


def _run_workgroup(
    code: Code,
    group: Register,
    ticket: Register,
    scratch: Register,
    log: Register,
    reading: Register,
) -> None:
    number = _first(code, group.word(Group.ENDS), ticket)
    own = ticket - number.equals(0).select(0, group[number + (Group.ENDS - 1)])
    dispatch = group[Group.WAVE][Wave.DISPATCHES].word(number * Dispatch.WORDS)
    starts, columns = _starts(group, number), dispatch[Dispatch.COLUMNS]
    height = group[number + Group.HEIGHTS]
    first = own // columns * height
    stop = (first + height).min(starts[group[Group.COUNT]])
    launches, position = group.word(Group.LAUNCHES), code.variable(first)
    # A launch that has failed is left out, because its caller may have freed its inputs.
    with code.repeat() as leave_if:
        begin = position.get()
        leave_if(begin >= stop)
        low = _first(code, starts.word(1), begin)
        high = _end_of_healthy(code, launches, starts, low, stop)
        # Whoever cancels sets the status and then looks at this word, so one sees the other.
        reading.update_shared("xchg", (launches.word(low) << 8) | (high - low))
        with code.when(_end_of_healthy(code, launches, starts, low, stop).equals(high)):
            position.set(starts[high.max(low + 1)])
            with code.when(high > low):
                work = launches.word(low), starts.word(low), begin, stop.min(starts[high])
                with _logged(code, log, dispatch, scratch, launches[low]):
                    arguments = own % columns, dispatch[Dispatch.ARGUMENTS], scratch
                    code.call(dispatch[Dispatch.RUN], "i64", *work, *arguments)
    reading.update_shared("xchg", 0)


def _end_of_healthy(
    code: Code, launches: Register, starts: Register, low: Register, stop: Register
) -> Register:
    """From `low` on, the first launch that has failed or has no unit before `stop`."""
    slot = code.variable(low)
    with code.repeat() as leave_if:
        leave_if(starts[slot.get()] >= stop)
        leave_if(~is_healthy(launches[slot.get()]))
        slot.set(slot.get() + 1)
    return slot.get()


@contextmanager
def _logged(
    code: Code, log: Register, dispatch: Register, scratch: Register, launch: Register
) -> Iterator[None]:
    """Note in the log of spans, if one is kept, when the code in the block ran."""
    start = code.variable(0)
    with code.when(log.differs(0)):
        start.set(now(code))
    yield
    with code.when(log.differs(0)):
        place = log.update_shared("add", 1)
        with code.when(place < log[1]):
            span = log.word(place * Span.WORDS + LOG_HEADER)
            span[Span.DISPATCH], span[Span.LANE] = dispatch, scratch
            span[Span.GROUP], span[Span.START] = launch[LaunchArgs.STARTED], start.get()
            span[Span.END] = now(code)


def claim(
    code: Code, group: Register, total: Register, shares: Register, own: Register
) -> Register:
    """The workgroup for a lane that holds a ticket: the next of its own share, or else of another.

    Neighbouring workgroups read neighbouring memory, which one lane has then fetched ahead.
    """
    share, chosen = code.variable(own), code.variable(0)
    with code.repeat() as leave_if:
        number = share.get() % shares
        taken = group.word(number * 8 + Group.CLAIMED).update_shared("add", 1)
        chosen.set(total * number // shares + taken)
        leave_if(chosen.get() < total * (number + 1) // shares)
        share.set(number + 1)
    return chosen.get()


def now(code: Code) -> Register:
    """The monotonic clock, in nanoseconds."""
    moment = code.words(2)
    code.call("clock_gettime", "i32", code.constant(time.CLOCK_MONOTONIC, "i32"), moment)
    return moment[0] * 10**9 + moment[1]
