"""Native code that takes a lock-step group of launches through the waves of one recording."""

import time
from enum import IntEnum

from ...codegen.assembly import Code, Register
from ...codegen.launch_args import (
    LOG_HEADER,
    MAX_WAVE,
    Dispatch,
    LaunchArgs,
    Small,
    Span,
    Status,
    Wave,
)

MAX_LAUNCHES = 128
MAX_SHARES = 16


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
    with code.function("run_workgroup", 4) as (group, ticket, scratch, log):
        _run_workgroup(code, group, ticket, scratch, log)
    with code.function("run_here", 3) as (launch, scratch, log):
        group = code.words(Group.WORDS)
        reset(group, launch[LaunchArgs.RECORDING])
        add_launch(group, launch)
        with code.repeat() as leave_if:
            total = code.call("advance", "i64", group)
            leave_if(total.equals(0))
            with code.loop(0, total) as ticket:
                code.call("run_workgroup", "i64", group, ticket, scratch, log)
    with code.function("run_small", 2) as (small, arrays):
        launch, patches = small[Small.FRAME], small.word(Small.PATCHES)
        with code.loop(0, small[Small.COUNT] * 2, 2) as patch:
            array = code.call(small[Small.GET_ITEM], "i64", arrays, patches[patch + 1])
            launch[patches[patch]] = (array + small[Small.DATA]).load()
        launch[LaunchArgs.STATUS] = Status.HEALTHY
        code.call("run_here", "i64", launch, small[Small.SCRATCH], small[Small.LOG][0])
        code.give(is_healthy(launch).convert("zext", "i64"))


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
    code: Code, group: Register, ticket: Register, scratch: Register, log: Register
) -> None:
    number = _first(code, group.word(Group.ENDS), ticket)
    own = ticket - number.equals(0).select(0, group[number + (Group.ENDS - 1)])
    dispatch = group[Group.WAVE][Wave.DISPATCHES].word(number * Dispatch.WORDS)
    starts, columns = _starts(group, number), dispatch[Dispatch.COLUMNS]
    height = group[number + Group.HEIGHTS]
    first = own // columns * height
    stop = (first + height).min(starts[group[Group.COUNT]])
    low, high = _first(code, starts.word(1), first), _first(code, starts.word(1), stop - 1)
    launches = group.word(Group.LAUNCHES)
    with code.loop(low, high + 1) as slot, code.when(is_healthy(launches[slot])):
        work = launches.word(low), starts.word(low), first, stop, own % columns
        start = code.variable(0)
        with code.when(log.differs(0)):
            start.set(now(code))
        code.call(dispatch[Dispatch.RUN], "i64", *work, dispatch[Dispatch.ARGUMENTS], scratch)
        with code.when(log.differs(0)):
            place = log.update_shared("add", 1)
            with code.when(place < log[1]):
                span = log.word(place * Span.WORDS + LOG_HEADER)
                span[Span.DISPATCH], span[Span.LANE] = dispatch, scratch
                span[Span.GROUP], span[Span.START] = launches[slot][LaunchArgs.STARTED], start.get()
                span[Span.END] = now(code)
        code.give(0)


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
