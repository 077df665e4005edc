"""Puts the clocks of `time` and `datetime` on virtual time, for the test's code alone.

A rate limiter that sleeps on the loop and reads `time.monotonic` must see the time pass.
"""

import importlib
import math
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from inspect import isbuiltin
from types import FrameType

import time_machine

from ..queues.timeline.sites import describe_site
from ..support.internals.patching import replace
from .driver import Driver
from .host import LoopHost
from .places import is_loops, is_standard, module_of
from .schedule import TICK

_REAL_TIME_USERS = (
    *("timelane.queues.loops", "timelane.queues.ops.python_executor", "timelane.runtime.calls"),
    *("timelane.profiling", "timelane.runtime.caches"),
    *("concurrent.futures._base", "multiprocessing", "subprocess"),
)
"""Modules that time real threads and processes."""

# These keep the clocks that they find, so a test must not be the first to import them.
for _name in ("timelane.pipelines.interface", "timelane.profiling.session"):
    importlib.import_module(_name)


_TIMERS = "monotonic", "monotonic_ns", "perf_counter", "perf_counter_ns"
_CLOCKS = *_TIMERS, "time"
_WRAPPED = *_TIMERS, "sleep"
_UNREACHABLE = {*_WRAPPED, "process_time", "process_time_ns", "thread_time", "thread_time_ns"}
"""Functions that keep real time, if they are called as the `time` module first had them."""


def is_clock_faked() -> bool:
    """Whether something else, such as freezegun or a mock, has replaced a clock."""
    functions = (getattr(time, name) for name in _CLOCKS)
    return time_machine.escape_hatch.is_travelling() or not all(map(isbuiltin, functions))


class Clocks:
    def __init__(self, undo: ExitStack, host: LoopHost) -> None:
        self._host = host
        self._real: dict[str, Callable[[], float]] = {
            "monotonic": time.monotonic,
            "perf_counter": time.perf_counter,
        }
        self._starts: dict[str, float] = {}
        self._lead = self._reached = 0.0
        self._reads = 0
        self._originals = {name: getattr(time, name) for name in _WRAPPED}
        if not is_clock_faked():
            self._take_wall_clock(undo)
        for name in "monotonic", "perf_counter":
            replace(undo, time, name, self._reader(name, self._real[name], float))
            in_nanoseconds = self._reader(name, getattr(time, f"{name}_ns"), _nanoseconds)
            replace(undo, time, f"{name}_ns", in_nanoseconds)
        replace(undo, time, "sleep", self._sleeper(time.sleep))
        self._wrappers = {name: getattr(time, name) for name in (*_WRAPPED, "time")}

    def _take_wall_clock(self, undo: ExitStack) -> None:
        """time-machine has `datetime.now`, `time.time` and their kin ask its traveller."""
        # Not by its escape hatch, which raises in a thread that reads it just as the travel ends.
        monotonic_ns, offset = time.monotonic_ns, time.time_ns() - time.monotonic_ns()
        self._real["time"] = lambda: (monotonic_ns() + offset) / 1e9
        read = self._reader("time", lambda: monotonic_ns() + offset, _nanoseconds)
        replace(undo, undo.enter_context(time_machine.travel(time.time())), "time_ns", read)

    @property
    def are_replaced(self) -> bool:
        """Whether the test has put a clock of its own in the place of one of these."""
        return any(getattr(time, name) is not self._wrappers[name] for name in _CLOCKS)

    def remove_leftovers(self) -> None:
        """A mock that outlasts `undo` puts back what it found, which was one of these."""
        for name, original in self._originals.items():
            if getattr(time, name) is self._wrappers[name]:
                setattr(time, name, original)

    def log_real_reads(self, undo: ExitStack, log: dict[str, str]) -> None:
        """Note each real clock that the test's code calls, with the first line that does."""

        def profile(frame: FrameType, event: str, function: object) -> None:
            if event != "c_call" or getattr(function, "__self__", None) is not time:
                return
            name = getattr(function, "__name__", "")
            is_ours = is_loops(frame) or module_of(frame).startswith("timelane.")
            if name in _UNREACHABLE and not (is_ours or is_standard(frame)) and self._host.inside():
                log.setdefault(f"time.{name}", describe_site((frame.f_code, frame.f_lasti)))

        if sys.getprofile() is None:
            sys.setprofile(profile)
            undo.callback(sys.setprofile, None)

    def begin_seed(self) -> None:
        """Clocks go on from where the last seed left them, as an object may remember that."""
        self._lead, self._reads = max(self._reached - self._real["monotonic"](), 0), 0
        self._starts = {name: self.start_of(read()) for name, read in self._real.items()}

    def start_of(self, real: float) -> float:
        """What a clock that really shows `real` is to show as this seed begins."""
        return math.ceil((real + self._lead) / TICK) * TICK

    def catch_up(self, now: float) -> None:
        """Code outside the seed has run, and the real times that it read must not lie ahead."""
        for name, read in self._real.items():
            self._starts[name] = max(self._starts[name], self.start_of(read() - now))

    def end_seed(self, seconds: float) -> None:
        self._reached = self._starts["monotonic"] + min(seconds, 2.0**22) + self._reads * TICK

    def _driver_for_caller(self) -> Driver | None:
        driver = self._host.inside()
        is_virtual = driver and not module_of(sys._getframe(2)).startswith(_REAL_TIME_USERS)
        return driver if is_virtual else None

    def _reader(
        self, name: str, real: Callable[[], float], convert: Callable[[float], float]
    ) -> Callable[[], float]:
        def read() -> float:
            if (driver := self._driver_for_caller()) is None:
                return real()
            self._reads += 1  # Each is later than the last, so a busy wait ends.
            return convert(self._starts[name] + driver.schedule.now + self._reads * TICK)

        return read

    def _sleeper(self, real: Callable[[float], None]) -> Callable[[float], None]:
        def sleep(seconds: float, /) -> None:
            driver = self._driver_for_caller()
            if driver is None or not driver.is_inside() or not seconds >= 0:
                real(seconds)
            else:
                driver.block(bool, seconds)

        return sleep


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
