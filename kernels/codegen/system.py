"""The calls that generated code makes to the operating system: locks, conditions and the clock."""

from .assembly import Code, Register
from .target import Target


class Posix:
    def __init__(self, code: Code, clock: int) -> None:
        self._code, self._clock = code, clock

    def make_lock(self, lock: Register) -> None:
        self._code.call("pthread_mutex_init", "i32", lock, 0)

    def lock(self, lock: Register) -> None:
        self._code.call("pthread_mutex_lock", "i32", lock)

    def unlock(self, lock: Register) -> None:
        self._code.call("pthread_mutex_unlock", "i32", lock)

    def make_condition(self, condition: Register) -> None:
        self._code.call("pthread_cond_init", "i32", condition, 0)

    def wait(self, condition: Register, lock: Register) -> None:
        self._code.call("pthread_cond_wait", "i32", condition, lock)

    def wake_one(self, condition: Register) -> None:
        self._code.call("pthread_cond_signal", "i32", condition)

    def wake_all(self, condition: Register) -> None:
        self._code.call("pthread_cond_broadcast", "i32", condition)

    def offer_core(self) -> None:
        self._code.call("sched_yield", "i32")

    def now(self) -> Register:
        """What `time.perf_counter_ns` gives."""
        code, moment = self._code, self._code.words(2)
        code.call("clock_gettime", "i32", code.constant(self._clock, "i32"), moment)
        return moment[0] * 10**9 + moment[1]


class Windows:
    """The same as `Posix`."""

    def __init__(self, code: Code) -> None:
        self._code = code

    def make_lock(self, lock: Register) -> None:
        self._code.call("InitializeSRWLock", "void", lock)

    def lock(self, lock: Register) -> None:
        self._code.call("AcquireSRWLockExclusive", "void", lock)

    def unlock(self, lock: Register) -> None:
        self._code.call("ReleaseSRWLockExclusive", "void", lock)

    def make_condition(self, condition: Register) -> None:
        self._code.call("InitializeConditionVariable", "void", condition)

    def wait(self, condition: Register, lock: Register) -> None:
        for_ever, exclusive = self._code.constant(-1, "i32"), self._code.constant(0, "i32")
        self._code.call("SleepConditionVariableSRW", "i32", condition, lock, for_ever, exclusive)

    def wake_one(self, condition: Register) -> None:
        self._code.call("WakeConditionVariable", "void", condition)

    def wake_all(self, condition: Register) -> None:
        self._code.call("WakeAllConditionVariable", "void", condition)

    def offer_core(self) -> None:
        self._code.call("SwitchToThread", "i32")

    def now(self) -> Register:
        words = self._code.words(2)
        self._code.call("QueryPerformanceCounter", "i32", words)
        self._code.call("QueryPerformanceFrequency", "i32", words.word(1))
        ticks, rate = words[0], words[1]
        return ticks // rate * 10**9 + ticks % rate * 10**9 // rate


System = Posix | Windows

_LINUX_CLOCK_MONOTONIC = 1
_APPLE_CLOCK_UPTIME_RAW = 8
"""Apple's CLOCK_MONOTONIC goes on while the machine sleeps, and Python's clocks do not."""


def system_of(code: Code, target: Target) -> System:
    if target.is_windows:
        return Windows(code)
    return Posix(code, _APPLE_CLOCK_UPTIME_RAW if target.is_apple else _LINUX_CLOCK_MONOTONIC)


def spin(code: Code, target: Target) -> None:
    """Rest the core for a moment, in a loop that waits for another one."""
    if target.is_x86:
        code.call("llvm.x86.sse2.pause", "void")
    elif target.is_arm:  # Its `yield` does nothing on most cores, and this takes some tens of ns.
        code.call("llvm.aarch64.isb", "void", code.constant(15, "i32"))
