"""Which lanes are awake, and which of them may help with a group.

A lane is woken only for work that no lane has, or for a wave that wants more lanes than it has.
Each wakes at most two others, so a team wakes as a tree. Lanes of the team that began a group help
first. Those of other teams are *guests*: they come only from the same NUMA node, for a wave that
is large enough to pay for the distance, and never from a slow core, which would hold up barriers.

No more lanes are awake than `ALLOWED`. That falls when lanes lose their cores to other threads, as
in a container that has CPU shares but no quota, and it creeps back up.
"""

from ...codegen.assembly import Register
from ...codegen.system import System
from .groups import Group
from .run_queues import RunQueue, is_ripe
from .stealing import has_workgroups
from .tables import Lane, LaneState, Pool

LOST_CORE_NS = 500_000
"""A lane that offers its core and waits longer than this to get it back is one too many."""
PROBE_NS = 20_000_000
"""This long after that, more lanes are allowed again."""
_NEVER = 1 << 40


def lane_at(pool: Register, number: Register | int) -> Register:
    return pool.word(number * int(Lane.WORDS) + Pool.WORDS)


def has_idle_lane(pool: Register) -> Register:
    return pool.word(Pool.BUSY).load_shared() < pool.word(Pool.ALLOWED).load_shared()


def may_help(lane: Register, group: Register, coming: Register | int = 0) -> Register:
    """Whether a group that has a lane, and so many more `coming`, wants this one. Hold the lock."""
    home, lanes = group[Group.HOME], group[Group.LANES] + coming
    is_near = lane[Lane.NODE].equals(home[Lane.NODE]) & lane[Lane.IS_SLOW].equals(0)
    slots = Group.WANTED, Group.WANTED_FROM_AFAR
    wanted, from_afar = (group.word(slot).load_shared() for slot in slots)
    return (
        lane[Lane.TEAM]
        .equals(home[Lane.TEAM])
        .select(lanes < wanted, is_near & (lanes < from_afar))
    )


def unlock_and_wake(system: System, pool: Register, group: Register) -> None:
    """Let go of the lock, and wake the lanes that are wanted now. `group` is the caller's, or 0."""
    code, unattended = pool.code, pool.code.variable(0)
    wants_help = code.variable(code.constant(0, "i1"))
    with code.when(has_idle_lane(pool)):
        unattended.set(_count_unattended(pool))
        with code.when(group.differs(0)):
            wants_help.set(has_workgroups(group))
    sleepers = [code.variable(0), code.variable(0)]
    for sleeper in sleepers:
        coming = pool[Pool.WAKING] - unattended.get()
        with code.when(has_idle_lane(pool) & ((coming < 0) | wants_help.get())):
            chosen = _best_idle_lane(pool, (coming < 0).select(0, group), coming)
            with code.when(chosen.differs(0)):
                sleeper.set(chosen[Lane.STATE].equals(LaneState.ASLEEP).select(chosen, 0))
                rouse(pool, chosen)
    system.unlock(pool.word(Pool.MUTEX))
    for sleeper in sleepers:
        with code.when(sleeper.get().differs(0)):
            system.wake_one(sleeper.get().word(Lane.CONDITION))


def rouse(pool: Register, lane: Register) -> None:
    """Count an idle lane as on its way. Hold the lock."""
    lane.word(Lane.STATE).store_shared(LaneState.WAKING)
    pool.word(Pool.WAKING).store_shared(pool[Pool.WAKING] + 1)
    pool.word(Pool.BUSY).update_shared("add", 1)


def _count_unattended(pool: Register) -> Register:
    code, count = pool.code, pool.code.variable(0)
    with code.follow(pool[Pool.RUN_QUEUES], RunQueue.NEXT) as queue:
        count.set(count.get() + is_ripe(queue).select(1, 0))
        with code.follow(queue[RunQueue.GROUPS], Group.NEXT) as group:
            count.set(count.get() + group[Group.LANES].equals(0).select(1, 0))
    return count.get()


def _best_idle_lane(pool: Register, group: Register, coming: Register) -> Register:
    """To help a `group`; or without one, a fast lane of a team that has few at work. Or else 0."""
    code = pool.code
    best, least = code.variable(0), code.variable(_NEVER)
    # A caller that runs kernels has the scratch memory of the first.
    with code.loop(pool[Pool.CALLER_RUNS].differs(0).select(1, 0), pool[Pool.LANES]) as number:
        lane = lane_at(pool, number)
        with code.when(lane[Lane.STATE] >= LaneState.SPINNING):
            rank = code.variable(
                lane[Lane.IS_SLOW] << 20 | lane[Lane.STATE] << 16 | lane[Lane.SEAT]
            )
            with code.when(group.differs(0)):
                is_guest = lane[Lane.TEAM].differs(group[Group.HOME][Lane.TEAM])
                own = is_guest.select(1 << 20, 0) | lane[Lane.STATE] << 16
                rank.set(may_help(lane, group, coming).select(own, _NEVER))
            best.set((rank.get() < least.get()).select(lane, best.get()))
            least.set(least.get().min(rank.get()))
    return best.get()


def offer_core(system: System, pool: Register) -> Register:
    """Let other threads run, and adapt `ALLOWED`. Says whether this lane is now one too many.

    Two lanes that do this at once may undo each other's change, which only delays it.
    """
    code, before = pool.code, system.now()
    system.offer_core()
    now, allowed, due = system.now(), pool.word(Pool.ALLOWED), pool.word(Pool.PROBE_DUE)
    busy, most = (pool.word(slot).load_shared() for slot in (Pool.BUSY, Pool.STARTED))
    is_surplus = (now - before > LOST_CORE_NS) & (busy > 2)
    with code.when(is_surplus):
        allowed.store_shared(allowed.load_shared().min(busy - 1))
        due.store_shared(now + PROBE_NS)
    with code.when(((limit := allowed.load_shared()) < most) & (now > due.load_shared())):
        allowed.store_shared((limit + 1 + limit // 8).min(most))
        due.store_shared(now + PROBE_NS)
    return is_surplus
