"""Native code that takes a lock-step group of launches through the waves of one recording.

Each launch keeps its own place in the recording. The group sweeps from the first command to the
last, and runs each wave at which some of its members stand, for all of those together. A member
that jumps back waits for the next sweep. So calls in different arms of a branch meet again after
it, calls at different steps of a loop share its waves, and a long loop holds nobody up.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from ....support.internals import ARRAY_DATA_OFFSET
from ...codegen.assembly import Code, Register
from ...codegen.launch_args import LOG_HEADER, MAX_WAVE, Held, LaunchArgs, SpanRecord, Status
from ...codegen.sizes import ceildiv
from ...codegen.system import System, system_of
from ...codegen.target import Target
from ..passes.attention import SHARING_LAUNCHES
from .commands import DISPATCH_WORK
from .tables import LINE_WORDS, MAX_SHARES, BindContext, Command, Dispatch, Opcode

MAX_LAUNCHES = 128
MAX_WORK = 1 << 40
"""Work is counted up to this, so that no sum of it overflows."""
FEW_BLOCKS = 8
"""With fewer for each lane, equal blocks matter more than whole tiles."""
SHARED_WORK = 1 << 20
"""Some ten microseconds: the least that is worth a lane's joining a wave."""
BUNDLE_WORK = 1 << 19
"""The units of a kernel are handed to lanes in bundles of about this much work, or one by one."""


class Group(IntEnum):
    UNFINISHED = 0
    """The workgroups of this wave that no lane has reported as done."""
    GENERATION = 16
    """Rises with each wave that is opened. Idle lanes spin on its cache line."""
    SHARES = 17
    """The number of `RANGES`."""
    # What follows changes once a wave at most.
    NEXT = 32
    RUN_QUEUE = 33
    LANES = 34
    HOME = 35
    """The lane that began it, or took it up when it had none."""
    WANTED = 36
    WANTED_FROM_AFAR = 37
    """How many lanes this wave can keep busy, and how many if they have to be of other teams."""
    WIDTH = 38
    """How many lanes its work is cut for."""
    IS_WHOLE = 39
    """Whether this wave is claimed as one piece."""
    WAVE = 40
    """The address of the wave that is running."""
    WORK = 41
    SIZE = 42
    """The number of `MEMBERS`."""
    COUNT = 43
    """The number of `LAUNCHES`, which are the members that take part in this wave."""
    LEFT = 44
    """A list of the launches that have left the group, for whoever advanced it to pass on."""
    WORKGROUPS = 45
    WAVE_WORK = 46
    SWEEP = 47
    """How often it has gone back for members that are in a loop."""
    LAST_INTAKE = 48
    """The sweep in which it last took in newcomers, or -1."""
    FILLED = 49
    """When it last got members."""
    SERIAL = 50
    """Tells a wave that lanes share from every other one of their device."""
    ENDS = 56
    """For each dispatch, the number of workgroups up to and including its own."""
    HEIGHTS = ENDS + MAX_WAVE
    """For each dispatch, the units in one workgroup."""
    COLUMNS = HEIGHTS + MAX_WAVE
    """For each dispatch, the workgroups that have the same units."""
    MEMBERS = COLUMNS + MAX_WAVE
    LAUNCHES = MEMBERS + MAX_LAUNCHES
    STARTS = LAUNCHES + MAX_LAUNCHES
    RANGES = STARTS + MAX_WAVE * (MAX_LAUNCHES + 1) + LINE_WORDS
    """For each lane's share of the wave, a cache line."""
    WORDS = RANGES + LINE_WORDS * MAX_SHARES


def is_healthy(launch: Register) -> Register:
    return launch.word(LaunchArgs.STATUS).load_shared().equals(Status.HEALTHY)


def work_of(launch: Register) -> Register:
    return launch[LaunchArgs.WORK].min(MAX_WORK)


def reset(group: Register, recording: Register) -> None:
    """Make `group` an empty one that stands before the first wave."""
    for slot in (Group.GENERATION, Group.SHARES, Group.LANES, Group.SIZE, Group.LEFT):
        group[slot] = 0
    group[Group.WORK] = group[Group.SWEEP] = group[Group.WORKGROUPS] = group[Group.WAVE_WORK] = 0
    group[Group.LAST_INTAKE], group[Group.WIDTH] = -1, 1
    rewind(group, recording)


def rewind(group: Register, recording: Register) -> None:
    """The members that are under way will stand still until newcomers have caught up with them."""
    group[Group.WAVE] = recording.word(-Command.WORDS)


def add_member(group: Register, launch: Register) -> None:
    size = group[Group.SIZE]
    group[size + Group.MEMBERS], group[Group.SIZE] = launch, size + 1


def _starts(group: Register, number: Register) -> Register:
    return group.word(number * (MAX_LAUNCHES + 1) + Group.STARTS)


def write_groups(code: Code, target: Target) -> None:
    with code.function("advance", 1) as (group,):
        _choose_wave(code, group)
        with code.when(group[Group.SIZE] > 0):
            _cut_wave(code, group, target.tile[0])
    with code.function("run_workgroup", 5) as (group, ticket, scratch, log, reading):
        _run_workgroup(system_of(code, target), group, ticket, scratch, log, reading)
    # These two are built-in functions of Python, which take their arguments as an array.
    with code.function("bind", 3) as (own, arguments, count):
        _bind(code, _data_of(own), arguments, count)
        code.give(code.call(_data_of(own)[BindContext.TO_BOOL], "i64", 1))
    with code.function("run_here", 3) as (own, arguments, count):
        caller = _data_of(own)
        launch = _bind(code, caller, arguments, count)
        launch[LaunchArgs.STATUS] = Status.HEALTHY
        launch[LaunchArgs.COMMAND] = launch[LaunchArgs.RECORDING]
        group, reading = code.words(Group.RANGES), code.words(1)
        reset(group, launch[LaunchArgs.RECORDING])
        add_member(group, launch)
        with code.repeat() as leave_if:
            code.call("advance", "i64", group)
            leave_if(group[Group.SIZE].equals(0))
            run_wave(
                group, caller[BindContext.SCRATCH], caller[BindContext.LOG].load_shared(), reading
            )
        code.give(code.call(caller[BindContext.TO_BOOL], "i64", is_healthy(launch).select(1, 0)))


def run_wave(group: Register, scratch: Register, log: Register, reading: Register) -> None:
    """All of its workgroups, on this thread."""
    group[Group.SERIAL], scratch[Held.DISPATCH] = 0, -1
    with group.code.loop(0, group[Group.WORKGROUPS]) as number:
        group.code.call("run_workgroup", "i64", group, number, scratch, log, reading)


def _data_of(array: Register) -> Register:
    return (array + ARRAY_DATA_OFFSET).load()


def _bind(code: Code, caller: Register, arguments: Register, count: Register) -> Register:
    """The first argument is the address of a launch, and each of the others an array to bind."""
    launch = code.call(caller[BindContext.TO_INTEGER], "i64", arguments[0])
    with code.loop(1, count) as position:
        launch[position + (LaunchArgs.VALUES - 1)] = _data_of(arguments[position])
    return launch


def _go_to_wave(code: Code, launch: Register) -> Register:
    """Do the commands of `launch` up to its next wave, or its end. Gives the address of that."""
    place = code.variable(launch[LaunchArgs.COMMAND])
    with code.repeat() as leave_if:
        command = place.get()
        opcode, target = command[Command.OPCODE], command[Command.TARGET]
        leave_if((opcode <= Opcode.WAVE) | ~is_healthy(launch))
        terms = command.word(Command.TERMS)
        value = launch[terms[0]] + launch[terms[1]] + terms[2]
        step = code.variable(1)
        with code.when(opcode.equals(Opcode.SET)):
            launch[target] = value
        with code.when(opcode.equals(Opcode.JUMP) & (value >= 0)):
            step.set(target)
        with code.when(opcode.equals(Opcode.JUMP_IF_FALSE)), code.when(value.load("i8").equals(0)):
            step.set(target)
        with (
            code.when(opcode.equals(Opcode.CHECK) & value.differs(0)),
            code.when(launch.word(LaunchArgs.STATUS).swap_if(Status.HEALTHY, Status.BAD_SIZES)),
        ):
            launch[LaunchArgs.FAULT_CHECK] = target
        place.set(command.word(step.get() * Command.WORDS))
    launch[LaunchArgs.COMMAND] = place.get()
    return place.get()


def _choose_wave(code: Code, group: Register) -> None:
    """Let go of the members that have ended or failed, and find the next wave of the others."""
    size, last, nowhere = group[Group.SIZE], group[Group.WAVE], 2**63 - 1
    first, ahead, work = code.variable(nowhere), code.variable(nowhere), code.variable(0)
    group[Group.SIZE] = 0
    with code.loop(0, size) as slot:
        launch = group[slot + Group.MEMBERS]
        command = _go_to_wave(code, launch)
        stays = is_healthy(launch) & command[Command.OPCODE].equals(Opcode.WAVE)
        with code.when(stays):
            add_member(group, launch)
            work.set(work.get() + work_of(launch))
            first.set(first.get().min(command))
            ahead.set(ahead.get().min((command > last).select(command, nowhere)))
        with code.when(~stays):
            launch[LaunchArgs.NEXT], group[Group.LEFT] = group[Group.LEFT], launch
    goes_back = ahead.get().equals(nowhere)
    group[Group.SWEEP] = group[Group.SWEEP] + goes_back.convert("zext", "i64")
    group[Group.WAVE], group[Group.WORK] = goes_back.select(first.get(), ahead.get()), work.get()


def _cut_wave(code: Code, group: Register, tile_rows: int) -> None:
    """List the members that stand at the group's wave, and cut their work into workgroups.

    A kernel may say that a launch has -n units. The launch is then one unit with n columns, and a
    workgroup takes the same column of several launches, some of which may have fewer.
    """
    wave, launches, count = group[Group.WAVE], group.word(Group.LAUNCHES), code.variable(0)
    with code.loop(0, group[Group.SIZE]) as slot:
        launch = group[slot + Group.MEMBERS]
        with code.when(launch[LaunchArgs.COMMAND].equals(wave)):
            launch[LaunchArgs.COMMAND] = wave.word(Command.WORDS)
            launch[LaunchArgs.PROGRESS] = wave[Command.NUMBER]
            launches[count.get()] = launch
            count.set(count.get() + 1)

    total, wave_work = code.variable(0), code.variable(wave[Command.OWN_FETCHING] + DISPATCH_WORK)
    with code.loop(0, wave[Command.COUNT]) as number:
        dispatch = wave[Command.DISPATCHES].word(number * Dispatch.WORDS)
        starts, work, widest = _starts(group, number), code.variable(0), code.variable(0)
        starts[0] = 0
        with code.loop(0, count.get()) as slot:
            launch = launches[slot]
            own = code.call(dispatch[Dispatch.UNITS], "i64", launch, dispatch[Dispatch.ARGUMENTS])
            starts[slot + 1] = starts[slot] + (own < 0).select(1, own)
            widest.set(widest.get().max(-own))
            work.set(work.get() + launch[dispatch[Dispatch.WORK]].min(MAX_WORK) + DISPATCH_WORK)
        units, shares, width = starts[count.get()], widest.get() > 0, group[Group.WIDTH]
        grain = shares.select(SHARING_LAUNCHES, dispatch[Dispatch.GRAIN])
        columns = shares.select(widest.get(), dispatch[Dispatch.COLUMNS])
        height, blocks = _blocks(units, grain, columns, work.get(), width, tile_rows)
        total.set(total.get() + blocks * columns)
        group[number + Group.COLUMNS] = columns
        wave_work.set(wave_work.get() + work.get())
        group[number + Group.HEIGHTS], group[number + Group.ENDS] = height, total.get()
    group[Group.COUNT], group[Group.WORKGROUPS] = count.get(), total.get()
    group[Group.WAVE_WORK] = wave_work.get()


def _blocks(
    units: Register,
    grain: Register,
    columns: Register,
    work: Register,
    width: Register,
    tile_rows: int,
) -> tuple[Register, Register]:
    """The height and the number of the equal blocks that `units` are cut into."""
    code = units.code
    height, blocks, least = code.variable(units), code.variable(units.min(1)), code.variable(1)
    with code.when((width > 2) & (grain > 1)):  # Plans give two lanes enough to share.
        lanes, columns = width.min(work // SHARED_WORK).max(1), columns.max(1)
        rounds = ceildiv(ceildiv(units, grain) * columns, lanes)
        least.set(ceildiv(rounds * lanes, columns).min(units // tile_rows))
    with code.when((units > grain) | (least.get() > 1)):
        with code.when(grain > 1):
            # If each lane gets whole blocks, its rows stay in its cache from one wave to the next.
            count = ceildiv(units, grain).max(least.get())
            aligned = ceildiv(count, width) * width
            count = (aligned * 2 <= count * 3).select(aligned, count)
            even = ceildiv(units, count)
            multiple = grain.min((count < width * FEW_BLOCKS).select(2, grain.like(tile_rows)))
            height.set(ceildiv(even, multiple) * multiple)
        with code.when(grain.equals(1)):
            height.set((units // (work // BUNDLE_WORK + 1)).max(1))
        blocks.set(ceildiv(units, height.get()))
    return height.get(), blocks.get()


def _first(code: Code, words: Register, above: Register, start: Register | int = 0) -> Register:
    """The position of the first of `words` that is more than `above`. There must be one."""
    position = code.variable(start)
    with code.repeat() as leave_if:
        leave_if(words[position.get()] > above)
        position.set(position.get() + 1)
    return position.get()


def _run_workgroup(
    system: System,
    group: Register,
    ticket: Register,
    scratch: Register,
    log: Register,
    reading: Register,
) -> None:
    code = group.code
    number = _first(code, group.word(Group.ENDS), ticket)
    own = ticket - number.equals(0).select(0, group[number + (Group.ENDS - 1)])
    dispatch = group[Group.WAVE][Command.DISPATCHES].word(number * Dispatch.WORDS)
    starts, columns = _starts(group, number), group[number + Group.COLUMNS]
    height, serial = group[number + Group.HEIGHTS], group[Group.SERIAL] * MAX_WAVE + number
    with code.when(scratch[Held.DISPATCH].differs(serial)):
        scratch[Held.DISPATCH], scratch[Held.ROWS] = serial, -1
    block = code.variable(own)
    with code.when(columns > 1):  # A division takes as long as all the rest.
        block.set(own // columns)
    first, column = block.get() * height, own - block.get() * columns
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
                end = stop.min(starts[high])
                with _logged(system, log, dispatch, scratch, launches[low], group):
                    arguments = column, dispatch[Dispatch.ARGUMENTS], scratch
                    # A kernel with a grain of 1 takes a bundle's units one by one.
                    is_bundle = dispatch[Dispatch.GRAIN].equals(1) & columns.equals(1)
                    taken = is_bundle.select(1, end - begin)
                    owner = code.variable(low)
                    with code.loop(begin, end, taken) as unit:
                        owner.set(_first(code, starts.word(1), unit, owner.get()))
                        own_launches = launches.word(owner.get()), starts.word(owner.get())
                        work = *own_launches, unit, unit + taken
                        code.call(dispatch[Dispatch.RUN], "i64", *work, *arguments)
    # Nothing after this needs to see it, so it takes no fence.
    reading.store_shared(0)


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
    system: System,
    log: Register,
    dispatch: Register,
    scratch: Register,
    launch: Register,
    group: Register,
) -> Iterator[None]:
    """Note in the log of spans, if one is kept, when the code in the block ran."""
    code = log.code
    start = code.variable(0)
    with code.when(log.differs(0)):
        start.set(system.now())
    yield
    with code.when(log.differs(0)):
        place = log.update_shared("add", 1)
        with code.when(place < log[1]):
            span = log.word(place * SpanRecord.WORDS + LOG_HEADER)
            span[SpanRecord.DISPATCH], span[SpanRecord.LANE] = dispatch, scratch
            span[SpanRecord.GROUP], span[SpanRecord.START] = launch[LaunchArgs.STARTED], start.get()
            span[SpanRecord.WAVE] = group[Group.SERIAL]
            span[SpanRecord.END] = system.now()
