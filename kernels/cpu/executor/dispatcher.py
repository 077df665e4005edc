"""Native code that decides what each lane does next, so that no lane ever needs the GIL.

A lane serves the run queue of highest priority that was served longest ago. It resumes a group of
that queue, or forms a new one, or helps with one that another lane runs. Between workgroups it
leaves at once for more urgent work, and after a slice of time for any other.

Every group fetches all the weights, so launches with too little work to pay for that get no group
of their own while another runs. If that one has only just begun, they catch up with it and join it.
Otherwise callers that once fell out of step would stay so for good.

A group that is in a loop may never end. So it takes in newcomers at every step, and if they do not
fit, its members go to the back of the run queue when they have had their slice of time.

*Caller-runs*: a caller that blocks on an idle device works in the place of lane 0 for a while. A
short call then wakes no thread, and waits for none to wake.

Arm may reorder plain loads and stores, so each word is shared in one of three ways. Most are under
the lock. Those of a group's wave belong to its leader, who hands them to the other lanes by writing
their `RANGES`, and gets them back through `UNFINISHED`. The rest are atomic. Where two threads each
write one word and then read the other's (`BUSY` and `GENERATION`, `STATUS` and `READING`), all four
accesses are sequentially consistent, so at least one of the two sees the other.

`dispatcher.pml` models the sleeping, waking and sharing, and `make check-protocol` verifies that.
"""

from typing import NamedTuple

from ...codegen.assembly import Code, Operand, Register, Variable
from ...codegen.launch_args import LaunchArgs, Queueing, Status
from ...codegen.system import spin, system_of
from ...codegen.target import Target
from . import groups, staffing, stealing
from .groups import MAX_LAUNCHES, SHARED_WORK, Group, add_member, is_healthy, reset, rewind, work_of
from .run_queues import RunQueue, is_ripe, most_work, own_group_work, pop, push
from .staffing import has_idle_lane, lane_at
from .tables import MAX_SHARES, Command, Lane, LaneState, Pool

FAR_WORK = 4 * SHARED_WORK
"""The least that is worth a guest's joining a wave."""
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


class _TimeSlice(NamedTuple):
    """What a lane knows while it works on one group."""

    scratch: Register
    preemptions: Register
    began: Register
    is_caller: Register
    protected: Register
    """Whether it keeps its slice even if more urgent work arrives."""
    yield_due: Variable
    is_over: Variable


def _is_light(group: Register) -> Register:
    """Whether the wave that `group` is at would gain nothing from a second lane."""
    recording = group[Group.RUN_QUEUE][RunQueue.RECORDING]
    is_brief = (group[Group.WORK] + recording[Command.FETCHING] < WAKING_WORK) & (
        group[Group.SWEEP] < 1
    )
    is_alone = is_brief & group.word(Group.LANES).load_shared().equals(1)
    return (group[Group.WORKGROUPS] <= 1) | (group[Group.WAVE_WORK] < SHARED_WORK) | is_alone


def _put_first(group: Register, queue: Register) -> None:
    group.word(Group.NEXT).store_shared(queue[RunQueue.GROUPS])
    queue.word(RunQueue.GROUPS).store_shared(group)


def _has_siblings(group: Register) -> Register:
    """Whether its run queue has other groups."""
    first = group[Group.RUN_QUEUE].word(RunQueue.GROUPS).load_shared()
    return first.differs(group) | group.word(Group.NEXT).load_shared().differs(0)


def write_dispatcher(target: Target) -> str:
    code = Code()
    groups.write_groups(code, target)
    for name, count, write in (
        ("open", 1, _Writer.open),
        ("unlock_and_wake", 2, _Writer.unlock_and_wake),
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

    def _wait(self, condition: Register) -> None:
        self._system.wait(condition, self.pool.word(Pool.MUTEX))

    def _unlock_and_wake(self, group: Register | int = 0) -> None:
        self._call("unlock_and_wake", group)

    def unlock_and_wake(self, group: Register) -> None:
        staffing.unlock_and_wake(self._system, self.pool, group)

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
        place.get().store_shared(node[link])

    def _remove(self, head: Register, node: Register, link: int) -> None:
        self._unlink(head, node, link)
        self.code.call("free", "void", node.pointer())

    def _is_over(self) -> Register:
        return self.pool[Pool.CLOSED].differs(0) & self.pool[Pool.RUN_QUEUES].equals(0)

    def _wake_all(self) -> None:
        """Once the device is closed and has no more work. Hold the lock."""
        with self.code.when(self._is_over()):
            with self.code.loop(0, self.pool[Pool.LANES]) as number:
                lane = lane_at(self.pool, number)
                with self.code.when(lane[Lane.STATE] >= LaneState.SPINNING):
                    staffing.rouse(self.pool, lane)
                    self._system.wake_one(lane.word(Lane.CONDITION))
            self._system.wake_all(self.pool.word(Pool.LAUNCHES_DONE))

    def open(self) -> None:
        self._system.make_lock(self.pool.word(Pool.MUTEX))
        self._system.make_condition(self.pool.word(Pool.LAUNCHES_DONE))
        with self.code.loop(0, self.pool[Pool.LANES]) as number:
            self._system.make_condition(lane_at(self.pool, number).word(Lane.CONDITION))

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
            self._wait(pool.word(Pool.LAUNCHES_DONE))
        done, pool[Pool.DONE] = pool[Pool.DONE], 0
        self._unlock()
        code.give(done)

    def submit(self, first: Register) -> None:
        """Take a list of ready launches."""
        self._lock()
        with self.code.follow(first, LaunchArgs.NEXT) as launch:
            self._call("enqueue", launch)
        self._unlock_and_wake()

    def enqueue(self, launch: Register) -> None:
        """Hold the lock."""
        launch[LaunchArgs.QUEUED] = Queueing.QUEUED
        queue = self._queue_of(launch)
        with self.code.when(queue.equals(0)):
            self._refuse(launch)
        with self.code.when(queue.differs(0)):
            push(queue, launch)

    def caller_runs(self, scratch: Register, launch: Register) -> None:
        """Take a promised launch, and run it here if the device is idle. `scratch` is lane 0's."""
        code, pool = self.code, self.pool
        self._lock()
        with code.when(launch[LaunchArgs.QUEUED].equals(Queueing.PROMISED)):
            is_idle = pool[Pool.RUN_QUEUES].equals(0) & pool[Pool.CALLER_RUNS].equals(0)
            self._call("enqueue", launch)
            with code.when(is_idle & pool[Pool.RUN_QUEUES].differs(0)):
                pool[Pool.CALLER_RUNS] = launch
                pool.word(Pool.BUSY).update_shared("add", 1)
                self._call("serve", pool[Pool.RUN_QUEUES], self._system.now(), 0, scratch, 0)
                pool.word(Pool.BUSY).update_shared("add", -1)
                pool[Pool.CALLER_RUNS] = 0
                self._wake_all()
        self._unlock_and_wake()

    def release(self, launch: Register) -> None:
        """Have `launch` go on as any other, in case its caller never comes for it."""
        self._lock()
        state = launch[LaunchArgs.QUEUED]
        with self.code.when(state.equals(Queueing.PROMISED)):
            self._call("enqueue", launch)
        with self.code.when(state.equals(Queueing.KEPT)):
            launch[LaunchArgs.QUEUED] = Queueing.QUEUED
            self._list_as_done(launch)
        self._unlock_and_wake()

    def cancel(self, launch: Register) -> None:
        """Start no more workgroups of `launch`. Gives 1 if a lane is still in one, or else 0."""
        code, pool = self.code, self.pool
        launch.word(LaunchArgs.STATUS).swap_if(Status.HEALTHY, Status.CANCELLED)
        found = code.variable(0)
        self._lock()  # No group is freed meanwhile.
        with code.loop(0, pool[Pool.LANES]) as lane:
            reading = lane_at(pool, lane).word(Lane.READING).load_shared()
            with code.loop(0, reading & 0xFF) as slot:
                found.set((reading >> 8)[slot].equals(launch).select(1, found.get()))
        self._unlock()
        code.give(found.get())

    def _queue_of(self, launch: Register) -> Register:
        code, pool = self.code, self.pool
        long = launch[LaunchArgs.WORK] > most_work(launch[LaunchArgs.RECORDING]) // 2
        key = {
            RunQueue.RECORDING: launch[LaunchArgs.RECORDING],
            RunQueue.PRIORITY: launch[LaunchArgs.PRIORITY],
            RunQueue.LONG: long.convert("zext", "i64"),
        }
        found = code.variable(0)
        with code.follow(pool[Pool.RUN_QUEUES], RunQueue.NEXT) as queue:
            with code.when(queue[RunQueue.PRIORITY] < launch[LaunchArgs.PRIORITY]):
                pool.word(Pool.PREEMPTIONS).update_shared("add", 1)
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
                pool.word(Pool.QUEUES).update_shared("add", 1)
        return found.get()

    def lane(self, scratch: Register, number: Register) -> None:
        code, pool, self._lane = self.code, self.pool, lane_at(self.pool, number)
        protected, has_ended = code.variable(code.constant(0, "i1")), code.variable(0)
        self._lock()
        for slot in (Pool.ALLOWED, Pool.STARTED):
            pool.word(slot).store_shared((pool.word(slot).load_shared() + 1).min(pool[Pool.WIDTH]))
        pool.word(Pool.BUSY).update_shared("add", 1)
        with code.repeat() as leave_if:
            leave_if(self._is_over())
            # Counted as idle before looking, so that a lane which opens a wave meanwhile sees that.
            pool.word(Pool.BUSY).update_shared("add", -1)
            now, picked = self._system.now(), code.variable(0)
            with code.when(has_idle_lane(pool) & ((number > 0) | pool[Pool.CALLER_RUNS].equals(0))):
                picked.set(self._pick_queue(now, protected))
            with code.when((queue := picked.get()).differs(0)):
                pool.word(Pool.BUSY).update_shared("add", 1)
                queue[RunQueue.SERVED], keeps_slice = now, protected.get().convert("zext", "i64")
                has_ended.set(self._call("serve", queue, now, keeps_slice, scratch, number))
            with code.when(queue.equals(0)):
                self._rest(has_ended.get().differs(0))
                has_ended.set(0)
        self._wake_all()
        self._unlock()

    def _rest(self, spins: Register) -> None:
        """Until this lane is woken. The lock is held before and after.

        After a group's end it stays awake for a moment, as the caller may have more. If it slept,
        the threads that pass the result on would take its core, and the next call would find it on
        another, with cold caches.
        """
        code, state, since = self.code, self._lane.word(Lane.STATE), self._system.now()
        state.store_shared(LaneState.SPINNING)
        self._unlock_and_wake()  # It may have been woken for work that it has not taken.
        with code.when(spins), code.repeat() as leave_if:
            waited = self._system.now() - since
            leave_if(state.load_shared().equals(LaneState.WAKING) | (waited > IDLE_SPIN_NS))
            self._pause(waited)
        self._lock()
        with code.repeat() as leave_if:
            leave_if(state.load_shared().equals(LaneState.WAKING))
            state.store_shared(LaneState.ASLEEP)
            self._wait(self._lane.word(Lane.CONDITION))
        state.store_shared(LaneState.AWAKE)
        self.pool.word(Pool.WAKING).store_shared(self.pool[Pool.WAKING] - 1)

    def _open_group(self, queue: Register) -> Register:
        """Of the groups that have work for this lane, the oldest with the fewest lanes, or 0.

        One of the lane's own team comes before any other that has a lane.
        """
        code = self.code
        best, least = code.variable(0), code.variable(2**62)
        with code.follow(queue[RunQueue.GROUPS], Group.NEXT) as group:
            lanes = group[Group.LANES]
            is_guest = (lanes > 0) & self._lane[Lane.TEAM].differs(group[Group.HOME][Lane.TEAM])
            rank, is_wanted = (
                lanes + is_guest.select(MAX_SHARES, 0),
                staffing.may_help(self._lane, group),
            )
            with (
                code.when((rank <= least.get()) & (lanes.equals(0) | is_wanted)),
                code.when(stealing.has_workgroups(group)),
            ):
                best.set(group)
                least.set(rank)
        return best.get()

    def _pick_queue(self, now: Register, protected: Variable) -> Register:
        code, pool = self.code, self.pool
        best, oldest = code.variable(0), code.variable(0)
        with (
            code.follow(pool[Pool.RUN_QUEUES], RunQueue.NEXT) as queue,
            code.when(is_ripe(queue) | self._open_group(queue).differs(0)),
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
            self._refuse(pop(queue))
        with code.when(group.differs(0)):
            reset(group, queue[RunQueue.RECORDING])
            _put_first(group, queue)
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
            leave_if((size > 0) & (work > most_work(queue[RunQueue.RECORDING])))
            group[Group.WORK] = work
            add_member(group, pop(queue))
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
            return (work <= most_work(recording)) & (group[Group.SIZE] < MAX_LAUNCHES)

        def take_in() -> None:
            group[Group.LAST_INTAKE] = sweep
            rewind(group, recording)
            self._fill(group, queue)

        with code.when(waits & (wave >= recording) & (group[Group.LAST_INTAKE] < sweep)):
            early = wave[Command.WORDS + Command.FETCHING] * 2 > recording[Command.FETCHING]
            with code.when(sweep.equals(0) & early & fit()):
                self._lock()
                with code.when(fit() & queue[RunQueue.HEAD].differs(0) & ~is_ripe(queue)):
                    take_in()
                self._unlock()
            with (
                code.when(sweep > 0),
                code.when(fit() | (self._system.now() > group[Group.FILLED] + SLICE_NS)),
            ):
                self._lock()
                go_elsewhere = is_ripe(queue) & has_idle_lane(self.pool)
                with code.when(queue[RunQueue.HEAD].differs(0) & ~go_elsewhere):
                    with code.when(~fit()):
                        self._requeue_members(group, 0)
                    take_in()
                self._unlock_and_wake()

    def _share_with_idle_lane(self, group: Register) -> None:
        """Between waves. If a lane sleeps through a loop, its waves are too light to share."""
        code, queue, sweep = self.code, group[Group.RUN_QUEUE], group[Group.SWEEP]
        with code.when((group[Group.SIZE] > 1) & (sweep > 0) & (sweep % SPLIT_SWEEPS).equals(0)):
            has_idler = has_idle_lane(self.pool)
            is_enough = group[Group.WORK] // 2 >= own_group_work(queue)
            with code.when(
                has_idler & is_enough & queue.word(RunQueue.HEAD).load_shared().equals(0)
            ):
                self._lock()
                self._requeue_members(group, group[Group.SIZE] // 2)
                self._unlock_and_wake()

    def _requeue_members(self, group: Register, kept: Register | int) -> None:
        """Move all but the first `kept` to the back of their run queue. Hold the lock."""
        with self.code.loop(kept, group[Group.SIZE]) as slot:
            member = group[slot + Group.MEMBERS]
            group[Group.WORK] = (group[Group.WORK] - work_of(member)).max(0)
            push(group[Group.RUN_QUEUE], member)
        group[Group.SIZE] = kept

    def serve(
        self, queue: Register, now: Register, protected: Register, scratch: Register, lane: Register
    ) -> None:
        """Work on one group of `queue`, and give 1 if that has ended. The lock is held before and
        after, but not during.
        """
        code, pool, self._number = self.code, self.pool, lane
        self._lane = lane_at(pool, lane)
        has_ended = code.variable(0)
        chosen = code.variable(self._open_group(queue))
        taken = code.variable(code.constant(1, "i1"))
        with code.when(chosen.get().differs(0)):
            taken.set(chosen.get()[Group.LANES] > 0)
        # A group of its own spares a lane the wait for others at the end of every wave.
        fresh = taken.get() & is_ripe(queue)
        with code.when(fresh):
            chosen.set(self._form_group(queue))
        group = chosen.get()
        with code.when(group.differs(0)):
            with code.when(group[Group.LANES].equals(0)):
                group[Group.HOME] = self._lane
            group.word(Group.LANES).store_shared(group[Group.LANES] + 1)
            is_caller = lane.equals(0) & pool[Pool.CALLER_RUNS].differs(0)
            time_slice = _TimeSlice(
                *(scratch, pool[Pool.PREEMPTIONS], now, is_caller, protected.differs(0)),
                yield_due=code.variable(now + YIELD_INTERVAL_NS),
                is_over=code.variable(code.constant(0, "i1")),
            )
            self._unlock_and_wake(group)
            self._work(group, time_slice, fresh)
            self._lock()
            queue[RunQueue.SERVED] = self._system.now()
            group.word(Group.LANES).store_shared(group[Group.LANES] - 1)
            has_ended.set((group.word(Group.GENERATION).load_shared() < 0).select(1, 0))
            with code.when(group[Group.LANES].equals(0)):
                self._put_down(group, queue)
        with code.when(queue[RunQueue.HEAD].equals(0) & queue[RunQueue.GROUPS].equals(0)):
            self._remove(pool.word(Pool.RUN_QUEUES), queue, RunQueue.NEXT)
            pool.word(Pool.QUEUES).update_shared("add", -1)
        code.give(has_ended.get())

    def _put_down(self, group: Register, queue: Register) -> None:
        """When the last lane leaves. A group that loops counts as the newest, so all get turns."""
        code, has_ended = self.code, group[Group.SIZE].equals(0)
        with code.when(~has_ended & (group[Group.SWEEP] > 0)):
            self._unlink(queue.word(RunQueue.GROUPS), group, Group.NEXT)
            _put_first(group, queue)
        with code.when(has_ended):
            self._remove(queue.word(RunQueue.GROUPS), group, Group.NEXT)

    def _work(self, group: Register, time_slice: _TimeSlice, is_fresh: Register) -> None:
        """A lane reports its workgroups only when it finds no more. The last to report leads."""
        code, is_over = self.code, time_slice.is_over
        idle_since, leads, done = code.variable(0), code.variable(is_fresh), code.variable(0)
        cursor, searched = code.variable(self._number), code.variable(-1)
        with code.repeat() as leave_if:
            with code.when(leads.get()):
                done.set(self._lead(group, time_slice))
                leads.set(0)
            generation = group.word(Group.GENERATION).load_shared()
            leave_if(generation.equals(stealing.ENDED))
            chosen = code.variable(-1)
            with code.when(
                ~is_over.get() & ((done.get() > 0) | generation.differs(searched.get()))
            ):
                chosen.set(stealing.claim(group, cursor))
            with code.when(chosen.get() >= 0):
                self._run(group, chosen.get(), time_slice)
                done.set(done.get() + 1)
                idle_since.set(0)
            now = self._look_up(group, time_slice)
            with code.when((chosen.get() < 0) | is_over.get()):
                cursor.set(self._number)
                searched.set(generation)
                with code.when(done.get() > 0):
                    before = group.word(Group.UNFINISHED).update_shared("add", -done.get())
                    leads.set(before.equals(done.get()))
                    done.set(0)
                with code.when(~leads.get()):
                    idle_since.set(idle_since.get().equals(0).select(now, idle_since.get()))
                    patience = self._has_rivals().select(SPIN_NS // 10, SPIN_NS)
                    leave_if(is_over.get() | (now - idle_since.get() > patience))
                    self._pause(now - idle_since.get())

    def _has_rivals(self) -> Register:
        return self.pool.word(Pool.QUEUES).load_shared() > 1

    def _is_shared(self, group: Register) -> Register:
        return self._has_rivals() | _has_siblings(group)

    def _workplace(self, time_slice: _TimeSlice) -> tuple[Register, Register, Register]:
        """What a workgroup needs of its lane: scratch memory, the log, and its `READING`."""
        log = self.pool[Pool.LOG].load_shared()
        return time_slice.scratch, log, self._lane.word(Lane.READING)

    def _run(self, group: Register, chosen: Register, time_slice: _TimeSlice) -> None:
        code, is_whole_wave = self.code, group[Group.IS_WHOLE].differs(0)
        with code.when(is_whole_wave):
            groups.run_wave(group, *self._workplace(time_slice))
        with code.when(~is_whole_wave):
            code.call("run_workgroup", "i64", group, chosen, *self._workplace(time_slice))

    def _look_up(self, group: Register, time_slice: _TimeSlice) -> Register:
        """Offer the core if that is due, and see whether the time slice is over. Gives the time."""
        code, pool, now, is_over = self.code, self.pool, self._system.now(), time_slice.is_over
        with code.when(now > time_slice.yield_due.get()):
            is_surplus = staffing.offer_core(self._system, pool)
            is_over.set(is_over.get() | (is_surplus & ~time_slice.is_caller))
            time_slice.yield_due.set(self._system.now() + YIELD_INTERVAL_NS)
        is_preempted = pool.word(Pool.PREEMPTIONS).load_shared().differs(time_slice.preemptions)
        # A helper is of more use with a group of its own.
        is_helper = group.word(Group.LANES).load_shared() > 1
        leaves = (
            is_preempted | (is_helper & is_ripe(group[Group.RUN_QUEUE]))
        ) & ~time_slice.protected
        takes_turns, spent = self._is_shared(group), now - time_slice.began
        is_late = (takes_turns & (spent > SLICE_NS)) | (
            time_slice.is_caller & (spent > CALLER_RUNS_NS)
        )
        is_over.set(is_over.get() | leaves | is_late)
        return now

    def _lead(self, group: Register, time_slice: _TimeSlice) -> Register:
        """For the lane that ended a wave: run the light ones that follow, and open the next.

        Gives the count of `UNFINISHED` that it then holds.
        """
        code, unwatched = self.code, self.code.variable(0)
        with code.repeat() as leave_if:
            self._take_in_newcomers(group)
            self._share_with_idle_lane(group)
            is_shared, lanes = self._is_shared(group), group.word(Group.LANES)
            group[Group.WIDTH] = is_shared.select(lanes.load_shared(), self.pool[Pool.WIDTH])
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
                self._look_up(group, time_slice)
                unwatched.set(0)
        with code.when(has_ended := group[Group.SIZE].equals(0)):
            group.word(Group.GENERATION).store_shared(stealing.ENDED)
        with code.when(~has_ended):
            self._open_wave(group)
        return has_ended.select(0, 1)

    def _open_wave(self, group: Register) -> None:
        pool, work = self.pool, group[Group.WAVE_WORK]
        total = _is_light(group).select(1, group[Group.WORKGROUPS])
        most = total.min(pool[Pool.WIDTH]).min(MAX_SHARES)
        wanted = most.min(work // SHARED_WORK + 1)
        group.word(Group.WANTED).store_shared(wanted)
        group.word(Group.WANTED_FROM_AFAR).store_shared(most.min(work // FAR_WORK))
        group[Group.IS_WHOLE] = total.equals(1).select(1, 0)
        group[Group.SERIAL] = pool.word(Pool.WAVES).update_shared("add", 1) + 1
        stealing.publish(group, total, wanted.min(group[Group.WIDTH]))
        present = group.word(Group.LANES).load_shared() + pool.word(Pool.WAKING).load_shared()
        with self.code.when((present < wanted) & has_idle_lane(pool)):
            self._lock()
            self._unlock_and_wake(group)

    def _pause(self, waited: Register) -> None:
        spin(self.code, self._target)
        # The lane that is being waited for, or the event loop, may need this core.
        with self.code.when(waited > SPIN_NS // 10):
            self._system.offer_core()
