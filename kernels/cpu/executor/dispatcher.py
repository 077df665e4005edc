"""Native code that decides what each lane does next, so that no lane ever needs the GIL.

Ready launches wait in *run queues*: one for each recording, priority and size class. A lane serves
the queue of highest priority that was served longest ago. It resumes a group of that queue, or
forms a new one, or helps with one that another lane runs, and it looks up again between workgroups.

Every group fetches all the weights, so launches with too little work to pay for that get no group
of their own while another runs. If that one has only just begun, they catch up with it and join it.
Otherwise callers that once fell out of step would stay so for good.

A group that is in a loop may never end. So it takes in newcomers at every step, and if they do not
fit, its members go to the back of the run queue when they have had their slice of time.

*Caller-runs*: a caller that blocks on an idle device works in the place of lane 0 for a while. A
short call then wakes no thread, and waits for none to wake.

Arm may reorder plain loads and stores, so each word is shared in one of three ways. Most are under
the lock. Those of a group's wave belong to its leader, who hands them to the other lanes by writing
`TICKET` and gets them back through `FINISHED`. The rest are atomic. Where two threads each write
one word and then read the other's (`SLEEPERS` and `TICKET`, `STATUS` and `READING`), all four
accesses are sequentially consistent, so at least one of the two sees the other.
"""

from enum import IntEnum
from typing import NamedTuple

from ...codegen.assembly import Code, Operand, Register, Variable
from ...codegen.launch_args import LaunchArgs, Queueing, Status
from ...codegen.system import spin, system_of
from ...codegen.target import Target
from . import groups
from .groups import MAX_LAUNCHES, Group, add_member, is_healthy, reset, rewind, work_of
from .tables import LINE_WORDS, Command, Pool

GROUP_WORK = 2 * 10**9, 12 * 10**9
GROUP_FETCHES = 12
"""A group of several launches has at most this many times the work of fetching its weights, within
those bounds: some tens of milliseconds. A larger one would gain little, and wake its loop to more
results at once."""
OWN_GROUP_FETCHES = 2
"""Waiting launches with this many times that work are worth a group beside those that run."""
SHARED_WORK = 1 << 20
"""A wave with less work than this, some ten microseconds, is run by the lane that comes to it."""
WAKING_WORK = 1 << 24
"""A group with less work than this would be over by the time that a second lane had woken."""
SPLIT_SWEEPS = 16
"""After each so many steps of its loop, a group sees whether an idle lane could take half of it."""
SLICE_NS = 2_000_000
"""How long a lane stays with one run queue while others wait."""
AGING_NS = 16_000_000
"""This often, a run queue that urgent work keeps waiting gets one slice."""
SPIN_NS = 200_000
"""How long a lane waits for the others to finish a wave before it goes to sleep."""
IDLE_SPIN_NS = 300_000
"""How long the lane that ends the last work waits for more before it goes to sleep."""
CALLER_RUNS_NS = 20_000_000
"""A caller that runs kernels leaves after this long, as it cannot see Ctrl-C."""
YIELD_INTERVAL_NS = 1_000_000
"""This often, a busy lane offers its core. Else a thread that holds the GIL and has lost its core
to a lane may wait for the system's next tick, and the event loop with it."""

EXPORTS = (
    *("open", "submit", "release", "cancel", "lane", "caller_runs", "collect", "stop"),
    *("bind", "run_here"),
)


class RunQueue(IntEnum):
    NEXT = 0
    RECORDING = 1
    PRIORITY = 2
    LONG = 3
    HEAD = 4
    TAIL = 5
    GROUPS = 6
    SERVED = 7
    WAITING = 8
    """The work of the launches from `HEAD` on. Leaders peek at both without the lock."""
    WORDS = 9


class _TimeSlice(NamedTuple):
    """What a lane knows while it works on one group."""

    scratch: Register
    epoch: Register
    end: Register
    rivals: Register
    """Whether there are other run queues."""
    protected: Register
    """Whether it keeps its slice even if more urgent work arrives."""
    yield_due: Variable
    is_over: Variable


def _most_work(recording: Register) -> Register:
    return (recording[Command.FETCHING] * GROUP_FETCHES).max(GROUP_WORK[0]).min(GROUP_WORK[1])


def _own_group_work(queue: Register) -> Register:
    return (queue[RunQueue.RECORDING][Command.FETCHING] * OWN_GROUP_FETCHES).min(GROUP_WORK[1])


def _is_ripe(queue: Register) -> Register:
    """Whether the launches that wait in `queue` should get a new group."""
    is_enough = queue[RunQueue.WAITING] >= _own_group_work(queue)
    return queue[RunQueue.HEAD].differs(0) & (queue[RunQueue.GROUPS].equals(0) | is_enough)


def _is_light(group: Register) -> Register:
    """Whether the wave that `group` is at would gain nothing from a second lane."""
    recording = group[Group.RUN_QUEUE][RunQueue.RECORDING]
    is_brief = (group[Group.WORK] + recording[Command.FETCHING] < WAKING_WORK) & (
        group[Group.SWEEP] < 1
    )
    is_alone = is_brief & group.word(Group.LANES).load_shared().equals(1)
    return (group[Group.WORKGROUPS] <= 1) | (group[Group.WAVE_WORK] < SHARED_WORK) | is_alone


def _push(queue: Register, launch: Register) -> None:
    launch[LaunchArgs.NEXT] = 0
    empty = queue[RunQueue.HEAD].equals(0)
    link = empty.select(queue.word(RunQueue.HEAD), queue[RunQueue.TAIL].word(LaunchArgs.NEXT))
    link.store_shared(launch)
    queue[RunQueue.TAIL] = launch
    queue.word(RunQueue.WAITING).store_shared(queue[RunQueue.WAITING] + work_of(launch))


def _pop(queue: Register) -> Register:
    launch = queue[RunQueue.HEAD]
    queue.word(RunQueue.HEAD).store_shared(launch[LaunchArgs.NEXT])
    queue.word(RunQueue.WAITING).store_shared(queue[RunQueue.WAITING] - work_of(launch))
    return launch


def write_dispatcher(target: Target) -> str:
    code = Code()
    groups.write_groups(code, target)
    for name, count, write in (
        ("open", 1, _Writer.open),
        ("enqueue", 2, _Writer.enqueue),
        ("release", 2, _Writer.release),
        ("submit", 2, _Writer.submit),
        ("cancel", 2, _Writer.cancel),
        ("serve", 6, _Writer.serve),
        ("lane", 3, _Writer.lane),
        ("caller_runs", 3, _Writer.caller_runs),
        ("collect", 1, _Writer.collect),
        ("stop", 1, _Writer.stop),
    ):
        with code.function(name, count) as (pool, *others):
            write(_Writer(code, pool, target), *others)
    return code.text()


class _Writer:
    """Its public methods write the bodies of functions, whose first argument is the pool."""

    def __init__(self, code: Code, pool: Register, target: Target) -> None:
        self.code, self.pool, self._target = code, pool, target
        self._system = system_of(code, target)

    def _call(self, function: str, *arguments: Operand) -> Register:
        return self.code.call(function, "i64", self.pool, *arguments)

    def _lock(self) -> None:
        self._system.lock(self.pool.word(Pool.MUTEX))

    def _unlock(self) -> None:
        self._system.unlock(self.pool.word(Pool.MUTEX))

    def _wait(self, condition: Register | Pool) -> None:
        self._system.wait(self.pool.word(condition), self.pool.word(Pool.MUTEX))

    def _wake_lanes(self) -> None:
        pool = self.pool
        pool.word(Pool.WAKINGS).update_shared("add", 1)
        self._system.wake_all(pool.word(Pool.WORK_ARRIVED))
        # A caller that runs kernels and leaves any work behind comes here itself.
        with self.code.when(pool.word(Pool.CALLER_RUNS).load_shared().equals(0)):
            self._system.wake_one(pool.word(Pool.FIRST_LANE_WANTED))

    def _allocate(self, words: int) -> Register:
        return self.code.call("malloc", "ptr", 8 * words).convert("ptrtoint", "i64")

    def _finish(self, launch: Register) -> None:
        """Hand `launch` back to Python. Hold the lock."""
        is_callers = launch.equals(self.pool[Pool.CALLER_RUNS])
        with self.code.when(is_callers):
            launch[LaunchArgs.QUEUED] = Queueing.KEPT
        with self.code.when(~is_callers):
            self._list_as_done(launch)

    def _list_as_done(self, launch: Register) -> None:
        launch[LaunchArgs.NEXT], self.pool[Pool.DONE] = self.pool[Pool.DONE], launch
        self._system.wake_one(self.pool.word(Pool.LAUNCHES_DONE))

    def _refuse(self, launch: Register) -> None:
        launch.word(LaunchArgs.STATUS).swap_if(Status.HEALTHY, Status.NO_MEMORY)
        self._finish(launch)

    def _unlink(self, head: Register, node: Register, link: int) -> None:
        """Take `node` out of the list whose first pointer is at `head`."""
        code = self.code
        place = code.variable(head)
        with code.repeat() as leave_if:
            leave_if(place.get()[0].equals(node))
            place.set(place.get()[0].word(link))
        place.get()[0] = node[link]

    def _remove(self, head: Register, node: Register, link: int) -> None:
        self._unlink(head, node, link)
        self.code.call("free", "void", node.pointer())

    def _is_over(self) -> Register:
        return self.pool[Pool.CLOSED].differs(0) & self.pool[Pool.RUN_QUEUES].equals(0)

    def _wake_all(self) -> None:
        self._wake_lanes()
        self._system.wake_all(self.pool.word(Pool.LAUNCHES_DONE))

    def open(self) -> None:
        self._system.make_lock(self.pool.word(Pool.MUTEX))
        for condition in (Pool.WORK_ARRIVED, Pool.FIRST_LANE_WANTED, Pool.LAUNCHES_DONE):
            self._system.make_condition(self.pool.word(condition))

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
            self._wait(Pool.LAUNCHES_DONE)
        done, pool[Pool.DONE] = pool[Pool.DONE], 0
        self._unlock()
        code.give(done)

    def submit(self, first: Register) -> None:
        """Take a list of ready launches."""
        self._lock()
        with self.code.follow(first, LaunchArgs.NEXT) as launch:
            self._call("enqueue", launch)
        self._unlock()
        self._wake_lanes()

    def enqueue(self, launch: Register) -> None:
        """Hold the lock."""
        launch[LaunchArgs.QUEUED] = Queueing.QUEUED
        queue = self._queue_of(launch)
        with self.code.when(queue.equals(0)):
            self._refuse(launch)
        with self.code.when(queue.differs(0)):
            _push(queue, launch)
        self.pool.word(Pool.EPOCH).update_shared("add", 1)

    def caller_runs(self, scratch: Register, launch: Register) -> None:
        """Take a promised launch, and run it here if the device is idle. `scratch` is lane 0's."""
        code, pool = self.code, self.pool
        self._lock()
        with code.when(launch[LaunchArgs.QUEUED].equals(Queueing.PROMISED)):
            is_idle = pool[Pool.RUN_QUEUES].equals(0) & pool[Pool.CALLER_RUNS].equals(0)
            self._call("enqueue", launch)
            epoch, has_ended = pool[Pool.EPOCH], code.variable(0)
            with code.when(is_idle & pool[Pool.RUN_QUEUES].differs(0)):
                pool.word(Pool.CALLER_RUNS).update_shared("xchg", launch)
                has_ended.set(
                    self._call("serve", pool[Pool.RUN_QUEUES], self._system.now(), 0, scratch, 0)
                )
                pool.word(Pool.CALLER_RUNS).update_shared("xchg", 0)
            has_news = pool[Pool.EPOCH].differs(epoch) | pool[Pool.CLOSED].differs(0)
            with code.when(has_ended.get().equals(0) | has_news):
                self._wake_lanes()
        self._unlock()

    def release(self, launch: Register) -> None:
        """Have `launch` go on as any other, in case its caller never comes for it."""
        self._lock()
        state = launch[LaunchArgs.QUEUED]
        with self.code.when(state.equals(Queueing.PROMISED)):
            self._call("enqueue", launch)
            self._wake_lanes()
        with self.code.when(state.equals(Queueing.KEPT)):
            launch[LaunchArgs.QUEUED] = Queueing.QUEUED
            self._list_as_done(launch)
        self._unlock()

    def cancel(self, launch: Register) -> None:
        """Start no more workgroups of `launch`. Gives 1 if a lane is still in one, or else 0."""
        code, pool = self.code, self.pool
        launch.word(LaunchArgs.STATUS).swap_if(Status.HEALTHY, Status.CANCELLED)
        found = code.variable(0)
        self._lock()  # No group is freed meanwhile.
        with code.loop(0, pool[Pool.LANES]) as lane:
            reading = pool.word(lane * LINE_WORDS + Pool.READING).load_shared()
            with code.loop(0, reading & 0xFF) as slot:
                found.set((reading >> 8)[slot].equals(launch).select(1, found.get()))
        self._unlock()
        code.give(found.get())

    def _queue_of(self, launch: Register) -> Register:
        code, pool = self.code, self.pool
        long = launch[LaunchArgs.WORK] > _most_work(launch[LaunchArgs.RECORDING]) // 2
        key = {
            RunQueue.RECORDING: launch[LaunchArgs.RECORDING],
            RunQueue.PRIORITY: launch[LaunchArgs.PRIORITY],
            RunQueue.LONG: long.convert("zext", "i64"),
        }
        found = code.variable(0)
        with code.follow(pool[Pool.RUN_QUEUES], RunQueue.NEXT) as queue:
            a, b, c = (queue[slot].equals(value) for slot, value in key.items())
            found.set((a & b & c).select(queue, found.get()))
        with code.when(found.get().equals(0)):
            found.set(queue := self._allocate(RunQueue.WORDS))
            with code.when(queue.differs(0)):
                for slot, value in key.items():
                    queue[slot] = value
                queue[RunQueue.HEAD] = queue[RunQueue.GROUPS] = queue[RunQueue.WAITING] = 0
                queue[RunQueue.SERVED] = self._system.now() - 2 * SLICE_NS
                queue[RunQueue.NEXT], pool[Pool.RUN_QUEUES] = pool[Pool.RUN_QUEUES], queue
        return found.get()

    def lane(self, scratch: Register, number: Register) -> None:
        code, pool = self.code, self.pool
        is_first = number.equals(0)
        protected = code.variable(code.constant(0, "i1"))
        self._lock()
        with code.repeat() as leave_if:
            leave_if(self._is_over())
            # Counted before looking, so that a lane which opens a wave meanwhile sees this one.
            pool.word(Pool.SLEEPERS).update_shared("add", 1)
            now = self._system.now()
            picked = code.variable(0)
            with code.when(~is_first | pool[Pool.CALLER_RUNS].equals(0)):
                picked.set(self._pick_queue(now, protected))
            queue = picked.get()
            with code.when(queue.equals(0)):
                self._wait(is_first.select(Pool.FIRST_LANE_WANTED, Pool.WORK_ARRIVED))
            pool.word(Pool.SLEEPERS).update_shared("add", -1)
            with code.when(queue.differs(0)):
                queue[RunQueue.SERVED], epoch = now, pool[Pool.EPOCH]
                helps_caller = pool[Pool.CALLER_RUNS].differs(0)
                keeps_slice = protected.get().convert("zext", "i64")
                has_ended = self._call("serve", queue, now, keeps_slice, scratch, number).differs(0)
                is_undisturbed = pool[Pool.EPOCH].equals(epoch)
                with code.when(
                    pool[Pool.RUN_QUEUES].equals(0) | (helps_caller & has_ended & is_undisturbed)
                ):
                    self._idle_spin()
        self._wake_all()
        self._unlock()

    def _idle_spin(self) -> None:
        """Stay awake for a moment after the last work, as its caller may have more. Hold the lock.

        If the lane slept, the threads that pass its result on would take its core, and the next
        call would find it on another, with cold caches.
        """
        wakings, sleepers = self.pool.word(Pool.WAKINGS), self.pool.word(Pool.SLEEPERS)
        seen, since = wakings.load_shared(), self._system.now()
        sleepers.update_shared("add", 1)
        self._unlock()
        with self.code.repeat() as leave_if:
            waited = self._system.now() - since
            leave_if(wakings.load_shared().differs(seen) | (waited > IDLE_SPIN_NS))
            self._pause(waited)
        sleepers.update_shared("add", -1)
        self._lock()

    def _has_tickets(self, group: Register) -> Register:
        ticket = group.word(Group.TICKET).load_shared()
        return (ticket & 0xFFFFFFFF) < (ticket >> 32)

    def _open_group(self, queue: Register) -> Register:
        """Of the groups that have work to claim, the oldest of those with fewest lanes, or 0."""
        code = self.code
        best, fewest = code.variable(0), code.variable(2**62)
        with code.follow(queue[RunQueue.GROUPS], Group.NEXT) as group:
            better = self._has_tickets(group) & (group[Group.LANES] <= fewest.get())
            best.set(better.select(group, best.get()))
            fewest.set(better.select(group[Group.LANES], fewest.get()))
        return best.get()

    def _pick_queue(self, now: Register, protected: Variable) -> Register:
        code, pool = self.code, self.pool
        best, oldest = code.variable(0), code.variable(0)
        with (
            code.follow(pool[Pool.RUN_QUEUES], RunQueue.NEXT) as queue,
            code.when(_is_ripe(queue) | self._open_group(queue).differs(0)),
        ):
            rival, eldest = (v.get().equals(0).select(queue, v.get()) for v in (best, oldest))
            ahead = queue[RunQueue.PRIORITY] > rival[RunQueue.PRIORITY]
            level = queue[RunQueue.PRIORITY].equals(rival[RunQueue.PRIORITY])
            best.set(
                (ahead | (level & (queue[RunQueue.SERVED] < rival[RunQueue.SERVED]))).select(
                    queue, rival
                )
            )
            oldest.set((queue[RunQueue.SERVED] < eldest[RunQueue.SERVED]).select(queue, eldest))
        protected.set(0)
        with code.when(best.get().differs(oldest.get())):
            since = oldest.get()[RunQueue.SERVED] + AGING_NS
            with code.when(now > since.max(pool[Pool.AGING_DUE])):
                pool[Pool.AGING_DUE] = now + AGING_NS
                best.set(oldest.get())
                protected.set(1)
        return best.get()

    def _form_group(self, queue: Register) -> Register:
        """Move launches from the front of `queue` to a new group. Gives 0 if there is no memory."""
        code = self.code
        group = self._allocate(Group.WORDS)
        with code.when(group.equals(0)):
            self._refuse(_pop(queue))
        with code.when(group.differs(0)):
            reset(group, queue[RunQueue.RECORDING])
            group[Group.NEXT], queue[RunQueue.GROUPS] = queue[RunQueue.GROUPS], group
            group[Group.RUN_QUEUE] = queue
            self._fill(group, queue)
        return group

    def _fill(self, group: Register, queue: Register) -> None:
        """Move as many launches as fit from the front of `queue` to `group`."""
        code = self.code
        with code.repeat() as leave_if:
            launch, size = queue[RunQueue.HEAD], group[Group.SIZE]
            leave_if(launch.equals(0) | size.equals(MAX_LAUNCHES))
            work = group[Group.WORK] + is_healthy(launch).select(work_of(launch), 0)
            leave_if((size > 0) & (work > _most_work(queue[RunQueue.RECORDING])))
            group[Group.WORK] = work
            add_member(group, _pop(queue))
        group[Group.FILLED] = self._system.now()
        with code.loop(0, group[Group.SIZE]) as slot:
            member = group[slot + Group.MEMBERS]
            with code.when(member[LaunchArgs.STARTED].equals(0)):
                member[LaunchArgs.STARTED] = group[Group.FILLED]
                member[LaunchArgs.GROUP_SIZE] = group[Group.SIZE]

    def _take_in_newcomers(self, group: Register) -> None:
        """Between waves. A group does this once a sweep at most, so that it always gets on."""
        code, queue = self.code, group[Group.RUN_QUEUE]
        recording, wave, sweep = queue[RunQueue.RECORDING], group[Group.WAVE], group[Group.SWEEP]
        waits = queue.word(RunQueue.HEAD).load_shared().differs(0)

        def fit() -> Register:
            work = group[Group.WORK] + queue.word(RunQueue.WAITING).load_shared()
            return (work <= _most_work(recording)) & (group[Group.SIZE] < MAX_LAUNCHES)

        def take_in() -> None:
            group[Group.LAST_INTAKE] = sweep
            rewind(group, recording)
            self._fill(group, queue)

        with code.when(waits & (wave >= recording) & (group[Group.LAST_INTAKE] < sweep)):
            early = wave[Command.WORDS + Command.FETCHING] * 2 > recording[Command.FETCHING]
            with code.when(sweep.equals(0) & early & fit()):
                self._lock()
                with code.when(fit() & queue[RunQueue.HEAD].differs(0) & ~_is_ripe(queue)):
                    take_in()
                self._unlock()
            with (
                code.when(sweep > 0),
                code.when(fit() | (self._system.now() > group[Group.FILLED] + SLICE_NS)),
            ):
                self._lock()
                go_elsewhere = _is_ripe(queue) & (self.pool[Pool.SLEEPERS] > 0)
                with code.when(go_elsewhere):
                    self._wake_lanes()
                with code.when(queue[RunQueue.HEAD].differs(0) & ~go_elsewhere):
                    with code.when(~fit()):
                        self._requeue_members(group, 0)
                    take_in()
                self._unlock()

    def _share_with_idle_lane(self, group: Register) -> None:
        """Between waves. If a lane sleeps through a loop, its waves are too light to share."""
        code, queue, sweep = self.code, group[Group.RUN_QUEUE], group[Group.SWEEP]
        with code.when((group[Group.SIZE] > 1) & (sweep > 0) & (sweep % SPLIT_SWEEPS).equals(0)):
            has_idler = self.pool.word(Pool.SLEEPERS).load_shared() > 0
            is_enough = group[Group.WORK] // 2 >= _own_group_work(queue)
            with code.when(
                has_idler & is_enough & queue.word(RunQueue.HEAD).load_shared().equals(0)
            ):
                self._lock()
                self._requeue_members(group, group[Group.SIZE] // 2)
                self._unlock()
                self._wake_lanes()

    def _requeue_members(self, group: Register, kept: Register | int) -> None:
        """Move all but the first `kept` to the back of their run queue. Hold the lock."""
        with self.code.loop(kept, group[Group.SIZE]) as slot:
            member = group[slot + Group.MEMBERS]
            group[Group.WORK] = (group[Group.WORK] - work_of(member)).max(0)
            _push(group[Group.RUN_QUEUE], member)
        group[Group.SIZE] = kept

    def serve(
        self, queue: Register, now: Register, protected: Register, scratch: Register, lane: Register
    ) -> None:
        """Work on one group of `queue`, and give 1 if that has ended. The lock is held before and
        after, but not during.
        """
        code, pool, self._number = self.code, self.pool, lane
        has_ended = code.variable(0)
        chosen = code.variable(self._open_group(queue))
        taken = code.variable(code.constant(1, "i1"))
        with code.when(chosen.get().differs(0)):
            taken.set(chosen.get()[Group.LANES] > 0)
        # A group of its own spares a lane the wait for others at the end of every wave.
        fresh = taken.get() & _is_ripe(queue)
        with code.when(fresh):
            chosen.set(self._form_group(queue))
        group = chosen.get()
        with code.when(group.differs(0)):
            group.word(Group.LANES).store_shared(group[Group.LANES] + 1)
            rivals = pool[Pool.RUN_QUEUES].differs(queue) | queue[RunQueue.NEXT].differs(0)
            is_caller = lane.equals(0) & pool[Pool.CALLER_RUNS].differs(0)
            end = rivals.select(now + SLICE_NS, is_caller.select(now + CALLER_RUNS_NS, 2**63 - 1))
            time_slice = _TimeSlice(
                *(scratch, pool[Pool.EPOCH], end, rivals, protected.differs(0)),
                yield_due=code.variable(now + YIELD_INTERVAL_NS),
                is_over=code.variable(code.constant(0, "i1")),
            )
            self._unlock()
            self._work(group, time_slice, fresh)
            self._lock()
            queue[RunQueue.SERVED] = self._system.now()
            group.word(Group.LANES).store_shared(group[Group.LANES] - 1)
            has_ended.set((group.word(Group.TICKET).load_shared() < 0).select(1, 0))
            with code.when(group[Group.LANES].equals(0)):
                self._put_down(group, queue)
        with code.when(queue[RunQueue.HEAD].equals(0) & queue[RunQueue.GROUPS].equals(0)):
            self._remove(pool.word(Pool.RUN_QUEUES), queue, RunQueue.NEXT)
        code.give(has_ended.get())

    def _put_down(self, group: Register, queue: Register) -> None:
        """When the last lane leaves. A group that loops counts as the newest, so all get turns."""
        code, has_ended = self.code, group[Group.SIZE].equals(0)
        with code.when(~has_ended & (group[Group.SWEEP] > 0)):
            self._unlink(queue.word(RunQueue.GROUPS), group, Group.NEXT)
            group[Group.NEXT], queue[RunQueue.GROUPS] = queue[RunQueue.GROUPS], group
        with code.when(has_ended):
            self._remove(queue.word(RunQueue.GROUPS), group, Group.NEXT)

    def _work(self, group: Register, time_slice: _TimeSlice, is_fresh: Register) -> None:
        code, tickets = self.code, group.word(Group.TICKET)
        idle_since, leads = code.variable(0), code.variable(is_fresh)
        with code.repeat() as leave_if:
            ticket = tickets.load_shared()
            leave_if(ticket < 0)
            number, total = ticket & 0xFFFFFFFF, ticket >> 32
            # A ticket that an earlier wave also had is still a fair claim on this one.
            with code.when(number < total), code.when(tickets.swap_if(ticket, ticket + 1)):
                self._run_ticket(group, total, time_slice)
                leads.set((group.word(Group.FINISHED).update_shared("add", 1) + 1).equals(total))
                idle_since.set(0)
            with code.when((number >= total) & ~leads.get()):
                now = self._system.now()
                idle_since.set(idle_since.get().equals(0).select(now, idle_since.get()))
                leave_if(now - idle_since.get() > time_slice.rivals.select(SPIN_NS // 10, SPIN_NS))
                self._pause(now - idle_since.get())
            with code.when(leads.get()):
                self._lead(group, time_slice)
                leads.set(0)
            self._look_up(time_slice)
            leave_if(time_slice.is_over.get())

    def _workplace(self, time_slice: _TimeSlice) -> tuple[Register, Register, Register]:
        """What a workgroup needs of its lane: scratch memory, the log, and its `READING`."""
        reading = self.pool.word(self._number * LINE_WORDS + Pool.READING)
        return time_slice.scratch, self.pool[Pool.LOG].load_shared(), reading

    def _run_ticket(self, group: Register, total: Register, time_slice: _TimeSlice) -> None:
        code, is_whole_wave = self.code, total.equals(1)
        with code.when(is_whole_wave):
            groups.run_wave(group, *self._workplace(time_slice))
        with code.when(~is_whole_wave):
            chosen = groups.claim(code, group, total, self.pool[Pool.SHARES], self._number)
            code.call("run_workgroup", "i64", group, chosen, *self._workplace(time_slice))

    def _look_up(self, time_slice: _TimeSlice) -> None:
        """Offer the core if that is due, and see whether the time slice is over."""
        code, now = self.code, self._system.now()
        with code.when(now > time_slice.yield_due.get()):
            self._system.offer_core()
            time_slice.yield_due.set(self._system.now() + YIELD_INTERVAL_NS)
        has_news = self.pool.word(Pool.EPOCH).load_shared().differs(time_slice.epoch)
        time_slice.is_over.set((has_news & ~time_slice.protected) | (now > time_slice.end))

    def _lead(self, group: Register, time_slice: _TimeSlice) -> None:
        """For the lane that ended a wave: run the light ones that follow, and open the next."""
        code, unwatched = self.code, self.code.variable(0)
        with code.repeat() as leave_if:
            self._take_in_newcomers(group)
            self._share_with_idle_lane(group)
            code.call("advance", "i64", group)
            with code.when(group[Group.LEFT].differs(0)):
                self._lock()
                with code.follow(group[Group.LEFT], LaunchArgs.NEXT) as launch:
                    self._finish(launch)
                self._unlock()
                group[Group.LEFT] = 0
            leave_if(group[Group.SIZE].equals(0) | ~_is_light(group) | time_slice.is_over.get())
            groups.run_wave(group, *self._workplace(time_slice))
            unwatched.set(unwatched.get() + group[Group.WAVE_WORK])
            with code.when(unwatched.get() >= SHARED_WORK):
                self._look_up(time_slice)
                unwatched.set(0)
        self._open_wave(group)

    def _open_wave(self, group: Register) -> None:
        code, pool = self.code, self.pool
        total, has_ended = (
            _is_light(group).select(1, group[Group.WORKGROUPS]),
            group[Group.SIZE] < 1,
        )
        group[Group.FINISHED] = 0
        group[Group.SERIAL] = pool.word(Pool.WAVES).update_shared("add", 1) + 1
        with code.loop(0, pool[Pool.SHARES]) as share:
            group[share * LINE_WORDS + Group.CLAIMED] = 0
        group.word(Group.TICKET).update_shared("xchg", has_ended.select(-1, total << 32))
        sleepers = pool.word(Pool.SLEEPERS).load_shared() > 0
        with code.when(~has_ended & (total > 1) & sleepers):
            # A lane that has counted itself is asleep by the time that the lock is free.
            self._lock()
            self._unlock()
            self._wake_lanes()

    def _pause(self, waited: Register) -> None:
        spin(self.code, self._target)
        # The lane that is being waited for, or the event loop, may need this core.
        with self.code.when(waited > SPIN_NS // 10):
            self._system.offer_core()
