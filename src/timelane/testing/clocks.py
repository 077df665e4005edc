"""Puts the `time` module's clocks and `sleep` on virtual time, for the test's code alone.

A rate limiter that sleeps on the loop and reads `time.monotonic` must see the time pass.
"""

import importlib
import math
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack

from ..support.internals.patching import replace
from .driver import Driver
from .host import LoopHost
from .places import module_of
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


class Clocks:
    def __init__(self, undo: ExitStack, host: LoopHost) -> None:
        self._host = host
        self._real = {name: getattr(time, name) for name in ("monotonic", "perf_counter", "time")}
        self._starts: dict[str, float] = {}
        self._lead = self._reached = 0.0
        self._reads = 0
        for name in self._real:
            replace(undo, time, name, self._reader(name, self._real[name], float))
            in_nanoseconds = self._reader(name, getattr(time, f"{name}_ns"), _nanoseconds)
            replace(undo, time, f"{name}_ns", in_nanoseconds)
        replace(undo, time, "sleep", self._sleeper(time.sleep))

    def begin_seed(self) -> None:
        """Clocks go on from where the last seed left them, as an object may remember that."""
        self._lead, self._reads = max(self._reached - self._real["monotonic"](), 0), 0
        self._starts = {name: self.start_of(read()) for name, read in self._real.items()}

    def start_of(self, real: float) -> float:
        """What a clock that really shows `real` is to show as this seed begins."""
        return math.ceil((real + self._lead) / TICK) * TICK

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
