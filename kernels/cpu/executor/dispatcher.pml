/* The dispatcher's protocol, for spin: how lanes sleep, wake, join a group and share its waves.
 *
 * Launches arrive at any time, each becomes a group, and the device closes only once all are done.
 * So a lost wake-up is a deadlock, which spin reports. Assertions check that each workgroup runs
 * once, within its own wave, and that no lane touches a group that has been freed.
 *
 * Priorities, time slices and the wait for other lanes are all one free choice to leave a group.
 * Teams are a free choice not to help. Memory is sequentially consistent, and what runs under the
 * lock is one step.
 *
 * Defining FORGETS_TO_WAKE or OPENER_HOLDS_NOTHING breaks the protocol, and spin must then object.
 */

#define SHARES 2   /* Each has one workgroup. */
#define NONE 255
#define ENDED 255

typedef Group {
    bool is_live;
    byte lanes, generation, waves, unfinished, leaders;
    bool unclaimed[SHARES];
    bool has_run[SHARES]
};

Group groups[LAUNCHES];
mtype = { AWAKE, WAKING, SPINNING, ASLEEP };
mtype state[LANES] = AWAKE;
bool signalled[LANES];
bool closed;
byte busy, waking, allowed, submitted, formed, finished;

#define has_workgroups(g) (groups[g].unclaimed[0] || groups[g].unclaimed[1])
#define is_empty(g) (groups[g].is_live && groups[g].lanes == 0)
#define has_idle_lane (busy < allowed)
#define is_ripe (formed < submitted)
#define is_over (closed && !groups[0].is_live && !groups[LAUNCHES - 1].is_live)
#define unattended (is_ripe + is_empty(0) + (LAUNCHES > 1 && is_empty(LAUNCHES - 1)))

inline rouse(lane) { state[lane] = WAKING; waking++; busy++ }

/* The real one may wake two. */
inline choose_sleeper() {
    if
    :: has_idle_lane && (waking < unattended || (g != NONE && has_workgroups(g))) ->
        for (n : 0 .. LANES - 1) {
            if
            :: sleeper == NONE && (state[n] == SPINNING || state[n] == ASLEEP) -> sleeper = n
            :: else
            fi
        }
        n = 0;
        if
        :: sleeper != NONE -> rouse(sleeper)
        :: sleeper == NONE || waking >= unattended -> sleeper = NONE
        fi
    :: else
    fi
}

/* It comes after the lock is let go. */
inline signal() {
    atomic {
        if
        :: sleeper != NONE -> signalled[sleeper] = state[sleeper] != AWAKE; sleeper = NONE
        :: else
        fi
    }
}

inline wake_all() {
    atomic {
        for (n : 0 .. LANES - 1) {
            if
            :: is_over && (state[n] == SPINNING || state[n] == ASLEEP) ->
                rouse(n); signalled[n] = true
            :: else
            fi
        }
        n = 0
    }
}

inline lead() {
    atomic {
        assert(groups[g].leaders == 0);
        assert(groups[g].waves == 0 || (groups[g].has_run[0] && groups[g].has_run[1]));
        groups[g].leaders++;
        groups[g].has_run[0] = false; groups[g].has_run[1] = false;
        leads = false
    }
    if
    :: groups[g].waves == WAVES ->
        atomic { finished++; groups[g].generation = ENDED; groups[g].leaders-- }
    :: else ->
        atomic {
            groups[g].waves++;
#ifndef OPENER_HOLDS_NOTHING
            done = 1;
#endif
            groups[g].unfinished = SHARES + done
        }
        groups[g].unclaimed[0] = true;
        groups[g].unclaimed[1] = true;
        atomic { groups[g].generation++; groups[g].leaders-- }
        if
        :: has_idle_lane -> atomic { choose_sleeper() } signal()
        :: else
        fi
    fi
}

inline claim(share) {
    atomic {
        if
        :: chosen == NONE && groups[g].unclaimed[share] ->
            groups[g].unclaimed[share] = false; chosen = share
        :: else
        fi
    }
}

inline work() {
    do
    ::  if :: leads -> lead() :: else fi;
        atomic { assert(groups[g].is_live); generation = groups[g].generation; chosen = NONE }
        if :: generation == ENDED -> break :: else fi;
        if
        :: !leaves -> claim(me % SHARES); claim((me + 1) % SHARES)
        :: else
        fi;
        atomic {
            if
            :: chosen != NONE ->
                assert(!groups[g].has_run[chosen]); groups[g].has_run[chosen] = true; done++
            :: else
            fi;
            if :: leaves = true :: skip fi;
            chosen = (chosen == NONE -> NONE : 0)
        }
        if
        :: chosen == NONE || leaves ->
            atomic {
                groups[g].unfinished = groups[g].unfinished - done;
                leads = done > 0 && groups[g].unfinished == 0;
                done = 0
            }
            if
            :: leads
            :: !leads -> break
            :: !leads && !leaves && groups[g].generation != generation
            fi
        :: else
        fi
    od
}

active [LANES] proctype lane() {
    byte me = _pid, g = NONE, sleeper = NONE, n, done, generation, chosen;
    bool leads, leaves;
    atomic { allowed++; busy++ }
    do
    ::  atomic {
            if :: is_over -> wake_all(); break :: else fi;
            busy--;
            if
            :: has_idle_lane && is_ripe ->
                g = formed; formed++; groups[g].is_live = true; leads = true
            :: has_idle_lane && has_workgroups(0) -> g = 0
            :: has_idle_lane && has_workgroups(LAUNCHES - 1) -> g = LAUNCHES - 1
            :: !has_idle_lane || unattended == 0
            fi;
            if
            :: g != NONE -> busy++; groups[g].lanes++
            :: else -> state[me] = SPINNING
            fi;
            choose_sleeper()
        }
        signal();
        if
        :: g != NONE ->
            work();
            atomic {
                groups[g].lanes--;
                groups[g].is_live = groups[g].lanes > 0 || groups[g].generation != ENDED;
                g = NONE; leaves = false; generation = 0; chosen = 0;
                /* It may have lost its core. */
                if :: busy > 1 && allowed >= busy -> allowed = busy - 1 :: skip fi
            }
        :: else ->
            do
            :: atomic { state[me] == WAKING -> state[me] = AWAKE; waking--; signalled[me] = false; break }
            :: atomic { state[me] != WAKING -> state[me] = ASLEEP; signalled[me] = false }
               signalled[me]
            od
        fi
    od
}

active proctype caller() {
    byte g = NONE, sleeper = NONE, n;
    do
    ::  atomic {
            submitted < LAUNCHES -> submitted++;
#ifndef FORGETS_TO_WAKE
            choose_sleeper()
#endif
        }
        signal()
    :: atomic { finished == LAUNCHES -> closed = true; wake_all(); break }
    od
}
