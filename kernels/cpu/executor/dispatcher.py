"""Native code that decides what each lane does next, so that no lane ever needs the GIL.

Ready launches wait in *flows*: one for each recording, priority and size class. A lane serves the
flow of highest priority that was served longest ago. It resumes a group of that flow, or forms a
new one, or helps with one that another lane runs, and it looks up again between workgroups.

Every group fetches all the weights, so launches with too little work to pay for that get no group
of their own while another runs. If that one has only just begun, they catch up with it and join it.
Otherwise callers that once fell out of step would stay so for good.
"""

from enum import IntEnum

from ...codegen.assembly import Code, Register, Variable
from ...codegen.launch_args import LaunchArgs, Status, Wave
from ...codegen.target import Target
from . import groups
from .groups import MAX_LAUNCHES, Group, add_launch, is_healthy, reset, rewind, write_groups
from .tables import Pool

GROUP_WORK = 2 * 10**9, 12 * 10**9
GROUP_FETCHES = 8
"""A group of several launches has at most this many times the work of fetching its weights, within
those bounds: some tens of milliseconds. A larger one would gain little, and wake its loop to more
results at once."""
OWN_GROUP_FETCHES = 2
"""Waiting launches with this many times that work are worth a group beside those that run."""
SLICE_NS = 2_000_000
"""How long a lane stays with one flow while others wait."""
AGING_NS = 16_000_000
"""This often, a flow that urgent work keeps waiting gets one slice."""
SPIN_NS = 200_000
"""How long a lane waits for the others to finish a wave before it goes to sleep."""
YIELD_INTERVAL_NS = 1_000_000
"""This often, a busy lane offers its core. Else a thread that holds the GIL and has lost its core
to a lane may wait for the system's next tick, and the event loop with it."""

EXPORTS = ("open", "submit", "cancel", "lane", "collect", "stop", "bind", "run_here")


class Flow(IntEnum):
    NEXT = 0
    RECORDING = 1
    PRIORITY = 2
    LONG = 3
    HEAD = 4
    TAIL = 5
    GROUPS = 6
    SERVED = 7
    WAITING = 8
    """The work of the launches from `HEAD` on, each counted up to the most that a group takes."""
    WORDS = 9


def _work_of(launch: Register) -> Register:
    return launch[LaunchArgs.WORK].min(GROUP_WORK[1] + 1)


def _most_work(recording: Register) -> Register:
    return (recording[Wave.FETCHING] * GROUP_FETCHES).max(GROUP_WORK[0]).min(GROUP_WORK[1])


def _is_ripe(flow: Register) -> Register:
    """Whether the launches that wait in `flow` should get a new group."""
    enough = (flow[Flow.RECORDING][Wave.FETCHING] * OWN_GROUP_FETCHES).min(GROUP_WORK[1])
    return flow[Flow.HEAD].differs(0) & (
        flow[Flow.GROUPS].equals(0) | (flow[Flow.WAITING] >= enough)
    )


def _pop(flow: Register) -> Register:
    launch = flow[Flow.HEAD]
    flow[Flow.HEAD], flow[Flow.WAITING] = (
        launch[LaunchArgs.NEXT],
        flow[Flow.WAITING] - _work_of(launch),
    )
    return launch


def write_dispatcher(target: Target) -> str:
    code = Code()
    write_groups(code, target.tile[0])
    for name, count, write in (
        ("open", 1, _Writer.open),
        ("submit", 2, _Writer.submit),
        ("cancel", 2, _Writer.cancel),
        ("lane", 3, _Writer.lane),
        ("collect", 1, _Writer.collect),
        ("stop", 1, _Writer.stop),
    ):
        with code.function(name, count) as (pool, *others):
            write(_Writer(code, pool, target), *others)
    return code.text()


class _Writer:
    """Its public methods write the bodies of the exported functions."""

    def __init__(self, code: Code, pool: Register, target: Target) -> None:
        self.code, self.pool, self._target = code, pool, target

    def _pthread(self, name: str, *slots: Pool | None) -> None:
        addresses = (0 if slot is None else self.pool.word(slot) for slot in slots)
        self.code.call(f"pthread_{name}", "i32", *addresses)

    def _lock(self) -> None:
        self._pthread("mutex_lock", Pool.MUTEX)

    def _unlock(self) -> None:
        self._pthread("mutex_unlock", Pool.MUTEX)

    def _now(self) -> Register:
        return groups.now(self.code)

    def _allocate(self, words: int) -> Register:
        return self.code.call("malloc", "ptr", 8 * words).convert("ptrtoint", "i64")

    def _finish(self, launch: Register) -> None:
        """Hand `launch` back to Python. Hold the lock."""
        launch[LaunchArgs.NEXT], self.pool[Pool.DONE] = self.pool[Pool.DONE], launch
        self._pthread("cond_signal", Pool.LAUNCHES_DONE)

    def _refuse(self, launch: Register) -> None:
        launch.word(LaunchArgs.STATUS).swap_if(Status.HEALTHY, Status.NO_MEMORY)
        self._finish(launch)

    def _remove(self, head: Register, node: Register, link: int) -> None:
        """Unlink and free `node`, which is in the list whose first pointer is at `head`."""
        code = self.code
        place = code.variable(head)
        with code.repeat() as leave_if:
            leave_if(place.get()[0].equals(node))
            place.set(place.get()[0].word(link))
        place.get()[0] = node[link]
        code.call("free", "void", node.pointer())

    def _is_over(self) -> Register:
        return self.pool[Pool.CLOSED].differs(0) & self.pool[Pool.FLOWS].equals(0)

    def _wake_all(self) -> None:
        self._pthread("cond_broadcast", Pool.WORK_ARRIVED)
        self._pthread("cond_broadcast", Pool.LAUNCHES_DONE)

    def open(self) -> None:
        self._pthread("mutex_init", Pool.MUTEX, None)
        self._pthread("cond_init", Pool.WORK_ARRIVED, None)
        self._pthread("cond_init", Pool.LAUNCHES_DONE, None)

    def stop(self) -> None:
        self._lock()
        self.pool[Pool.CLOSED] = 1
        self._wake_all()
        self._unlock()

    def collect(self) -> None:
        """Wait for finished launches and give them as a list, latest first; 0 once all is over."""
        code, pool = self.code, self.pool
        self._lock()
        with code.repeat() as leave_if:
            leave_if(pool[Pool.DONE].differs(0) | self._is_over())
            self._pthread("cond_wait", Pool.LAUNCHES_DONE, Pool.MUTEX)
        done, pool[Pool.DONE] = pool[Pool.DONE], 0
        self._unlock()
        code.give(done)

    def submit(self, first: Register) -> None:
        """Take a list of ready launches."""
        code, pool = self.code, self.pool
        self._lock()
        with code.follow(first, LaunchArgs.NEXT) as launch:
            launch[LaunchArgs.NEXT], launch[LaunchArgs.QUEUED] = 0, 1
            flow = self._flow_of(launch)
            with code.when(flow.equals(0)):
                self._refuse(launch)
            with code.when(flow.differs(0)):
                empty = flow[Flow.HEAD].equals(0)
                empty.select(flow.word(Flow.HEAD), flow[Flow.TAIL].word(LaunchArgs.NEXT))[0] = (
                    launch
                )
                flow[Flow.TAIL], flow[Flow.WAITING] = launch, flow[Flow.WAITING] + _work_of(launch)
        pool.word(Pool.EPOCH).update_shared("add", 1)
        self._unlock()
        self._pthread("cond_broadcast", Pool.WORK_ARRIVED)

    def cancel(self, launch: Register) -> None:
        """Start no more workgroups of `launch`. Gives 1 if a lane is still in one, or else 0."""
        code, pool = self.code, self.pool
        launch.word(LaunchArgs.STATUS).swap_if(Status.HEALTHY, Status.CANCELLED)
        found = code.variable(0)
        self._lock()  # No group is freed meanwhile.
        with code.loop(0, pool[Pool.LANES]) as lane:
            reading = pool.word(lane * 8 + Pool.READING).load_shared()
            with code.loop(0, reading & 0xFF) as slot:
                found.set((reading >> 8)[slot].equals(launch).select(1, found.get()))
        self._unlock()
        code.give(found.get())

    def _flow_of(self, launch: Register) -> Register:
        code, pool = self.code, self.pool
        long = launch[LaunchArgs.WORK] > _most_work(launch[LaunchArgs.RECORDING]) // 2
        key = {
            Flow.RECORDING: launch[LaunchArgs.RECORDING],
            Flow.PRIORITY: launch[LaunchArgs.PRIORITY],
            Flow.LONG: long.convert("zext", "i64"),
        }
        found = code.variable(0)
        with code.follow(pool[Pool.FLOWS], Flow.NEXT) as flow:
            a, b, c = (flow[slot].equals(value) for slot, value in key.items())
            found.set((a & b & c).select(flow, found.get()))
        with code.when(found.get().equals(0)):
            found.set(flow := self._allocate(Flow.WORDS))
            with code.when(flow.differs(0)):
                for slot, value in key.items():
                    flow[slot] = value
                flow[Flow.HEAD] = flow[Flow.GROUPS] = flow[Flow.WAITING] = 0
                flow[Flow.SERVED] = self._now() - 2 * SLICE_NS
                flow[Flow.NEXT], pool[Pool.FLOWS] = pool[Pool.FLOWS], flow
        return found.get()

    def lane(self, scratch: Register, number: Register) -> None:
        self._number = number
        code, pool = self.code, self.pool
        protected = code.variable(code.constant(0, "i1"))
        self._lock()
        with code.repeat() as leave_if:
            leave_if(self._is_over())
            # Counted before looking, so that a lane which opens a wave meanwhile sees this one.
            pool.word(Pool.SLEEPERS).update_shared("add", 1)
            now = self._now()
            flow = self._pick_flow(now, protected)
            with code.when(flow.equals(0)):
                self._pthread("cond_wait", Pool.WORK_ARRIVED, Pool.MUTEX)
            pool.word(Pool.SLEEPERS).update_shared("add", -1)
            with code.when(flow.differs(0)):
                flow[Flow.SERVED] = now
                self._serve(flow, now, protected.get(), scratch)
        self._wake_all()
        self._unlock()

    def _has_tickets(self, group: Register) -> Register:
        ticket = group.word(Group.TICKET).load_shared()
        return (ticket & 0xFFFFFFFF) < (ticket >> 32)

    def _open_group(self, flow: Register) -> Register:
        """Of the groups that have work to claim, the oldest of those with fewest lanes, or 0."""
        code = self.code
        best, fewest = code.variable(0), code.variable(2**62)
        with code.follow(flow[Flow.GROUPS], Group.NEXT) as group:
            better = self._has_tickets(group) & (group[Group.LANES] <= fewest.get())
            best.set(better.select(group, best.get()))
            fewest.set(better.select(group[Group.LANES], fewest.get()))
        return best.get()

    def _pick_flow(self, now: Register, protected: Variable) -> Register:
        code, pool = self.code, self.pool
        best, oldest = code.variable(0), code.variable(0)
        with (
            code.follow(pool[Pool.FLOWS], Flow.NEXT) as flow,
            code.when(_is_ripe(flow) | self._open_group(flow).differs(0)),
        ):
            rival, eldest = (v.get().equals(0).select(flow, v.get()) for v in (best, oldest))
            ahead = flow[Flow.PRIORITY] > rival[Flow.PRIORITY]
            level = flow[Flow.PRIORITY].equals(rival[Flow.PRIORITY])
            best.set(
                (ahead | (level & (flow[Flow.SERVED] < rival[Flow.SERVED]))).select(flow, rival)
            )
            oldest.set((flow[Flow.SERVED] < eldest[Flow.SERVED]).select(flow, eldest))
        protected.set(0)
        with code.when(best.get().differs(oldest.get())):
            since = oldest.get()[Flow.SERVED] + AGING_NS
            with code.when(now > since.max(pool[Pool.AGING_DUE])):
                pool[Pool.AGING_DUE] = now + AGING_NS
                best.set(oldest.get())
                protected.set(1)
        return best.get()

    def _form_group(self, flow: Register) -> Register:
        """Move launches from the front of `flow` to a new group. Gives 0 if there is no memory."""
        code = self.code
        group = self._allocate(Group.WORDS)
        with code.when(group.equals(0)):
            self._refuse(_pop(flow))
        with code.when(group.differs(0)):
            reset(group, flow[Flow.RECORDING])
            group[Group.NEXT], flow[Flow.GROUPS] = flow[Flow.GROUPS], group
            group[Group.FLOW] = flow
            self._fill(group, flow, MAX_LAUNCHES)
        return group

    def _fill(self, group: Register, flow: Register, places: Register | int) -> None:
        """Move launches from the front of `flow` to a group that has none at its present wave."""
        code = self.code
        with code.repeat() as leave_if:
            launch, count = flow[Flow.HEAD], group[Group.COUNT]
            leave_if(launch.equals(0) | count.equals(places))
            work = group[Group.WORK] + is_healthy(launch).select(_work_of(launch), 0)
            leave_if((count > 0) & (work > _most_work(flow[Flow.RECORDING])))
            group[Group.WORK] = work
            add_launch(group, _pop(flow))
        started = self._now()
        with code.loop(0, group[Group.COUNT]) as slot:
            member = group[slot + Group.LAUNCHES]
            member[LaunchArgs.STARTED], member[LaunchArgs.GROUP_SIZE] = started, group[Group.COUNT]

    def _take_in_newcomers(self, group: Register) -> None:
        """Between waves. A group does this once at most, so that it always gets to its end."""
        code, flow = self.code, group[Group.FLOW]
        recording, count = flow[Flow.RECORDING], group[Group.COUNT]
        early = group[Group.WAVE][Wave.WORDS + Wave.FETCHING] * 2 > recording[Wave.FETCHING]
        may = early & group[Group.MEETING].equals(0) & (count < MAX_LAUNCHES)

        def fit() -> Register:
            waiting = flow.word(Flow.WAITING).load_shared()
            return (waiting > 0) & (group[Group.WORK] + waiting <= _most_work(recording))

        with code.when(may & fit()):
            self._lock()
            with code.when(fit() & ~_is_ripe(flow)):
                rewind(group, recording)
                self._fill(group, flow, code.constant(MAX_LAUNCHES) - count)
            self._unlock()

    def _serve(self, flow: Register, now: Register, protected: Register, scratch: Register) -> None:
        """Work on one group of `flow`. The lock is held before and after, but not during."""
        code, pool = self.code, self.pool
        chosen = code.variable(self._open_group(flow))
        taken = code.variable(code.constant(1, "i1"))
        with code.when(chosen.get().differs(0)):
            taken.set(chosen.get()[Group.LANES] > 0)
        # A group of its own spares a lane the wait for others at the end of every wave.
        fresh = taken.get() & _is_ripe(flow)
        with code.when(fresh):
            chosen.set(self._form_group(flow))
        group = chosen.get()
        with code.when(group.differs(0)):
            group[Group.LANES] = group[Group.LANES] + 1
            rivals = pool[Pool.FLOWS].differs(flow) | flow[Flow.NEXT].differs(0)
            epoch = pool[Pool.EPOCH]
            self._unlock()
            with code.when(fresh):
                self._open_wave(group)
            self._work(group, epoch, now + SLICE_NS, rivals, protected, scratch)
            self._lock()
            flow[Flow.SERVED] = self._now()
            group[Group.LANES] = group[Group.LANES] - 1
            with code.when(group[Group.LANES].equals(0) & group[Group.COUNT].equals(0)):
                self._remove(flow.word(Flow.GROUPS), group, Group.NEXT)
        with code.when(flow[Flow.HEAD].equals(0) & flow[Flow.GROUPS].equals(0)):
            self._remove(pool.word(Pool.FLOWS), flow, Flow.NEXT)

    def _open_wave(self, group: Register) -> None:
        """Only the lane that finished the last workgroup of a wave does this."""
        code, pool = self.code, self.pool
        total = code.call("advance", "i64", group)
        left, group[Group.LEFT], group[Group.FINISHED] = group[Group.LEFT], 0, 0
        with code.loop(0, pool[Pool.SHARES]) as share:
            group[share * 8 + Group.CLAIMED] = 0
        group.word(Group.TICKET).update_shared("xchg", total.equals(0).select(-1, total << 32))
        sleepers = (total > 1) & (pool.word(Pool.SLEEPERS).load_shared() > 0)
        with code.when(left.differs(0) | sleepers):
            self._lock()
            with code.follow(left, LaunchArgs.NEXT) as launch:
                self._finish(launch)
            self._unlock()
            with code.when(sleepers):
                self._pthread("cond_broadcast", Pool.WORK_ARRIVED)

    def _work(
        self,
        group: Register,
        epoch: Register,
        slice_end: Register,
        rivals: Register,
        protected: Register,
        scratch: Register,
    ) -> None:
        code, tickets = self.code, group.word(Group.TICKET)
        idle_since, yield_due = code.variable(0), code.variable(self._now() + YIELD_INTERVAL_NS)
        with code.repeat() as leave_if:
            ticket = tickets.load_shared()
            leave_if(ticket < 0)
            number, total = ticket & 0xFFFFFFFF, ticket >> 32
            # A ticket that an earlier wave also had is still a fair claim on this one.
            with code.when(number < total), code.when(tickets.swap_if(ticket, ticket + 1)):
                chosen = groups.claim(code, group, total, self.pool[Pool.SHARES], self._number)
                reading, log = self.pool.word(self._number * 8 + Pool.READING), self.pool[Pool.LOG]
                code.call("run_workgroup", "i64", group, chosen, scratch, log[0], reading)
                with code.when(
                    (group.word(Group.FINISHED).update_shared("add", 1) + 1).equals(total)
                ):
                    self._take_in_newcomers(group)
                    self._open_wave(group)
                idle_since.set(0)
                with code.when(self._now() > yield_due.get()):
                    code.call("sched_yield", "i32")
                    yield_due.set(self._now() + YIELD_INTERVAL_NS)
            with code.when(number >= total):
                now = self._now()
                idle_since.set(idle_since.get().equals(0).select(now, idle_since.get()))
                leave_if(now - idle_since.get() > rivals.select(SPIN_NS // 10, SPIN_NS))
                self._pause(now - idle_since.get())
            leave_if(~protected & self.pool.word(Pool.EPOCH).load_shared().differs(epoch))
            with code.when(rivals):
                leave_if(self._now() > slice_end)

    def _pause(self, waited: Register) -> None:
        code = self.code
        if self._target.is_x86:
            code.call("llvm.x86.sse2.pause", "void")
        # The lane that is being waited for, or the event loop, may need this core.
        with code.when(waited > SPIN_NS // 10):
            code.call("sched_yield", "i32")
